"""Arrow arrays as columns. Text, numbers and lists of numbers stay in Arrow's own buffers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.table import Columns, Index
from pipeline.columns.values import Column, Kind, object_column
from pipeline.engine.block import Counts
from pipeline.errors import DataError
from pipeline.sources.bad_records import BadRows, parse_good_rows
from pipeline.sources.base import Piece
from pipeline.sources.text.utf8 import invalid_utf8_rows


def import_arrow() -> Any:
    try:
        import pyarrow
    except ImportError:
        raise ImportError("Parquet and Arrow need pyarrow: install the `parquet` extra") from None
    return pyarrow


def _plain_type(type: Any) -> Any:
    """The type of the values, whether or not a dictionary, a view or an extension holds them."""
    pa = import_arrow()
    type = getattr(type, "storage_type", type)
    if pa.types.is_dictionary(type):
        return _plain_type(type.value_type)
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(type), type)


def _is_dense(type: Any) -> bool:
    """Whether every value is a number, or an array of numbers of one shape."""
    types = import_arrow().types
    if types.is_fixed_size_list(type):
        return _is_dense(type.value_type)
    return types.is_integer(type) or types.is_floating(type) or types.is_boolean(type)


def kind_of_type(type: Any, dtype: str | None) -> Kind:
    types, type = import_arrow().types, _plain_type(type)
    if dtype == "object":
        return "object"
    if types.is_string(type) or types.is_large_string(type):
        return "text"
    if types.is_binary(type) or types.is_large_binary(type):
        return "bytes"
    if (types.is_list(type) or types.is_large_list(type)) and _is_dense(type.value_type):
        return "sequence"
    return "fixed" if _is_dense(type) else "object"


def chosen_names(
    place: str, present: list[str], names: tuple[str, ...] | None, dtypes: Mapping[str, str]
) -> tuple[str, ...]:
    chosen = names or tuple(present)
    for name in (*chosen, *dtypes):
        if present.count(name) != 1 or name not in chosen:
            choices = present if name in chosen else list(chosen)
            raise DataError(f"{place}: there is not one column {name!r} among {choices}")
    return chosen


def joined_batches(batches: list[Any]) -> Any:
    return batches[0] if len(batches) == 1 else import_arrow().concat_batches(batches)


def column_kinds(schema: Any, names: tuple[str, ...], dtypes: Mapping[str, str]) -> dict[str, Kind]:
    kinds = {name: kind_of_type(schema.field(name).type, dtypes.get(name)) for name in names}
    for name, dtype in dtypes.items():
        allowed = {"str": ["text"], "object": ["object"]}.get(dtype, ["fixed", "sequence"])
        if kinds[name] not in allowed:
            raise ValueError(
                f"dtypes: column {name!r} holds {schema.field(name).type}, which cannot be read"
                f" as {dtype}; convert it with map()"
            )
    return kinds


def piece_of(
    batch: Any,
    dtypes: Mapping[str, str],
    keys: np.ndarray,
    locate: Callable[[np.ndarray], str],
    skip_bad: bool,
) -> Piece:
    """The rows of a record batch."""

    def parse(rows: Index) -> tuple[Columns, Counts]:
        chosen = batch if isinstance(rows, slice) else batch.take(rows)
        arrays = zip(chosen.schema.names, chosen.columns, strict=True)
        columns = {name: _column(name, array, dtypes.get(name)) for name, array in arrays}
        return Columns(columns, keys[rows]), {}

    return parse_good_rows(parse, keys, locate, skip_bad, {})


def _column(name: str, array: Any, dtype: str | None) -> Column:
    kind = kind_of_type(array.type, dtype)
    if kind == "object":
        return object_column(array.to_pylist())
    array = getattr(array, "storage", array)
    if array.type != _plain_type(array.type):
        array = array.cast(_plain_type(array.type))
    _check(name, _nulls(array), _NULL)
    if kind == "fixed":
        values, flaws = _dense(array, dtype)
        for cause, bad in flaws:
            _check(name, bad, cause)
        return values
    offsets = _offsets(array)
    if kind == "sequence":
        values, flaws = _dense(array.values.slice(offsets[0], offsets[-1] - offsets[0]), dtype)
        for cause, bad in flaws:
            _check(name, np.unique(np.searchsorted(offsets, bad + offsets[0], "right") - 1), cause)
        return Ragged(values, offsets - offsets[0])
    data = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    column = (Text if kind == "text" else Bytes)(data, offsets - offsets[0])
    if kind == "text":
        _check(name, np.array(invalid_utf8_rows(column, _decodes)), "is not valid UTF-8")
    return column


def _decodes(data: np.ndarray) -> bool:
    """Arrow's check of UTF-8 is twice as quick as Python's, and frees the GIL."""
    pa = import_arrow()
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int64)), pa.py_buffer(data)]
    try:
        pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


_NULL = (
    "holds a null. Leave the column out with columns=, keep nulls as None with"
    " dtypes={{{name!r}: object}}, or pass bad_records='skip'"
)


def _check(name: str, bad: np.ndarray, cause: str) -> None:
    if len(bad):
        raise BadRows(bad, f"{name!r} {cause.format(name=name)}")


def _nulls(array: Any) -> np.ndarray:
    if not array.null_count:
        return np.zeros(0, np.int64)
    return np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))


def _offsets(array: Any) -> np.ndarray:
    if not len(array):
        return np.zeros(1, np.int64)
    dtype = np.int64 if str(array.type).startswith("large_") else np.int32
    start, count = array.offset, len(array) + 1
    return np.frombuffer(array.buffers()[1], dtype, start + count)[start:].astype(np.int64)


def _dense(array: Any, dtype: str | None) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
    """The numbers in one array, and for each kind of flaw the rows that have it."""
    if len(nulls := _nulls(array)):
        return np.zeros(0), [(_NULL, nulls)]
    if import_arrow().types.is_fixed_size_list(array.type):
        size = array.type.list_size
        values, flaws = _dense(array.flatten(), dtype)
        if flaws:
            return values, [(cause, np.unique(bad // size)) for cause, bad in flaws]
        return values.reshape(len(array), size, *values.shape[1:]), []
    values = array.to_numpy(zero_copy_only=False)
    if dtype is None or values.dtype == dtype:
        return values, []
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    changed = np.isinf(cast) & ~np.isinf(values) if cast.dtype.kind == "f" else cast != values
    bad = np.flatnonzero(changed)
    return cast, [(f"has a value that {dtype} cannot hold", bad)] if len(bad) else []
