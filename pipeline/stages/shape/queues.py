"""The examples that wait in `bucket` until their batch is full."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.columns.table import EMPTY, Table, join_tables
from pipeline.engine.block import Position
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS
from pipeline.plans.buckets import Sorter

# Resuming reads again from the oldest example that still waits. To bound that cost, its bucket
# leaves part full once this much input has followed it.
_MAX_WAIT_ROWS, _MAX_WAIT_BYTES = 4 * WINDOW_ROWS, 16 * WINDOW_BYTES


class Window(NamedTuple):
    """A window that examples may still be waiting from, and the state before it."""

    start: Position
    sorter: Sorter
    rows: int
    size: int


class Queues:
    """The examples that wait for their batch, in order of arrival."""

    def __init__(self) -> None:
        self.table: Table = EMPTY
        self.windows: deque[Window] = deque()
        # For each example: its bucket, that bucket's bound, and its place in `windows`.
        self.buckets = self.bounds = self._origins = np.zeros(0, np.int64)

    def add(self, window: Window, table: Table, buckets: np.ndarray, bounds: np.ndarray) -> None:
        self.table = join_tables([self.table, table])
        self.buckets = np.concatenate([self.buckets, buckets])
        self.bounds = np.concatenate([self.bounds, bounds])
        self._origins = np.concatenate([self._origins, np.full(len(table), len(self.windows))])
        self.windows.append(window)

    def keep(self, rows: np.ndarray) -> None:
        """Keeps only these examples, and forgets the windows before the oldest of them."""
        # `settled` copies the values, so a few examples do not keep their whole windows in memory.
        self.table, origins = self.table.take(rows).settled(), self._origins[rows]
        self.buckets, self.bounds = self.buckets[rows], self.bounds[rows]
        oldest = int(origins.min(initial=len(self.windows)))
        self._origins = origins - oldest
        for _ in range(oldest):
            self.windows.popleft()

    def keep_last(self, counts: Sequence[int], on_skip: Callable[[Table], None] | None) -> None:
        """Keeps the last `counts[b]` examples of each bucket b."""
        last = [np.flatnonzero(self.buckets == b)[-n:] for b, n in enumerate(counts) if n]
        kept = np.sort(np.concatenate([self.buckets[:0], *last]))
        if on_skip:
            on_skip(self.table.take(np.delete(np.arange(len(self.table)), kept)))
        self.keep(kept)

    def overdue(self, limits: np.ndarray) -> np.ndarray:
        """Whether each bucket has waited too long, and still cannot fill a batch."""
        overdue = np.zeros(len(limits), bool)
        if (
            sum(window.rows for window in self.windows) > max(_MAX_WAIT_ROWS, 4 * limits.max())
            or sum(window.size for window in self.windows) > _MAX_WAIT_BYTES
        ):
            overdue[self.buckets[self._origins == 0]] = True
        return overdue & (np.bincount(self.buckets, minlength=len(limits)) < limits)
