"""Which row of a table is its header, and so where the columns are."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from pipeline.errors import DataError
from pipeline.sources.bad_records import shown
from pipeline.sources.tables.guessing import check_is_record, starts_with_header
from pipeline.sources.tables.head import Head, places_of
from pipeline.sources.text.line_blocks import CR_ONLY

_TITLE_ROWS = 20


class Layout(NamedTuple):
    """Where one file has the columns."""

    names: tuple[str, ...]
    places: tuple[int, ...]
    width: int  # The number of fields in a record.
    used: int  # The fields after these must be empty: spreadsheets leave such columns.
    separator: str
    padded: bool = False  # A space follows each separator.
    has_header: bool = False
    may_be_quoted: bool = False  # The first rows do not show whether quotes are text.

    @classmethod
    def in_order(cls, names: tuple[str, ...], separator: str) -> "Layout":
        return cls(names, tuple(range(len(names))), len(names), len(names), separator)


def layout_of(head: Head) -> Layout:
    options, rows = head.options, head.rows
    plain = Layout.in_order(options.columns or (), head.separator)
    if not rows:
        if options.header or not plain.names or (options.quoted and options.header is None):
            head.check_is_blank()
        return plain
    if options.quoted is None:
        head.check_is_not_quoted()
    if _has_header(head) if options.header is None else options.header:
        return _from_header(head)
    width = len(rows[0].fields)
    is_even = all(len(row.fields) == width for row in rows)
    has_empty_columns = is_even and _filled(rows[0].fields) <= plain.used <= width
    return plain._replace(width=width) if has_empty_columns else plain


def names_in_header(head: Head) -> tuple[str, ...]:
    """The names of the columns, for a user who has given none."""
    names = layout_of(head).names
    if head.rows and head.options.header is None and not starts_with_header(head):
        raise head.fault(
            head.rows[0].line,
            f"{shown(head.rows[0].fields)} looks like a record, so the file has no header. Pass"
            " header=False and the names of its fields as columns=, or header=True if it is one",
        )
    return names


def layout_with(names: tuple[str, ...], head: Head) -> Layout:
    """The layout with the first file's `names`, which this file may have in another order."""
    layout = layout_of(head)
    if not head.rows:
        return Layout.in_order(names, head.separator)
    if layout.names == names:
        return layout
    places = tuple(at for at in places_of(names, layout.names) if at is not None)
    if not len(places) == len(names) == len(layout.names):
        raise head.fault(
            head.rows[0].line,
            f"the header has {shown(list(layout.names))}, but the first file's has"
            f" {shown(list(names))}. Pass columns= to read those that all files have",
        )
    return layout._replace(names=names, places=places)


def _has_header(head: Head) -> bool:
    options = head.options
    if options.columns is None or head.is_header(head.rows[0]):
        return True
    for row in head.rows[1:_TITLE_ROWS]:
        # A line that holds one word is too little to tell a header from a record.
        if head.is_header(row) and (len(row.fields) > 1 or options.quoted):
            raise head.fault_of_title(row)
    if options.quoted and options.separator != "\t":
        raise _lacks_columns(head)
    check_is_record(head)
    return False


def _lacks_columns(head: Head) -> DataError:
    row, names = head.rows[0], head.options.columns or ()
    if _has_cr_line_ends(row.fields):
        return head.fault(row.line, CR_ONLY)
    pairs = zip(names, places_of(names, row.fields), strict=True)
    return head.fault(
        row.line,
        f"the header {shown(row.fields)} lacks {[name for name, at in pairs if at is None]}."
        " Pass header=False if the file has no header, or header=True to rename all its columns",
    )


def _from_header(head: Head) -> Layout:
    row, names, separator = head.rows[0], head.options.columns, head.separator
    fields = [field.strip() for field in row.fields]
    used = _filled(fields)
    if names is None:
        names, places = _names_in(head, fields[:used]), tuple(range(used))
    else:
        places = tuple(at for at in places_of(names, fields) if at is not None)
        if head.options.header and not places and len(names) == used:
            places = tuple(range(used))
        if len(places) < len(names):
            raise _lacks_columns(head)
        counts = Counter(fields)
        if any(counts[fields[at]] > 1 for at in places):
            raise head.fault(row.line, f"the header {shown(fields)} has a name twice")
    gaps = row.text.count(separator + " ")
    padded = bool(head.options.quoted) and 0 < gaps == row.text.count(separator)
    may_be_quoted = head.options.quoted is None and not head.has_quotes_as_text()
    return Layout(names, places, len(fields), used, separator, padded, True, may_be_quoted)


def _names_in(head: Head, fields: list[str]) -> tuple[str, ...]:
    row, *records = head.rows
    if _has_cr_line_ends(fields):
        raise head.fault(row.line, CR_ONLY)
    if "\ufffd" in "".join(fields):
        raise head.fault(row.line, "the header is not valid text; pass the file's encoding=")
    is_counted = bool(records) and all(each.fields[0].isdigit() for each in records)
    if len(fields) > 2 - is_counted and not fields[0]:  # As pandas and R write their index.
        fields = ["unnamed", *fields[1:]]
    wider = sum(any(map(str.strip, each.fields[len(fields) :])) for each in records)
    is_title = wider > len(records) // 2
    if is_title or not fields or not all(fields) or len(set(fields)) < len(fields):
        widest = max(records, key=lambda each: _filled(each.fields), default=row)
        lone = f" (if there is one column, quote its {head.separator!r})" * (len(fields) == 1)
        raise head.fault(
            row.line,
            f"{shown(row.fields)} is not a header with a name of its own for each field of"
            f" line {widest.line}{lone}. Pass skip_lines= with the number of lines above the"
            " header, or, if there is no header, columns= and header=False",
        )
    if len(fields) == 1 and not head.options.quoted:
        head.check_separator()
    return tuple(fields)


def _has_cr_line_ends(fields: Sequence[str]) -> bool:
    return "\r" in "".join(fields) and "\n" not in "".join(fields)


def _filled(fields: Sequence[str]) -> int:
    """The number of fields up to the last that is not empty."""
    return max(compress(range(1, len(fields) + 1), map(str.strip, fields)), default=0)
