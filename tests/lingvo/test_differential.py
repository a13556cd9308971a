"""Generated cases, run here and through the real Lingvo in an environment of its own."""

import json
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import write_lines

from pipeline import Mass, Ragged
from tests.lingvo import cases, comparing
from tests.lingvo.comparing import MLPERF, NMT

# Each slice pays for one import of TensorFlow.
SLICES = [
    ("operators", {"pack_sequences": 200, "pack_single_sequence": 200, "apply_packing": 200}),
    *[(f"tokenizers {i}", {"tokenizer": 120}) for i in range(2)],
    *[(f"input {i}", {"text_packed_input": 60}) for i in range(5)],
]


@pytest.fixture
def through_lingvo(testdata, tmp_path, monkeypatch):
    python = os.environ.get("LINGVO_PYTHON")
    if not python:
        pytest.skip("set LINGVO_PYTHON to the Python of an environment that has Lingvo")
    python = os.path.abspath(python) if os.sep in python else python
    monkeypatch.chdir(tmp_path)

    def run(generated):
        path = Path("cases.jsonl")
        path.write_text("".join(json.dumps(case) + "\n" for case in generated))
        command = [python, testdata / "lingvo/record.py", path, path]
        environment = {**os.environ, "NO_GCE_CHECK": "true", "PYTHONPATH": ""}
        result = subprocess.run(command, env=environment, capture_output=True, timeout=600)
        assert result.returncode == 0, result.stderr[-4000:].decode(errors="replace")
        return [json.loads(line) for line in path.read_text().splitlines()]

    return run


@pytest.mark.parametrize(("name", "counts"), SLICES, ids=[name for name, _ in SLICES])
def test_generated_cases(through_lingvo, name, counts):
    rng = random.Random(name)
    generated = [
        {"kind": kind, **getattr(cases, kind)(rng)} for kind, n in counts.items() for _ in range(n)
    ]
    failures = []
    for case in through_lingvo(generated):
        try:
            getattr(comparing, case["kind"])(case)
        except AssertionError as error:
            del case["output"]
            failures.append(f"{case}\n{error}")
    assert not failures, f"{len(failures)} cases differ:\n" + "\n\n".join(failures[:5])


def sample_input(testdata, batches, **params):
    given = {"file_pattern": f"text:{testdata / 'sample.tsv'}", "require_sequential_order": True}
    return {"kind": "text_packed_input", "params": given | params, "batches": batches}


def test_noise_without_chance_and_adjusted_buckets(through_lingvo, testdata):
    certain = {"task_ids": [0], "shuffle_tok_range": 0, "drop_tok_prob": 0, "blank_tok_prob": 1}
    packed = {"packing_factor": 1.5, "bucket_batch_limit": [4], "target_max_length": 900}
    masked = {**packed, "single_column_input": True}
    buckets = {"bucket_upper_bound": [20, 40, 900], "bucket_batch_limit": [6, 4, 3]}
    generated = [
        sample_input(testdata, 20, **params)
        for params in (
            {"denoise": certain, **buckets, "target_max_length": 900},
            {"denoise": {**certain, "blank_id": 4}, **packed},
            {"denoise": {**certain, "drop_tok_prob": 1}, **packed},
            {"denoise": {**certain, "task_ids": [1]}, **packed},
            {"denoise": {**certain, "noise_sent_prob": 0}, **packed},
            {"mass_layer": {"vocab_size": 76, "mask_ratio": 0.0}, **masked},
            {"mass_layer": {"vocab_size": 76, "mask_minlen": 999}, **masked},
            {"mass_layer": {"vocab_size": 76}, "do_eval": True, **masked},
            {"mass_layer": {"vocab_size": 76}, "mass_task_ids": [1], **masked},
        )
    ]
    generated.append(
        sample_input(testdata, 150, bucket_adjust_every_n=130, target_max_length=900, **buckets)
    )
    for case in through_lingvo(generated):
        comparing.text_packed_input(case)


