"""The top of a table: what separates its fields, which line names them, and what they are."""

import csv
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import NamedTuple

from pipeline.errors import DataError
from pipeline.sources.bad_records import shown
from pipeline.sources.line_blocks import CR_ONLY, HEAD_LINES

SEPARATORS = ",;\t|"

_HEAD_ROWS, _HEAD_BYTES = 100, 32 << 10
_TITLE_ROWS = 20
_ENOUGH_QUOTED = 3  # Fields that show quoting. Natural text has one now and then.
_LONE_CR = "\udc0d"  # No decoded text holds it.
_EXCEL_HINT = re.compile(r'"?sep=([!#-~\t])"?\s*')
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


@dataclass(frozen=True)
class TableOptions:
    """What the user said of a table. None leaves a matter to each file."""

    columns: tuple[str, ...] | None
    separator: str | None
    quoted: bool | None
    header: bool | None
    skip_lines: int = 0
    extra_fields: bool = False


@dataclass(frozen=True)
class Layout:
    """Where one file has the columns."""

    names: tuple[str, ...]
    places: tuple[int, ...]
    width: int  # The number of fields in a record.
    used: int  # The fields after these must be empty: spreadsheets leave such columns.
    separator: str
    padded: bool = False  # A space follows each separator.
    has_header: bool = False

    @classmethod
    def in_order(cls, names: tuple[str, ...], separator: str) -> "Layout":
        return cls(names, tuple(range(len(names))), len(names), len(names), separator)


class Row(NamedTuple):
    line: int  # From 1.
    fields: list[str]
    end: int  # The bytes of the file up to the row's end.


