"""Joining columns, without copying their values where that can wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.exact import exactly_joined
from pipeline.columns.scattered import Scattered
from pipeline.columns.values import (
    Column,
    LazyColumn,
    check_shapes,
    kind_of,
    object_column,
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
        return Scattered(first.stores, interleaved([c.addresses for c in columns]), lengths)
    return first.from_spans(first.buffer, interleaved([c.starts for c in columns]), lengths)


def holder_of(column: LazyColumn) -> object:
    """Equal for two columns only if they may be `interleaved`."""
    if isinstance(column, np.ndarray):
        return object()
    return type(column), id(column.buffer if isinstance(column, Ragged) else column.stores)


def collected(column: LazyColumn) -> Column:
    if isinstance(column, Scattered):
        return Ragged.from_spans(*column.collect(), column.lengths)
    return column


def join_columns(name: str, parts: Sequence[LazyColumn]) -> LazyColumn:
    """The rows of all the parts, none of which is empty. Like sequences stay where they lie."""
    spans = [p for p in parts if not isinstance(p, np.ndarray | Bytes) and not p.dtype.hasobject]
    alike = len(spans) == len(parts) and len({(p.dtype, p.trailing) for p in spans}) == 1
    if alike and (isinstance(parts[0], Scattered) or len(set(map(holder_of, parts))) > 1):
        return Scattered.concatenate([p.scattered() if isinstance(p, Ragged) else p for p in spans])
    return _joined_now(name, [collected(part) for part in parts])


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
