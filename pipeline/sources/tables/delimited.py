"""Tables in text: TSV, CSV and the like. Text fields are spans of the block's one buffer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Text
from pipeline.columns.table import Columns, Index
from pipeline.columns.values import Column
from pipeline.engine.block import Counts
from pipeline.engine.facts import Kinds
from pipeline.sources.bad_records import BadRows, shown
from pipeline.sources.tables.fields import QUOTE, SPACE, Dialect, Marks, unescaped
from pipeline.sources.tables.head import (
    QUOTED,
    SEPARATORS,
    Head,
    TableOptions,
    looks_quoted,
    starts_with_plain_records,
    wrong_separator,
)
from pipeline.sources.tables.layout import Layout, layout_with
from pipeline.sources.tables.numbers import parse_numbers
from pipeline.sources.text.line_blocks import CR, CR_ONLY, end_of_lines, lines_of
from pipeline.sources.text.line_format import LineFormat, Records


@dataclass(frozen=True, repr=False)
class Delimited(LineFormat):
    reader: str
    options: TableOptions
    columns: tuple[str, ...]  # The options' own, or else those of the first file's header.
    dtypes: Mapping[str, str] = field(default_factory=dict)
    layout: Layout = field(default=Layout((), (), 0, 0, "\t"))  # Set by `for_file`.

    @property
    def name(self) -> str:
        return self.reader

    def __repr__(self) -> str:
        return repr(list(self.columns))

    def identity(self) -> dict[str, Any]:
        return {**self.options._asdict(), "names": self.columns, "dtypes": dict(self.dtypes)}

    @property
    def kinds(self) -> Kinds | None:
        return {name: "fixed" if name in self.dtypes else "text" for name in self.columns} or None

    def for_file(self, path: str, head: Iterator[bytes]) -> tuple[Delimited, int]:
        top = Head(path, head, self.options)
        layout = layout_with(self.columns, top)
        return replace(self, layout=layout), top.rows[0].end if layout.has_header else top.start

    def for_start(self, start: bytes) -> Delimited | None:
        return self._plain if starts_with_plain_records(start, self.options) else None

    @cached_property
    def _plain(self) -> Delimited:
        return replace(self, layout=Layout.in_order(self.columns, self.options.separator or ""))

    @property
    def spans_lines(self) -> bool:
        return bool(self.options.quoted)

    @property
    def _dialect(self) -> Dialect:
        return Dialect(ord(self.layout.separator), self.spans_lines, self.layout.padded)

    def end_of_records(self, data: bytearray) -> int:
        return self._dialect.end_of_records(data) if self.spans_lines else end_of_lines(data)

    def records(self, buffer: np.ndarray) -> Records:
        marks = self._dialect.scan(buffer)
        lines, numbers = lines_of(buffer, marks.ends.take(marks.last_fields)), None
        # On Windows, Python's csv.writer ends lines with CR CR LF unless it is given newline="".
        lines.lengths -= (buffer.take(lines.starts + lines.lengths - 1) == CR) & (lines.lengths > 0)
        if len(marks.quoted_breaks):
            numbers = np.arange(len(lines)) + np.searchsorted(marks.quoted_breaks, lines.starts)
        return Records(lines, partial(self._parse, lines, marks), numbers)

    def _parse(
        self, every_line: Text, marks: Marks, chosen: Index, keys: np.ndarray
    ) -> tuple[Columns, Counts]:
        lines, borders = every_line[chosen], np.concatenate([[0], marks.last_fields + 1])
        first = borders[:-1][chosen]  # Each line's first field.
        widths = borders[1:][chosen] - first
        if len(marks.closed_early):
            _check_quotes(lines, marks.closed_early)
        blank = self._blank(lines, widths)
        rows = np.flatnonzero(~blank)
        if len(rows) < len(lines):
            lines, keys, first, widths = lines[rows], keys[rows], first[rows], widths[rows]
        try:
            self._check_widths(lines, marks.ends, first, widths)
            fields = self._fields(lines, marks, first)
            if self.layout.may_be_quoted:
                _check_is_not_quoted(fields)
            columns: dict[str, Column] = dict(fields)
            for name, dtype in self.dtypes.items():
                columns[name] = parse_numbers(name, fields[name], np.dtype(dtype))
        except BadRows as bad:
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

    def _check_widths(
        self, lines: Text, ends: np.ndarray, first: np.ndarray, widths: np.ndarray
    ) -> None:
        layout = self.layout
        wrong = widths <= max(layout.places, default=-1)  # A row may end after the chosen columns.
        if not self.options.extra_fields:
            wrong |= widths > layout.width
            if len(rows := np.flatnonzero((widths > layout.used) & ~wrong)):
                starts = ends[first[rows] + layout.used - 1] if layout.used else lines.starts[rows]
                sizes = (lines.starts + lines.lengths)[rows] - starts
                filled = np.flatnonzero(sizes != widths[rows] - layout.used)
                empty = (layout.separator + ' "' * bool(self.options.quoted)).encode()
                rests = Bytes.from_spans(lines.buffer, starts[filled], sizes[filled])
                wrong[rows[filled]] = [bool(rest.strip(empty)) for rest in rests]
        if len(bad := np.flatnonzero(wrong)):
            raise BadRows(bad, self._width_fault(lines[bad[0]], int(widths[bad[0]])))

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
        elif not quoted and ('"' in (line[:1], line[-1:]) or f'{layout.separator}"' in line):
            advice = "If its fields are quoted, pass quoted=True"
        elif width > layout.used:
            advice = "If the first fields are the columns, pass extra_fields=True"
        elif layout.has_header:
            advice = "If only some columns are in every row, choose those with columns="
        else:
            advice = "If it is a title at the top of the file, pass skip_lines="
        fields = f"{width} {kind}-separated field{'s' * (width != 1)}"
        return f"{fields}, but {wanted}: {shown(line)}. {advice}"

    def _fields(self, lines: Text, marks: Marks, first: np.ndarray) -> dict[str, Text]:
        text, shifts = (
            unescaped(lines.buffer, marks) if len(marks.escapes) else (lines.buffer, None)
        )
        fields = {}
        for name, place in zip(self.columns, self.layout.places, strict=True):
            index = first + place
            starts = marks.ends.take(index - 1) + 1 if place else lines.starts
            stops = np.minimum(marks.ends.take(index), lines.starts + lines.lengths)
            if place and self.layout.padded:
                starts += (lines.buffer.take(starts) == SPACE) & (starts < stops)
            if self.options.quoted:
                is_quoted = lines.buffer.take(starts) == QUOTE
                starts, stops = starts + is_quoted, stops - is_quoted
            if shifts is not None:
                starts, stops = starts - shifts.take(index), stops - shifts[1:].take(index)
            fields[name] = Text.from_spans(text, starts, stops - starts)
        return fields


def _check_is_not_quoted(fields: Mapping[str, Text]) -> None:
    """Raises for the first field that is written as spreadsheets write one with a quote in it."""
    found = [
        (row, text)
        for column in fields.values()
        for row in np.flatnonzero(column.buffer.take(column.starts) == QUOTE)
        if '""' in (text := column[row])[1:-1] and QUOTED.fullmatch(text)
    ]
    if found:
        raise BadRows(int(min(found)[0]), looks_quoted(min(found)[1]), skippable=False)


def _check_quotes(lines: Text, closed_early: np.ndarray) -> None:
    before, through = np.searchsorted(closed_early, [lines.starts, lines.starts + lines.lengths])
    if not len(bad := np.flatnonzero(through > before)):
        return
    # A stray quote may have swallowed the lines after it, so that is never skipped.
    one_line = [b"\n" not in record for record in Bytes.tolist(lines[bad])]
    raise BadRows(
        bad[one_line] if one_line[0] else bad[0],
        "text follows a closing quote. Quotes inside a quoted field must be doubled; if the"
        " fields are not quoted, use read_tsv with quoted=False",
        skippable=one_line[0],
    )
