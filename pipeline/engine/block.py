"""Blocks: the unit that moves between stages, and the position that travels with it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns.table import EMPTY, Table, join_tables

BLOCK_BYTES = 1 << 20

Counts = Mapping[str, int]  # "name" or "group/name", as `stats` shows them.
NO_COUNTS: Counts = MappingProxyType({})

# A stage's own state, in JSON's types, and how many rows after it have been delivered. A landmark
# may follow: the number and the key of a later row, which must turn up again on resuming. It
# may end with a digest of the rows up to that one.
Position = tuple[Any, ...]
START: Position = (None, 0)


class Step(NamedTuple):
    """What a stage makes. It may have no rows, and still move the state on or count something."""

    table: Table
    state: Any  # From which the stage goes on after these rows. None if there is no such state.
    counts: Counts = NO_COUNTS  # What happened, here and upstream, since the previous step.
    ends_pass: bool = False


class Block(NamedTuple):
    """A step as the next stage sees it, with a position before and after every row."""

    table: Table
    start: Position
    end: Position
    counts: Counts = NO_COUNTS
    ends_pass: bool = False

    def position_after(self, rows: int) -> Position:
        return self.end if rows == len(self.table) else further(self.start, rows)

    def head(self, rows: int) -> Block:
        if rows >= len(self.table):
            return self
        table = self.table.take(slice(0, rows))
        return Block(table, self.start, self.position_after(rows), self.counts)

    def tail(self, skipped: int) -> Block:
        """What follows the first rows. The counts went with those."""
        table = self.table.take(slice(skipped, None))
        return Block(table, self.position_after(skipped), self.end, NO_COUNTS, self.ends_pass)

    def step(self, table: Table, counts: Counts = NO_COUNTS) -> Step:
        """The step of a stage that made `table` of this block and has no state of its own."""
        return Step(table, self.end, add_counts(self.counts, counts), self.ends_pass)


Steps = Iterator[Step]
Cursor = Generator[Block, None, None]


def further(position: Position, rows: int) -> Position:
    return (position[0], position[1] + rows, *position[2:])


def add_counts(*parts: Counts) -> Counts:
    total: Counter[str] = Counter()
    for part in filter(None, parts):
        total.update(part)
    return total


def filtered_counts(counts: Counts) -> dict[str, int]:
    """The counts of filtered examples, by reason."""
    parts = ((key.partition("/"), count) for key, count in counts.items())
    return {reason: count for (group, _, reason), count in parts if group == "filtered" and count}


def with_starts(blocks: Iterable[Block]) -> Iterator[Block]:
    """Announces each block with an empty one, which ends at its start.

    A stage whose state is its input's position then holds one that has the block's landmark.
    """
    for block in blocks:
        if len(block.table):
            yield Block(EMPTY, block.start, block.start)
        yield block


def split_blocks(
    blocks: Iterable[Block], max_bytes: int = BLOCK_BYTES, max_rows: int = 16_384
) -> Iterator[Block]:
    """Cuts large blocks, such as whole windows, into pieces that stay in the processor's cache."""
    for block in blocks:
        ends, done = np.cumsum(block.table.row_bytes()), 0
        while len(ends) - done > 1:
            base = ends[done - 1] if done else 0
            if len(ends) - done <= max_rows and ends[-1] - base <= 1.5 * max_bytes:
                break
            if not done:
                block = block._replace(table=block.table.settled())
            fitting = int(np.searchsorted(ends, base + max_bytes, "right"))
            stop = max(done + 1, min(fitting, done + max_rows))
            table = block.table.take(slice(done, stop))
            counts = NO_COUNTS if done else block.counts
            yield Block(table, block.position_after(done), block.position_after(stop), counts)
            done = stop
        yield block.tail(done) if done else block


class HeldError:
    """Lets a generator deliver the rows that it holds before the error that followed them.

    with HeldError() as error:
        ...  # Collect rows, and yield some of them.
    yield the_rest
    error.release()
    """

    _error: Exception | None = None

    def __enter__(self) -> HeldError:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._error = error if isinstance(error, Exception) else None
        return self._error is not None

    def release(self) -> None:
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None  # Its traceback refers to this object, and to the blocks.


def merge_blocks(blocks: Iterable[Block], min_bytes: int) -> Iterator[Block]:
    """Joins small blocks, for a stage whose every call has a price."""
    held: list[Block] = []
    size = 0

    def merged() -> Iterator[Block]:
        if held:
            parts, held[:] = held[:], []
            table = join_tables([part.table for part in parts])
            counts = add_counts(*(part.counts for part in parts))
            yield Block(table, parts[0].start, parts[-1].end, counts, parts[-1].ends_pass)

    with HeldError() as error:
        for block in blocks:
            held.append(block)
            size += int(block.table.row_bytes().sum()) + 32 * len(block.table)
            if size >= min_bytes or block.ends_pass:
                size = 0
                yield from merged()
    yield from merged()
    error.release()
