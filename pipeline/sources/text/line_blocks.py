"""Whole lines out of bytes: cutting a stream into blocks of them, and checking their text."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from io import BytesIO
from itertools import islice
from typing import NamedTuple

import numpy as np

from pipeline.columns import Text
from pipeline.errors import DataError
from pipeline.sources.bad_records import BadRows
from pipeline.sources.files.finding import File
from pipeline.sources.files.streams import Stream, is_utf8, open_utf8
from pipeline.sources.text.utf8 import invalid_utf8_rows

LF, CR = b"\n\r"
CR_ONLY = "lines end in CR alone, as on old Macs; save the file with LF or CRLF line ends"
ENCODING_ADVICE = (
    "if the file has another encoding, such as cp1252, latin-1 or utf-16, pass it as encoding="
)

_STREAM_PIECE_BYTES = 1 << 20  # Part of the order of a shuffle, and so of saved state.
HEAD_LINES = 10_000
_UNCLOSED = "a quote that opens in this record is not closed"
_OTHER_FILES = {
    (BOM_UTF16_LE, BOM_UTF16_BE): "the file is UTF-16, not UTF-8; pass encoding='utf-16'",
    (b"\x1f\x8b",): "the file is gzip data, not text; give it a name that ends in .gz",
    (b"\x28\xb5\x2f\xfd",): "the file is zstd data, not text; give it a name that ends in .zst",
    (b"\xfd7zXZ",): "the file is xz data, not text; give it a name that ends in .xz",
    (b"PK\x03\x04",): "the file is a zip archive or a workbook, not text; unpack or export it",
    (b"PAR1\x15",): "the file is Parquet, not text; use read_parquet",
    (b"version https://git-lfs.",): "the file is a Git LFS pointer, not the data; run git lfs pull",
}
_OTHER_MARKS = sum(_OTHER_FILES, ())
_TAR_MARK_AT = 257

# Turns a file of another form into one with a record a line. It may raise `DataError`.
Rewriter = Callable[[Stream], Iterator[bytes]]


class LineBlock(NamedTuple):
    buffer: np.ndarray  # Whole records. The last byte is an LF.
    line: int  # The line on which the first record starts, from 0.


def lines_of(buffer: np.ndarray, breaks: np.ndarray | None = None) -> Text:
    """The lines without their LF or CRLF, as spans. Their encoding is not checked yet.

    `breaks` are the LFs that end them, by default all.
    """
    breaks = np.flatnonzero(buffer == LF) if breaks is None else breaks
    starts = np.concatenate([[0], breaks + 1])[:-1]
    return Text.from_spans(buffer, starts, breaks - (buffer[breaks - 1] == CR) - starts)


def end_of_lines(data: bytearray) -> int:
    return data.rfind(b"\n") + 1


def too_long(limit: int) -> str:
    return f"the record is longer than max_record_bytes ({limit}); raise that if the file is sound"


def other_kind_of_file(start: bytes) -> str | None:
    """Why a file with these first bytes is not text, which no skipping of lines would mend."""
    if start.startswith((b"ustar\0", b"ustar  \0"), _TAR_MARK_AT):
        return "the file is a tar archive, not text; unpack it"
    if not start.startswith(_OTHER_MARKS):
        return None
    return next(cause for marks, cause in _OTHER_FILES.items() if start.startswith(marks))


def has_cr_line_ends(data: bytes | bytearray) -> bool:
    """Whether a whole file is lines that end in CR alone."""
    return data.endswith(b"\r") and data.count(b"\r") > 1 and b"\n" not in data


def check_lengths(lines: Text, limit: int) -> None:
    if len(long := np.flatnonzero(lines.lengths > limit)):
        raise BadRows(long, too_long(limit), skippable=False)


def check_encoding(lines: Text, encoding: str) -> None:
    if bad := invalid_utf8_rows(lines):
        name = "UTF-8" if is_utf8(encoding) else encoding
        raise BadRows(bad, f"the line is not valid {name}; {ENCODING_ADVICE}")


def line_blocks(
    file: File,
    encoding: str,
    limit: int,
    skip_bytes: int = 0,
    end_of_records: Callable[[bytearray], int] = end_of_lines,
    rewrite: Rewriter | None = None,
) -> Generator[LineBlock, None, None]:
    """A file's records, after its byte-order mark and the whole lines in `skip_bytes` more.

    `end_of_records` gives the size of the whole records that start some bytes. Those before a
    fault come out before its error.
    """
    with open_utf8(file, encoding) as stream:
        if rewrite:
            reader = _Reader(f"{file.path}, record", file, Stream(rewrite(stream)), limit)
        else:
            reader = _Reader(f"{file.path}, line", file, stream, limit)
        data, ended = reader.start(skip_bytes), False
        while True:
            if size := end_of_records(data):
                buffer, data = np.frombuffer(data, np.uint8, size), data[size:]
                yield LineBlock(buffer, reader.line)
                reader.line += int(np.count_nonzero(buffer == LF))
            if data and ended:
                raise reader.fault(_UNCLOSED)
            if len(data) > limit + 1:
                raise reader.fault(too_long(limit) + f". Perhaps {_UNCLOSED}" * (b"\n" in data))
            if reader.extend(data):
                continue
            if not data:
                return
            if reader.line == 0 and has_cr_line_ends(data):
                raise reader.fault(CR_ONLY)
            data.append(LF)
            ended = True


class _Reader:
    """A stream, and the line that its errors name."""

    def __init__(self, place: str, file: File, stream: Stream, limit: int) -> None:
        self._place, self._path, self._stream, self._limit = place, file.path, stream, limit
        self.line = 0

    def fault(self, cause: str) -> DataError:
        return DataError(f"{self._place} {self.line + 1}: {cause}")

    def _read(self) -> bytes:
        try:
            return self._stream.read(_STREAM_PIECE_BYTES)
        except DataError as error:
            raise self.fault(str(error).removeprefix(f"{self._path}: ")) from None

    def start(self, skip_bytes: int) -> bytearray:
        if cause := other_kind_of_file(data := self._read()):
            raise self.fault(cause)
        skip_bytes += len(BOM_UTF8) * data.startswith(BOM_UTF8)
        while data and skip_bytes > len(data):
            self.line, skip_bytes = self.line + data.count(b"\n"), skip_bytes - len(data)
            data = self._read()
        self.line += data.count(b"\n", 0, skip_bytes)
        return bytearray(memoryview(data)[skip_bytes:])

    def extend(self, unfinished: bytearray) -> bool:
        """Reads on until the unfinished record has another LF. Returns False at the file's end."""
        # Growing by a share keeps the cost of a record of many lines linear.
        before, has_break = len(unfinished), False
        while not (has_break and len(unfinished) >= before * 3 // 2):
            if len(unfinished) > self._limit + 1 and not has_break:
                raise self.fault(too_long(self._limit))
            try:
                part = self._read()
            except DataError:
                if not has_break:
                    raise
                break  # The stream raises it again, after these lines.
            if not part:
                break
            unfinished += part
            has_break = has_break or b"\n" in part
        return len(unfinished) > before


def first_lines(
    file: File, encoding: str, limit: int, rewrite: Rewriter | None = None
) -> Generator[bytes, None, None]:
    """A file's first lines one by one, each with its LF, for a look at its header."""
    with closing(line_blocks(file, encoding, limit, rewrite=rewrite)) as blocks:
        lines = (line for block in blocks for line in BytesIO(block.buffer.data))
        yield from islice(lines, HEAD_LINES)
