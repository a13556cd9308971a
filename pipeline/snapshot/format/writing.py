"""Encodes blocks, and writes them and the pages of their index to shards."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.columns.misfits import MISFITS
from pipeline.columns.table import EMPTY, Columns
from pipeline.engine.block import Counts
from pipeline.engine.threads import Workers
from pipeline.snapshot.format.blocks import EncodedBlocks, Layout, encode_blocks, merge_layouts
from pipeline.snapshot.format.cutting import Job
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.format.pages import NewPage, numbered_pages
from pipeline.snapshot.options import WriteOptions, buffered
from pipeline.snapshot.store.folders import Folder, NewFile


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
        self._shards: list[list] = []  # The name and the size of each.
        self._pending: list[bytes] = []  # The end of the last shard, not yet written.
        self._page = NewPage()
        self._pages: list[bytes] = []
        self._schema: list[Layout] = []
        self._counts: Counter[str] = Counter()
        self._value_bytes = 0

    def write(self, jobs: Iterable[Job], workers: Workers) -> Iterator[tuple[Columns, Counts]]:
        """Yields each job's rows and counts once its values are written."""
        share = buffered(self.options.buffer_size, lambda job: int(job.borders[-1]))
        for job, table, (layouts, records, runs) in workers.map(
            self._encode, jobs, "snapshot", threads=self.options.threads, share=share
        ):
            blocks = zip(job.opens_part, np.diff(job.borders).tolist(), records, runs, strict=True)
            for opens_part, rows, record, run in blocks:
                if opens_part or self._page.is_full:
                    self._end_page()
                if run is not None:
                    place = self._append(run)
                self._page.add(rows, record, *place)
            self._flush()
            visible = [layout for layout in layouts if layout[0] != MISFITS]
            self._schema = merge_layouts(self._schema, visible)
            self._counts.update(job.counts)
            self._value_bytes += job.value_bytes
            yield table, job.counts

    def _encode(self, job: Job) -> tuple[Job, Columns, EncodedBlocks]:
        if len(job.borders) == 1:
            return job, EMPTY, EncodedBlocks([], [], [])
        table = job.joined()
        columns = table.stored
        run_bytes = self.options.shard_size_bytes // 8  # A run lies in one shard.
        encoded = encode_blocks(columns, job.borders, self.options.compression, run_bytes)
        return job, Columns(columns, table.keys), encoded

    def _end_page(self) -> None:
        page, self._page = self._page, NewPage()
        if content := page.content():
            self._pages.append(page.entry(*self._append([content])))

    def _append(self, pieces: list[bytes]) -> tuple[str, int]:
        """Returns the name of the shard that takes the pieces, and where they start there."""
        offset, size = self._shards[-1][1] if self._shards else 0, sum(map(len, pieces))
        is_full = size and offset and offset + size > self.options.shard_size_bytes
        if self._file is None or is_full:
            self._close()
            self._shards.append([f"{self.stem}-{len(self._shards):08x}.shard", 0])
            self._file, offset = self.folder.create(self._shards[-1][0]), 0
        self._pending += pieces
        self._shards[-1][1] += size
        return self._shards[-1][0], offset

    def _flush(self) -> None:
        if self._file and self._pending:
            self._file.write(b"".join(self._pending))
            self._pending.clear()

    def _close(self) -> None:
        self._flush()
        if self._file:
            self._file.finish()
            self._file = None

    def finish(self) -> Manifest:
        self._end_page()
        self._close()
        return Manifest(
            self.options.compression,
            self.level,
            self._schema,
            dict(self._counts),
            self._value_bytes,
            self._shards,
            numbered_pages(self._pages),
        )

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file and self._pid == os.getpid():
            self._file.discard()
