"""What users give to be written, as blocks of the values that features can hold."""

from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.conversion import as_column, detached
from pipeline.columns.exact import exact_array
from pipeline.columns.values import Column, bytes_per_row, kind_of, object_column
from pipeline.dataset import Dataset
from pipeline.engine.block import BLOCK_BYTES
from pipeline.errors import DataError
from pipeline.records.proto.features import LIST_NAMES, list_for

ValueBlock = tuple[dict[str, "Values"], int]  # With its number of rows.

_MAX_BLOCK_ROWS = 8192


class Values:
    """A column as protobuf sees it: rows of steps, each of which is values in some `shape`."""

    def __init__(self, name: str, column: Column) -> None:
        self.is_sequence = isinstance(column, Ragged) and not isinstance(column, Bytes)
        self.steps, self.shape = np.ones(len(column), np.int64), ()
        self.flat: Any = column
        if isinstance(column, Ragged) and self.is_sequence:
            self.steps, self.flat = column.lengths, column.values
        if isinstance(self.flat, np.ndarray):
            self.shape, self.flat = self.flat.shape[1:], self.flat.ravel()
            if self.flat.dtype.kind in "OUS":
                self.flat = _strings(name, self.flat.tolist())
            elif self.flat.dtype.kind not in "biuf":
                raise DataError(f"column {name!r} holds {self.flat.dtype}, which no feature can")
        if isinstance(self.flat, Bytes):
            self.dtype = "str" if isinstance(self.flat, Text) else "bytes"
        else:
            self.dtype = "float32" if self.flat.dtype.kind == "f" else self.flat.dtype.name
            self.flat = _stored(name, self.flat)


def _strings(name: str, values: list[Any]) -> Bytes:
    types = set(map(type, values))
    if types == {int}:  # NumPy leaves them as objects only when they are too large.
        raise DataError(f"column {name!r} holds a value that does not fit in int64")
    if others := {each.__name__ for each in types if not issubclass(each, str | bytes)}:
        raise DataError(
            f"column {name!r} holds {min(others)} objects; a feature must be numbers or strings,"
            " or an even array of either"
        )
    return (Text if all(issubclass(each, str) for each in types) else Bytes).from_rows(values)


def _stored(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            stored = values.astype("<f4", copy=False)
        if stored is not values and (np.isinf(stored) > np.isinf(values)).any():
            raise DataError(f"column {name!r} holds a value that does not fit in float32")
        return stored
    if values.dtype == np.uint64 and int(values.max(initial=0)) >> 63:
        raise DataError(f"column {name!r} holds a value that does not fit in int64")
    return values


def value_blocks(data: Any) -> Iterator[ValueBlock]:
    blocks: Iterator[tuple[dict[str, Column], int]]
    if isinstance(data, Dataset):
        blocks = ((block, max(map(len, block.values()))) for block in data.blocks())
    else:
        blocks = _column_blocks(iter(data))
    for block, rows in blocks:
        yield {name: Values(name, _plain(name, column)) for name, column in block.items()}, rows


def check_kinds(columns: Mapping[str, Values], kinds: dict[str, int]) -> None:
    """Refuses a column that would be stored in one kind of list here and in another there."""
    for name, values in columns.items():
        kind = list_for(values.dtype)
        if len(values.flat) and kinds.setdefault(name, kind) != kind:
            both = " and ".join(sorted([LIST_NAMES[kind], LIST_NAMES[kinds[name]]]))
            raise DataError(f"column {name!r} holds both {both} values; convert it to one")


def _column_blocks(examples: Iterator[Any]) -> Iterator[tuple[dict[str, Column], int]]:
    size = 1
    while rows := list(map(_copied, islice(examples, size))):
        held = 1
        for names, group in groupby(rows, lambda row: row.keys()):
            alike = list(group)
            if not all(isinstance(name, str) for name in names):
                raise TypeError(f"the names of features must be strings, not {list(names)}")
            columns = {name: as_column(name, [row[name] for row in alike]) for name in names}
            for column in columns.values():
                held += int(np.broadcast_to(bytes_per_row(column), len(alike)).sum())
            yield columns, len(alike)
        size = max(1, min(16 * size, _MAX_BLOCK_ROWS, BLOCK_BYTES * len(rows) // held))


def _copied(example: Any) -> dict[str, Any]:
    """A generator may fill the same dict, lists and arrays again for its next example."""
    if not isinstance(example, Mapping):
        raise TypeError("each example must be a dict; to write bytes, pass raw=True")
    return detached(dict(example))


def _plain(name: str, column: Column) -> Column:
    """Python objects, such as lists of strings, as sequences. None is an empty one."""
    if kind_of(column) != "object" or not isinstance(column, np.ndarray) or column.ndim > 1:
        return column
    if all(isinstance(value, str | bytes) for value in column):
        return column
    rows = [np.array(() if value is None else value, object, ndmin=1) for value in column]
    if len(shapes := {row.shape[1:] for row in rows if len(row)}) > 1:
        raise DataError(f"column {name!r} has steps of several shapes: {sorted(shapes)}")
    nested = Ragged.from_rows(rows)
    flat = nested.values.ravel().tolist()
    numeric = all(isinstance(value, int | float | np.number | np.bool_) for value in flat)
    values = exact_array(flat) if numeric else object_column(flat)
    return Ragged(values.reshape(nested.values.shape), nested.offsets)
