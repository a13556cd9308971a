"""Packing sequences that are already tokenized: how quickly, and how densely."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import recipes
from benchmarks.harness import FIRST, LATER, Input, Job, Result, Run, Sequences, from_lists
from benchmarks.inputs import DOCUMENTS, PAIRS, SPM_MODEL
from benchmarks.recipes import COLUMNS

_FILL = "fill"


def _save_ids(run: Run, texts: dict[str, list[str]], length: int) -> None:
    """Tokenizes the columns, and keeps the examples that fit a row."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(run.path(SPM_MODEL), add_eos=True)
    examples = zip(*map(model.encode, texts.values()), strict=True)
    fitting = [example for example in examples if max(map(len, example)) <= length]
    for name, rows in zip(texts, zip(*fitting, strict=True), strict=True):
        values, lengths = from_lists(rows)
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        np.savez(run.scratch / name, values=values.astype(np.int32), offsets=offsets)


def _load_ids(run: Run, name: str) -> tuple[np.ndarray, np.ndarray]:
    saved = np.load(run.scratch / f"{name}.npz")
    return saved["values"], saved["offsets"]


def _pair_texts(run: Run) -> dict[str, list[str]]:
    pairs = [line.split("\t") for line in run.lines(PAIRS)]
    return {name: [pair[index] for pair in pairs] for index, name in enumerate(COLUMNS)}


def _fill(batches: Iterable[dict[str, np.ndarray]], names: Iterable[str]) -> Result:
    """The share of the fuller column that is not padding."""
    ids = [[batch[f"{name}_segment_ids"] > 0 for name in names] for batch in batches]
    return Result({_FILL: 100 * np.concatenate(ids, axis=1).mean(axis=(1, 2)).max()})


# Pairs, beside Grain and Lingvo.

pairs = Job("pack-pairs", "Packing tokenized pairs", "pairs/s", [PAIRS, SPM_MODEL])
pairs_fill = Job(
    "fill-pairs", "Fill of the fuller column", "%", [PAIRS, SPM_MODEL], goal=99.9, timed=False
)


@pairs.prepare
@pairs_fill.prepare
def tokenize_pairs(run: Run) -> None:
    _save_ids(run, _pair_texts(run), run.length)


def _our_pairs(run: Run) -> tuple[Any, int]:
    from pipeline import Ragged, from_arrays

    recipes.import_ours()
    columns = {name: Ragged(*_load_ids(run, name)) for name in COLUMNS}
    run.start()
    return recipes.packed_batches(run, from_arrays(columns)), len(columns["src"])


def _grain_pairs(run: Run) -> tuple[Any, int]:
    import grain

    columns = [
        np.split(ids, ends[1:-1]) for ids, ends in (_load_ids(run, name) for name in COLUMNS)
    ]
    examples = [{"src": src, "tgt": tgt} for src, tgt in zip(*columns, strict=True)]
    run.start()
    return recipes.grain_packed_batches(run, grain.MapDataset.source(examples)), len(examples)


def _time_pairs(build: Callable[[Run], tuple[Any, int]], run: Run) -> Result:
    batches, count = build(run)
    return run.passes(lambda: batches, count, recipes.batch_tokens)


def _fill_pairs(build: Callable[[Run], tuple[Any, int]], run: Run) -> Result:
    batches = list(build(run)[0])
    run.check(lambda: map(recipes.batch_tokens, batches))
    return _fill(batches, COLUMNS)


pairs.ours(partial(_time_pairs, _our_pairs))
pairs.peer("Grain", "others", {FIRST: 100, LATER: 100})(partial(_time_pairs, _grain_pairs))
pairs_fill.ours(partial(_fill_pairs, _our_pairs))
pairs_fill.peer("Grain", "others", {_FILL: 1})(partial(_fill_pairs, _grain_pairs))


@pairs_fill.peer("Lingvo", "lingvo")
def fill_with_lingvo(run: Run) -> Result:
    from lingvo.core import ops

    src, tgt = (np.diff(_load_ids(run, name)[1]) for name in COLUMNS)
    # Lingvo is told how many pairs to offer a batch, and drops the rows that overflow it.
    factor = max(1, 0.96 * run.length / max(src.mean(), tgt.mean()))
    step = int(run.batch_size * factor)
    batches = []
    for first in range(0, len(src), step):
        lengths = src[first : first + step], tgt[first : first + step]
        plan = ops.pack_sequences(*lengths, run.batch_size, run.length, run.length, seed=1)
        batches.append({"src_segment_ids": plan[0].numpy(), "tgt_segment_ids": plan[3].numpy()})
    kept = sum(batch["src_segment_ids"].max(axis=1).sum() for batch in batches)
    result = _fill(batches, COLUMNS)
    result.note = f"Lingvo drops {1 - kept / len(src):.1%} at a packing factor of {factor:.1f}"
    return result


# One column, beside TRL.


def _our_column(run: Run, length: int) -> tuple[Any, int]:
    from pipeline import Ragged, from_arrays

    recipes.import_ours()
    ids = Ragged(*_load_ids(run, "ids"))
    run.start()
    return from_arrays({"ids": ids}).pack({"ids": length}).batch(run.batch_size), len(ids)


def _trl_column(run: Run, length: int) -> tuple[Callable[[], Any], int]:
    import datasets
    import pyarrow
    from trl.data_utils import pack_dataset

    datasets.disable_progress_bars()
    values, offsets = _load_ids(run, "ids")
    table = pyarrow.table({"ids": pyarrow.ListArray.from_arrays(offsets, values)})
    dataset = datasets.Dataset(table)
    run.start()
    return partial(pack_dataset, dataset, length, strategy="bfd"), len(dataset)


def _trl_tokens(packed: Any) -> list[Sequences]:
    columns = (packed.data[name].combine_chunks().flatten() for name in ("ids", "seq_lengths"))
    return [Sequences(*(column.to_numpy() for column in columns))]


def _add_column_jobs(
    name: str, file: Input, texts: Callable[[Run], list[str]], length: int, target: float | None
) -> None:
    what = f"tokenized {name} in rows of {length:,}"
    speed = Job(f"pack-{name}", f"Packing {what}", f"{name}/s", [file, SPM_MODEL])
    fill = Job(f"fill-{name}", f"Fill of {what}", "%", [file, SPM_MODEL], timed=False)

    @speed.prepare
    @fill.prepare
    def tokenize(run: Run) -> None:
        _save_ids(run, {"ids": texts(run)}, length)

    @speed.ours
    def our_speed(run: Run) -> Result:
        batches, count = _our_column(run, length)
        return run.passes(lambda: batches, count, partial(recipes.batch_tokens, columns=["ids"]))

    @speed.peer("TRL", "others", {FIRST: target, LATER: target} if target else None)
    def trl_speed(run: Run) -> Result:
        pack, count = _trl_column(run, length)
        return run.passes(lambda: [pack()], count, _trl_tokens)

    @fill.ours
    def our_fill(run: Run) -> Result:
        return _fill(_our_column(run, length)[0], ["ids"])

    @fill.peer("TRL", "others")
    def trl_fill(run: Run) -> Result:
        packed = _trl_column(run, length)[0]()
        return Result({_FILL: 100 * len(_trl_tokens(packed)[0].values) / (len(packed) * length)})


def _document_texts(run: Run) -> list[str]:
    return [json.loads(line)["text"] for line in run.lines(DOCUMENTS)]


_add_column_jobs("sentences", PAIRS, lambda run: _pair_texts(run)["tgt"], 512, target=20)
_add_column_jobs("documents", DOCUMENTS, _document_texts, 8192, target=None)
