"""What kinds of column there are, and how Python values become one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from operator import attrgetter, is_not
from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.scattered import Scattered
from pipeline.columns.spans import offsets_of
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


def as_column(name: str, values: Any, *, fixed: bool = False) -> Column:
    """A column from an array, or from one Python value a row.

    Arrays and lists of numbers become sequences, unless `fixed` asks for one shape. The kind
    follows from the values' types and never from their lengths, which vary from block to block.
    """
    if isinstance(values, Ragged):
        return values
    if isinstance(values, str | bytes | dict) or not hasattr(values, "__len__"):
        raise TypeError(f"column {name!r} must hold one value a row, not {type(values).__name__}")
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        if values.dtype.kind not in "OUST" or (values.dtype.hasobject and values.ndim > 1):
            return values
        values = values.tolist()
    types = set(map(type, values))
    for python_type, column_type in ((str, Text), (bytes, Bytes)):
        if types and all(issubclass(each, python_type) for each in types):
            return column_type.from_rows(values)
    if all(issubclass(each, int | float | complex | np.number | np.bool_) for each in types):
        return _numbers(values, types)
    if all(issubclass(each, list | tuple | range) or hasattr(each, "__array__") for each in types):
        return _array_column(name, values, fixed)
    return object_column(values)


def _numbers(values: Sequence[Any], types: set[type]) -> np.ndarray:
    array = np.array(values)
    if array.dtype.kind == "f" and types and all(issubclass(t, int | np.integer) for t in types):
        # Past int64, as hashes are. Floats would round them.
        return np.array(values, np.uint64) if min(values) >= 0 else object_column(values)
    return array


def _array_column(name: str, values: Sequence[Any], fixed: bool) -> Column:
    try:
        arrays = list(map(np.asarray, values))
    except ValueError:  # Lists nested unevenly.
        return object_column(values)
    dtypes = set(map(attrgetter("dtype"), arrays))
    kinds = {dtype.kind for dtype in dtypes}
    if kinds & set("UST") or ("O" in kinds and any(map(is_not, arrays, values))):
        return object_column(values)
    ranks = set(map(attrgetter("ndim"), arrays))
    if not fixed and ranks == {1} and len(dtypes) == 1 and any(map(len, arrays)):  # Token ids.
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
        return Ragged(np.concatenate(arrays), offsets_of(lengths))
    if fixed or 0 in ranks:
        check_shapes(name, [array.shape for array in arrays])
        return np.array(arrays)
    check_shapes(name, [(None, *array.shape[1:]) for array in arrays if len(array)])
    return Ragged.from_rows(arrays if any(map(len, arrays)) else values)


def check_shapes(name: str, shapes: Sequence[tuple[int | None, ...]]) -> None:
    if len(set(shapes)) > 1:
        other = next(shape for shape in shapes if shape != shapes[0])
        raise DataError(
            f"column {name!r} has examples of shape {shapes[0]} and of shape {other}. Only a"
            " sequence column may vary, and only along its first axis"
        )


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
    arrays = [np.asarray(part) for part in parts]
    if {array.dtype.name for array in arrays} == {"int64", "uint64"}:
        exact = np.uint64 if all((array >= 0).all() for array in arrays) else object
        arrays = [array.astype(exact) for array in arrays]
    return np.concatenate(arrays)
