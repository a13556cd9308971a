"""Files of lines: finds whole lines in any byte range, or in a stream, for a format to parse."""

from __future__ import annotations

from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from typing import IO, Any, ClassVar

import numpy as np

from pipeline.columns import Text
from pipeline.columns.spans import offsets_of
from pipeline.engine.block import BLOCK_BYTES, Counts, add_counts
from pipeline.engine.stage import SETTING, Kinds
from pipeline.engine.table import CHUNK, PLACE, Columns, make_keys
from pipeline.errors import DataError
from pipeline.sources.base import Piece, SeekableSource, SequentialSource, Source, chunk_size
from pipeline.sources.files import Files
from pipeline.sources.streams import is_compressed, is_utf8, open_utf8

MAX_RECORD_BYTES = 256 << 20
_STREAM_PIECE_BYTES = 512 << 10  # Part of the order of a shuffle, and so of saved state.
_MAX_COUNTED_BYTES = 1 << 30  # Further into a file, an error gives the offset and not the line.


class BadLine(Exception):
    """A format's complaint about one of the lines that it was given."""

    def __init__(self, row: int, cause: str) -> None:
        self.row, self.cause = row, cause


class LineFormat(ABC):
    """Turns lines into columns. Subclasses are frozen dataclasses."""

    name: ClassVar[str]

    @property
    @abstractmethod
    def kinds(self) -> Kinds | None: ...

    @abstractmethod
    def parse(self, lines: Text, keys: np.ndarray) -> tuple[Columns, Counts]:
        """Raises `BadLine` at the first bad one. A file's first line has `PLACE` 0."""

    def identity(self) -> dict[str, Any]:
        return dict(vars(self))


def read_lines(files: Files, format: LineFormat, encoding: str, max_record_bytes: int) -> Source:
    if is_utf8(encoding) and not any(map(is_compressed, files)):
        return SeekableLines(files, format, max_record_bytes)
    return StreamedLines(files, format, max_record_bytes, encoding)


@dataclass(frozen=True, eq=False, repr=False)
class _Lines(Source):
    files: Files
    format: LineFormat
    max_record_bytes: int = field(default=MAX_RECORD_BYTES, metadata=SETTING)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.format.name

    @property
    def kinds(self) -> Kinds | None:
        return self.format.kinds

    def _parse(self, data: bytes, keys_at: Callable[[np.ndarray], np.ndarray]) -> Piece:
        """Parses lines that each end in LF. `keys_at` gives the keys of those at some offsets."""
        buffer = np.frombuffer(data, np.uint8)
        breaks = np.flatnonzero(buffer == ord("\n"))
        starts = np.concatenate([[0], breaks + 1])[:-1]
        keys = keys_at(starts)
        ends = breaks - (buffer[breaks - 1] == ord("\r"))
        for row in np.flatnonzero(keys[:, PLACE] == 0).tolist():
            starts[row] += len(BOM_UTF8) * data.startswith(BOM_UTF8, starts[row])
        lines, bad = Text.from_spans(buffer, starts, ends - starts), None
        try:
            data.decode()
        except UnicodeDecodeError as error:
            cause = (
                f"byte {data[error.start]:#04x} is not valid UTF-8; if the file has another"
                " encoding, such as utf-16 or latin-1, pass it as encoding="
            )
            bad = BadLine(int(np.searchsorted(breaks, error.start)), cause)
        while True:  # Again after a bad line, for the lines before it.
            good = slice(0, bad.row if bad else None)
            try:
                table, counts = self.format.parse(lines[good], keys[good])
                break
            except BadLine as error:
                bad = error
        failure = DataError(f"{self.locate(keys[bad.row])}: {bad.cause}") if bad else None
        return Piece(table, add_counts(counts, {"bytes_read": len(data)}), failure)

    def _too_long(self, key: np.ndarray) -> DataError:
        return DataError(
            f"{self.locate(key)}: the line is longer than max_record_bytes"
            f" ({self.max_record_bytes}); raise that if the file is sound"
        )