class Head:
    """The first rows of a table that are not blank."""

    def __init__(self, path: str, lines: Iterator[bytes], options: TableOptions) -> None:
        self.path, self.options = path, options
        self._start = sum(map(len, islice(lines, options.skip_lines)))
        self._first_line, self._lines = options.skip_lines + 1, _some_lines(lines)
        self.separator = options.separator or ""
        texts = [line.decode(errors="replace") for line in self._lines]
        if options.quoted and texts and (hint := _EXCEL_HINT.fullmatch(texts[0])):
            self.separator = self.separator or hint[1]
            self._start, self._first_line = self._start + len(self._lines[0]), self._first_line + 1
            del self._lines[0], texts[0]
        self.separator = self.separator or self._likely_separator(texts)
        self.rows = self._split(texts, self.separator)

    def _likely_separator(self, texts: list[str]) -> str:
        """The comma, unless the header has none, and another separator splits every row alike."""
        for separator in SEPARATORS:
            widths = [len(row.fields) for row in self._split(texts, separator)]
            if widths and widths[0] > 1 and (separator == "," or len(set(widths)) == 1):
                return separator
        # Under a title, the header is not the first row. Finding it makes for a better message.
        for separator in SEPARATORS:
            if any(self._is_header(row) for row in self._split(texts, separator)):
                return separator
        first = next(filter(str.strip, texts), "")
        return max(SEPARATORS, key=first.count)

    def _split(self, texts: list[str], separator: str) -> list[Row]:
        rows: list[Row] = []
        done, end = 0, self._start
        for fields, stop in self._records(texts, separator):
            end += sum(map(len, self._lines[done:stop]))
            if "".join(fields).strip() or (len(fields) > 1 and not self.options.quoted):
                rows.append(Row(self._first_line + done, fields, end))
            done = stop
        return rows

    def _records(self, texts: list[str], separator: str) -> Iterator[tuple[list[str], int]]:
        """Each record's fields, and the lines so far. The parser reports what cannot be split."""
        if not self.options.quoted:
            for count, text in enumerate(texts, 1):
                yield text.removesuffix("\n").removesuffix("\r").split(separator), count
            return
        # The reader would end a line at a lone CR.
        texts = [re.sub(r"\r(?!\n)", _LONE_CR, text) for text in texts]
        reader = csv.reader(texts, delimiter=separator, skipinitialspace=separator != " ")
        try:
            for fields in reader:
                yield [field.replace(_LONE_CR, "\r") for field in fields], reader.line_num
        except csv.Error:
            return

    def _fault(self, row: Row, cause: str) -> DataError:
        return DataError(f"{self.path}, line {row.line}: {cause}")

    def _is_header(self, row: Row) -> bool:
        return bool(self.options.columns) and None not in self._places(row)

    def _places(self, row: Row) -> list[int | None]:
        return _places(self.options.columns or (), row.fields)

    def is_saved_quoted(self) -> bool:
        """Whether this table, split with no regard to quotes, has a header and shows quoting."""
        if not self.rows or self.options.header is False:
            return False
        row = self.rows[0]
        in_quotes = any(row.fields) and all(map(_QUOTED.fullmatch, filter(None, row.fields)))
        bare = row._replace(fields=[field[in_quotes : -in_quotes or None] for field in row.fields])
        is_header = self.options.columns is None or self.options.header or self._is_header(bare)
        return bool(is_header and (in_quotes or self._quoted_field(1)))

    def layout(self) -> tuple[Layout, int]:
        """The layout, and the bytes before the first record."""
        options, names = self.options, self.options.columns or ()
        if not self.rows:
            if options.header or not names or (options.quoted and options.header is None):
                self._check_is_blank()
            return Layout.in_order(names, self.separator), self._start
        if options.quoted is None:
            self._check_is_not_quoted()
        if options.header is False or not (options.header or self._has_header()):
            fields, count = self.rows[0].fields, len(names)
            width = len(fields) if _filled(fields) <= count <= len(fields) else count
            if any(len(row.fields) != width for row in self.rows):
                width = count
            return replace(Layout.in_order(names, self.separator), width=width), self._start
        return self._from_header(self.rows[0]), self.rows[0].end

    def layout_like(self, layout: Layout, names: tuple[str, ...]) -> Layout:
        """The layout with the first file's `names`, which this file may have in another order."""
        if not self.rows:
            return Layout.in_order(names, self.separator)
        places = _places(names, layout.names)
        if None in places or len(names) != len(layout.names):
            raise self._fault(
                self.rows[0],
                f"the header has {shown(list(layout.names))}, but the first file's has"
                f" {shown(list(names))}. Pass columns= to read those that all files have",
            )
        return replace(layout, names=names, places=tuple(at for at in places if at is not None))

    def _check_is_blank(self) -> None:
        """With no header in sight, reading on would take a later one for a record."""
        text = b"".join(self._lines).decode(errors="replace")
        if self._first_line + len(self._lines) > HEAD_LINES:
            cause = f"there is no header or record in the first {HEAD_LINES} lines"
        elif self.options.quoted and text.replace(self.separator, "").replace('"', "").strip():
            cause = "the header cannot be read as CSV"
        else:
            return
        raise self._fault(Row(self._first_line, [], 0), cause)

    def _has_header(self) -> bool:
        first, names = self.rows[0], self.options.columns
        if names is None or self._is_header(first):
            return True
        for row in self.rows[1:_TITLE_ROWS]:
            # A line that holds one word is too little to tell a header from a record.
            if self._is_header(row) and (len(row.fields) > 1 or self.options.quoted):
                raise self._fault(
                    row,
                    f"this line names the columns, but others stand above it. Pass skip_lines="
                    f"{row.line - 1} if they are a title, or header=False if all are records",
                )
        if self.options.quoted and self.options.separator != "\t":
            raise self._lacks_columns(first)
        return False

    def _lacks_columns(self, row: Row) -> DataError:
        if any("\r" in field for field in row.fields):
            return self._fault(row, CR_ONLY)
        pairs = zip(self.options.columns or (), self._places(row), strict=True)
        return self._fault(
            row,
            f"the header {shown(row.fields)} lacks {[name for name, at in pairs if at is None]}."
            " Pass header=False if the file has no header, or header=True to rename all its"
            " columns",
        )

    def _from_header(self, row: Row) -> Layout:
        fields, names = [field.strip() for field in row.fields], self.options.columns
        used = _filled(fields)
        if names is None:
            names = self._names_in(row, fields[:used])
            places = tuple(range(used))
        else:
            places = tuple(at for at in self._places(row) if at is not None)
            if self.options.header and not places and len(names) == used:
                places = tuple(range(used))
            if len(places) < len(names):
                raise self._lacks_columns(row)
            counts = Counter(fields)
            if any(counts[fields[at]] > 1 for at in places):
                raise self._fault(row, f"the header {shown(fields)} has a name twice")
        line = self._lines[row.line - self._first_line].decode(errors="replace")
        gaps = line.count(self.separator + " ")
        padded = bool(self.options.quoted) and 0 < gaps == line.count(self.separator)
        return Layout(names, places, len(fields), used, self.separator, padded, has_header=True)

    def _names_in(self, row: Row, fields: list[str]) -> tuple[str, ...]:
        if "\r" in "".join(fields) and "\n" not in "".join(fields):
            raise self._fault(row, CR_ONLY)
        if "\ufffd" in "".join(fields):
            raise self._fault(row, "the header is not valid text; pass the file's encoding=")
        if len(fields) > 2 and not fields[0]:  # As pandas and R write their index.
            fields = ["unnamed", *fields[1:]]
        widths = [_filled(each.fields) for each in self.rows[1:]]
        below = self.rows[1 + widths.index(max(widths))] if widths else row
        is_title = sum(width > len(fields) for width in widths) > len(widths) // 2
        if is_title or not fields or not all(fields) or len(set(fields)) < len(fields):
            lone = f" (if there is one column, quote its {self.separator!r})" * (len(fields) == 1)
            raise self._fault(
                row,
                f"{shown(row.fields)} is not a header with a name of its own for each field of"
                f" line {below.line}{lone}. Pass skip_lines= with the number of lines above the"
                " header, or, if there is no header, columns= and header=False",
            )
        if len(fields) == 1 and not self.options.quoted:
            self.check_separator()
        return tuple(fields)

    def check_separator(self) -> None:
        """Raises if a table of one column has another separator in every row."""
        for other in SEPARATORS.replace(self.separator, ""):
            if all(other in row.fields[0] for row in self.rows):
                raise self._fault(self.rows[0], wrong_separator(self.separator, other))

    def _quoted_field(self, least: int) -> str | None:
        """Natural text is full of quotes, but not only of those that a spreadsheet would write."""
        fields = [field for row in self.rows for field in row.fields if field]
        quoted = [field for field in fields if '"' in field]
        escaped = sum(bool(re.search(r'\w""|""\w', field)) for field in quoted) >= least
        everywhere = len(quoted) == len(fields) > 2 and len(self.rows[0].fields) > 1
        shows = (escaped or everywhere) and all(map(_QUOTED.fullmatch, quoted))
        return quoted[0] if shows else None

    def _check_is_not_quoted(self) -> None:
        if field := self._quoted_field(_ENOUGH_QUOTED):
            raise self._fault(
                next(row for row in self.rows if field in row.fields),
                f"fields such as {shown(field)} look quoted, as spreadsheets save them. Pass"
                " quoted=True to remove the quoting, or quoted=False if it is part of the text",
            )


