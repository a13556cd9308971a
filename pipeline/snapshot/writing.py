"""Cuts a stage's output into blocks, and writes those to shards."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.columns.spans import offsets_of
from pipeline.engine.block import BLOCK_BYTES, Block, Counts, add_counts, split_blocks
from pipeline.engine.stage import Request, Stage
from pipeline.engine.table import CHUNK, EMPTY, Columns, Table, join_tables
from pipeline.engine.threads import Workers
from pipeline.snapshot.blocks import Layout, encode_blocks, merge_layouts
from pipeline.snapshot.folders import Folder, NewFile
from pipeline.snapshot.manifest import INDEX_ENTRY, Manifest
from pipeline.snapshot.options import WriteOptions, buffered
from pipeline.stages.functions import MapBlocks

# These decide where blocks end, and so the order of a shuffle.
STORED_BLOCK_BYTES = 128 << 10
ROW_OVERHEAD = 32
_PARTS = 32
_MOST_CHUNKS_A_PART = 2048

_JOB_BYTES = 4 * BLOCK_BYTES


def parts_of(stage: Stage) -> list[range | None]:
    """The runs of source chunks that can be built apart. No block crosses from one to the next,
    so a snapshot has the same blocks wherever it is built."""
    if not (chunks := stage.chunks):
        return [None]
    size = min(-(-len(chunks) // _PARTS), _MOST_CHUNKS_A_PART)
    return [chunks[start : start + size] for start in range(0, len(chunks), size)]


class Job(NamedTuple):
    """Whole blocks, for one thread to encode."""

    tables: list[Table]
    borders: np.ndarray
    value_bytes: int
    counts: Counts

    def joined(self) -> Columns:
        return join_tables(self.tables).gather()


class _Cutter:
    """A block is the rows that start in one stretch of `STORED_BLOCK_BYTES` of their part."""

    def __init__(self, part_starts: np.ndarray) -> None:
        self._part_starts = part_starts
        self._part = self._offset = 0  # Where the next row starts, unless it opens a new part.
        self._stretch = -1
        self._held: list[Table] = []
        self._sizes: list[np.ndarray] = []
        self._starts: list[int] = []  # The first row of each held block. The last may still grow.
        self._rows = self._bytes = 0
        self._counts: list[Counts] = []

    def add(self, block: Block) -> Iterator[Job]:
        self._counts.append(block.counts)
        if not len(table := block.table):
            return
        sizes = table.row_bytes() + ROW_OVERHEAD
        self._starts += (self._rows + self._block_starts(table, sizes)).tolist()
        self._held.append(table)
        self._sizes.append(sizes)
        self._rows += len(table)
        self._bytes += int(sizes.sum())
        if len(self._starts) > 1 and self._bytes >= _JOB_BYTES // 16:
            yield self._job(self._starts)

    def _block_starts(self, table: Table, sizes: np.ndarray) -> np.ndarray:
        offsets = offsets_of(sizes) + self._offset
        parts = np.searchsorted(self._part_starts, table.keys[:, CHUNK], "right")
        opens_part = np.diff(parts, prepend=self._part) != 0
        for row in np.flatnonzero(opens_part).tolist():
            offsets[row:] -= offsets[row]
        stretches = offsets[:-1] // STORED_BLOCK_BYTES
        opens_block = opens_part | (np.diff(stretches, prepend=self._stretch) != 0)
        self._part, self._offset, self._stretch = parts[-1], offsets[-1], stretches[-1]
        return np.flatnonzero(opens_block)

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
        job = Job(tables, np.array(borders), self._bytes - held_bytes, add_counts(*self._counts))
        self._held, self._sizes, self._counts = rest, [sizes], []
        self._starts, self._rows, self._bytes = [0], len(sizes), held_bytes
        return job


def jobs_of(
    stage: Stage, workers: Workers, part: range | None = None
) -> Generator[Job, None, None]:
    """The stage's first pass, or one part of it."""
    parts: list[range | None] = parts_of(stage) if part is None else [part]
    # Rows that a function has regrouped no longer say which chunk they are from.
    apart = len(parts) == 1 or any(isinstance(each, MapBlocks) for each in stage.lineage())
    readings: list[range | None] = parts if apart else [None]
    starts = [] if apart else [each.start for each in parts if each]
    for chunks in readings:
        cutter = _Cutter(np.array(starts, np.int64))
        try:
            with closing(stage.open(Request(workers, chunks=chunks))) as blocks:
                for block in _gathered(stage, split_blocks(blocks, _JOB_BYTES), workers):
                    yield from cutter.add(block)
        except Exception:
            yield cutter.finish()  # The rows before an error come out before it.
            raise
        yield cutter.finish()


def _gathered(stage: Stage, blocks: Iterable[Block], workers: Workers) -> Iterable[Block]:
    if stage.level == "examples":
        return blocks
    return workers.map(lambda block: block._replace(table=block.table.gather()), blocks, "gather")


class _Encoded(NamedTuple):
    job: Job
    table: Columns
    layouts: list[Layout]
    blocks: list[bytes]
    entries: np.ndarray


@dataclass
class ShardWriter:
    """Writes shards named `<stem>-<number>.shard`. Nothing refers to them until it has finished."""

    folder: Folder
    stem: str
    level: str
    options: WriteOptions

    def __post_init__(self) -> None:
        self._file: NewFile | None = None
        self._pid = os.getpid()
        self._shards: list[list] = []
        self._index: list[bytes] = []
        self._schema: list[Layout] = []
        self._counts: Counter[str] = Counter()
        self._value_bytes = 0

    def write(self, jobs: Iterable[Job], workers: Workers) -> Iterator[tuple[Columns, Counts]]:
        """Yields each job's rows and counts once they are written."""
        share = buffered(self.options.buffer_size, lambda job: int(job.borders[-1]))
        for job, table, layouts, blocks, index in workers.map(
            self._encode, jobs, "snapshot", threads=self.options.threads, share=share
        ):
            self._append(blocks)
            self._index.append(index.tobytes())
            self._schema = merge_layouts(self._schema, layouts)
            self._counts.update(job.counts)
            self._value_bytes += job.value_bytes
            yield table, job.counts

    def _encode(self, job: Job) -> _Encoded:
        index = np.zeros(len(job.borders) - 1, INDEX_ENTRY)
        if not len(index):
            return _Encoded(job, EMPTY, [], [], index)
        table = job.joined()
        columns = table.columns
        layouts, blocks = encode_blocks(columns, job.borders, self.options.compression)
        index["rows"], index["size"] = np.diff(job.borders), list(map(len, blocks))
        index["checksum"] = np.fromiter(map(xxh3_64_intdigest, blocks), np.uint64)
        return _Encoded(job, Columns(columns, table.keys), layouts, blocks, index)

    def _append(self, blocks: list[bytes]) -> None:
        pending: list[bytes] = []
        size = self._file.size if self._file else 0
        for block in blocks:
            if self._file is None or size + len(block) > self.options.shard_size_bytes:
                self._flush(pending)
                self._close()
                self._shards.append([f"{self.stem}-{len(self._shards):08x}.shard", 0])
                self._file, size = self.folder.create(self._shards[-1][0]), 0
            pending.append(block)
            size += len(block)
            self._shards[-1][1] += 1
        self._flush(pending)

    def _flush(self, pending: list[bytes]) -> None:
        if self._file and pending:
            self._file.write(b"".join(pending))
            pending.clear()

    def _close(self) -> None:
        if self._file:
            self._file.finish()
            self._file = None

    def finish(self) -> Manifest:
        self._close()
        return Manifest(
            self.options.compression,
            self.level,
            self._schema,
            dict(self._counts),
            self._value_bytes,
            self._shards,
            b"".join(self._index),
        )

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file and self._pid == os.getpid():
            self._file.discard()
