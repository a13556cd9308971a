"""Cuts a stream of blocks into windows whose borders do not depend on the blocks'."""

from collections import deque
from math import inf
from typing import Any

import numpy as np

from pipeline.columns.table import Table, join_tables
from pipeline.engine.block import BLOCK_BYTES, START, Block, Counts, Position, add_counts
from pipeline.engine.needs import Needs
from pipeline.engine.stage import Request, Stage

WINDOW_ROWS = 65_536
WINDOW_BYTES = 64 << 20


class WindowReader:
    """Reads `stage` from `position`: `read` a window, or `peek` and then `consume`."""

    def __init__(
        self,
        stage: Stage,
        request: Request,
        position: Any,
        *,
        across_passes: bool = False,
        needs: Needs | None = None,
    ) -> None:
        self.position: Position = position or START  # Before the first row not consumed.
        self._cursor = stage.open(request, self.position)
        self._blocks = needs.blocks(self._cursor) if needs else self._cursor
        self._across_passes, self._gets_windows = across_passes, stage.facts.makes_windows
        self._held: deque[tuple[Block, np.ndarray]] = deque()
        self._rows = self._bytes = 0
        self.exhausted = False

    def __enter__(self) -> "WindowReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._cursor.close()

    def more(self) -> bool:
        """Whether anything is left to read, even if it is only a count or the end of a pass."""
        return bool(self._held) or self._pull()

    def _pull(self) -> bool:
        if self.exhausted or (self._held and self._held[-1][0].ends_pass):
            return False
        block = next(self._blocks, None)
        if block is None:
            self.exhausted = True
            return False
        sizes = block.table.row_bytes()
        self._held.append(
            (block._replace(ends_pass=False) if self._across_passes else block, sizes)
        )
        self._rows += len(sizes)
        self._bytes += int(sizes.sum())
        return True

    def fill(self, rows: int) -> int:
        """Reads until `rows` are held or the pass ends, and returns the number held."""
        while self._rows < rows and self._pull():
            pass
        return self._rows

    def measure(self, max_rows: int, max_bytes: float = inf) -> tuple[int, bool]:
        """How many rows the next window has, and whether it is known to be its pass's last."""
        if self._gets_windows and self.fill(1) and not self._held[-1][0].ends_pass:
            # Taking a shuffle's window as it is saves copying it, and waiting for the next.
            sizes = self._first_sizes
            if 0.5 <= max(len(sizes) / max_rows, sizes.sum() / max_bytes) <= 1:
                return len(sizes), False
        return self.look_ahead(max_rows, max_bytes)

    def look_ahead(self, max_rows: int, max_bytes: float) -> tuple[int, bool]:
        """How many rows the limits allow, and whether the pass ends with them."""
        while (self._rows <= max_rows and self._bytes <= max_bytes) or self._rows < 2:
            if not self._pull():
                break
        rows = min(self._rows, max_rows)
        if self._bytes > max_bytes:
            ends = np.cumsum(np.concatenate([sizes for _, sizes in self._held]))
            rows = min(rows, max(1, int(np.searchsorted(ends, max_bytes, "right"))))
        return rows, rows == self._rows

    @property
    def _first_sizes(self) -> np.ndarray:
        """The size of each row of the first block held that has any."""
        return next((sizes for _, sizes in self._held if len(sizes)), np.zeros(0, np.int64))

    def in_first_block(self, max_rows: int, max_bytes: int) -> int:
        """How many rows of the first block the limits allow, without reaching into the next."""
        return int(np.searchsorted(self._first_sizes[:max_rows].cumsum(), max_bytes, "right"))

    def peek(self, rows: int) -> Table:
        """The first `rows` of those held."""
        parts = []
        for block, sizes in self._held:
            if rows <= 0:
                break
            parts.append(block.head(rows).table)
            rows -= len(sizes)
        return join_tables(parts)

    def consume(self, rows: int, table: Table) -> Block:
        """Moves past `rows` rows. Returns `table` with their positions and counts."""
        start, ends_pass = self.position, False
        counts: list[Counts] = []
        while self._held and (rows or not len(self._held[0][1])):
            block, sizes = self._held.popleft()
            used = min(rows, len(sizes))
            if used < len(sizes):
                self._held.appendleft((block.tail(used), sizes[used:]))
            else:
                ends_pass = block.ends_pass
            counts.append(block.counts)
            self.position = block.position_after(used)
            rows, self._rows = rows - used, self._rows - used
            self._bytes -= int(sizes[:used].sum())
        return Block(table, start, self.position, add_counts(*counts), ends_pass)

    def take(self, rows: int) -> Block:
        return self.consume(rows, self.peek(rows))

    def lead_in(self) -> Block:
        """Moves up to the next row, and returns the counts on the way."""
        self.fill(1)
        block = self.take(0)
        if self._held:  # This is the same place, but it has the next block's landmark.
            self.position = self._held[0][0].start
        return block._replace(end=self.position)

    def read_groups(self, size: int) -> Block:
        """Whole groups of `size` rows, or the short one that is left at the end."""
        held = self.fill(size)
        # Groups within a block need no joining, so a group that spans two blocks is read alone.
        rows = held if self._bytes <= BLOCK_BYTES else len(self._first_sizes)
        return self.take(min(held, max(1, rows // size) * size))

    def read(self, max_rows: int = WINDOW_ROWS, max_bytes: float = WINDOW_BYTES) -> Block:
        """The next window."""
        return self.take(self.measure(max_rows, max_bytes)[0])
