"""Encodes blocks, and writes them to shards."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.columns.table import EMPTY, Columns
from pipeline.engine.block import Counts
from pipeline.engine.threads import Workers
from pipeline.snapshot.format.blocks import Layout, encode_blocks, merge_layouts
from pipeline.snapshot.format.cutting import Job
from pipeline.snapshot.format.manifest import INDEX_ENTRY, Manifest
from pipeline.snapshot.options import WriteOptions, buffered
from pipeline.snapshot.store.folders import Folder, NewFile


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
