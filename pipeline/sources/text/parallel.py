"""Parallel text: line i of each column's file belongs to example i."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipeline.columns import Text
from pipeline.columns.spans import span_indices
from pipeline.columns.table import CHUNK, PLACE, Columns, Index, make_keys
from pipeline.engine.block import BLOCK_BYTES, Counts
from pipeline.engine.facts import Kinds
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Request
from pipeline.errors import DataError
from pipeline.sources.bad_records import BadRows, parse_good_rows
from pipeline.sources.base import Parser, Piece, SequentialSource, Source
from pipeline.sources.files.chunked import ChunkedFiles
from pipeline.sources.files.finding import File, Files
from pipeline.sources.files.streams import MAX_RECORD_BYTES
from pipeline.sources.text.line_blocks import check_encoding, check_lengths, line_blocks, lines_of

_MAX_CHUNK_LINES = 128


@dataclass(frozen=True, eq=False, repr=False)
class _Parallel(Source):
    """A part is one file for each column. A line's `PLACE` is its number, from 0."""

    name = "read_parallel"
    files: Files  # Part by part.
    names: tuple[str, ...]
    encoding: str = "utf-8"
    skip_bad: bool = False
    max_record_bytes: int = field(default=MAX_RECORD_BYTES, metadata=SETTING)

    @property
    def kinds(self) -> Kinds:
        return dict.fromkeys(self.names, "text")

    @property
    def _num_parts(self) -> int:
        return len(self.files) // len(self.names)

    def _part(self, part: int) -> Sequence[File]:
        return self.files[part * len(self.names) : (part + 1) * len(self.names)]

    def file_of(self, chunks: Any) -> Any:
        """The part of each chunk, which is also the number of its file in each column."""
        return chunks

    def locate(self, key: np.ndarray) -> str:
        paths = (f"{file.path}" for file in self._part(self.file_of(key[CHUNK])))
        return f"{' and '.join(paths)}, line {key[PLACE] + 1}"

    def _parse(self, sides: list[Text], keys: np.ndarray, size: int) -> Piece:
        def parse(rows: Index) -> tuple[Columns, Counts]:
            columns = {name: side[rows] for name, side in zip(self.names, sides, strict=True)}
            for name, lines in columns.items():
                try:
                    check_lengths(lines, self.max_record_bytes)
                    check_encoding(lines, self.encoding)
                except BadRows as bad:
                    bad.cause = f"in {name!r}, {bad.cause}"
                    raise
            return Columns(columns, keys[rows]), {}

        return parse_good_rows(parse, keys, self.locate, self.skip_bad, {"bytes_read": size})

    def _unequal(self, part: int, counts: Sequence[int]) -> DataError:
        files = zip(self._part(part), counts, strict=True)
        sizes = ", ".join(f"{file.path} has {count}" for file, count in files)
        return DataError(f"parallel files must have equally many lines, but {sizes}")


class StreamedParallel(_Parallel, SequentialSource):
    """A chunk is a part."""

    @property
    def num_chunks(self) -> int:
        return self._num_parts

    def stream(self, request: Request, chunk: int) -> Generator[Parser, None, None]:
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(line_blocks(f, self.encoding, self.max_record_bytes)))
                for f in self._part(chunk)
            ]
            held, line = [Text.from_rows([])] * len(streams), 0
            while True:
                size = 0
                for side, blocks in enumerate(streams):
                    if not len(held[side]) and (block := next(blocks, None)):
                        held[side] = lines_of(block.buffer)
                        size += len(block.buffer)
                if not (count := min(map(len, held))):
                    break
                keys = make_keys(chunk, line + np.arange(count))
                yield partial(self._parse, [lines[:count] for lines in held], keys, size)
                held, line = [lines[count:] for lines in held], line + count
            if any(map(len, held)):
                rest = [sum(len(lines_of(block.buffer)) for block in blocks) for blocks in streams]
                raise self._unequal(chunk, (np.add(rest, list(map(len, held))) + line).tolist())


class SeekableParallel(_Parallel, ChunkedFiles):
    """A chunk is a range of lines.

    The files are scanned once for line ends. That lets shuffles and shards reach any part of the
    corpus, and finds files of unequal length before a misaligned pair is delivered.
    """

    @cached_property
    def _index(self) -> tuple[list[list[np.ndarray]], np.ndarray, int]:
        """The offsets of each file's chunks, the lines in each part, and the lines in a chunk."""
        step = self._lines_per_chunk()
        offsets, counts = [], []
        for part in range(self._num_parts):
            borders, lines = zip(
                *(self._scan(file, step) for file in self._part(part)), strict=True
            )
            if len(set(lines)) > 1:
                raise self._unequal(part, lines)
            offsets.append(list(borders))
            counts.append(lines[0])
        return offsets, np.array(counts), step

    def _lines_per_chunk(self) -> int:
        with max(self.files, key=lambda file: file.size).open() as stream:
            start = stream.read(256 << 10)
        line_bytes = len(self.names) * (len(start) + 1) / (start.count(b"\n") + 1)
        return int(np.clip(self.chunk_bytes / line_bytes, 1, _MAX_CHUNK_LINES))

    def _scan(self, file: File, step: int) -> tuple[np.ndarray, int]:
        with file.open() as stream:
            offset = len(BOM_UTF8) * (stream.read(len(BOM_UTF8)) == BOM_UTF8)
        starts, lines = [], 0
        for block in line_blocks(file, self.encoding, self.max_record_bytes):
            in_block = lines_of(block.buffer).starts
            starts.append(offset + in_block[-lines % step :: step])
            offset, lines = offset + len(block.buffer), lines + len(in_block)
        return np.concatenate([*starts, [file.size]]), lines

    def chunks_by_part(self) -> np.ndarray:
        _, lines, step = self._index
        return -(-lines // step)

    @property
    def chunks_per_block(self) -> int:
        return self.chunks_in(BLOCK_BYTES)

    def file_of(self, chunks: Any) -> Any:
        return self.part_of(chunks)

    def read(self, chunks: np.ndarray) -> Piece:
        _, lines, step = self._index
        parts = self.part_of(chunks)
        firsts = (chunks - self.first_chunks[parts]) * step
        sizes = np.minimum(step, lines[parts] - firsts)
        keys = make_keys(np.repeat(chunks, sizes), span_indices(firsts, sizes))
        runs = np.transpose(self.runs_in(chunks)).tolist()
        sides = [self._read_side(side, chunks, runs) for side in range(len(self.names))]
        if any(len(side) != len(keys) for side in sides):
            raise DataError(f"{self.locate(keys[0])}: a file changed while it was being read")
        return self._parse(sides, keys, sum(len(side.buffer) for side in sides))

    def _read_side(self, side: int, chunks: np.ndarray, runs: list[list[int]]) -> Text:
        ranges = []
        for part, start, stop in runs:
            borders = self._index[0][part][side]
            number = part * len(self.names) + side
            ranges.append((number, int(borders[start]), int(borders[stop])))
        texts = self.read_ranges(chunks, ranges)
        data = b"".join(text if text.endswith(b"\n") else text + b"\n" for text in texts)
        return lines_of(np.frombuffer(data, np.uint8))
