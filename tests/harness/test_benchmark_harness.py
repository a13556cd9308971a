import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.harness import FIRST, Run, from_lists, from_packed, from_padded, report, tokens
from benchmarks.harness import run as run_module


def test_fingerprints_ignore_layout_and_order():
    lists = from_lists([[5, 0], [7], [8, 9, 1]])
    packed = from_packed(
        np.array([[8, 9, 1, 0], [7, 5, 0, 0]]), np.array([[1, 1, 1, 0], [1, 2, 2, 0]])
    )
    padded = from_padded(np.array([[7, 0, 0], [5, 0, 0], [8, 9, 1]]), np.array([1, 2, 3]))
    for other in (packed, padded):
        verdict = tokens.compare(tokens.fingerprints([lists]), tokens.fingerprints([other]))
        assert verdict == "same tokens in all 3 examples"


@pytest.mark.parametrize(
    ("src", "tgt"),
    [
        ([[2, 1], [3]], [[4], [5]]),
        ([[1, 2, 0], [3]], [[4], [5]]),
        ([[1, 2], [3]], [[5], [4]]),
        ([[4], [5]], [[1, 2], [3]]),
        ([[1, 2]], [[4]]),
        ([[1, 2], [3], [3]], [[4], [5], [5]]),
    ],
)
def test_fingerprints_notice_any_other_change(src, tgt):
    ours = tokens.fingerprints(map(from_lists, ([[1, 2], [3]], [[4], [5]])))
    theirs = tokens.fingerprints(map(from_lists, (src, tgt)))
    assert tokens.compare(ours, theirs).startswith("tokens differ")


def test_a_slow_peer_is_stopped_and_the_rest_estimated(monkeypatch, tmp_path):
    # Ten seconds to the first output, then one for each.
    clock = itertools.chain([0], itertools.count(10))
    monkeypatch.setattr(run_module, "perf_counter", clock.__next__)
    run = Run({}, tmp_path, length=8, batch_size=2, time_limit=3)
    run.start()
    result = run.passes(itertools.count, amount=109, later=False, steps=100)
    assert result.figures == {FIRST: 1}
    assert "estimated from 5.0%" in result.note


def test_the_table_compares_medians_with_the_target():
    def entry(ours):
        sides = {"pipeline": ours, "NumPy": [100]}
        sides = {name: {"figures": {"import": each}, "note": ""} for name, each in sides.items()}
        return {"job": "import", "input": "", "machine": "a laptop", "sides": sides}

    assert "| 125 ms | NumPy | 100 ms | 0.8x | 0.667x: met |" in report.table(
        [entry([1, 125, 900])]
    )
    assert "missed" in report.table([entry([200])])


def test_the_command_merges_the_results_of_separate_runs(testdata, tmp_path):
    for job in ("fill-pairs", "text-to-packed", "fill-pairs"):
        command = [sys.executable, "-m", "benchmarks", job, "--output", tmp_path, "--repeats", "1"]
        command += [
            "--pairs",
            testdata / "sample.tsv",
            "--spm-model",
            testdata / "sample.spm.model",
        ]
        subprocess.run([*command, "--lines", "20"], cwd=Path(__file__).parents[2], check=True)
    entries = json.loads((tmp_path / "results.json").read_text())["entries"]
    assert [entry["job"] for entry in entries] == ["fill-pairs", "text-to-packed"]
    assert "sample.tsv (20 lines)" in (tmp_path / "table.md").read_text()
