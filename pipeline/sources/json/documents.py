"""JSON files whose records are not one a line: an array, or objects that span several lines.

Such a file is rewritten as JSON lines while it is read, so memory does not grow with its size. An
LF then ends each record, and the file's own line breaks become CRs, which JSON takes for spaces.
"""

from __future__ import annotations

import json
import re
from codecs import BOM_UTF8
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from pipeline.columns.table import CHUNK, PLACE
from pipeline.engine.stage import Request
from pipeline.errors import DataError
from pipeline.sources.base import Joinable, Parser
from pipeline.sources.files.finding import File
from pipeline.sources.files.streams import Stream, open_utf8
from pipeline.sources.json.lines import JsonLines
from pipeline.sources.text.line_blocks import CR, LF, Rewriter, line_blocks
from pipeline.sources.text.lines import StreamedLines

_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE, _OPEN_ARRAY = b'"\\,{}['
_PIECE_BYTES = 1 << 20
_KEY_BYTES = 1024  # How far before an array its key is looked for.
_MAX_COUNTED_BYTES = 64 << 20  # Further into a file, an error gives the record and not the line.


def rewriter_for(file: File, encoding: str, field: str | None) -> Rewriter | None:
    """What turns this file into JSON lines, or None if it starts as JSON lines do."""
    if field is not None:
        return partial(_array_elements, field=field)
    with suppress(DataError), open_utf8(file, encoding) as stream:  # Reading reports any damage.
        start = stream.read(4096).removeprefix(BOM_UTF8).lstrip()
        if re.match(rb"\[\s*([{\]\[\"\d]|null|$)", start):
            return _array_elements
        if re.match(rb"\{[ \t\r]*\n", start):
            return _objects
    return None


@dataclass(frozen=True, eq=False, repr=False)
class JsonDocuments(StreamedLines):
    """A chunk is a file. `PLACE` is a record's number, from 0, however the file is indented."""

    format: JsonLines
    field: str | None = None

    def _rewriter(self, chunk: int) -> Rewriter | None:
        return rewriter_for(self.files[chunk], self.encoding, self.field)

    def stream(self, request: Request, chunk: int) -> Generator[Parser, None, None]:
        rewrite = self._rewriter(chunk)
        format = replace(self.format, is_rewritten=rewrite is not None)
        file, limit = self.files[chunk], self.max_record_bytes
        with closing(line_blocks(file, self.encoding, limit, rewrite=rewrite)) as blocks:
            for block in blocks:
                yield Joinable(self._piece, format, (chunk, block), len(block.buffer))

    @cached_property
    def _lines_by_file(self) -> dict[int, np.ndarray | None]:
        return {}

    def locate(self, key: np.ndarray) -> str:
        chunk, record = int(key[CHUNK]), int(key[PLACE])
        if chunk not in self._lines_by_file:
            self._lines_by_file[chunk] = self._count_lines(chunk)
        if (lines := self._lines_by_file[chunk]) is None:
            return super().locate(key)
        line = f"line {lines[record]}, " if record < len(lines) else ""
        return f"{self.files[chunk].path}, {line}record {record + 1}"

    def _count_lines(self, chunk: int) -> np.ndarray | None:
        """The line on which each of the first records starts, or None for JSON lines."""
        if (rewrite := self._rewriter(chunk)) is None:
            return None
        with open_utf8(self.files[chunk], self.encoding) as stream:
            text = b"\n" + Stream(rewrite(stream)).read(_MAX_COUNTED_BYTES)
        starts = [gap.end() for gap in re.finditer(rb"\n[ \t\r]*", text)][:-1]
        breaks = np.flatnonzero(np.frombuffer(text, np.uint8) == CR)
        own_breaks = np.arange(len(starts)) if rewrite is _objects else 0
        return 1 + np.searchsorted(breaks, starts) + own_breaks


