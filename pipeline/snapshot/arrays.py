"""Flat arrays as bytes. Each function treats many blocks at once, to spread NumPy's call cost."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from pipeline.engine.values import object_column
from pipeline.snapshot.objects import pack_objects, raw_bytes, unpack_objects

INT64 = np.dtype("<i8")


# One block's part of an array: what to add to every integer, and the planes. Integers have a
# plane for each byte that they need, the lowest first. Anything else is one plane.
Encoded = tuple[int, list[Any]]


def is_narrowed(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize > 1


def encode_array(flat: np.ndarray, borders: np.ndarray) -> list[Encoded]:
    """The parts of a vector between each two `borders`."""
    spans = list(pairwise(borders.tolist()))
    if flat.dtype.hasobject:
        return [(0, [pack_objects(flat[start:stop].tolist())]) for start, stop in spans]
    if not is_narrowed(flat.dtype):
        return [(0, [raw_bytes(flat[start:stop]).data]) for start, stop in spans]
    base, planes = _byte_planes(flat)
    return [(base, [plane[start:stop] for plane in planes]) for start, stop in spans]


def _byte_planes(integers: np.ndarray) -> tuple[int, list[memoryview]]:
    native = integers.astype(integers.dtype.newbyteorder("="), copy=False)
    unsigned, base = native.view(f"u{native.itemsize}"), 0
    largest = int(unsigned.max(initial=0))
    if native.dtype.kind == "i" and largest >> (8 * native.itemsize - 1):
        base = int(native.min())
        unsigned = unsigned + unsigned.dtype.type(-base)
        largest = int(unsigned.max())
    rest = unsigned.astype(np.min_scalar_type(largest))
    planes = [rest.astype(np.uint8).data]
    for _ in range(8, largest.bit_length(), 8):
        rest >>= rest.dtype.type(8)
        planes.append(rest.astype(np.uint8).data)
    return base, planes


def decode_array(dtype: np.dtype, parts: Sequence[Encoded]) -> np.ndarray:
    """The parts end to end, in a new, writable vector."""
    bases, planes = zip(*parts, strict=True)
    if dtype.hasobject:
        objects = chain.from_iterable(unpack_objects(own[0]) for own in planes)
        return object_column(objects).astype(dtype, copy=False)
    if not is_narrowed(dtype):
        return np.frombuffer(bytearray().join([own[0] for own in planes]), dtype)
    width = max(map(len, planes))
    narrow = np.min_scalar_type(256**width - 1)
    values = _plane(planes, width - 1).astype(narrow, copy=False)
    for byte in reversed(range(width - 1)):
        values <<= narrow.type(8)
        values |= _plane(planes, byte)
    values, start = values.astype(dtype), 0
    for base, own in parts if any(bases) else ():
        values[start : start + len(own[0])] += dtype.type(base)
        start += len(own[0])
    return values


def _plane(planes: Sequence[list[Any]], byte: int) -> np.ndarray:
    pieces = [own[byte] if byte < len(own) else bytes(len(own[0])) for own in planes]
    return np.frombuffer(b"".join(pieces), np.uint8)
