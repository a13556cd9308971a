"""The first rows of a table: what separates their fields, and whether those look quoted."""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate, islice
from typing import NamedTuple

from pipeline.errors import DataError
from pipeline.sources.bad_records import shown
from pipeline.sources.files.finding import Files
from pipeline.sources.text.line_blocks import HEAD_LINES, first_lines

SEPARATORS = ",;\t|"

_HEAD_ROWS, _HEAD_BYTES = 100, 32 << 10
_ENOUGH_QUOTED = 3  # Natural text has a field that looks quoted now and then.
_LONE_CR = "\udc0d"  # Stands in for a CR inside a line. No decoded text holds it.
_EXCEL_HINT = re.compile(r'"?sep=([!#-~\t])"?\s*')
QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
NAME = re.compile(r"#? ?[^\W\d][\w.:/()#%-]*( [\w.:/()#%-]+){0,3}(?<!\.)|#\d+ \w+|#")
# Words that name columns far more often than they are a whole field of a record.
USUAL_NAMES = frozenset(
    "abstract answer article audio author body caption category class client column comment"  # noqa: SIM905
    " completion content context date description document duration file filename genre hypothesis"
    " id idx index input instruction item key label labels lang language message name output"
    " passage path premise price prompt query question rating response review score sentence"
    " sentiment source speaker split src summary tag target text tgt timestamp title topic"
    " chosen conversation conversations messages rejected system"
    " transcript transcription translation trg tweet type url value word"
    " ar cs de deu en eng es fr fra hi it ja ko nl pt ro ru zh"
    " arabic chinese english french german hindi japanese russian spanish".split()
)


class TableOptions(NamedTuple):
    """What the user said of a table. None leaves a matter to each file."""

    columns: tuple[str, ...] | None
    separator: str | None
    quoted: bool | None
    header: bool | None
    skip_lines: int = 0
    extra_fields: bool = False


class Row(NamedTuple):
    line: int  # From 1.
    fields: list[str]
    text: str  # Its first line, as it is written.
    end: int  # The bytes of the file up to the row's end.


