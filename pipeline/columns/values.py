"""What kinds of column there are, and their dtypes, shapes and sizes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.scattered import Scattered
from pipeline.errors import DataError

Column = np.ndarray | Ragged
LazyColumn = Column | Scattered  # Only a table holds `Scattered` sequences; it hands out `Ragged`.
Kind = Literal["text", "bytes", "sequence", "fixed", "object"]

_OBJECT_BYTES = 256  # A nominal size: measuring Python objects costs more than it is worth.


class Spec(NamedTuple):
    """The dtype and shape of a column in one output. None is a size that varies."""

    dtype: Any  # A NumPy dtype, or `str` or `bytes`.
    shape: tuple[int | None, ...]


def kind_of(column: LazyColumn) -> Kind:
    if isinstance(column, Bytes):
        return "text" if isinstance(column, Text) else "bytes"
    if isinstance(column, Ragged | Scattered):
        return "sequence"
    return "object" if column.dtype.hasobject else "fixed"


def spec_of(column: LazyColumn) -> Spec:
    if isinstance(column, Scattered):
        return Spec(column.dtype, (None, *column.trailing))
    if isinstance(column, Bytes):
        return Spec(str if isinstance(column, Text) else bytes, ())
    if isinstance(column, Ragged):
        return Spec(element_type(column.buffer), (None, *column.trailing))
    return Spec(column.dtype, column.shape[1:])


def spec_of_batches(batches: Sequence[Any], given: Sequence[Any]) -> Any:
    """The spec of batches that a function made of ones with the specs `given`.

    Only a size that the function was given, and keeps in all these batches, counts as fixed.
    """
    if isinstance(batches[0], Mapping):
        return {name: spec_of_batches([b[name] for b in batches], given) for name in batches[0]}
    known = {pair for shape in _shapes(given) for pair in enumerate(shape)}
    arrays = [np.asarray(batch) for batch in batches]
    shape = tuple(
        size
        if {array.shape[axis : axis + 1] for array in arrays} == {(size,)}
        and (axis, None) not in known
        and ((axis, size) in known or (axis > 1 and (1, None) not in known))
        else None
        for axis, size in enumerate(arrays[0].shape)
    )
    return Spec(element_type(arrays[0]), shape)


def _shapes(specs: Iterable[Any]) -> Iterator[tuple[int | None, ...]]:
    for spec in specs:
        yield from _shapes(spec.values()) if isinstance(spec, Mapping) else [spec.shape]


def element_type(array: np.ndarray) -> Any:
    """The array's dtype, or `str` or `bytes` for an object array of those."""
    first = array.flat[0] if array.dtype.hasobject and array.size else None
    return type(first) if isinstance(first, str | bytes) else array.dtype


def bytes_per_value(column: Ragged | Scattered) -> np.ndarray | int:
    if isinstance(column, Ragged):
        return bytes_per_row(column.buffer)
    return column.dtype.itemsize * prod(column.trailing)


def bytes_per_row(column: Column) -> np.ndarray | int:
    if isinstance(column, Ragged):
        return column.lengths * bytes_per_value(column)
    if not column.dtype.hasobject:
        return column.itemsize * prod(column.shape[1:])
    if len(column) and isinstance(column[0], np.ndarray) and column.ndim == 1:
        return np.array([getattr(item, "nbytes", _OBJECT_BYTES) for item in column], np.int64)
    return _OBJECT_BYTES


def object_column(values: Iterable[Any]) -> np.ndarray:
    """A vector of the values as they are, even when they are sequences."""
    return np.fromiter(values, object)


def as_sequences(column: Column) -> Ragged:
    """Sequences as they are; an array of [rows, length, ...] as rows of one length."""
    if not isinstance(column, np.ndarray):
        return column
    rows, length, *trailing = column.shape
    return Ragged(column.reshape(rows * length, *trailing), np.arange(rows + 1) * length)


def check_shapes(name: str, shapes: Sequence[tuple[int | None, ...]]) -> None:
    if len(set(shapes)) > 1:
        other = next(shape for shape in shapes if shape != shapes[0])
        raise DataError(
            f"column {name!r} has examples of shape {shapes[0]} and of shape {other}. Only a"
            " sequence column may vary, and only along its first axis"
        )
