"""Snapshots of token ids: writing, reading and size beside tf.data, and scaling with threads."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness import Job, Result, Run, Sequences, from_lists
from benchmarks.inputs import PAIRS, SPM_MODEL
from benchmarks.recipes import COLUMNS

_WRITE, _READ, _SIZE = "write", "read", "size"
_ROUNDS = 3  # A pass takes milliseconds, so each process gives the median of a few.
_EXAMPLES_AN_ELEMENT = 1024
_THREADS = (0, 1, 2, 4, 8)

_INPUTS = [PAIRS, SPM_MODEL]
speed = Job("snapshot", "Snapshot of tokenized pairs", "ms", _INPUTS, lower_is_better=True)
tenfold = Job("snapshot-tenfold", "Snapshot of ten times as many", "ms", _INPUTS, True)
size = Job("snapshot-size", "Size of that snapshot", "MB", _INPUTS, True, timed=False)
scaling = Job("snapshot-threads", "Snapshot by number of threads", "ms", _INPUTS, True)


@speed.prepare
@size.prepare
@scaling.prepare
def tokenize(run: Run, copies: int = 1) -> None:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(run.path(SPM_MODEL), add_eos=True)
    pairs = [line.split("\t") for line in run.lines(PAIRS)]
    for index, name in enumerate(COLUMNS):
        values, lengths = from_lists(model.encode([pair[index] for pair in pairs]))
        values, lengths = np.tile(values, copies), np.tile(lengths, copies)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        np.savez(run.scratch / name, values=values.astype(np.int32), offsets=offsets)


tenfold.prepare(partial(tokenize, copies=10))


def _ids(run: Run) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    saved = {name: np.load(run.scratch / f"{name}.npz") for name in COLUMNS}
    return {name: (file["values"], file["offsets"]) for name, file in saved.items()}


def _milliseconds(outputs: Callable[[], Iterable[Any]]) -> float:
    started = last = perf_counter()
    for _ in outputs():
        last = perf_counter()  # tf.data waits for its autotuner when the loop ends.
    return 1000 * (last - started)


def _measure(
    run: Run,
    snapshot_in: Callable[[str], Callable[[], Iterable[Any]]],
    tokens: Callable[[Any], list[Sequences]],
) -> dict[str, float]:
    """Two passes over ids that are in memory: one writes, and one reads from the page cache."""
    rounds = []
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory(dir=run.scratch) as folder:
            outputs = snapshot_in(folder)
            writing, reading = _milliseconds(outputs), _milliseconds(outputs)
            files = [path for path in Path(folder).rglob("*") if path.is_file()]
            rounds.append((writing, reading, sum(path.stat().st_size for path in files) / 1e6))
            if len(rounds) == _ROUNDS:
                run.check(partial(map, tokens, outputs()))
    return dict(zip((_WRITE, _READ, _SIZE), np.median(rounds, axis=0).tolist(), strict=True))


def _ours(run: Run, threads: int | None = None) -> dict[str, float]:
    import pipeline

    ids = pipeline.from_arrays({name: pipeline.Ragged(*saved) for name, saved in _ids(run).items()})
    return _measure(
        run,
        lambda folder: ids.prefetch(threads=threads).snapshot(folder).blocks,
        lambda block: [Sequences(block[name].values, block[name].lengths) for name in COLUMNS],
    )


def _tf_data(run: Run) -> dict[str, float]:
    """Flat values and lengths, many examples an element, are the form that it stores quickest."""
    import tensorflow as tf

    ids = _ids(run)

    def elements() -> Iterable[dict[str, tuple[np.ndarray, np.ndarray]]]:
        for first in range(0, len(ids[COLUMNS[0]][1]) - 1, _EXAMPLES_AN_ELEMENT):
            element = {}
            for name, (values, offsets) in ids.items():
                own = offsets[first : first + _EXAMPLES_AN_ELEMENT + 1]
                element[name] = values[own[0] : own[-1]], np.diff(own).astype(np.int32)
            yield element

    vector = tf.TensorSpec([None], tf.int32)
    signature = dict.fromkeys(COLUMNS, (vector, vector))
    in_memory = tf.data.Dataset.from_generator(elements, output_signature=signature).cache()
    for _ in in_memory:
        pass
    return _measure(
        run,
        lambda folder: in_memory.snapshot(folder, compression="SNAPPY").__iter__,
        lambda element: [Sequences(*(t.numpy() for t in element[name])) for name in COLUMNS],
    )


def _figures(measure: Callable[[Run], dict[str, float]], names: list[str], run: Run) -> Result:
    figures = measure(run)
    return Result({name: figures[name] for name in names})


for _job in (speed, tenfold):
    _job.ours(partial(_figures, _ours, [_WRITE, _READ]))
    _job.peer("tf.data", "tensorflow", {_WRITE: 1, _READ: 3})(
        partial(_figures, _tf_data, [_WRITE, _READ])
    )
size.ours(partial(_figures, _ours, [_SIZE]))
size.peer("tf.data", "tensorflow", {_SIZE: 1 / 0.6})(partial(_figures, _tf_data, [_SIZE]))


@scaling.ours
def by_threads(run: Run) -> Result:
    figures = {threads: _ours(run, threads) for threads in _THREADS}
    return Result(
        {f"{name}, threads={n}": figures[n][name] for name in (_WRITE, _READ) for n in _THREADS}
    )
