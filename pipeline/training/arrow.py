"""The adapter for Hugging Face's `datasets`, which is what TRL's trainers take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any
from uuid import uuid4

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.conversion import as_column
from pipeline.columns.layout.losses import (
    ATTENTION_MASK,
    IDS,
    IGNORED,
    LABELS,
    LOSS_MASKS,
    LOSS_WEIGHTS,
)
from pipeline.columns.values import Column, as_sequences
from pipeline.errors import DataError
from pipeline.training.converters import on_or_off

try:
    import datasets
    import pyarrow as pa
except ImportError as error:
    raise ImportError("to_huggingface needs datasets: install the `huggingface` extra") from error

_INPUT_IDS = "input_ids"


def to_huggingface(blocks: Iterable[Mapping[str, Column]]) -> Any:
    parts = [_renamed(block) for block in blocks]
    if masks := _masks_among(parts):
        parts = [_with_labels(part, masks) for part in parts]
    sizes = [len(next(iter(part.values()), ())) for part in parts]
    columns = {}
    for name in dict.fromkeys(chain.from_iterable(parts)):
        # A key that comes late in a file is null in the blocks that lack it.
        pairs = zip(parts, sizes, strict=True)
        own = [part[name] if name in part else np.full(size, None) for part, size in pairs]
        columns[name] = _joined(name, own)
    table = pa.table(columns)
    # Without a fingerprint, `datasets` would pickle the whole table to make one.
    return datasets.Dataset(table, fingerprint=uuid4().hex[:16])


def _renamed(block: Mapping[str, Column]) -> dict[str, Column]:
    columns = dict(block)
    if IDS in columns:
        if _INPUT_IDS in columns:
            raise ValueError("to_huggingface: there is both 'ids' and 'input_ids'; select() one")
        columns[_INPUT_IDS] = columns.pop(IDS)
    return columns


def _masks_among(parts: list[dict[str, Column]]) -> list[str]:
    """The columns that must become labels, since TRL would learn every token in spite of them."""
    names = set(chain.from_iterable(parts))
    masks = [name for name in LOSS_MASKS if name in names]
    # Beside labels, the attention mask may belong to the inputs of an encoder.
    padded = (part[ATTENTION_MASK] for part in parts if ATTENTION_MASK in part)
    if LABELS not in names and not all(_per_token(ATTENTION_MASK, m).values.all() for m in padded):
        masks.append(ATTENTION_MASK)
    return masks if _INPUT_IDS in names else []


def _with_labels(columns: dict[str, Column], masks: list[str]) -> dict[str, Column]:
    ids = _per_token(_INPUT_IDS, columns[_INPUT_IDS])
    given = {name: _per_token(name, columns.get(name)) for name in masks}
    targets = _per_token(LABELS, columns[LABELS]) if LABELS in columns else ids
    for name, column in {LABELS: targets, **given}.items():
        if not np.array_equal(column.lengths, ids.lengths):
            raise _not_per_token(name)
    learned = np.logical_and.reduce([on_or_off(m.values, "Hugging Face") for m in given.values()])
    labels = np.where(learned, targets.values.astype(np.int32), np.int32(IGNORED))
    kept = {name: column for name, column in columns.items() if name != LOSS_WEIGHTS}
    return {**kept, LABELS: Ragged(labels, ids.offsets)}


def _per_token(name: str, column: Column | None) -> Ragged:
    if column is None or (isinstance(column, np.ndarray) and column.dtype == object):
        if column is None or any(value is None for value in column):
            raise DataError(
                f"to_huggingface: {name!r} is null or missing in some examples, so they"
                " can have no labels; leave them out with filter()"
            )
        column = as_column(name, column.tolist())
    if isinstance(column, Bytes) or (isinstance(column, np.ndarray) and column.ndim < 2):
        raise _not_per_token(name)
    return as_sequences(column)


def _not_per_token(name: str) -> DataError:
    return DataError(
        f"to_huggingface: {name!r} must have one number for each token. If it means something"
        " else, rename() it"
    )


def _joined(name: str, columns: list[Column]) -> Any:
    try:
        if any(isinstance(each, np.ndarray) and each.dtype.hasobject for each in columns):
            return pa.array(list(chain.from_iterable(columns)))  # One type must fit them all.
        tables = [pa.table({name: _array(column)}) for column in columns]
        return pa.concat_tables(tables, promote_options="permissive")[name]
    except pa.ArrowException as error:
        raise DataError(
            f"to_huggingface: no Arrow type holds column {name!r} ({error}); leave it out with"
            " select(), or map() it to JSON text"
        ) from error


def _array(column: Column) -> Any:
    if isinstance(column, Bytes):
        return pa.array(column.tolist(), pa.string() if isinstance(column, Text) else pa.binary())
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return pa.array(column)
    rows = as_sequences(column)
    return pa.ListArray.from_arrays(pa.array(rows.offsets, pa.int32()), _array(rows.values))
