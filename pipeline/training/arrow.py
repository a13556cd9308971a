"""The adapter for Hugging Face's `datasets`, which is what TRL's trainers take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any
from uuid import uuid4

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.conversion import as_column
from pipeline.columns.layout.losses import IDS, IGNORED, LABELS, LOSS_WEIGHTS
from pipeline.columns.values import Column, as_sequences
from pipeline.errors import DataError
from pipeline.training.converters import on_or_off

try:
    import datasets
    import pyarrow as pa
except ImportError as error:
    raise ImportError("to_huggingface needs datasets: install the `huggingface` extra") from error


def to_huggingface(blocks: Iterable[Mapping[str, Column]]) -> Any:
    parts = [_renamed(block) for block in blocks]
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
        if "input_ids" in columns:
            raise ValueError("to_huggingface: there is both 'ids' and 'input_ids'; select() one")
        columns["input_ids"] = columns.pop(IDS)
    if LOSS_WEIGHTS in columns and "input_ids" in columns:
        for name in (LOSS_WEIGHTS, LABELS if LABELS in columns else "input_ids"):
            column = columns[name]
            if isinstance(column, np.ndarray) and column.dtype == object:
                if any(value is None for value in column):
                    raise DataError(
                        f"to_huggingface: {name!r} is null or missing in some examples, so they"
                        " can have no labels; leave them out with filter()"
                    )
                columns[name] = as_column(name, column.tolist())
        weights = as_sequences(columns.pop(LOSS_WEIGHTS))
        targets = as_sequences(columns.get(LABELS, columns["input_ids"]))
        if not np.array_equal(weights.lengths, targets.lengths):
            raise DataError("to_huggingface: 'loss_weights' must have one weight for each token")
        learned = on_or_off(weights.values, "Hugging Face")
        labels = np.where(learned, targets.values.astype(np.int32), np.int32(IGNORED))
        columns[LABELS] = Ragged(labels, targets.offsets)
    return columns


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
