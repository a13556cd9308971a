"""Python values in msgpack, with extension types for those that it lacks. Nothing is pickled."""

import datetime
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgpack
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.values import object_column


class UnstorableError(TypeError):
    """A value that the format has no type for."""


def describe_dtype(dtype: np.dtype) -> Any:
    if dtype.kind == "T":
        return "T"
    if dtype.type.__module__.startswith("ml_dtypes"):
        return dtype.name  # Such as bfloat16, which NumPy knows only by the name.
    return dtype_to_descr(dtype)


def described_dtype(description: Any) -> np.dtype:
    if isinstance(description, str) and description != "T" and description[0].isalpha():
        import ml_dtypes  # noqa: F401  # It registers those names.
    return descr_to_dtype(description)


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _array_parts(array: np.ndarray) -> list[Any]:
    flat = array.reshape(-1)
    content = flat.tolist() if array.dtype.hasobject else flat.tobytes()
    return [describe_dtype(array.dtype), list(array.shape), content]


def _array_of(parts: list[Any]) -> np.ndarray:
    description, shape, content = parts
    dtype = described_dtype(description)
    if dtype.hasobject:
        return object_column(content).astype(dtype, copy=False).reshape(shape)
    return np.ndarray(shape, dtype, bytearray(content))


def _datetime_parts(moment: datetime.datetime) -> list[Any]:
    return [moment.isoformat(), getattr(moment.tzinfo, "key", None)]


def _datetime_of(parts: list[Any]) -> datetime.datetime:
    from zoneinfo import ZoneInfo

    moment = datetime.datetime.fromisoformat(parts[0])
    return moment.astimezone(ZoneInfo(parts[1])) if parts[1] else moment


def _ragged_parts(column: Ragged) -> list[Any]:
    return [column.values, column.offsets]


# An extension's code is its place in this list. Each entry is a type, the function that turns a
# value into simpler ones, and its inverse.
_EXTENSIONS: list[tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = [
    (np.ndarray, _array_parts, _array_of),
    (np.generic, lambda value: _array_parts(np.asarray(value)), lambda p: _array_of(p)[()]),
    (tuple, list, tuple),
    (int, hex, lambda digits: int(digits, 16)),
    (complex, lambda value: [value.real, value.imag], lambda parts: complex(*parts)),
    (set, list, set),
    (frozenset, list, frozenset),
    (datetime.datetime, _datetime_parts, _datetime_of),
    (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    (Decimal, str, Decimal),
    (UUID, str, UUID),
    (Ragged, _ragged_parts, lambda parts: Ragged(*parts)),
    (Bytes, _ragged_parts, lambda parts: Bytes(*parts)),
    (Text, _ragged_parts, lambda parts: Text(*parts)),
]
_CODES = {entry[0]: code for code, entry in enumerate(_EXTENSIONS)}


def _extension(value: Any) -> Any:
    code = _CODES.get(np.generic if isinstance(value, np.generic) else type(value))
    if code is not None:
        return msgpack.ExtType(code, pack_objects(_EXTENSIONS[code][1](value)))
    if isinstance(value, Mapping):
        return dict(value)
    raise UnstorableError(type(value).__name__)


def pack_objects(value: Any) -> bytes:
    return msgpack.packb(
        value, default=_extension, strict_types=True, unicode_errors="surrogatepass"
    )


def unpack_objects(data: Any) -> Any:
    return msgpack.unpackb(
        data,
        ext_hook=lambda code, inner: _EXTENSIONS[code][2](unpack_objects(inner)),
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )
