"""Files of lines: finds whole lines in any byte range, or in a stream, for a format to parse."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.columns.table import CHUNK, EMPTY, PLACE, Columns, Index, join_tables, make_keys
from pipeline.engine.block import BLOCK_BYTES, Counts, add_counts
from pipeline.engine.facts import Kinds
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Request, Stage
from pipeline.errors import DataError
from pipeline.sources.bad_records import parse_good_rows
from pipeline.sources.base import Joinable, Parser, Piece, SequentialSource, Source
from pipeline.sources.files.chunked import ChunkedFiles, Span
from pipeline.sources.files.finding import Files
from pipeline.sources.files.overlap import OVERLAPPED_CALLS, map_overlapped
from pipeline.sources.files.paths import compression_of, is_url
from pipeline.sources.files.streams import MAX_RECORD_BYTES, is_utf8
from pipeline.sources.files.version import FileReader
from pipeline.sources.text.line_blocks import (
    CR_ONLY,
    LineBlock,
    check_encoding,
    check_lengths,
    first_lines,
    has_cr_line_ends,
    line_blocks,
    other_kind_of_file,
    too_long,
)
from pipeline.sources.text.line_format import LineFormat, Records

_START_BYTES = 8 << 10
_MAX_COUNTED_BYTES = 1 << 30  # Further into a file, an error gives the offset and not the line.


def is_seekable(files: Files, encoding: str) -> bool:
    return is_utf8(encoding) and not any(compression_of(file.path) for file in files)


def read_lines(
    files: Files, format: LineFormat, encoding: str, max_record_bytes: int, skip_bad: bool = False
) -> Source:
    seekable = is_seekable(files, encoding) and not format.spans_lines
    kind = SeekableLines if seekable else StreamedLines
    return kind(
        files, format, max_record_bytes, "utf-8" if is_utf8(encoding) else encoding, skip_bad
    )


@dataclass(frozen=True, eq=False, repr=False)
class _Lines(Source):
    files: Files
    format: LineFormat
    max_record_bytes: int = field(default=MAX_RECORD_BYTES, metadata=SETTING)
    encoding: str = "utf-8"
    skip_bad: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.format.name

    @property
    def kinds(self) -> Kinds | None:
        return self.format.kinds

    def unrevised(self) -> Stage:
        stage: Any = super().unrevised()
        format = self.format.unrevised()
        return stage if format == self.format else replace(stage, format=format)

    def _layout(self, number: int) -> tuple[LineFormat, int]:
        file = self.files[number]
        with closing(first_lines(file, self.encoding, self.max_record_bytes)) as head:
            return self.format.for_file(file.path, head)

    def _read_remote_headers(self, read: Callable[[int], object], numbers: Iterable[int]) -> None:
        """Calls `read` for the remote files among these, so that their requests overlap."""

        def attempt(number: int) -> None:
            with suppress(DataError):  # It is raised when the file's turn comes.
                read(number)

        if len(remote := [number for number in numbers if is_url(self.files[number].path)]) > 1:
            map_overlapped(attempt, remote)

    def _parse(self, records: Records, keys: np.ndarray) -> Piece:
        def parse(rows: Index) -> tuple[Columns, Counts]:
            check_lengths(lines := records.lines[rows], self.max_record_bytes)
            if not records.checks_encoding:
                check_encoding(lines, self.encoding)
            return records.parse(rows, keys[rows])

        counts = {"bytes_read": len(records.lines.buffer)}
        return parse_good_rows(parse, keys, self.locate, self.skip_bad, counts)


class _Range:
    """Neighbouring chunks of a file, and once they are read, the lines that start in them."""

    format: LineFormat | None = None
    data: bytes | memoryview = b""
    error: DataError | None = None

    def __init__(self, file: int, start: int, stop: int) -> None:
        self.file, self.start, self.stop = file, start, stop


class SeekableLines(_Lines, ChunkedFiles):
    """A chunk is the lines that start in a byte range. A line's `PLACE` is its offset."""

    @property
    def chunks_per_block(self) -> int:
        # Scans are so quick that in smaller blocks the threads mostly wait for the GIL.
        return self.chunks_in(2 * BLOCK_BYTES)

    def read(self, chunks: np.ndarray) -> Piece:
        order = np.argsort(chunks)
        rising = chunks[order]
        if 4 * np.count_nonzero(np.diff(rising) != 1) < np.count_nonzero(np.diff(chunks) != 1) - 8:
            # A shuffle of small files asks for all their tiny chunks. Read in order, they join up.
            piece = self._read(rising)
            if not piece.error:
                asked = order[np.searchsorted(rising, piece.table.keys[:, CHUNK])]
                table = piece.table.take(np.argsort(asked, kind="stable"))
                return piece._replace(table=Columns(table.stored, table.keys))
        return self._read(chunks)

    def _read(self, chunks: np.ndarray) -> Piece:
        ranges = self._read_ranges(chunks)
        failed = next((i for i, each in enumerate(ranges) if each.error), len(ranges) - 1)
        filled = (each for each in ranges[: failed + 1] if each.data)
        pieces = []
        # Files whose columns lie in the same order, as nearly all do, are parsed together.
        for format, alike in groupby(filled, lambda each: each.format or self.format):
            pieces.append(self._piece(format, list(alike)))
            if pieces[-1].error:
                break
        return Piece(
            join_tables([piece.table for piece in pieces] or [EMPTY]).gather(),
            add_counts(*(piece.counts for piece in pieces)),
            (pieces[-1].error if pieces else None) or ranges[failed].error,
        )

    def _read_ranges(self, chunks: np.ndarray) -> list[_Range]:
        files, starts, stops = self.runs_in(chunks)
        offsets = (np.stack([starts, stops]) * self.chunk_bytes).tolist()
        ranges = list(map(_Range, files.tolist(), *offsets))
        in_order = sorted(ranges, key=lambda each: (each.file, each.start))
        open_file = self.opener(chunks, self._likely_reads(in_order))

        def read_header(number: int) -> None:
            with open_file(number) as stream:
                self._first_record(stream, number)

        self._read_remote_headers(read_header, set(files.tolist()).difference(self._first_records))
        for number, group in groupby(in_order, lambda each: each.file):
            in_file = list(group)
            try:
                with open_file(number) as stream:
                    format, first = self._first_record(stream, number)
                    for each in in_file:
                        each.format = format
                        self._fill(each, stream, first)
            except DataError as error:
                for each in in_file:
                    each.data, each.error = b"", error
        return ranges

    def _likely_reads(self, ranges: list[_Range]) -> Iterator[Span]:
        """What reading the ranges takes, unless the last line of one is very long."""
        for number in {each.file for each in ranges}.difference(self._first_records):
            yield number, 0, _START_BYTES
        for each in ranges:
            more = (each.stop - each.start) // 32 + _START_BYTES
            yield each.file, max(each.start - 1, 0), each.stop + more

    @cached_property
    def _first_records(self) -> dict[int, tuple[LineFormat, int]]:
        return {}

    def _first_record(self, stream: FileReader, number: int) -> tuple[LineFormat, int]:
        """The file's format, and the offset after its byte-order mark and its header."""
        if number not in self._first_records:
            if cause := other_kind_of_file(start := stream.read(_START_BYTES)):
                raise DataError(f"{self.files[number].path}, line 1: {cause}")
            plain = self.format.for_start(start)
            format, skipped = (plain, 0) if plain else self._layout(number)
            mark = len(BOM_UTF8) * start.startswith(BOM_UTF8)
            self._first_records[number] = format, mark + skipped
        return self._first_records[number]

    def _fill(self, span: _Range, stream: FileReader, first_record: int) -> None:
        """Reads the lines that start in the range, and moves its `start` to the first of them."""
        origin = max(span.start - 1, first_record)
        last = min(span.stop, self.files[span.file].size) - origin - 1
        if last < 0:
            return
        stream.seek(origin)
        data = stream.read(last + last // 32 + 1025)  # The last line most likely ends in these.
        first = data.find(b"\n", 0, last) + 1 if span.start > first_record else 0
        if span.start > first_record and not first:
            return
        span.start = origin + first
        if end := data.find(b"\n", last) + 1:
            span.data = memoryview(data)[first:end]
            return
        # The last line runs on. It is measured before it is held, in case it is past the limit.
        whole, size = data.rfind(b"\n") + 1, len(data)
        while not end and size - whole <= self.max_record_bytes + 1:
            more = stream.read(min(4 * size, BLOCK_BYTES))
            if (found := more.find(b"\n") + 1) or not more:
                end = size + found
            size += len(more)
        cause = None if end else too_long(self.max_record_bytes)
        if end > len(data):
            stream.seek(origin)
            data = stream.read(end)
        if end and not data.endswith(b"\n"):
            if span.start == first_record and not whole and has_cr_line_ends(data):
                cause = CR_ONLY
            data += b"\n"
        span.data = memoryview(data)[first : whole if cause else None]
        if cause:
            key = np.array([self.first_chunks[span.file], origin + whole])
            span.error = DataError(f"{self.locate(key)}: {cause}")

    def _piece(self, format: LineFormat, ranges: list[_Range]) -> Piece:
        spans = [(each.file, each.start, each.start + len(each.data)) for each in ranges]
        data = b"".join([each.data for each in ranges]) if len(ranges) > 1 else ranges[0].data
        for each in ranges:
            each.data = b""  # Freed now, so that the parser reuses its memory.
        records = format.records(np.frombuffer(data, np.uint8))
        return self._parse(records, self.keys_in(spans, records.lines.starts))

    def file_of(self, chunks: Any) -> Any:
        return self.part_of(chunks)

    def locate(self, key: np.ndarray) -> str:
        file, offset = self.files[self.part_of(key[CHUNK])], int(key[PLACE])
        if offset > _MAX_COUNTED_BYTES:
            return f"{file.path}, the line at byte {offset}"
        # `origins` asks about every example of a batch, so the file is counted through only once.
        before, blocks = self._lines_before_blocks.get(file, [0]).copy(), offset // BLOCK_BYTES
        with file.open() as stream:
            stream.seek(min(blocks, len(before) - 1) * BLOCK_BYTES)
            while len(before) <= blocks:
                before.append(before[-1] + stream.read(BLOCK_BYTES).count(b"\n"))
            line = 1 + before[blocks] + stream.read(offset % BLOCK_BYTES).count(b"\n")
        self._lines_before_blocks[file] = before
        return f"{file.path}, line {line}"

    @cached_property
    def _lines_before_blocks(self) -> dict[object, list[int]]:
        return {}


class StreamedLines(_Lines, SequentialSource):
    """A chunk is a compressed, re-encoded or quoted file. `PLACE` is a line's number, from 0."""

    @property
    def num_chunks(self) -> int:
        return len(self.files)

    @cached_property
    def _next_layouts(self) -> dict[int, tuple[LineFormat, int]]:
        """Those of the remote files that are about to be streamed."""
        return {}

    def chunk_order(self, request: Request, start: int) -> Iterator[np.ndarray]:
        def read_header(number: int) -> None:
            self._next_layouts[number] = self._layout(number)

        for order in super().chunk_order(request, start):
            for first in range(0, len(order), OVERLAPPED_CALLS):
                chunks = order[first : first + OVERLAPPED_CALLS]
                self._read_remote_headers(read_header, chunks.tolist())
                yield chunks

    def stream(self, request: Request, chunk: int) -> Generator[Parser, None, None]:
        known = self._next_layouts.pop(chunk, None)
        format, skipped = known or self._layout(chunk)
        blocks = line_blocks(
            self.files[chunk], self.encoding, self.max_record_bytes, skipped, format.end_of_records
        )
        with closing(blocks):
            for block in blocks:
                yield Joinable(self._piece, format, (chunk, block), len(block.buffer))

    def _piece(self, format: LineFormat, blocks: list[tuple[int, LineBlock]]) -> Piece:
        buffers = [block.buffer for _, block in blocks]
        records = format.records(np.concatenate(buffers) if len(blocks) > 1 else buffers[0])
        chunks, lines, sizes = np.array([(c, b.line, len(b.buffer)) for c, b in blocks]).T
        firsts = np.searchsorted(records.lines.starts, offsets_of(sizes))
        counts = np.diff(firsts)
        numbers = np.arange(len(records.lines)) if records.numbers is None else records.numbers
        places = numbers + np.repeat(lines - numbers[firsts[:-1]], counts)
        return self._parse(records, make_keys(np.repeat(chunks, counts), places))

    def file_of(self, chunks: Any) -> Any:
        return chunks

    def locate(self, key: np.ndarray) -> str:
        return f"{self.files[key[CHUNK]].path}, line {key[PLACE] + 1}"