class Head:
    """`rows` are the first that are not blank, and `start` is the bytes skipped above them."""

    def __init__(self, path: str, lines: Iterator[bytes], options: TableOptions) -> None:
        self.path, self.options = path, options
        skipped, taken = list(islice(lines, options.skip_lines)), _some_lines(lines)
        self._first_line, separator = options.skip_lines + 1, options.separator
        self._texts = [line.decode(errors="replace") for line in taken]
        if options.quoted and taken and (hint := _EXCEL_HINT.fullmatch(self._texts[0])):
            self._first_line, separator = self._first_line + 1, separator or hint[1]
            skipped.append(taken.pop(0))
            del self._texts[0]
        self.start = sum(map(len, skipped))
        self._ends = list(accumulate(map(len, taken), initial=self.start))
        self.separator, self.rows = (
            (separator, self._split(separator)) if separator else self._split_at_likeliest()
        )

    def _split_at_likeliest(self) -> tuple[str, list[Row]]:
        """Splits at the separator that gives every row equally many fields, or else at commas."""
        first = next((text for text in self._texts if text.replace('"', "").strip()), "")
        # A quoted name may run on to the next line, and a separator follow it there.
        found = [each for each in SEPARATORS if each in first or first.count('"') % 2]
        splits = {each: self._split(each) for each in found}
        splits = {each: rows for each, rows in splits.items() if rows and len(rows[0].fields) > 1}
        even = [each for each, rows in splits.items() if len({len(r.fields) for r in rows}) == 1]
        if len(even) > 1 and len(rows := splits[even[0]]) > 1 and self.options.header is not False:
            if not (named := [each for each in even if self.is_header(splits[each][0])]):
                raise self.fault(
                    rows[0].line,
                    f"both {even[0]!r} and {even[1]!r} split the header and every row alike; pass"
                    " the one between the fields as separator=",
                )
            return named[0], splits[named[0]]
        if chosen := next(iter(even), "," if "," in splits else None):
            return chosen, splits[chosen]
        # Under a title, the header is not the first row. Finding it makes for a better message.
        for separator in SEPARATORS if self.options.columns else "":
            if any(map(self.is_header, rows := self._split(separator))):
                return separator, rows
        separator = max(SEPARATORS, key=first.count)
        return separator, self._split(separator)

    def _split(self, separator: str) -> list[Row]:
        rows, done = [], 0
        for fields, stop in self._records(separator):
            if "".join(fields).strip() or (len(fields) > 1 and not self.options.quoted):
                line = self._first_line + done
                rows.append(Row(line, fields, self._texts[done], self._ends[stop]))
            done = stop
        return rows

    def _records(self, separator: str) -> Iterator[tuple[list[str], int]]:
        """Each record's fields, and the lines so far. The parser reports what cannot be split."""
        if not self.options.quoted:
            for count, text in enumerate(self._texts, 1):
                yield _without_line_end(text).split(separator), count
            return
        # The reader would end a line at a lone CR.
        texts = (_without_line_end(text).replace("\r", _LONE_CR) + "\n" for text in self._texts)
        reader = csv.reader(texts, delimiter=separator, skipinitialspace=separator != " ")
        try:
            for fields in reader:
                yield [field.replace(_LONE_CR, "\r") for field in fields], reader.line_num
        except csv.Error:
            return

    def fault(self, line: int, cause: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {cause}")

    def fault_of_title(self, header: Row) -> DataError:
        return self.fault(
            header.line,
            f"this line names the columns, but others stand above it. Pass skip_lines="
            f"{header.line - 1} if they are a title, or header=False if all are records",
        )

    def is_header(self, row: Row) -> bool:
        """Whether the row has all the columns that the user named."""
        names = self.options.columns
        return names is not None and None not in places_of(names, row.fields)

    def is_saved_quoted(self) -> bool:
        """Whether this table, split with no regard to quotes, has a header and shows quoting."""
        if not self.rows or self.options.header is False:
            return False
        row = self.rows[0]
        in_quotes = any(row.fields) and all(map(QUOTED.fullmatch, filter(None, row.fields)))
        bare = row._replace(fields=[field[1:-1] for field in row.fields]) if in_quotes else row
        is_header = self.options.columns is None or self.options.header or self.is_header(bare)
        return bool(is_header and (in_quotes or self._quoted_field(1)))

    def _quoted_field(self, least: int) -> str | None:
        """The first quoted field, if every quote is as a spreadsheet would write it, and either
        every field is quoted or `least` of them have doubled quotes."""
        fields = [field for row in self.rows for field in row.fields if field]
        quoted = [field for field in fields if '"' in field]
        escaped = sum(bool(re.search(r'\w""|""\w', field)) for field in quoted) >= least
        everywhere = len(quoted) == len(fields) > 2 and len(self.rows[0].fields) > 1
        shows = (escaped or everywhere) and all(map(QUOTED.fullmatch, quoted))
        return quoted[0] if shows else None

    def has_quotes_as_text(self) -> bool:
        """Whether some field has a quote that no spreadsheet would have written in that way."""
        fields = (field for row in self.rows for field in row.fields)
        return any('"' in field and not QUOTED.fullmatch(field) for field in fields)

    def check_is_not_quoted(self) -> None:
        if field := self._quoted_field(_ENOUGH_QUOTED):
            line = next(row.line for row in self.rows if field in row.fields)
            raise self.fault(line, looks_quoted(field))

    def check_separator(self) -> None:
        """Raises if a table of one column has another separator in every row."""
        for other in SEPARATORS.replace(self.separator, ""):
            if all(other in row.fields[0] for row in self.rows):
                raise self.fault(self.rows[0].line, wrong_separator(self.separator, other))

    def check_is_blank(self) -> None:
        """Raises unless the file is blank, since a header further down would pass for a record."""
        text = "".join(self._texts)
        if self._first_line + len(self._texts) > HEAD_LINES:
            cause = f"there is no header or record in the first {HEAD_LINES} lines"
        elif self.options.quoted and text.replace(self.separator, "").replace('"', "").strip():
            cause = "the header cannot be read as CSV"
        else:
            return
        raise self.fault(self._first_line, cause)


def first_head(files: Files, options: TableOptions, encoding: str, limit: int) -> Head:
    """The head of the first file that is not blank."""
    for file in files:
        with closing(first_lines(file, encoding, limit)) as lines:
            if (head := Head(file.path, lines, options)).rows:
                break
    return head


def starts_with_plain_records(start: bytes, options: TableOptions) -> bool:
    """A quick test that a file starts with records: it has no header, title or quoting."""
    if not (options.columns and options.separator) or options.quoted or options.header:
        return False
    first, name = start[: max(0, start.find(b"\n"))], options.columns[0].strip().lower()
    fields = bare(first.decode("utf-8-sig", "replace").split(options.separator))
    return bool(
        not options.skip_lines
        and first.removeprefix(BOM_UTF8).rpartition(options.separator.encode())[2].strip()
        and not first.startswith((b'"', BOM_UTF8 + b'"'))
        and b'""' not in start
        and name.isascii()
        and name.encode() not in start.lower()
        and not all(map(NAME.fullmatch, filter(None, fields)))
        and fields[:2] != ["0", "1"]
    )


def bare(fields: Sequence[str]) -> list[str]:
    return [field.strip().strip('"') for field in fields]


def are_usual_names(fields: Sequence[str]) -> bool:
    """Whether these are two or more different names such as "source" and "target"."""
    names = [name.lower() for name in bare(fields) if name]
    is_usual = (re.sub(r"[_ ]?(\d+|text|id)$", "", name) in USUAL_NAMES | {""} for name in names)
    return 1 < len(names) == len(set(names)) and all(is_usual) and not any(map(str.isdigit, names))


def looks_quoted(field: str) -> str:
    return (
        f"fields such as {shown(field)} look quoted, as spreadsheets save them. Pass quoted=True"
        " to remove the quoting, or quoted=False if it is part of the text"
    )


def wrong_separator(expected: str, found: str) -> str:
    return (
        f"the line has no {expected!r} but has {found!r}; if that separates its fields, use"
        f" read_csv or pass separator={found!r}"
    )


def _without_line_end(text: str) -> str:
    return text.removesuffix("\n").removesuffix("\r").removesuffix("\r")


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
        if not filled:  # Otherwise it is raised when reading gets there.
            raise
    return taken


def places_of(names: Sequence[str], fields: Sequence[str]) -> list[int | None]:
    """Where each name is among a row's fields: as it was given, or else in any letter case."""
    exact = {field.strip(): at for at, field in enumerate(fields)}
    wanted = set(names)
    others = {field.casefold(): at for field, at in exact.items() if field not in wanted}
    return [
        exact[name] if name in exact else others.pop(name.strip().casefold(), None)
        for name in names
    ]
