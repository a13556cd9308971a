"""Tables in text: TSV, CSV and the like. Text fields are spans of the block's one buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Text
from pipeline.engine.block import Counts
from pipeline.engine.stage import Kinds
from pipeline.engine.table import Columns
from pipeline.engine.values import Column
from pipeline.sources.bad_records import BadLine, shown
from pipeline.sources.headers import (
    SEPARATORS,
    Head,
    Layout,
    TableOptions,
    starts_with_plain_records,
    wrong_separator,
)
from pipeline.sources.line_blocks import CR_ONLY
from pipeline.sources.lines import LineFormat
from pipeline.sources.numbers import parse_numbers
from pipeline.sources.quotes import QUOTE, SPACE, Quotes, find_quotes, without


@dataclass(frozen=True, repr=False)
class Delimited(LineFormat):
    reader: str
    options: TableOptions
    columns: tuple[str, ...]  # The options' own, or else those of the first file's header.
    dtypes: Mapping[str, str] = field(default_factory=dict)
    layout: Layout = field(default=Layout((), (), 0, 0, "\t"))  # Set by `for_file`.

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.reader

    def __repr__(self) -> str:
        return repr(list(self.columns))

    def identity(self) -> dict[str, Any]:
        return {**asdict(self.options), "names": self.columns, "dtypes": dict(self.dtypes)}

    @property
    def kinds(self) -> Kinds | None:
        return {name: "fixed" if name in self.dtypes else "text" for name in self.columns} or None

    def for_file(self, path: str, head: Iterator[bytes]) -> tuple[Delimited, int]:
        top = Head(path, head, self.options)
        layout, start = top.layout()
        if layout.names != self.columns:
            layout = top.layout_like(layout, self.columns)
        return replace(self, layout=layout), start

    def for_start(self, start: bytes) -> Delimited | None:
        return self._plain if starts_with_plain_records(start, self.options) else None

    @cached_property
    def _plain(self) -> Delimited:
        return replace(self, layout=Layout.in_order(self.columns, self.options.separator or ""))

    @property
    def record_ends(self) -> Callable[[bytes, np.ndarray], np.ndarray] | None:
        return self._unquoted_breaks if self.options.quoted else None

    def _unquoted_breaks(self, data: bytes, breaks: np.ndarray) -> np.ndarray:
        return self._quotes(np.frombuffer(data, np.uint8, breaks[-1] + 1)).outside(breaks)

    def _quotes(self, buffer: np.ndarray) -> Quotes:
        return find_quotes(buffer, ord(self.layout.separator), self.layout.padded)

    def parse(self, lines: Text, keys: np.ndarray) -> tuple[Columns, Counts]:
        layout, buffer = self.layout, lines.buffer
        marks = np.flatnonzero(buffer == ord(layout.separator))
        quotes = self._quotes(buffer) if self.options.quoted else None
        if quotes is not None:
            self._check_quotes(lines, quotes)
            marks = quotes.outside(marks)
        first, widths = _marks_in(lines, marks)
        blank = self._blank(lines, widths)
        rows = np.flatnonzero(~blank)
        if len(rows) < len(lines):
            lines, keys, first, widths = lines[rows], keys[rows], first[rows], widths[rows]
        marks = np.append(marks, len(buffer))
        try:
            self._check_widths(lines, marks, first, widths)
            fields = self._fields(lines, marks, first, quotes)
            columns: dict[str, Column] = dict(fields)
            for name, dtype in self.dtypes.items():
                columns[name] = parse_numbers(name, fields[name], np.dtype(dtype))
        except BadLine as bad:
            bad.rows = rows[bad.rows]
            raise
        return Columns(columns, keys), {"filtered/blank_line": len(blank) - len(rows)}

    def _blank(self, lines: Text, widths: np.ndarray) -> np.ndarray:
        blank = lines.lengths == 0
        if self.layout.has_header or self.options.quoted:  # A spreadsheet's empty row.
            blank |= lines.lengths == widths - 1
        if self.layout.width != 1 and len(alone := np.flatnonzero((widths == 1) & ~blank)):
            blank[alone] = [line.isspace() for line in Bytes.tolist(lines[alone])]
        return blank

    def _check_quotes(self, lines: Text, quotes: Quotes) -> None:
        places = quotes.closed_early(lines.buffer, ord(self.layout.separator))
        if not len(places) or not len(bad := np.flatnonzero(_marks_in(lines, places)[1] > 1)):
            return
        # A stray quote may have swallowed the lines after it, so that is never skipped.
        one_line = [b"\n" not in record for record in Bytes.tolist(lines[bad])]
        raise BadLine(
            bad[one_line] if one_line[0] else bad[0],
            "text follows a closing quote. Quotes inside a quoted field must be doubled; if the"
            " fields are not quoted, use read_tsv with quoted=False",
            skippable=one_line[0],
        )

    def _check_widths(
        self, lines: Text, marks: np.ndarray, first: np.ndarray, widths: np.ndarray
    ) -> None:
        layout = self.layout
        wrong = widths < layout.used
        if not self.options.extra_fields:
            wrong |= widths > layout.width
            if len(rows := np.flatnonzero((widths > layout.used) & ~wrong)):
                starts = marks[first[rows] + layout.used - 1] if layout.used else lines.starts[rows]
                sizes = (lines.starts + lines.lengths)[rows] - starts
                filled = np.flatnonzero(sizes != widths[rows] - layout.used)
                empty = (layout.separator + ' "' * bool(self.options.quoted)).encode()
                rests = Bytes.from_spans(lines.buffer, starts[filled], sizes[filled])
                wrong[rows[filled]] = [bool(rest.strip(empty)) for rest in rests]
        if len(bad := np.flatnonzero(wrong)):
            raise BadLine(bad, self._width_fault(lines[bad[0]], int(widths[bad[0]])))

    def _width_fault(self, line: str, width: int) -> str:
        layout, quoted = self.layout, self.options.quoted
        kind = {"\t": "tab", ",": "comma"}.get(layout.separator, repr(layout.separator))
        wanted = (
            f"the header has {layout.used}"
            if layout.has_header
            else f"the columns are {list(self.columns)}"
        )
        others = [each for each in SEPARATORS if line.count(each) == layout.used - 1 > 0]
        if "\r" in line:
            advice = f"Perhaps {CR_ONLY}"
        elif width == 1 and others and not quoted and line.count('"') % 2 == 0:
            advice = f"Note that {wrong_separator(layout.separator, others[0])}"
        elif not quoted and (line.startswith('"') or f'{layout.separator}"' in line):
            advice = "If its fields are quoted, pass quoted=True"
        elif width > layout.used:
            advice = "If the first fields are the columns, pass extra_fields=True"
        else:
            advice = "If it is a title at the top of the file, pass skip_lines="
        fields = f"{width} {kind}-separated field{'s' * (width != 1)}"
        return f"{fields}, but {wanted}: {shown(line)}. {advice}"

    def _fields(
        self, lines: Text, marks: np.ndarray, first: np.ndarray, quotes: Quotes | None
    ) -> dict[str, Text]:
        escapes = quotes.escapes() if quotes is not None else marks[:0]
        unescaped = without(lines.buffer, escapes) if len(escapes) else lines.buffer
        fields = {}
        for name, place in zip(self.columns, self.layout.places, strict=True):
            starts, stops = self._span(lines, marks, first, place)
            if len(escapes):
                starts = starts - np.searchsorted(escapes, starts)
                stops = stops - np.searchsorted(escapes, stops)
            fields[name] = Text.from_spans(unescaped, starts, stops - starts)
        return fields

    def _span(
        self, lines: Text, marks: np.ndarray, first: np.ndarray, place: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where each line's field at `place` starts and stops, inside its quotes."""
        starts = marks[first + place - 1] + 1 if place else lines.starts
        stops = np.minimum(marks[first + place], lines.starts + lines.lengths)
        if place and self.layout.padded:
            starts += (lines.buffer[starts] == SPACE) & (starts < stops)
        if self.options.quoted:
            is_quoted = lines.buffer[starts] == QUOTE
            starts, stops = starts + is_quoted, stops - is_quoted
        return starts, stops


def _marks_in(lines: Text, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each line's first mark, and the number of fields that its marks make."""
    ends, count = lines.starts + lines.lengths, len(lines)
    each = len(marks) // max(count, 1)
    if (  # Checking a guess costs less than searching.
        0 < each * count == len(marks)
        and (marks[::each] >= lines.starts).all()
        and (marks[each - 1 :: each] < ends).all()
    ):
        return np.arange(0, len(marks), each), np.full(count, each + 1)
    first = np.searchsorted(marks, lines.starts)
    return first, np.searchsorted(marks, ends) - first + 1
