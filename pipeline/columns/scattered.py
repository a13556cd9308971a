"""Columns that hold only the addresses and lengths of their rows.

The values stay in their stores: arrays in memory, files or object stores. Joining, choosing and
cutting rows touch no values, so one rank can plan with every example and read only its own.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, Protocol

import numpy as np

from pipeline.columns.spans import copy_spans, offsets_of

Kind = Literal["text", "bytes", "sequence", "fixed", "object"]
Location = Literal["memory", "disk", "remote"]

_START_BITS = 40  # An address has a store's number in its high bits, and a start in these.
_START_MASK = (1 << _START_BITS) - 1
_SPAN_BYTES = 200  # Picking out one span takes as long as copying this many bytes.
_SHORT_ROW_BYTES = 512
_HUGE_PAGE = 2 << 20
_REMOTE_THREADS = 16


class Store(Protocol):
    """A long array of values, of which any spans can be read."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def location(self) -> Location:
        """A store that is not in memory is deferred: it is read only for the final gather."""

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A C-contiguous array that holds these spans, and where each starts in it.

        The array may hold other values too, and may have a narrower dtype that converts exactly.
        The caller never changes it. Any thread may call this.
        """


class ArrayStore:
    def __init__(self, array: np.ndarray, location: Location = "memory") -> None:
        self._array, self.dtype, self.shape = array, array.dtype, array.shape
        self.location: Location = location

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._array, starts


@dataclass(frozen=True)
class _Converted:
    """Another store, whose values are converted to a wider dtype as they are copied."""

    store: Store
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.store.shape

    @property
    def location(self) -> Location:
        return self.store.location

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.store.read(starts, lengths)


class _Collected:
    """The rows of a column end to end. They are read at once, when the first of them is needed."""

    def __init__(self, column: Scattered) -> None:
        self._content: Scattered | np.ndarray = column
        self._lock = threading.Lock()
        self.dtype, self.shape = column.dtype, (int(column.lengths.sum()), *column.trailing)
        is_remote = any(store.location == "remote" for store in column.stores)
        self.location: Location = "remote" if is_remote else "disk"

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            if isinstance(column := self._content, Scattered):
                # A store that is read in its own order sees no reason to keep anything.
                values, order = np.empty(self.shape, self.dtype), np.argsort(column.addresses)
                column[order].copy_to(values, offsets_of(column.lengths)[order])
                self._content = column = values
        return column, starts


@dataclass(eq=False)
class Scattered:
    """Row i is `lengths[i]` values at `addresses[i]`, in stores of one dtype and trailing shape.

    With one store, an address is simply a start in it. In a "fixed" or "object" column every row
    is one value long.
    """

    stores: Sequence[Store]
    addresses: np.ndarray
    lengths: np.ndarray
    kind: Kind = "sequence"
    object_bytes: np.ndarray | None = None  # The size of each row of an "object" column.

    @classmethod
    def of(
        cls, buffer: np.ndarray, starts: np.ndarray, lengths: np.ndarray, kind: Kind = "sequence"
    ) -> Scattered:
        """At least one span of an array."""
        first, last = starts.min(), (starts + lengths).max()
        return cls([ArrayStore(buffer[first:last])], starts - first, lengths, kind)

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
        sizes = [part.object_bytes for part in parts if part.object_bytes is not None]
        return cls(
            list(numbers),
            np.concatenate(addresses),
            np.concatenate([part.lengths for part in parts]),
            parts[0].kind,
            np.concatenate(sizes) if sizes else None,
        )

    @property
    def dtype(self) -> np.dtype:
        return self.stores[0].dtype

    @property
    def trailing(self) -> tuple[int, ...]:
        return self.stores[0].shape[1:]

    @property
    def has_short_rows(self) -> bool:
        """Whether rows are so short, like sentences, that reading a few costs as much as many."""
        size = self.lengths.sum() * self.dtype.itemsize * prod(self.trailing)
        size = size if self.object_bytes is None else self.object_bytes.sum()
        return size < _SHORT_ROW_BYTES * len(self)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: np.ndarray | slice) -> Scattered:
        addresses, lengths = _at(self.addresses, index), _at(self.lengths, index)
        sizes = None if self.object_bytes is None else _at(self.object_bytes, index)
        return Scattered(self.stores, addresses, lengths, self.kind, sizes)

    def cut(self, skipped: np.ndarray, lengths: np.ndarray) -> Scattered:
        """From each row, `lengths` values after the first `skipped`."""
        return Scattered(self.stores, self.addresses + skipped, lengths, self.kind)

    def astype(self, dtype: np.dtype) -> Scattered:
        if dtype == self.dtype:
            return self
        return replace(self, stores=[_Converted(store, dtype) for store in self.stores])

    def copy(self) -> Scattered:
        """The same rows, keeping no other rows in memory. Deferred stores are not read."""
        if not len(self):
            return replace(self[np.zeros(0, np.intp)], stores=self.stores[:1])
        in_memory = np.array([store.location == "memory" for store in self.stores])
        rows = np.flatnonzero(in_memory[self.addresses >> _START_BITS])
        moved = self
        if len(rows):
            buffer, starts = self[rows].collect()
            addresses = self.addresses.copy()
            addresses[rows] = starts + (len(self.stores) << _START_BITS)
            moved = replace(self, stores=[*self.stores, ArrayStore(buffer)], addresses=addresses)
        moved = Scattered.concatenate([moved])
        if len(rows) == len(self) or not self.has_short_rows:
            return moved
        # Their stores would otherwise keep the values of all the other rows too.
        return replace(moved, stores=[_Collected(moved)], addresses=offsets_of(self.lengths)[:-1])

    def collect(self) -> tuple[np.ndarray, np.ndarray]:
        """A new buffer with little else in it than these rows, and their starts there."""
        whole = self._cheaper_whole()
        if not whole.any():
            offsets = offsets_of(self.lengths)
            buffer = new_buffer((int(offsets[-1]), *self.trailing), self.dtype)
            self.copy_to(buffer, offsets[:-1])
            return buffer, offsets[:-1]
        # The stores that are copied whole come first, and then the rows of the others.
        numbers = self.addresses >> _START_BITS
        bases = offsets_of(np.array([store.shape[0] for store in self.stores]) * whole)
        starts = (self.addresses & _START_MASK) + bases.take(numbers)
        others = np.flatnonzero(~whole.take(numbers))
        offsets = offsets_of(self.lengths[others]) + bases[-1]
        starts[others] = offsets[:-1]
        buffer = new_buffer((int(offsets[-1]), *self.trailing), self.dtype)
        for number in np.flatnonzero(whole).tolist():
            target = buffer[bases[number] : bases[number + 1]]
            values, (start,) = self.stores[number].read(bases[:1], np.array([len(target)]))
            target[...] = values[start : start + len(target)]
        self[others].copy_to(buffer, offsets[:-1])
        return buffer, starts

    def _cheaper_whole(self) -> np.ndarray:
        """For each store, whether copying all of it is quicker than picking out its rows."""
        in_memory = np.array([store.location == "memory" for store in self.stores])
        if not in_memory.any():
            return in_memory
        count, numbers = len(self.stores), self.addresses >> _START_BITS
        sizes = np.array([store.shape[0] for store in self.stores])
        unused = sizes - 1.25 * np.bincount(numbers, self.lengths, count)
        unused_bytes = unused * self.dtype.itemsize * prod(self.trailing)
        return in_memory & (unused_bytes < _SPAN_BYTES * np.bincount(numbers, minlength=count))

    def shapes(self) -> list[list[int]] | None:
        """The shape of each row, if rows are arrays and their stores know that without reading."""
        tables: list[Any] = [getattr(store, "shapes", None) for store in self.stores]
        if any(table is None for table in tables):
            return None
        return [tables[a >> _START_BITS][a & _START_MASK].tolist() for a in self.addresses.tolist()]

    def copy_to(self, target: np.ndarray, target_starts: np.ndarray) -> None:
        """Reads each row into `target`, at its place in `target_starts`."""

        def copy(store: Store, rows: np.ndarray | slice) -> None:
            lengths = _at(self.lengths, rows)
            values, starts = store.read(_at(self.addresses, rows) & _START_MASK, lengths)
            copy_spans(values, starts, target, _at(target_starts, rows), lengths)

        stores, rows = self._rows_by_store()
        if sum(store.location == "remote" for store in stores) < 2:
            for store, own in zip(stores, rows, strict=True):
                copy(store, own)
            return
        from concurrent.futures import ThreadPoolExecutor

        # Each read mostly waits for the network, so they all wait at the same time.
        with ThreadPoolExecutor(_REMOTE_THREADS, "pipeline") as pool:
            # The context tells a waiting thread when its iterator is closed.
            contexts = [copy_context() for _ in stores]
            list(pool.map(lambda context, *own: context.run(copy, *own), contexts, stores, rows))

    def _rows_by_store(self) -> tuple[list[Store], list[Any]]:
        """The stores that hold any of the rows, and the indices of the rows in each."""
        if len(self.stores) == 1 and len(self):
            return [self.stores[0]], [slice(None)]
        numbers = (self.addresses >> _START_BITS).astype(np.min_scalar_type(len(self.stores)))
        counts, order = np.bincount(numbers), np.argsort(numbers, kind="stable")
        used, borders = np.flatnonzero(counts), offsets_of(counts)
        # In the order of their first rows, the stores come in another order to each thread that
        # gathers part of a shuffled window. Those then seldom wait for the same store.
        used, firsts = used[np.argsort(order[borders[used]])].tolist(), borders.tolist()
        return [self.stores[n] for n in used], [order[firsts[n] : firsts[n + 1]] for n in used]


def _at(vector: np.ndarray, index: np.ndarray | slice) -> np.ndarray:
    return vector[index] if isinstance(index, slice) else vector.take(index)  # `take` is quicker.


def is_deferred(column: object) -> bool:
    """Whether the column has values that are not in memory."""
    return isinstance(column, Scattered) and any(s.location != "memory" for s in column.stores)


def new_buffer(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty`, for the values of a window."""
    size = prod(shape) * dtype.itemsize
    if size < 3 * _HUGE_PAGE or dtype.hasobject:
        return np.empty(shape, dtype)
    # Windows of ever-changing sizes would leave holes in malloc's heaps, and memory would creep up.
    pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every kernel.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, prod(shape)).reshape(shape)
