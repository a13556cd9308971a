"""Flat arrays as bytes. Each function treats many blocks at once, to spread NumPy's call cost."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from pipeline.columns.scattered import ArrayStore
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
    if is_narrowed(dtype):
        planes = Planes(dtype, parts)
        planes.copy_all(values := np.empty(planes.shape, dtype))
        return values
    if dtype.hasobject:
        objects = chain.from_iterable(unpack_objects(plane) for _, (plane,) in parts)
        return object_column(objects).astype(dtype, copy=False)
    return np.frombuffer(bytearray().join([plane for _, (plane,) in parts]), dtype)


class Planes:
    """The integers of some blocks, left in their planes until asked for. It is a `Store`."""

    def __init__(self, dtype: np.dtype, parts: Sequence[Encoded]) -> None:
        bases, planes = zip(*parts, strict=True)
        width = max(map(len, planes))
        pieces = [
            own[byte] if byte < len(own) else bytes(len(own[0]))
            for byte in range(width)
            for own in planes
        ]
        self._planes = np.frombuffer(b"".join(pieces), np.uint8).reshape(width, -1)
        self._bases = np.array(bases, dtype) if any(bases) else None
        self._sizes = np.array([len(own[0]) for own in planes])
        self.dtype, self.shape = dtype, self._planes.shape[1:]

    def copy_all(self, target: np.ndarray) -> None:
        target[...] = _whole_numbers(self._planes)
        if self._bases is not None:
            target += np.repeat(self._bases, self._sizes)

    def copy_spans(self, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray) -> None:
        width, size = self._planes.shape
        in_each_plane = (starts + size * np.arange(width)[:, None]).ravel()
        picked = np.empty((width, len(target)), np.uint8)
        ArrayStore(self._planes.ravel()).copy_spans(
            in_each_plane, np.tile(lengths, width), picked.ravel()
        )
        target[...] = _whole_numbers(picked)
        if self._bases is not None:
            blocks = np.searchsorted(np.cumsum(self._sizes[:-1]), starts, "right")
            target += np.repeat(self._bases[blocks], lengths)


def _whole_numbers(planes: np.ndarray) -> np.ndarray:
    numbers = planes[-1].astype(np.min_scalar_type(256 ** len(planes) - 1))
    for plane in reversed(planes[:-1]):
        numbers <<= numbers.dtype.type(8)
        numbers |= plane
    return numbers