def _array_elements(stream: Stream, field: str | None = None) -> Iterator[bytes]:
    """The elements of the file's one array, or of the array under `field`, each on a line."""
    level = 1 if field is None else 2
    keys = (re.escape(json.dumps(field, ensure_ascii=each).encode()) for each in (True, False))
    named = re.compile(rb"[{,]\s*(%b)\s*:\s*$" % b"|".join(keys))
    arrays, is_inside, before = 0, False, b""
    for text, places, marks, depths in _scanned(stream, _COMMA):
        np.frombuffer(text, np.uint8)[places[(marks == _COMMA) & (depths == level)]] = LF
        opens = (marks == _OPEN_ARRAY) & (depths == level)
        closes = (marks | 0x20 == _CLOSE) & (depths == level - 1)
        start = 0
        for stop in [*places[opens | closes].tolist(), len(text)]:
            part, bracket, start = text[start:stop], text[stop : stop + 1], stop + 1
            if is_inside:
                yield bytes(part + b"\n" if bracket else part)
                is_inside = not bracket
                continue
            if field is None and (part.strip() or (arrays and bracket)):
                raise DataError(
                    "more text follows the end of the file's array. If each line is an array, put"
                    ' it in an object, as in {"messages": [...]}'
                )
            yield b"\r" * part.count(CR)
            before = (before + part.replace(b"\n", b","))[-_KEY_BYTES:]
            is_inside = bracket == b"[" and (field is None or bool(named.search(before)))
            arrays += is_inside
            before += bracket
    if not arrays and field is not None:
        raise DataError(f"the file is not a JSON object with an array under {field!r}")


def _objects(stream: Stream) -> Iterator[bytes]:
    """Indented objects that follow each other, as `jq` writes them, each on a line."""
    for text, places, marks, depths in _scanned(stream, CR):
        np.frombuffer(text, np.uint8)[places[(marks == CR) & (depths == 0)]] = LF
        yield bytes(text)


def _scanned(
    stream: Stream, separator: int
) -> Iterator[tuple[bytearray, np.ndarray, np.ndarray, np.ndarray]]:
    """Pieces of the file with CR for each line break; and for each bracket, brace or `separator`
    outside strings: its place, its byte, and how many are open after it."""
    depth, in_string, is_escaped = 0, False, False
    pieces = iter(partial(stream.read, _PIECE_BYTES), b"")
    for piece in chain([stream.read(len(BOM_UTF8)).removeprefix(BOM_UTF8)], pieces):
        text = bytearray(piece).replace(b"\r", b" ").replace(b"\n", b"\r")
        # Two bytes go in front, so that every place can look back. They carry an open escape over.
        buffer = np.frombuffer((b" \\" if is_escaped else b"  ") + text, np.uint8)
        folded = buffer | 0x20  # It makes braces of brackets.
        is_mark = (folded == _OPEN) | (folded == _CLOSE) | (buffer == separator)
        places = np.flatnonzero(is_mark | (buffer == _QUOTE))
        is_quote = buffer.take(places) == _QUOTE
        escaped = _are_escaped(buffer, np.append(places, len(buffer)))
        toggles = is_quote & ~escaped[:-1]
        quoted = np.logical_xor.accumulate(np.append(in_string, toggles))
        places = places[~(quoted[1:] | is_quote)]
        changes = (folded.take(places) == _OPEN).astype(np.int64) - (folded.take(places) == _CLOSE)
        depths = depth + np.cumsum(changes)
        yield text, places - 2, buffer.take(places), depths
        depth, in_string, is_escaped = depth + changes.sum(), quoted[-1], escaped[-1]
    if depth or in_string:
        raise DataError("the JSON is cut short, or a quote or bracket in this record is not closed")


def _are_escaped(buffer: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Whether an odd number of backslashes stands before each place."""
    escaped = buffer.take(places - 1) == _BACKSLASH
    if (buffer.take(places[escaped] - 2) == _BACKSLASH).any():
        # Once the doubled backslashes are gone, every one that is left escapes the next byte.
        buffer = np.frombuffer(buffer.tobytes().replace(b"\\\\", b"  "), np.uint8)
        return buffer.take(places - 1) == _BACKSLASH
    return escaped
