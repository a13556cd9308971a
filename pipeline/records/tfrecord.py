"""TFRecord files as a source of raw records, in the column `record`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from pipeline.columns import Bytes
from pipeline.columns.spans import offsets_of
from pipeline.engine.checks import one_of
from pipeline.engine.stage import SETTING, Kinds, Request
from pipeline.engine.table import CHUNK, PLACE, Columns, make_keys
from pipeline.errors import DataError
from pipeline.records.checksums import damaged_payloads
from pipeline.records.framing import (
    FRAME_BYTES,
    HEADER_BYTES,
    READ_BYTES,
    Damage,
    Run,
    find_borders,
    is_header,
    read_runs,
)
from pipeline.records.index import ChunkIndex
from pipeline.sources.base import (
    INTERLEAVED_STREAMS,
    Piece,
    SeekableSource,
    SequentialSource,
    Source,
    chunk_size,
)
from pipeline.sources.files import File, Files, is_url
from pipeline.sources.streams import MAX_RECORD_BYTES, compression_of, open_bytes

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
    large = sum(files.identity()) > _MAX_INDEXED_BYTES and len(files) >= INTERLEAVED_STREAMS
    if large or any(is_url(file.path) or _compression(file, compression) for file in files):
        return StreamedRecords(files, max_record_bytes, skip_bad, compression)
    return SeekableRecords(files, max_record_bytes, skip_bad)


def _compression(file: File, given: str | None) -> str | None:
    if given:
        return None if given == "none" else given
    # Shards' names seldom say, but only a plain file starts with a length and its CRC.
    with file.open() as stream:
        head = stream.read(HEADER_BYTES)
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
class SeekableRecords(_Records, SeekableSource):
    """A chunk is the records that start in a range of bytes."""

    @cached_property
    def chunk_bytes(self) -> int:
        return chunk_size(sum(self.files.identity()), 64, 32 << 10)

    @cached_property
    def _first_chunks(self) -> np.ndarray:
        return offsets_of(-(-np.array(self.files.identity()) // self.chunk_bytes))

    @cached_property
    def _indexes(self) -> list[ChunkIndex]:
        return [ChunkIndex(file, self.chunk_bytes, self.max_record_bytes) for file in self.files]

    @property
    def num_chunks(self) -> int:
        return int(self._first_chunks[-1])

    @property
    def chunks_per_block(self) -> int:
        return max(1, READ_BYTES * self.num_chunks // max(1, sum(self.files.identity())))

    def file_of(self, chunks: Any) -> Any:
        return np.searchsorted(self._first_chunks, chunks, "right") - 1

    def chunk_order(self, request: Request, done: int) -> Iterator[np.ndarray]:
        # Indexing here, ahead of the threads, keeps them from all doing the same work.
        size = self.chunks_per_block
        for order in super().chunk_order(request, done):
            for start in range(0, len(order), size):
                self._index(order[start : start + size], request.workers.check)
                yield order[start : start + size]

    def _index(self, chunks: np.ndarray, check: Callable[[], None] = lambda: None) -> None:
        chunks = np.sort(chunks)
        files = self.file_of(chunks)
        last_in_file = dict(zip(files.tolist(), chunks - self._first_chunks[files], strict=True))
        for number, chunk in last_in_file.items():
            while self._indexes[number].extend(chunk):
                check()

    def read(self, chunks: np.ndarray) -> Piece:
        self._index(chunks)
        ranges, error = self._ranges(chunks)
        parts = [b""] * len(ranges)
        in_order = sorted((*each, place) for place, each in enumerate(ranges))
        for number, in_file in groupby(in_order, itemgetter(0)):
            with self.files[number].open() as stream:
                for _, start, stop, place in in_file:
                    stream.seek(start)
                    parts[place] = stream.read(stop - start)
        data = b"".join(parts)
        borders = find_borders(data, self.max_record_bytes)
        files, starts, stops = np.array(ranges, np.int64).reshape(-1, 3).T
        bases = offsets_of(stops - starts)
        if borders[-1] != bases[-1]:
            path = self.files[files[bases.searchsorted(borders[-1], "right") - 1]].path
            raise DataError(f"{path}: changed while being read")
        counts = np.diff(borders.searchsorted(bases))
        places = borders[:-1] + np.repeat(starts - bases[:-1], counts)
        owners = np.repeat(self._first_chunks[files], counts) + places // self.chunk_bytes
        piece = self._checked(data, borders, make_keys(owners, places))
        return piece._replace(error=piece.error or error)

    def _ranges(self, chunks: np.ndarray) -> tuple[list[tuple[int, int, int]], DataError | None]:
        """The file, start and stop of each run of neighbouring chunks, as far as any damage."""
        files, ranges = self.file_of(chunks), []
        runs = np.flatnonzero(np.r_[True, (np.diff(chunks) != 1) | (np.diff(files) != 0)])
        firsts = (chunks - self._first_chunks[files])[runs]
        stops = firsts + np.diff(runs, append=len(chunks))
        for number, first, stop in np.array([files[runs], firsts, stops]).T.tolist():
            index = self._indexes[number]
            ranges.append((number, int(index.borders[first]), int(index.borders[stop])))
            if index.damage and index.damage.offset < stop * self.chunk_bytes:
                return ranges, self._error(self._first_chunks[number], index.damage)
        return ranges, None


@dataclass(frozen=True, eq=False, repr=False)
class StreamedRecords(_Records, SequentialSource):
    """A chunk is a file."""

    compression: str | None = field(default=None, metadata=SETTING)

    @property
    def num_chunks(self) -> int:
        return len(self.files)

    def stream(self, chunk: int) -> Generator[Callable[[], Piece], None, None]:
        def piece(run: Run) -> Piece:
            keys = make_keys(chunk, run.offset + run.borders[:-1])
            return self._checked(run.data, run.borders, keys)

        file = self.files[chunk]
        with open_bytes(file, _compression(file, self.compression)) as stream:
            try:
                for run in read_runs(stream, 0, _STREAM_PIECE_BYTES, self.max_record_bytes):
                    yield partial(piece, run)
            except Damage as damage:
                raise self._error(chunk, damage) from None
