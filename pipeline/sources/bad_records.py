"""What every reader does about a bad record: stop after those before it, or skip and count it."""

from collections.abc import Callable, Sequence

import numpy as np

from pipeline.columns.table import Columns, Index
from pipeline.engine.block import Counts, add_counts
from pipeline.engine.checks import one_of
from pipeline.errors import DataError
from pipeline.sources.base import Piece


class BadRows(Exception):
    """A parser's complaint about a row that it was given, or about several.

    `cause` is that of the first. Naming all the rows that fail a check makes skipping them quick.
    """

    def __init__(
        self, rows: int | Sequence[int] | np.ndarray, cause: str, *, skippable: bool = True
    ) -> None:
        self.rows, self.cause, self.skippable = np.atleast_1d(rows), cause, skippable


def skips_bad(bad_records: str) -> bool:
    """Checks a reader's `bad_records` argument."""
    one_of("bad_records", bad_records, ("error", "skip"))
    return bad_records == "skip"


def parse_good_rows(
    parse: Callable[[Index], tuple[Columns, Counts]],
    keys: np.ndarray,
    locate: Callable[[np.ndarray], str],
    skip: bool,
    counts: Counts,
) -> Piece:
    """Parses the rows before the first bad one or, with `skip`, all but the bad ones.

    `parse` is called again, with fewer rows, each time that it raises `BadRows`.
    """
    rows, end, cause = np.arange(len(keys)), len(keys), None
    while True:
        try:
            table, own = parse(slice(None) if len(rows) == len(keys) else rows)
            break
        except BadRows as bad:
            if skip and bad.skippable:
                rows = np.delete(rows, bad.rows)
            else:
                end, rows, cause = rows[bad.rows[0]], rows[: bad.rows[0]], bad.cause
    skipped = {"filtered/bad_record": int(end) - len(rows)} if end > len(rows) else {}
    error = DataError(f"{locate(keys[end])}: {cause}") if cause else None
    return Piece(table, add_counts(counts, own, skipped), error)


def shown(value: object) -> str:
    """A value from a file, short and with its control characters escaped, for a message."""
    text = repr(value[:80] if isinstance(value, str | list) else value)
    return text if len(text) <= 120 else f"{text[:120]}..."
