"""Arrow arrays as columns. Text, numbers and lists of numbers stay in Arrow's own buffers."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.misfits import MISFITS, add_misfits, no_misfits, with_blanks
from pipeline.columns.table import Columns, Index
from pipeline.columns.values import Column, Kind, object_column
from pipeline.engine.block import Counts
from pipeline.sources.arrow.types import (
    field_at,
    holds_json,
    import_arrow,
    is_json,
    kind_of_type,
    path_to,
    plain_type,
    widened,
)
from pipeline.sources.bad_records import BadRows, parse_good_rows, shown
from pipeline.sources.base import Piece
from pipeline.sources.text.utf8 import invalid_utf8_rows

_NO_ROWS = np.zeros(0, np.int64)


def joined_batches(batches: list[Any]) -> Any:
    return batches[0] if len(batches) == 1 else import_arrow().concat_batches(batches)


def array_at(data: Any, path: list[str]) -> Any:
    """A column of a table or a record batch, or a field of its structs."""
    if len(path) == 1:
        return data[path[0]]
    from pyarrow.compute import struct_field

    return struct_field(data[path[0]], path[1:])


def piece_of(
    batch: Any,
    types: Mapping[str, Any],
    dtypes: Mapping[str, str],
    keys: np.ndarray,
    locate: Callable[[np.ndarray], str],
    skip_bad: bool,
) -> Piece:
    """The rows of a record batch, with a column for each of the plain `types`."""

    def parse(rows: Index) -> tuple[Columns, Counts]:
        chosen = batch if isinstance(rows, slice) else batch.take(rows)
        columns, misfits = {}, no_misfits(len(chosen))
        for name, type in types.items():
            columns[name] = _column(name, _plain(chosen, name), type, dtypes.get(name), misfits)
        if np.count_nonzero(misfits):
            columns[MISFITS] = misfits
        return Columns(columns, keys[rows]), {}

    return parse_good_rows(parse, keys, locate, skip_bad, {})


def _plain(batch: Any, name: str) -> Any:
    """The batch's values for this name, in their plain type. They are null if it has none."""
    if (path := path_to(batch.schema, name)) is None:
        return import_arrow().nulls(len(batch))
    array, type = array_at(batch, path), plain_type(field_at(batch.schema, path))
    if array.type == type:
        return array
    if getattr(array.type, "extension_name", None) == "arrow.fixed_shape_tensor":
        return _nested_lists(array, type)
    return getattr(array, "storage", array).cast(type)


