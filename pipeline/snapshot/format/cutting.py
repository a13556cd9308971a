"""Cuts a stage's output into blocks, at places that depend on the data alone."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.columns.table import CHUNK, Columns, Table, join_tables
from pipeline.engine.block import BLOCK_BYTES, Block, Counts, HeldError, add_counts, split_blocks
from pipeline.engine.stage import Request, Stage
from pipeline.engine.threads import Workers

# These decide where blocks end, and so the order of a shuffle.
STORED_BLOCK_BYTES = 128 << 10
ROW_OVERHEAD = 32
_PARTS = 32
_MOST_CHUNKS_A_PART = 2048

_JOB_BYTES = 4 * BLOCK_BYTES


def parts_of(stage: Stage) -> list[range | None]:
    """The runs of source chunks that different processes can build.

    No block or page crosses from one part to the next, so a snapshot has the same blocks and pages
    whether one process builds it or many.
    """
    if not (chunks := stage.chunks):
        return [None]
    size = min(-(-len(chunks) // _PARTS), _MOST_CHUNKS_A_PART)
    return [chunks[start : start + size] for start in range(0, len(chunks), size)]


class Job(NamedTuple):
    """Whole blocks, for one thread to encode."""

    tables: list[Table]
    borders: np.ndarray
    opens_part: list[bool]  # For each block, whether it is the first of a part.
    value_bytes: int
    counts: Counts

    def joined(self) -> Columns:
        return join_tables(self.tables).gather()


class _Cutter:
    """Collects rows into jobs.

    Think of a part's rows as laid end to end, and divided into stretches of `STORED_BLOCK_BYTES`.
    A block is the rows that start in one stretch.
    """

    def __init__(self, part_starts: np.ndarray) -> None:
        self._part_starts = part_starts
        self._part = self._stretch = -1  # Those of the latest row.
        self._offset = 0  # Where the next row starts in its part, unless it opens a new one.
        self._held: list[Table] = []
        self._sizes: list[np.ndarray] = []
        self._starts: list[int] = []  # The first row of each held block. The last may still grow.
        self._opens_part: list[bool] = []
        self._rows = self._bytes = 0
        self._counts: list[Counts] = []

    def add(self, block: Block) -> Iterator[Job]:
        self._counts.append(block.counts)
        if not len(table := block.table):
            return
        sizes = table.row_bytes() + ROW_OVERHEAD
        self._find_blocks(table, sizes)
        self._held.append(table)
        self._sizes.append(sizes)
        self._rows += len(table)
        self._bytes += int(sizes.sum())
        if len(self._starts) > 1 and self._bytes >= _JOB_BYTES // 16:
            yield self._job(self._starts)

    def _find_blocks(self, table: Table, sizes: np.ndarray) -> None:
        offsets = offsets_of(sizes) + self._offset
        parts = np.searchsorted(self._part_starts, table.keys[:, CHUNK], "right")
        opens_part = np.diff(parts, prepend=self._part) != 0
        for row in np.flatnonzero(opens_part).tolist():
            offsets[row:] -= offsets[row]
        stretches = offsets[:-1] // STORED_BLOCK_BYTES
        opens_block = opens_part | (np.diff(stretches, prepend=self._stretch) != 0)
        self._part, self._offset, self._stretch = parts[-1], offsets[-1], stretches[-1]
        self._starts += (self._rows + np.flatnonzero(opens_block)).tolist()
        self._opens_part += opens_part[opens_block].tolist()

    def finish(self) -> Job:
        return self._job([*self._starts, self._rows])

    def _job(self, borders: list[int]) -> Job:
        tables, rest, left = [], [], borders[-1]
        for table in self._held:
            tables.append(table.take(slice(0, left)))
            if left < len(table):
                rest.append(table.take(slice(left, None)))
            left = max(0, left - len(table))
        sizes = np.concatenate([np.zeros(0, np.int64), *self._sizes])[borders[-1] :]
        held_bytes = int(sizes.sum())
        blocks, counts = len(borders) - 1, add_counts(*self._counts)
        opens_part, self._opens_part = self._opens_part[:blocks], self._opens_part[blocks:]
        job = Job(tables, np.array(borders), opens_part, self._bytes - held_bytes, counts)
        self._held, self._sizes, self._counts = rest, [sizes], []
        self._starts, self._rows, self._bytes = [0], len(sizes), held_bytes
        return job


def jobs_of(
    stage: Stage, workers: Workers, part: range | None = None
) -> Generator[Job, None, None]:
    """The stage's first pass, or one part of it."""
    parts: list[range | None] = parts_of(stage) if part is None else [part]
    # Rows that a function has regrouped no longer say which chunk they are from.
    apart = len(parts) == 1 or not stage.facts.keys_in_order
    readings: list[range | None] = parts if apart else [None]
    starts = [] if apart else [each.start for each in parts if each]
    for chunks in readings:
        cutter = _Cutter(np.array(starts, np.int64))
        with HeldError() as error, closing(stage.open(Request(workers, chunks=chunks))) as blocks:
            for block in _gathered(stage, split_blocks(blocks, _JOB_BYTES), workers):
                yield from cutter.add(block)
        yield cutter.finish()
        error.release()


def _gathered(stage: Stage, blocks: Iterable[Block], workers: Workers) -> Iterable[Block]:
    if stage.facts.level == "examples":
        return blocks
    return workers.map(lambda block: block._replace(table=block.table.gather()), blocks, "gather")