def test_mass_selects_and_replaces_at_lingvos_rates(through_lingvo):
    ids, rows = [*range(10, 29), 2], 6000
    generated = [
        {"kind": "mass", "ids": ids, "rows": rows, "params": {"vocab_size": 200, **params}}
        for params in (
            {},
            {"span_len": 3, "mask_ratio": 0.35, "random_start_prob": 0.2},
            {"span_len": 1, "mask_ratio": 0.7, "mask_id": 5, "first_unreserved_id": 100},
            {"mask_target": False, "keep_prob": 0.25, "rand_prob": 0.25, "mask_prob": 0.5},
        )
    ]

    def rates(source, target, weights, mass):
        replaced = (source != ids) & (source != mass.mask_id)
        events = [source == mass.mask_id, replaced, replaced & (source >= 150), weights == 1]
        events += [target == [1, *ids[:-1]], weights * np.roll(weights, 1, axis=1)]
        return np.mean(events, axis=1)

    for case in through_lingvo(generated):
        mass = Mass(**case["params"])
        ours = [np.array(each.tolist()) for each in mass.apply(Ragged.from_rows([ids] * rows))]
        theirs = [comparing.array_of(each) for each in case["output"]]
        assert set(ours[2].sum(axis=1)) == set(theirs[2].sum(axis=1))
        np.testing.assert_allclose(rates(*ours, mass), rates(*theirs, mass), atol=0.04)


def test_denoising_and_mixing_have_lingvos_rates(through_lingvo, tmp_path):
    letters = [
        f"text:{write_lines(tmp_path / n, ['abcdefghijklmnop' + chr(9) + n])}" for n in "xyz"
    ]
    params = {
        "file_pattern": list(zip(letters, (5, 3, 2), strict=True)),
        "use_within_batch_mixing": True,
        "file_pattern_task_ids": [1, 0, 1],
        "task_to_tgt_lang_map": [6, 7],
        "denoise": {"task_ids": [1], "noise_sent_prob": 0.8, "drop_tok_prob": 0.2},
        "target_max_length": 20,
        "bucket_batch_limit": [500],
        "file_buffer_size": 8,
    }

    def rates(batches):
        ids, weights = (np.concatenate([b["src"][n] for b in batches]) for n in ("ids", "weights"))
        firsts = {
            tuple(row)
            for batch in batches
            for row in np.stack(
                [batch["tgt"][n][:, 0] for n in ("labels", "source_ids", "task_ids")], 1
            )
        }
        assert firsts == {(28, 0, 7), (29, 1, 6), (30, 2, 7)}
        sources = np.concatenate([batch["src"]["source_ids"][:, 0] for batch in batches])
        assert (ids[sources == 1, :17] == [*range(5, 21), 2]).all()
        at_each_place = [(ids == id).mean(axis=0) for id in range(21)]
        return [*np.bincount(sources) / len(ids), *weights.mean(axis=0), *np.ravel(at_each_place)]

    (case,) = through_lingvo([{"kind": "text_packed_input", "params": params, "batches": 12}])
    ours = list(comparing.make_input(params).take(12))
    np.testing.assert_allclose(rates(ours), rates(comparing.batches_of(case)), atol=0.04)


def test_the_documented_recipes_for_translation_records(lingvo_data, through_lingvo):
    recipes = comparing.documented("def nmt_input")
    paths = {"NmtInput": lingvo_data / NMT, "MlPerfInput": lingvo_data / MLPERF}
    generated = [
        {"kind": "records_input", "class": name, "path": str(path), "buckets": [[20, 50], [8, 4]]}
        for name, path in paths.items()
    ]
    for case, recipe in zip(through_lingvo(generated), ("nmt_input", "mlperf_input"), strict=True):
        ours = recipes[recipe](case["path"], *case["buckets"]).take(20)
        for own, theirs in zip(ours, comparing.batches_of(case), strict=True):
            for side, fields in theirs.items():
                real = fields["paddings"] == 0
                # Lingvo leaves the segment ids at 0, and last labels in the padding of `tgt.ids`.
                for name in fields.keys() - {"segment_ids"}:
                    expected = fields[name] * (real if name == "ids" else 1)
                    np.testing.assert_array_equal(own[side][name], expected, f"{side}.{name}")
