"""How users' Python values become a column."""

from collections.abc import Sequence
from operator import attrgetter, is_not
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import offsets_of
from pipeline.engine.values import (
    Column,
    check_shapes,
    object_column,
)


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
