"""How users' Python values become a column."""

from collections.abc import Sequence
from operator import attrgetter, is_not
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.exact import common_dtype, exact_array
from pipeline.columns.spans import offsets_of
from pipeline.columns.values import Column, check_shapes, object_column

REUSABLE = frozenset([np.ndarray, bytearray, list, tuple, dict])  # What `detached` is needed for.


def detached(value: Any) -> Any:
    """A copy of whatever its giver may fill again for the next example, at any depth."""
    if isinstance(value, np.ndarray | bytearray):
        return value.copy()
    if type(value) is dict:
        return {key: detached(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        flat = REUSABLE.isdisjoint(map(type, value))
        return type(value)(value if flat else map(detached, value))
    return value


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
        return exact_array(values)
    if all(issubclass(each, list | tuple | range) or hasattr(each, "__array__") for each in types):
        return _array_column(name, values, fixed)
    return object_column(values)


def _array_column(name: str, values: Sequence[Any], fixed: bool) -> Column:
    try:
        arrays = list(map(exact_array, values))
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
        return np.array(arrays, common_dtype(arrays))
    check_shapes(name, [(None, *array.shape[1:]) for array in arrays if len(array)])
    return Ragged.from_rows(arrays if any(map(len, arrays)) else values)
