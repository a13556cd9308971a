"""TFRecord files as a source of raw records, in the column `record`."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipeline.columns import Bytes
from pipeline.columns.table import CHUNK, PLACE, Columns, make_keys
from pipeline.engine.checks import one_of
from pipeline.engine.facts import Kinds
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Request
from pipeline.errors import DataError
from pipeline.records.tfrecord.checksums import damaged_payloads
from pipeline.records.tfrecord.framing import (
    FRAME_BYTES,
    HEADER_BYTES,
    READ_BYTES,
    Damage,
    Run,
    find_borders,
    is_header,
    read_runs,
)
from pipeline.records.tfrecord.index import ChunkIndex
from pipeline.sources.base import INTERLEAVED_STREAMS, Parser, Piece, SequentialSource, Source
from pipeline.sources.files.chunked import ChunkedFiles
from pipeline.sources.files.file import read_starts
from pipeline.sources.files.finding import File, Files, is_url
from pipeline.sources.files.paths import compression_of
from pipeline.sources.files.streams import MAX_RECORD_BYTES, open_bytes

_STREAM_PIECE_BYTES = 512 << 10  # Part of the order of a shuffle, and so of saved state.
# A shuffle indexes every file before its first output. Past this size that takes too long, so
# files are streamed instead if there are enough of them to interleave.
_MAX_INDEXED_BYTES = 1 << 30


def read_records(
    files: Files,
    compression: str | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    skip_bad: bool = False,
) -> Source:
    """With no `compression`, each file's first bytes tell it."""
    one_of("compression", compression, (None, "none", "gzip", "zlib", "bz2", "xz", "zstd"))
    streamed = StreamedRecords(files, max_record_bytes, skip_bad, compression)
    # For remote files the planner chooses, since saved state and snapshots may need the streams.
    return streamed if any(is_url(file.path) for file in files) else streamed.seekable


def _compressions(files: Sequence[File], given: str | None) -> list[str | None]:
    if given:
        return [None if given == "none" else given] * len(files)
    return list(map(_compression, files, read_starts(files, HEADER_BYTES)))


def _compression(file: File, head: bytes) -> str | None:
    # Shards' names seldom say, but only a plain file starts with a length and its CRC.
    if len(head) < 2 or is_header(head):
        return None
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    is_zlib = head[0] & 0x8F == 8 and (head[0] << 8 | head[1]) % 31 == 0
    return "zlib" if is_zlib else compression_of(file.path)


@dataclass(frozen=True, eq=False, repr=False)
class _Records(Source):
    """A record's `PLACE` is its offset in the file, once decompressed."""

    name = "read_tfrecord"
    files: Files
    max_record_bytes: int = field(default=MAX_RECORD_BYTES, metadata=SETTING)
    skip_bad: bool = False

    @property
    def kinds(self) -> Kinds:
        return {"record": "bytes"}

    def file_of(self, chunks: Any) -> Any:
        return chunks

    def locate(self, key: np.ndarray) -> str:
        return f"{self.files[self.file_of(key[CHUNK])].path}, the record at byte {key[PLACE]}"

    def _error(self, chunk: int, damage: Damage) -> DataError:
        return DataError(f"{self.locate(np.array([chunk, damage.offset]))}: {damage.cause}")

    def _checked(self, data: bytes, borders: np.ndarray, keys: np.ndarray) -> Piece:
        buffer = np.frombuffer(data, np.uint8)
        column = Bytes.from_spans(
            buffer, borders[:-1] + HEADER_BYTES, np.diff(borders) - FRAME_BYTES
        )
        table, counts = Columns({"record": column}, keys), {"bytes_read": int(borders[-1])}
        if not len(bad := damaged_payloads(buffer, borders)):
            return Piece(table, counts)
        if self.skip_bad:
            good = np.delete(np.arange(len(table)), bad)
            table = Columns({"record": column[good]}, keys[good])
            return Piece(table, {**counts, "filtered/bad_record": len(bad)})
        cause = "the record fails its CRC check, so the file is damaged"
        error = DataError(f"{self.locate(keys[bad[0]])}: {cause}")
        return Piece(table.take(slice(0, bad[0])), counts, error)


@dataclass(frozen=True, eq=False, repr=False)
class SeekableRecords(_Records, ChunkedFiles):
    """A chunk is the records that start in a range of bytes."""

    @cached_property
    def _indexes(self) -> list[ChunkIndex]:
        return [ChunkIndex(file, self.chunk_bytes, self.max_record_bytes) for file in self.files]

    @property
    def chunks_per_block(self) -> int:
        return self.chunks_in(READ_BYTES)

    def file_of(self, chunks: Any) -> Any:
        return self.part_of(chunks)

    def chunk_order(self, request: Request, done: int) -> Iterator[np.ndarray]:
        # Indexing here, ahead of the threads, keeps them from all doing the same work.
        size = self.chunks_per_block
        for order in super().chunk_order(request, done):
            for start in range(0, len(order), size):
                files, _, stops = self.runs_in(order[start : start + size])
                for number, stop in zip(files.tolist(), stops.tolist(), strict=True):
                    while self._indexes[number].extend(stop):
                        request.workers.check()
                yield order[start : start + size]

    def read(self, chunks: np.ndarray) -> Piece:
        ranges, error = self._ranges(chunks)
        data = b"".join(self.read_ranges(chunks, ranges))
        borders = find_borders(data, self.max_record_bytes)
        if borders[-1] < len(data):
            lost = self.keys_in(ranges, borders[-1:])[0]
            raise DataError(f"{self.locate(lost)}: the file changed while being read")
        piece = self._checked(data, borders, self.keys_in(ranges, borders[:-1]))
        return piece._replace(error=piece.error or error)

    def _ranges(self, chunks: np.ndarray) -> tuple[list[tuple[int, int, int]], DataError | None]:
        """The file, start and stop of each run of neighbouring chunks, as far as any damage."""
        ranges = []
        for number, first, stop in np.transpose(self.runs_in(chunks)).tolist():
            index = self._indexes[number]
            while index.extend(stop):
                pass
            ranges.append((number, int(index.borders[first]), int(index.borders[stop])))
            if index.damage and index.damage.offset < stop * self.chunk_bytes:
                return ranges, self._error(self.first_chunks[number], index.damage)
        return ranges, None


@dataclass(frozen=True, eq=False, repr=False)
class StreamedRecords(_Records, SequentialSource):
    """A chunk is a file."""

    compression: str | None = field(default=None, metadata=SETTING)

    @property
    def num_chunks(self) -> int:
        return len(self.files)

    @cached_property
    def seekable(self) -> Source:
        files = self.files
        large = sum(files.identity()) > _MAX_INDEXED_BYTES and len(files) >= INTERLEAVED_STREAMS
        if large or any(_compressions(files, self.compression)):
            return self
        return SeekableRecords(files, self.max_record_bytes, self.skip_bad)

    def stream(self, request: Request, chunk: int) -> Generator[Parser, None, None]:
        def piece(run: Run) -> Piece:
            keys = make_keys(chunk, run.offset + run.borders[:-1])
            return self._checked(run.data, run.borders, keys)

        file = self.files[chunk]
        with open_bytes(file, _compressions([file], self.compression)[0]) as stream:
            try:
                for run in read_runs(stream, 0, _STREAM_PIECE_BYTES, self.max_record_bytes):
                    yield partial(piece, run)
            except Damage as damage:
                raise self._error(chunk, damage) from None
