"""What kinds of column there are, and their dtypes, shapes and sizes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple, overload

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.scattered import ArrayStore, Scattered, Store
from pipeline.columns.scattered import Kind as Kind
from pipeline.errors import DataError

Column = np.ndarray | Ragged
LazyColumn = Column | Scattered  # Tables hold these. Users only ever get a `Column`.

RAGGED_TYPES: dict[str, type[Ragged]] = {"sequence": Ragged, "text": Text, "bytes": Bytes}
_OBJECT_BYTES = 256  # A nominal size: measuring Python objects costs more than it is worth.


class Spec(NamedTuple):
    """The dtype and shape of a column in one output. None is a size that varies."""

    dtype: Any  # A NumPy dtype, or `str` or `bytes`.
    shape: tuple[int | None, ...]


def kind_of(column: LazyColumn) -> Kind:
    if isinstance(column, Scattered):
        return column.kind
    if isinstance(column, Bytes):
        return "text" if isinstance(column, Text) else "bytes"
    if isinstance(column, Ragged):
        return "sequence"
    return "object" if column.dtype.hasobject else "fixed"


def collected(column: LazyColumn) -> Column:
    """The column with its values in memory. Those of a `Scattered` one go into a new buffer."""
    if not isinstance(column, Scattered):
        return column
    buffer, starts = column.collect()
    if column.kind in RAGGED_TYPES:
        return RAGGED_TYPES[column.kind].from_spans(buffer, starts, column.lengths)
    return buffer if np.array_equal(starts, np.arange(len(buffer))) else buffer[starts]


def scattered(column: LazyColumn) -> Scattered:
    """Any column with at least one row, as addresses in stores."""
    if isinstance(column, Scattered):
        return column
    if isinstance(column, Ragged):
        return Scattered.of(column.buffer, column.starts, column.lengths, kind_of(column))
    sizes = np.broadcast_to(bytes_per_row(column), len(column))
    return one_value_a_row(ArrayStore(np.ascontiguousarray(column)), sizes)


def one_value_a_row(store: Store, object_bytes: np.ndarray | None = None) -> Scattered:
    """The "fixed" or "object" column whose rows are the store's values."""
    addresses, lengths = np.arange(store.shape[0]), np.ones(store.shape[0], np.int64)
    if not store.dtype.hasobject:
        return Scattered([store], addresses, lengths, "fixed")
    sizes = lengths * _OBJECT_BYTES if object_bytes is None else object_bytes
    return Scattered([store], addresses, lengths, "object", sizes)


def spec_of(column: LazyColumn) -> Spec:
    if isinstance(column, Scattered):
        column = collected(column[:0])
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


def bytes_per_row(column: LazyColumn) -> np.ndarray | int:
    if isinstance(column, Scattered) and column.object_bytes is not None:
        return column.object_bytes
    if isinstance(column, Ragged | Scattered):
        return column.lengths * bytes_per_value(column)
    if not column.dtype.hasobject:
        return column.itemsize * prod(column.shape[1:])
    if len(column) and isinstance(column[0], np.ndarray) and column.ndim == 1:
        return np.array([getattr(item, "nbytes", _OBJECT_BYTES) for item in column], np.int64)
    return _OBJECT_BYTES


def object_column(values: Iterable[Any]) -> np.ndarray:
    """A vector of the values as they are, even when they are sequences."""
    return np.fromiter(values, object)


@overload
def as_sequences(column: Column) -> Ragged: ...
@overload
def as_sequences(column: Scattered) -> Ragged | Scattered: ...
def as_sequences(column: LazyColumn) -> Ragged | Scattered:
    """Sequences as they are; an array of [rows, length, ...] as rows of one length."""
    if kind_of(column) not in RAGGED_TYPES:
        column = collected(column)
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
