"""Whether the first row of a table is a header, a title or a record, where the user has not said.

A wrong guess would lose a record or invent one without a word, so a doubt is an error.
"""

import re
from itertools import starmap
from string import ascii_lowercase

from pipeline.sources.bad_records import shown
from pipeline.sources.tables.head import NAME, USUAL_NAMES, Head, are_usual_names, bare

_NUMBER = re.compile(r"[-+]?(\d[\d,]*\.?\d*|\.\d+)([eE][-+]?\d+)?%?")
_NULLS = frozenset(["", "na", "n/a", "nan", "null", "none", "-", "?", "\\n"])
_IDENTIFIER = re.compile(r"\w*([^\W_]_[^\W_]|[a-z][A-Z])\w*|[^\W\d]+\d")  # Such as gold_label.
_RUNS = ",".join(map(str, range(1000))), ",".join(ascii_lowercase)
_TITLE_ROWS = 20


def starts_with_header(head: Head) -> bool:
    """Whether the first of `head.rows` names the columns. Raises `DataError` if it is in doubt."""
    first, pairs = head.rows[0], _columns(head)
    # Programs name columns 0, 1, 2 or a, b, c where they know no better.
    run = ",".join(field for field, _ in pairs).lower() + ","
    if len(pairs) > 1 and any(each.startswith(run) for each in _RUNS):
        return True
    if any(NAME.fullmatch(field) and _are_numbers(field, column) for field, column in pairs):
        return True
    check_has_no_title(head)
    are_codes = all(re.fullmatch(r"[a-z]{1,2}|[A-Z]", field) for field, _ in pairs)
    like_values = sum(not NAME.fullmatch(field) or field in column for field, column in pairs)
    like_names = len(pairs) if are_codes and not like_values else sum(starmap(_is_like_name, pairs))
    if like_names <= like_values and (like_names or 2 * like_values < len(pairs)):
        raise head.fault(
            first.line,
            f"{shown(first.fields)} may be a header or a record. Pass header=True if it names the"
            " columns, or else header=False and their names as columns=",
        )
    return like_names > like_values


def check_has_no_title(head: Head) -> None:
    """Raises if rows that fill only their first field stand above rows that fill more.

    That is how a spreadsheet saves a title: with as many separators as a record has.
    """
    is_lone = [len(row.fields) > 1 and not any(bare(row.fields)[1:]) for row in head.rows]
    titles = is_lone.index(False) if False in is_lone[:_TITLE_ROWS] else 0
    if titles and not any(is_lone[titles:]):
        raise head.fault(
            head.rows[0].line,
            f"{shown(head.rows[0].fields)} may be a title or a record with empty fields. Pass"
            f" skip_lines={head.rows[titles].line - 1} if it is a title, or else header=False",
        )


def check_is_record(head: Head) -> None:
    """For a table whose first row lacks the names that the user gave for its columns."""
    check_has_no_title(head)
    row, pairs = head.rows[0], _columns(head)
    # This is asked of every shard of a corpus, so a row of ordinary words is not enough.
    are_names = len(pairs) > 1 and all(NAME.fullmatch(f) and len(own) > 1 for f, own in pairs)
    are_identifiers = all("_" in field and _is_like_name(field, own) for field, own in pairs)
    # pandas numbers the columns that have no names.
    are_numbered = len(pairs) > 1 and all(
        field == str(at) and own and not _are_numbers(field, own)
        for at, (field, own) in enumerate(pairs)
    )
    if (are_usual_names(row.fields) or are_numbered) or (
        are_names and (are_identifiers or any(starmap(_are_numbers, pairs)))
    ):
        raise head.fault(
            row.line,
            f"{shown(row.fields)} looks like a header, but not one with the names"
            f" {list(head.options.columns or ())}. Pass header=True to rename its columns, or"
            " header=False if it is a record",
        )


def _columns(head: Head) -> list[tuple[str, list[str]]]:
    """Each field of the first row that is not empty, with the values below it."""
    fields, *rest = (bare(row.fields) for row in head.rows)
    records = [row for row in rest if row != fields]
    columns = [[row[at] for row in records if at < len(row)] for at in range(len(fields))]
    return [(field, column) for field, column in zip(fields, columns, strict=True) if field]


def _are_numbers(field: str, column: list[str]) -> bool:
    values = [value for value in column if value.lower() not in _NULLS]
    return field.lower() not in _NULLS and bool(values) and all(map(_NUMBER.fullmatch, values))


def _is_like_name(field: str, column: list[str]) -> bool:
    """Whether the field is a usual name, or is written as names are and its column is not."""
    words = field.lower().rstrip("0123456789").split()
    if field in column or not NAME.fullmatch(field):
        return False
    if 0 < len(words) <= 2 and words[-1] in USUAL_NAMES:
        # In a column of languages, "en" is a value like the others.
        return not column or 2 * sum(v.lower() in USUAL_NAMES for v in column) < len(column)
    if _IDENTIFIER.fullmatch(field):
        return not any(map(_IDENTIFIER.fullmatch, column))
    is_word = [value.isalpha() and value.islower() for value in (field, *column)]
    return is_word[0] and len(column) > 1 and not any(is_word[1:])
