"""The main job as people really vary it, each beside Grain doing the same."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import recipes
from benchmarks.harness import FIRST, Job, Result, Run
from benchmarks.inputs import DOCUMENTS, PAIRS, SPM_MODEL
from benchmarks.recipes import COLUMNS

_NO_SLOWER = {FIRST: 1}
_LINES_A_FILE = 20


def _prefixed(pair: dict[str, str]) -> dict[str, str]:
    return {**pair, "src": "translate: " + pair["src"]}


def _saving_state(batches: Any) -> Iterator[Any]:
    iterator = iter(batches)
    for batch in iterator:
        iterator.get_state()
        yield batch


def _write_small_files(run: Run) -> None:
    lines = run.lines(PAIRS)
    for start in range(0, len(lines), _LINES_A_FILE):
        text = "".join(f"{line}\n" for line in lines[start : start + _LINES_A_FILE])
        (run.scratch / f"part-{start:09}.tsv").write_text(text, encoding="utf-8")


def _ours(variation: str, run: Run) -> Result:
    import pipeline

    recipes.import_ours()
    run.start()
    files = run.scratch / "part-*.tsv" if variation == "files" else run.path(PAIRS)
    pairs = pipeline.read_tsv(files, COLUMNS, quoted=False)
    pairs = pairs.map(_prefixed) if variation == "map" else pairs
    ids = pairs.tokenize(pipeline.SentencePieceTokenizer(run.path(SPM_MODEL))).shuffle()
    batches = ids.batch(1) if variation == "single" else recipes.packed_batches(run, ids)
    outputs = partial(_saving_state if variation == "state" else iter, batches)
    return run.passes(outputs, run.megabytes(PAIRS), later=False)


def _grain(variation: str, run: Run) -> Result:
    import grain
    import sentencepiece

    run.start()
    model = sentencepiece.SentencePieceProcessor(run.path(SPM_MODEL), add_eos=True)
    if variation == "files":
        texts = (path.read_bytes().decode() for path in sorted(run.scratch.glob("part-*.tsv")))
        lines = [line for text in texts for line in text.split("\n")[:-1]]
    else:
        lines = run.lines(PAIRS)
    random.Random(0).shuffle(lines)
    pairs = [dict(zip(COLUMNS, line.split("\t"), strict=True)) for line in lines]
    pairs = list(map(_prefixed, pairs)) if variation == "map" else pairs
    # Grain is quickest when the library has made all the ids at once, on every core.
    sides = [model.encode_as_numpy([pair[name] for pair in pairs]) for name in COLUMNS]
    ids = [dict(zip(COLUMNS, pair, strict=True)) for pair in zip(*sides, strict=True)]
    if variation == "single":
        batches = recipes.grain_stream(grain.MapDataset.source(ids)).batch(1)
    else:
        fitting = [pair for pair in ids if max(map(len, pair.values())) <= run.length]
        batches = recipes.grain_packed_batches(run, grain.MapDataset.source(fitting))
    outputs = partial(_saving_state if variation == "state" else iter, batches)
    return run.passes(outputs, run.megabytes(PAIRS), later=False)


def _pair_job(name: str, title: str, ours: Callable[[Run], Result] | None = None) -> Job:
    job = Job(f"vary-{name}", title, "MB/s", [PAIRS, SPM_MODEL])
    job.ours(ours or partial(_ours, name))
    job.peer("Grain", "others", _NO_SLOWER)(partial(_grain, name))
    return job


def _command(run: Run) -> Result:
    options = ["--tokenizer", run.path(SPM_MODEL), "--length", str(run.length), "--shuffle"]
    options += ["--batch-size", str(run.batch_size), "--overlong", "drop"]
    command = [sys.executable, "-m", "pipeline", "pack", run.path(PAIRS), *options]
    run.start()
    result = run.passes(
        lambda: [subprocess.check_output(command)], run.megabytes(PAIRS), later=False
    )
    result.note = "ours includes starting Python and importing; Grain's does not"
    return result


_pair_job("map", "Packed batches, with a map on every example")
_pair_job("state", "Packed batches, saving the state at every step")
_pair_job("single", "Batches of one example")
_pair_job("files", f"Packed batches from files of {_LINES_A_FILE} lines").prepare(
    _write_small_files
)
_pair_job("command", "The command `pipeline pack`", _command)


def _our_documents(length: int, run: Run) -> Result:
    import pipeline

    recipes.import_ours()
    run.start()
    tokenizer = pipeline.SentencePieceTokenizer(run.path(SPM_MODEL))
    ids = pipeline.read_jsonl(run.path(DOCUMENTS), ["text"]).tokenize(tokenizer).shuffle()
    batches = ids.pack({"text": length}, overlong="truncate").batch(4)
    tokens = partial(recipes.batch_tokens, columns=["text"])
    return run.passes(lambda: batches, run.megabytes(DOCUMENTS), tokens, later=False)


def _grain_documents(length: int, run: Run) -> Result:
    import grain
    import sentencepiece

    run.start()
    model = sentencepiece.SentencePieceProcessor(run.path(SPM_MODEL), add_eos=True)
    lines = run.lines(DOCUMENTS)
    random.Random(0).shuffle(lines)
    ids = grain.MapDataset.source(lines).map(
        lambda line: {"text": np.array(model.encode(json.loads(line)["text"])[:length], np.int32)}
    )
    # Long documents spend their time in the tokenizer, where Grain's threads do help.
    stream = ids.to_iter_dataset(grain.ReadOptions(num_threads=os.cpu_count()))
    batches = grain.experimental.FirstFitPackIterDataset(
        stream, length_struct={"text": length}, num_packing_bins=128
    ).batch(4)
    tokens = partial(recipes.batch_tokens, columns=["text"])
    return run.passes(lambda: batches, run.megabytes(DOCUMENTS), tokens, later=False)


for _length in (8192, 131_072):
    _job = Job(
        f"documents-{_length}",
        f"Documents to packed rows of {_length:,}",
        "MB/s",
        [DOCUMENTS, SPM_MODEL],
    )
    _job.ours(partial(_our_documents, _length))
    _job.peer("Grain", "others", _NO_SLOWER)(partial(_grain_documents, _length))