def starts_with_plain_records(start: bytes, options: TableOptions) -> bool:
    """Whether these first bytes hold nothing that `Head` would act on, which is quicker to see."""
    if not (options.columns and options.separator) or options.quoted or options.header:
        return False
    first, name = start[: max(0, start.find(b"\n"))], options.columns[0].strip().lower()
    return bool(
        not options.skip_lines
        and first.removeprefix(BOM_UTF8).rpartition(options.separator.encode())[2].strip()
        and not first.startswith((b'"', BOM_UTF8 + b'"'))
        and b'""' not in start
        and name.isascii()
        and name.encode() not in start.lower()
    )


def wrong_separator(expected: str, found: str) -> str:
    return (
        f"the line has no {expected!r} but has {found!r}; if that separates its fields, use"
        f" read_csv or pass separator={found!r}"
    )


def _some_lines(lines: Iterator[bytes]) -> list[bytes]:
    taken: list[bytes] = []
    size = filled = 0
    try:
        for line in lines:
            taken.append(line)
            size, filled = size + len(line), filled + bool(line.strip())
            if filled >= _HEAD_ROWS or (filled > 1 and size > _HEAD_BYTES):
                break
    except DataError:
        if not filled:  # Otherwise the reader meets it in its turn.
            raise
    return taken


def _places(names: Sequence[str], fields: Sequence[str]) -> list[int | None]:
    """Where each name is among a row's fields: as it was given, or else in any letter case."""
    exact = {field.strip(): at for at, field in enumerate(fields)}
    wanted = set(names)
    others = {field.casefold(): at for field, at in exact.items() if field not in wanted}
    return [
        exact[name] if name in exact else others.pop(name.strip().casefold(), None)
        for name in names
    ]


def _filled(fields: Sequence[str]) -> int:
    """The number of fields up to the last that is not empty."""
    return max(compress(range(1, len(fields) + 1), map(str.strip, fields)), default=0)