def _nested_lists(tensors: Any, type: Any) -> Any:
    """Arrow stores each tensor flat, perhaps with its axes in another order."""
    pa, stored, shape = import_arrow(), tensors.storage, tensors.type.shape
    size, order = stored.type.list_size, tensors.type.permutation or range(len(shape))
    values = stored.values.slice(stored.offset * size, len(stored) * size)
    if list(order) != sorted(order):
        places = np.arange(len(values)).reshape(-1, *shape)
        values = values.take(places.transpose(0, *(axis + 1 for axis in order)).ravel())
    for axis in reversed(order[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, shape[axis])
    nulls = stored.is_null() if stored.null_count else None
    return pa.FixedSizeListArray.from_arrays(values, type=type, mask=nulls)


def _column(name: str, array: Any, type: Any, dtype: str | None, misfits: np.ndarray) -> Column:
    """A column of `type`. Values that do not fit go into `misfits`, unless `dtype` is given."""
    if (kind := kind_of_type(type, dtype)) == "object":
        return object_column(_objects(name, array))
    is_bad = np.zeros(len(array), bool)
    is_bad[_rows_with_nulls(array)] = True
    good = array.filter(~is_bad) if is_bad.any() else array
    if kind_of_type(array.type) != kind or (kind in ("fixed", "sequence") and array.type != type):
        good = _converted(good, type, is_bad)
    if not len(bad := np.flatnonzero(is_bad)):
        return _typed(name, good, kind, dtype)
    values = _objects(name, array, bad)
    if dtype:
        raise BadRows(
            bad,
            f"{name!r} {'holds a null' if values[0] is None else f'is {shown(values[0])}'}, which"
            f" {dtype} cannot hold. Pass dtypes={{{name!r}: object}} to take any value, or"
            " bad_records='skip'",
        )
    add_misfits(misfits, bad, [{name: value} for value in values])
    try:
        return with_blanks(_typed(name, good, kind, dtype), is_bad)
    except BadRows as invalid:
        invalid.rows = np.flatnonzero(~is_bad)[invalid.rows]
        raise


def _converted(good: Any, type: Any, is_bad: np.ndarray) -> Any:
    """The rows that `type` holds exactly, of a file with another type. It marks the others bad."""
    pa, rows = import_arrow(), np.flatnonzero(~is_bad)

    def fitting(start: int, stop: int) -> list[Any]:
        try:
            return [good[start:stop].cast(type)]
        except pa.ArrowInvalid:
            if (middle := (start + stop) // 2) > start:
                return fitting(start, middle) + fitting(middle, stop)
            is_bad[rows[start]] = True
            return []

    if not len(good) or widened(type, good.type) != type:
        is_bad[:] = True
        return pa.array([], type)
    return pa.concat_arrays([pa.array([], type), *fitting(0, len(good))])


def _objects(name: str, array: Any, rows: np.ndarray | None = None) -> list[Any]:
    """The Python values of these rows, by default of all."""
    values = (array if rows is None else array.take(rows)).to_pylist()
    for at, value in enumerate(values if holds_json(array.type) else ()):
        try:
            values[at] = _with_json_decoded(value, array.type)
        except (ValueError, RecursionError) as error:
            cause = f"{name!r} has the type JSON, but {shown(value)} is not JSON: {error}"
            raise BadRows(at if rows is None else rows[at], cause) from None
    return values


def _with_json_decoded(value: Any, type: Any) -> Any:
    if value is None or not holds_json(type):
        return value
    if is_json(type):
        return json.loads(value)
    if isinstance(value, list):
        return [_with_json_decoded(item, type.field(0).type) for item in value]
    if isinstance(value, tuple):  # An entry of a map.
        return value[0], _with_json_decoded(value[1], type.field(1).type)
    return {key: _with_json_decoded(item, type.field(key).type) for key, item in value.items()}


def _rows_with_nulls(array: Any) -> np.ndarray:
    """The rows that are null, or are lists with a null at any depth. Some may come twice."""
    types, own = import_arrow().types, _NO_ROWS
    if array.null_count:
        own = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        items = array.values.slice(array.offset * size, len(array) * size)
        return np.append(own, _rows_with_nulls(items) // size)
    if types.is_list(array.type) or types.is_large_list(array.type):
        items, offsets = _items(array)
        return np.append(own, np.searchsorted(offsets, _rows_with_nulls(items), "right") - 1)
    return own


def _typed(name: str, array: Any, kind: Kind, dtype: str | None) -> Column:
    """`array` has no nulls."""
    too_large = f"{name!r} has a value that {dtype} cannot hold"
    if kind == "fixed":
        values, bad = _dense(array, dtype)
        _check(bad, too_large)
        return values
    if kind == "sequence":
        items, offsets = _items(array)
        values, bad = _dense(items, dtype)
        _check(np.unique(np.searchsorted(offsets, bad, "right") - 1), too_large)
        return Ragged(values, offsets)
    offsets = _offsets(array)
    data = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    column = (Text if kind == "text" else Bytes)(data, offsets - offsets[0])
    if kind == "text":
        _check(np.array(invalid_utf8_rows(column, _is_utf8)), f"{name!r} is not valid UTF-8")
    return column


def _is_utf8(data: np.ndarray) -> bool:
    """Arrow's check of UTF-8 is twice as quick as Python's, and frees the GIL."""
    pa = import_arrow()
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int64)), pa.py_buffer(data)]
    try:
        pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _check(bad: np.ndarray, cause: str) -> None:
    if len(bad):
        raise BadRows(bad, cause)


def _items(lists: Any) -> tuple[Any, np.ndarray]:
    """The items of all the lists, and the lists' borders among them."""
    offsets = _offsets(lists)
    return lists.values.slice(offsets[0], offsets[-1] - offsets[0]), offsets - offsets[0]


def _offsets(array: Any) -> np.ndarray:
    if not len(array):
        return np.zeros(1, np.int64)
    dtype = np.int64 if str(array.type).startswith("large_") else np.int32
    start, count = array.offset, len(array) + 1
    return np.frombuffer(array.buffers()[1], dtype, start + count)[start:].astype(np.int64)


def _dense(array: Any, dtype: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The numbers in one array, and the rows with one that `dtype` cannot hold."""
    if import_arrow().types.is_fixed_size_list(array.type):
        size = array.type.list_size
        values, bad = _dense(array.flatten(), dtype)
        return values.reshape(len(array), size, *values.shape[1:]), np.unique(bad // size)
    values = array.to_numpy(zero_copy_only=False)
    if dtype is None or values.dtype == dtype:
        return values, _NO_ROWS
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    changed = np.isinf(cast) & ~np.isinf(values) if cast.dtype.kind == "f" else cast != values
    return cast, np.flatnonzero(changed)
