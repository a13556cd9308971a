"""Rows whose values still lie in several places, perhaps encoded."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any, Protocol

import numpy as np

from pipeline.columns.spans import copy_spans, offsets_of

_START_BITS = 40  # An address is a store's number, above a start in that store.
_START_MASK = (1 << _START_BITS) - 1
_SPAN_BYTES = 200  # Picking out a span takes as long as copying this much more.
_HUGE_PAGE = 2 << 20


class Store(Protocol):
    """Values that can be copied out, all of them or some spans."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def copy_all(self, target: np.ndarray) -> None: ...

    def copy_spans(self, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray) -> None:
        """Fills `target` with the spans, end to end."""


class ArrayStore:
    def __init__(self, array: np.ndarray) -> None:
        self._array, self.dtype, self.shape = array, array.dtype, array.shape

    def copy_all(self, target: np.ndarray) -> None:
        target[...] = self._array

    def copy_spans(self, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray) -> None:
        copy_spans(self._array, starts, target, offsets_of(lengths)[:-1], lengths)


class Scattered:
    """Spans of stores that agree in dtype and trailing shape.

    Joining, choosing and cutting rows touch no values, so a rank of a sharded job can plan with
    every example and `collect` only its own.
    """

    def __init__(self, stores: Sequence[Store], addresses: np.ndarray, lengths: np.ndarray) -> None:
        self.stores, self.addresses, self.lengths = stores, addresses, lengths

    @classmethod
    def of(cls, buffer: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Scattered:
        """At least one span of an array."""
        first, last = starts.min(), (starts + lengths).max()
        return cls([ArrayStore(buffer[first:last])], starts - first, lengths)

    @classmethod
    def concatenate(cls, parts: Sequence[Scattered]) -> Scattered:
        """The rows of all the parts. It lets go of the stores in which they have none."""
        numbers: dict[Store, int] = {}
        addresses = []
        for part in parts:
            own = part.addresses >> _START_BITS if len(part.stores) > 1 else np.zeros(1, np.intp)
            moves = np.zeros(len(part.stores), np.int64)
            for old in np.flatnonzero(np.bincount(own)).tolist():
                moves[old] = numbers.setdefault(part.stores[old], len(numbers)) - old
            addresses.append(part.addresses + (moves << _START_BITS).take(own))
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(list(numbers), np.concatenate(addresses), lengths)

    @property
    def dtype(self) -> np.dtype:
        return self.stores[0].dtype

    @property
    def trailing(self) -> tuple[int, ...]:
        return self.stores[0].shape[1:]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Scattered:
        return Scattered(self.stores, self.addresses[index], self.lengths[index])

    def cut(self, skipped: np.ndarray, lengths: np.ndarray) -> Scattered:
        return Scattered(self.stores, self.addresses + skipped, lengths)

    def collect(self) -> tuple[np.ndarray, np.ndarray]:
        """A new buffer with little else in it than these rows, and their starts there."""
        count, numbers = len(self.stores), self.addresses >> _START_BITS
        rows = np.bincount(numbers, minlength=count)
        used = np.bincount(numbers, self.lengths, count).astype(np.int64)
        sizes = np.array([store.shape[0] for store in self.stores])
        step = self.dtype.itemsize * prod(self.trailing)
        whole = (sizes - 1.25 * used) * step < _SPAN_BYTES * rows
        bases = offsets_of(np.where(whole, sizes, used))
        buffer = _new_buffer((int(bases[-1]), *self.trailing), self.dtype)
        starts = self.addresses + (bases[:-1] - (np.arange(count) << _START_BITS)).take(numbers)
        for number in np.flatnonzero(whole).tolist():
            self.stores[number].copy_all(buffer[bases[number] : bases[number + 1]])
        if len(partly := np.flatnonzero(~whole & (rows > 0))):
            by_store = np.argsort(numbers.astype(np.min_scalar_type(count)), kind="stable")
            firsts = offsets_of(rows)
            for number in partly.tolist():
                own = by_store[firsts[number] : firsts[number + 1]]
                lengths, target = self.lengths[own], buffer[bases[number] : bases[number + 1]]
                self.stores[number].copy_spans(self.addresses[own] & _START_MASK, lengths, target)
                starts[own] = offsets_of(lengths)[:-1] + bases[number]
        return buffer, starts


def _new_buffer(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = prod(shape) * dtype.itemsize
    if size < 3 * _HUGE_PAGE or dtype.hasobject:
        return np.empty(shape, dtype)
    # Windows of ever-changing sizes would leave holes in malloc's heaps, and memory would creep up.
    pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every kernel.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, prod(shape)).reshape(shape)
