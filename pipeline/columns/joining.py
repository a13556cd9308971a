"""Joining columns, without copying their values where that can wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.exact import exactly_joined
from pipeline.columns.scattered import Scattered, is_deferred
from pipeline.columns.values import (
    Column,
    LazyColumn,
    check_shapes,
    collected,
    kind_of,
    object_column,
    scattered,
    spec_of,
)
from pipeline.errors import DataError


def interleaved(columns: Sequence[Any]) -> Any:
    """Row 0 of each column, then row 1 of each, and so on. Sequences must share their values."""
    first = columns[0]
    if len(columns) == 1:
        return first
    if isinstance(first, np.ndarray):
        return np.stack(columns, axis=1).reshape(-1)
    lengths = interleaved([column.lengths for column in columns])
    if isinstance(first, Scattered):
        addresses = interleaved([column.addresses for column in columns])
        return Scattered(first.stores, addresses, lengths, first.kind)
    return first.from_spans(first.buffer, interleaved([c.starts for c in columns]), lengths)


def holder_of(column: LazyColumn) -> object:
    """Equal for two columns only if they may be `interleaved`."""
    if isinstance(column, np.ndarray) or is_deferred(column):
        return object()
    return type(column), id(column.buffer if isinstance(column, Ragged) else column.stores)


def join_columns(name: str, parts: Sequence[LazyColumn]) -> LazyColumn:
    """The rows of all the parts, none of which is empty.

    Values that are not in memory stay where they are, and so do sequences of one dtype.
    """
    if any(map(is_deferred, parts)):
        if (dtype := _dtype_without_reading(parts)) is not None:
            return Scattered.concatenate([scattered(part).astype(dtype) for part in parts])
    elif _are_like_sequences(parts) and (
        isinstance(parts[0], Scattered) or len(set(map(holder_of, parts))) > 1
    ):
        return Scattered.concatenate(list(map(scattered, parts)))
    return _joined_now(name, [collected(part) for part in parts])


def _are_like_sequences(parts: Sequence[Any]) -> bool:
    if any(kind_of(part) != "sequence" or part.dtype.hasobject for part in parts):
        return False
    return len({(part.dtype, part.trailing) for part in parts}) == 1


def _dtype_without_reading(parts: Sequence[LazyColumn]) -> np.dtype | None:
    """The dtype of the joined column. None if it depends on the values, or the parts differ."""
    shapes = {(kind_of(p), p.shape[1:] if isinstance(p, np.ndarray) else p.trailing) for p in parts}
    dtypes = {part.dtype for part in parts}
    if len(shapes) > 1:
        return None
    if len(dtypes) == 1:
        return dtypes.pop()
    # A part without values has no say in the dtype, and uint64 beside int64 must not become float.
    has_empty = any(not (isinstance(part, np.ndarray) or part.lengths.any()) for part in parts)
    if has_empty or any(dtype.kind not in "biuf" or dtype == np.uint64 for dtype in dtypes):
        return None
    return np.result_type(*dtypes)


def _joined_now(name: str, parts: Sequence[Column]) -> Column:
    kinds = set(map(kind_of, parts))
    if len(kinds) > 1:
        if "object" not in kinds:
            raise DataError(f"column {name!r} holds both {' and '.join(sorted(kinds))} values")
        parts = [
            object_column(part.tolist()) if kind_of(part) != "object" else part for part in parts
        ]
    ragged = [part for part in parts if isinstance(part, Ragged)]
    if ragged:
        check_shapes(name, [spec_of(part).shape for part in ragged if len(part.buffer)])
        return type(ragged[0]).concatenate(ragged)
    check_shapes(name, [spec_of(part).shape for part in parts])
    return exactly_joined([np.asarray(part) for part in parts])
