"""The adapters, what a training loop pays for its data, and one rank among many.

All but the last job need `torch` or `tensorflow` beside `pipeline`.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from benchmarks import recipes
from benchmarks.harness import Job, Result, Run, Sequences, from_padded
from benchmarks.inputs import DOCUMENTS, PAIRS, SPM_MODEL
from benchmarks.jobs.batches import _bounds, bucket, bucket_with_tf_data
from benchmarks.recipes import COLUMNS

to_torch = Job("to-torch", "Text to padded batches in a DataLoader", "MB/s", [PAIRS, SPM_MODEL])
to_tensorflow = Job("to-tensorflow", "Text to buckets in tf.data", "MB/s", [PAIRS, SPM_MODEL])
loop = Job(
    "training-loop",
    "A loop of 20 ms steps, beside the same loop with no data",
    "% of its time",
    [PAIRS, SPM_MODEL],
    lower_is_better=True,
)
many_ranks = Job(
    "many-ranks",
    "The whole job's rate that one rank can keep up with",
    "M tokens/s",
    [DOCUMENTS, SPM_MODEL],
)

# The steps span two of shuffle's windows, lest they live off what was read before the first.
_STEP_SECONDS, _STEPS, _STEPS_ALONE = 0.02, 256, 32
_PAIRS_IN_A_STEP = 512  # About as many as 64 packed rows hold.


def _padded(run: Run, size: int) -> Any:
    return recipes.shuffled_ids(run, run.path(PAIRS)).batch(size)


def _adapter(
    run: Run, size: int, workers: int = 0, threads: int | None = None, endless: bool = False
) -> Any:
    from torch.utils.data import DataLoader

    examples = recipes.shuffled_ids(run, run.path(PAIRS))
    batches = (examples.repeat() if endless else examples).batch(size).prefetch(threads=threads)
    return DataLoader(batches.to_torch(), None, num_workers=workers, persistent_workers=workers > 0)


def _ordinary_loader(run: Run, size: int) -> Any:
    """A worker a core, each encoding and padding a batch of lines at a time."""
    import sentencepiece
    import torch

    model = sentencepiece.SentencePieceProcessor(run.path(SPM_MODEL), add_eos=True, num_threads=1)

    def collate(lines: list[str]) -> dict[str, Any]:
        batch = {}
        sides = zip(*(line.split("\t") for line in lines), strict=True)
        for name, texts in zip(COLUMNS, sides, strict=True):
            rows = model.encode(list(texts))
            ids = np.full((len(rows), max(map(len, rows))), -1, np.int32)
            for padded, row in zip(ids, rows, strict=True):
                padded[: len(row)] = row
            batch[name] = torch.from_numpy(ids)
        return batch

    return torch.utils.data.DataLoader(
        run.lines(PAIRS),
        size,
        shuffle=True,
        num_workers=os.cpu_count(),
        collate_fn=collate,
        persistent_workers=True,
    )


def _tokens(batch: dict[str, Any]) -> list[Sequences]:
    arrays = {name: np.asarray(value) for name, value in batch.items()}
    if "src_segment_ids" in arrays:
        return recipes.batch_tokens(arrays)
    return [from_padded(arrays[name], (arrays[name] >= 0).sum(axis=1)) for name in COLUMNS]


def _import_all() -> None:
    recipes.import_ours()
    import pipeline.training.pytorch  # noqa: F401


def _throughput(run: Run, make: Callable[[Run, int], Any]) -> Result:
    _import_all()
    run.start()
    batches = make(run, run.batch_size)
    return run.passes(lambda: batches, run.megabytes(PAIRS), _tokens)


to_torch.ours(partial(_throughput, make=_adapter))
for _name, _make in {
    "the plain iterator": _padded,
    "the adapter, a worker a core": partial(_adapter, workers=os.cpu_count()),
    "DataLoader and sentencepiece": _ordinary_loader,
}.items():
    to_torch.peer(_name)(partial(_throughput, make=_make))


@to_tensorflow.ours
def through_tf_data(run: Run) -> Result:
    recipes.import_ours()
    import pipeline.training.tensorflow  # noqa: F401

    run.start()
    examples = recipes.shuffled_ids(run, run.path(PAIRS))
    batches = examples.bucket(_bounds(run), run.batch_size, overlong="drop").to_tensorflow()
    return run.passes(batches.as_numpy_iterator, run.megabytes(PAIRS), recipes.batch_tokens)


to_tensorflow.peer("the plain iterator")(partial(bucket, PAIRS))
to_tensorflow.peer("tf.data", "tensorflow")(partial(bucket_with_tf_data, PAIRS))


def _python(times: int) -> None:
    for _ in range(times):
        sum(range(100))


def _operators(times: int) -> None:
    """As an eager framework launches kernels, letting go of the GIL for each."""
    import torch

    x = torch.zeros(16)
    for _ in range(times):
        x.add_(1)


def _device(times: int) -> None:
    time.sleep(times * 1e-5)


def _seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _cost_of_data(run: Run, make: Callable[[Run, int], Iterable[Any]]) -> Result:
    """For each kind of step: the time spent in `next`, and all the time that the data adds."""
    _import_all()
    figures = {}
    kinds = {"holds the GIL": _python, "many operators": _operators, "frees the GIL": _device}
    for kind, work in kinds.items():
        probe = min(_seconds(partial(work, 1000)) for _ in range(5))
        step = partial(work, round(1000 * _STEP_SECONDS / probe))
        unloaded = [_seconds(step) for _ in range(_STEPS_ALONE)]
        batches = chain.from_iterable(repeat(make(run, _PAIRS_IN_A_STEP)))
        next(batches)
        waiting = stepping = 0.0
        for _ in range(_STEPS):
            waiting += _seconds(batches.__next__)
            stepping += _seconds(step)
        del batches
        unloaded += [_seconds(step) for _ in range(_STEPS_ALONE)]
        # The median, since the steps just after a loader's end share the cores with its clean-up.
        alone = _STEPS * float(np.median(unloaded))
        figures[f"{kind}: waiting"] = 100 * waiting / alone
        figures[f"{kind}: loop with data"] = 100 * (waiting + stepping) / alone
    return Result(figures)


_endless = partial(_adapter, endless=True)
loop.ours(partial(_cost_of_data, make=_endless))
for _name, _make in {
    "the adapter, restarted for each pass": _adapter,
    "the adapter, no threads": partial(_endless, threads=0),
    "the adapter, one worker": partial(_endless, workers=1),
    "DataLoader and sentencepiece": _ordinary_loader,
}.items():
    loop.peer(_name)(partial(_cost_of_data, make=_make))


@many_ranks.ours
def one_rank_of_many(run: Run) -> Result:
    """A mixture of two snapshots, in batches of 8 rows of 4,096 tokens."""
    import pipeline

    recipes.import_ours()
    tokenizer = pipeline.SentencePieceTokenizer(run.path(SPM_MODEL))
    ids = pipeline.read_jsonl(run.path(DOCUMENTS), columns=["text"]).tokenize(tokenizer)
    folder = run.scratch / f"snapshot-{os.getpid()}"
    stored = ids.snapshot(folder)
    seconds = _seconds(partial(stored.build, progress=False))
    tokens = sum(int(block["text"].lengths.sum()) for block in stored.blocks())
    figures = {"building the snapshot": tokens / seconds / 1e6}

    sources = [stored.shuffle(seed=seed).repeat() for seed in range(2)]
    rows = pipeline.mix(sources, [3, 1], by="tokens").pack({"text": 4096}, overlong="split")
    for ranks in (1, 8, 64):
        batches = rows.batch(8).shard(ranks, 0).map(pipeline.with_decoder_inputs)
        seconds = _seconds(partial(deque, islice(batches, 8192 // ranks), 0))
        figures[f"1 of {ranks} ranks"] = 8192 * 8 * 4096 / seconds / 1e6
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    text = run.megabytes(DOCUMENTS) * 1e6
    note = f"{text / tokens:.2f} bytes of text and {size / tokens:.2f} of snapshot a token"
    return Result(figures, note)