@dataclass(frozen=True, eq=False, repr=False)
class SeekableLines(_Lines, SeekableSource):
    """A chunk is the lines that start in a byte range. A line's `PLACE` is its offset."""

    @cached_property
    def _chunk_bytes(self) -> int:
        return chunk_size(sum(file.size for file in self.files), 64, 32 << 10)

    @cached_property
    def _first_chunks(self) -> np.ndarray:
        return offsets_of(-(-np.array([file.size for file in self.files]) // self._chunk_bytes))

    @property
    def num_chunks(self) -> int:
        return int(self._first_chunks[-1])

    @property
    def chunks_per_block(self) -> int:
        return max(1, BLOCK_BYTES * self.num_chunks // max(1, sum(self.files.identity())))

    def _file_of(self, chunks: Any) -> Any:
        return np.searchsorted(self._first_chunks, chunks, "right") - 1

    def read(self, chunks: np.ndarray) -> Piece:
        files, size = self._file_of(chunks), self._chunk_bytes
        # Neighbouring chunks are read in one go.
        runs = np.flatnonzero(np.r_[True, (np.diff(chunks) != 1) | (np.diff(files) != 0)])
        starts = (chunks - self._first_chunks[files])[runs] * size
        stops = starts + np.diff(np.r_[runs, len(chunks)]) * size
        files, parts = files[runs], [b""] * len(runs)
        ranges = sorted(
            zip(files.tolist(), starts.tolist(), stops.tolist(), range(len(runs)), strict=True)
        )
        for number, in_file in groupby(ranges, itemgetter(0)):
            with self.files[number].open() as stream:
                for _, start, stop, run in in_file:
                    starts[run], parts[run] = self._lines_in(stream, number, start, stop)
        borders = offsets_of(np.array([len(part) for part in parts]))

        def keys_at(offsets: np.ndarray) -> np.ndarray:
            run = np.searchsorted(borders, offsets, "right") - 1
            places = offsets + (starts - borders[:-1])[run]
            return make_keys(self._first_chunks[files][run] + places // size, places)

        return self._parse(b"".join(parts), keys_at)

    def _lines_in(self, stream: IO[bytes], number: int, start: int, stop: int) -> tuple[int, bytes]:
        """The offset and the bytes of the lines that start in a range."""
        origin, stop = max(start - 1, 0), min(stop, self.files[number].size)
        stream.seek(origin)
        data, last = stream.read(stop - origin + 1024), stop - origin - 1
        first = data.find(b"\n", 0, last) + 1 if start else 0
        if start and not first:
            return start, b""
        parts, size = [], 0
        while not (end := data.find(b"\n", last) + 1):
            parts.append(data)
            size += len(data)
            line_start = parts[0].rfind(b"\n") + 1
            if size - line_start > self.max_record_bytes:
                raise self._too_long(np.array([self._first_chunks[number], origin + line_start]))
            data, last = stream.read(min(4 * size, 16 * BLOCK_BYTES)) or b"\n", 0
        return origin + first, b"".join([*parts, data[:end]])[first:]

    def locate(self, key: np.ndarray) -> str:
        file, offset = self.files[self._file_of(key[CHUNK])], int(key[PLACE])
        if offset > _MAX_COUNTED_BYTES:
            return f"{file.path}, the line at byte {offset}"
        with file.open() as stream:
            sizes = (min(BLOCK_BYTES, offset - at) for at in range(0, offset, BLOCK_BYTES))
            line = 1 + sum(stream.read(size).count(b"\n") for size in sizes)
        return f"{file.path}, line {line}"


@dataclass(frozen=True, eq=False, repr=False)
class StreamedLines(_Lines, SequentialSource):
    """A chunk is a compressed or re-encoded file. A line's `PLACE` is its number, from 0."""

    encoding: str = "utf-8"

    @property
    def num_chunks(self) -> int:
        return len(self.files)

    def stream(self, chunk: int) -> Generator[Callable[[], Piece], None, None]:
        line = 0

        def keys_from(first: int, offsets: np.ndarray) -> np.ndarray:
            return make_keys(chunk, first + np.arange(len(offsets)))

        with open_utf8(self.files[chunk], self.encoding) as stream:
            while data := stream.read(_STREAM_PIECE_BYTES):
                data += stream.readline(self.max_record_bytes + 1)
                if not data.endswith(b"\n"):
                    if len(data) - data.rfind(b"\n") - 1 > self.max_record_bytes:
                        raise self._too_long(np.array([chunk, line + data.count(b"\n")]))
                    data += b"\n"
                yield partial(self._parse, data, partial(keys_from, line))
                line += data.count(b"\n")

    def locate(self, key: np.ndarray) -> str:
        return f"{self.files[key[CHUNK]].path}, line {key[PLACE] + 1}"
