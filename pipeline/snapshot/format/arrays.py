"""Flat arrays as bytes. Each function treats many blocks at once, to spread NumPy's call cost."""

from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns.scattered import Location
from pipeline.columns.spans import copy_spans, offsets_of
from pipeline.columns.values import object_column
from pipeline.snapshot.format.objects import pack_objects, raw_bytes, unpack_objects

INT64 = np.dtype("<i8")


class Vector(NamedTuple):
    """An array, cut into blocks. Integers have a plane for each byte that they need, the lowest
    first, and a base to add. Anything else is one plane."""

    bases: list[int]  # For each block.
    planes: list[list[Any]]  # The bytes of each plane in each block.


def is_narrowed(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize > 1


def encode_array(flat: np.ndarray, borders: np.ndarray) -> Vector:
    """A block for the values between each two `borders`."""
    spans, base = list(pairwise(borders.tolist())), 0
    planes: list[list[Any]]
    if flat.dtype.hasobject:
        planes = [[pack_objects(flat[start:stop].tolist()) for start, stop in spans]]
    elif is_narrowed(flat.dtype):
        base, whole = _byte_planes(flat)
        planes = [[plane[start:stop] for start, stop in spans] for plane in whole]
    else:
        planes = [[raw_bytes(flat[start:stop]).data for start, stop in spans]]
    return Vector([base] * len(spans), planes)


def _narrowed(integers: np.ndarray) -> tuple[int, int, np.ndarray]:
    """A base, how many bytes the differences from it need, and those in a new array."""
    native = integers.astype(integers.dtype.newbyteorder("="), copy=False)
    unsigned, base = native.view(f"u{native.itemsize}"), 0
    largest = int(unsigned.max(initial=0))
    if native.dtype.kind == "i" and largest >> (8 * native.itemsize - 1):
        base = int(native.min())
        unsigned = unsigned + unsigned.dtype.type(-base)
        largest = int(unsigned.max())
    width = max(1, -(-largest.bit_length() // 8))
    return base, width, unsigned.astype(np.min_scalar_type(largest))


def _byte_planes(integers: np.ndarray) -> tuple[int, list[memoryview]]:
    base, width, rest = _narrowed(integers)
    planes = [rest.astype(np.uint8).data]
    for _ in range(1, width):
        rest >>= rest.dtype.type(8)
        planes.append(rest.astype(np.uint8).data)
    return base, planes


def encode_narrow(integers: np.ndarray) -> tuple[int, int, memoryview]:
    """A base, a width in bytes, and each difference from the base in that many bytes."""
    base, width, rest = _narrowed(integers)
    digits = rest.astype(rest.dtype.newbyteorder("<"), copy=False).view(np.uint8)
    return base, width, digits.reshape(-1, rest.itemsize)[:, :width].reshape(-1).data


def decode_narrow(dtype: np.dtype, base: int, width: int, pieces: list[Any]) -> np.ndarray:
    """The pieces' integers, in `dtype` or in a narrower one that converts to it exactly."""
    wide = np.min_scalar_type(256**width - 1).newbyteorder("<")
    data = b"".join([*pieces, bytes(wide.itemsize - width)])
    count = (len(data) - wide.itemsize) // width + 1
    numbers = np.ndarray(count, wide, data, strides=(width,))
    if width < wide.itemsize:  # Each number was read with the start of the next.
        numbers = numbers & wide.type(256**width - 1)
    return _with_base(numbers, base, dtype)


def decode_planes(dtype: np.dtype, base: int, width: int, pieces: list[Any]) -> np.ndarray:
    """As `decode_narrow`, for pieces that each hold their planes end to end."""
    sized = [(piece, len(piece) // width) for piece in pieces]
    joined = b"".join([piece[k * n : (k + 1) * n] for k in range(width) for piece, n in sized])
    return _with_base(
        _whole_numbers(np.frombuffer(joined, np.uint8).reshape(width, -1)), base, dtype
    )


def _with_base(differences: np.ndarray, base: int, dtype: np.dtype) -> np.ndarray:
    return differences.astype(dtype) + dtype.type(base) if base else differences


def decode_array(dtype: np.dtype, vector: Vector) -> np.ndarray:
    """The blocks end to end, in a new, writable array."""
    if is_narrowed(dtype):
        return Planes(dtype, vector).decoded()
    if dtype.hasobject:
        objects = chain.from_iterable(map(unpack_objects, vector.planes[0]))
        return object_column(objects).astype(dtype, copy=False)
    return np.frombuffer(bytearray().join(vector.planes[0]), dtype)


class Planes:
    """A `Store` of integers that stay in their byte planes, at half the size, until asked for."""

    location: Location = "memory"

    def __init__(self, dtype: np.dtype, vector: Vector) -> None:
        joined = b"".join(chain.from_iterable(vector.planes))
        self._planes = np.frombuffer(joined, np.uint8).reshape(len(vector.planes), -1)
        self._bases = np.array(vector.bases, dtype) if any(vector.bases) else None
        self._sizes = list(map(len, vector.planes[0]))
        self.dtype, self.shape = dtype, self._planes.shape[1:]

    def decoded(self) -> np.ndarray:
        values = _whole_numbers(self._planes).astype(self.dtype)
        if self._bases is not None:
            values += np.repeat(self._bases, self._sizes)
        return values

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (width, size), offsets = self._planes.shape, offsets_of(lengths)
        if 2 * offsets[-1] >= size:
            return _whole_numbers(self._planes) if self._bases is None else self.decoded(), starts
        picked = np.empty((width, offsets[-1]), np.uint8)
        planes = np.arange(width)[:, None]
        copy_spans(
            self._planes.ravel(),
            (starts + size * planes).ravel(),
            picked.ravel(),
            (offsets[:-1] + offsets[-1] * planes).ravel(),
            np.tile(lengths, width),
        )
        values = _whole_numbers(picked).astype(self.dtype)
        if self._bases is not None:
            blocks = np.searchsorted(np.cumsum(self._sizes[:-1]), starts, "right")
            values += np.repeat(self._bases[blocks], lengths)
        return values, offsets[:-1]


def _whole_numbers(planes: np.ndarray) -> np.ndarray:
    numbers, dtype = planes[-1], np.min_scalar_type(256 ** len(planes) - 1)
    for plane in reversed(planes[:-1]):
        numbers = np.multiply(numbers, 256, dtype=dtype)  # NumPy's shift is slower.
        numbers += plane
    return numbers
