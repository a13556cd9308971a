"""For stages that need a column as text or as an array, where the data may have nulls in it.

Readers deliver every value as it is (see `columns/misfits.py`). The first stage that cannot use a
value raises an error that names its line. If the reader skips bad records, so does that stage.
"""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from pipeline.columns import Text
from pipeline.columns.conversion import as_column
from pipeline.columns.misfits import with_blanks
from pipeline.columns.table import EMPTY, Columns
from pipeline.engine.block import Block, Counts, add_counts
from pipeline.engine.stage import Evidence, Stage, Transform, tables_from
from pipeline.errors import DataError

Need = Literal["text", "numbers"]


class Needs(NamedTuple):
    stage: Transform
    columns: Callable[[Columns], Mapping[str, Need]]  # Those of a table that the stage needs.

    @property
    def _skips(self) -> bool:
        # A snapshot has a known length, which later stages must keep.
        return self.stage.upstream.facts.skips_bad and not self.stage.upstream.facts.stored

    def met(self, table: Columns) -> Columns:
        """The table with the needed columns in their own types. It never skips a row."""
        converted, bad = self._converted(table)
        if len(bad):
            raise self._error(table, int(bad[0]))
        return converted

    def blocks(self, blocks: Iterable[Block], *, whole: bool = False) -> Iterator[Block]:
        """The blocks without the rows that the stage cannot use, or up to the first of those.

        A block is cut at such rows, so that the positions of the others stay true. A stage that
        saves positions only at the ends of blocks may ask for them `whole`, which is quicker.
        """
        for block in blocks:
            if not isinstance(given := block.table, Columns) or not len(given):
                yield block
                continue
            table, bad = self._converted(given)
            block = block._replace(table=table)
            if not len(bad):
                yield block
            elif not self._skips:
                yield block.head(int(bad[0]))
                raise self._error(given, int(bad[0]))
            elif whole:
                counts = add_counts(block.counts, {"filtered/bad_record": len(bad)})
                kept = table.take(np.delete(np.arange(len(table)), bad))
                yield block._replace(table=kept, counts=counts)
            else:
                yield from _without_rows(block, bad)

    def _converted(self, table: Columns) -> tuple[Columns, np.ndarray]:
        """The table with needed columns of Python objects converted, and the rows that fail."""
        kinds = table.kinds
        needs = {name: need for name, need in self.columns(table).items() if name in kinds}
        bad = table.misfit_rows(needs)
        for name, need in needs.items():
            if kinds[name] == "object":
                values = table[name].tolist()
                is_bad = np.array([not _serves(value, need) for value in values])
                good = [value for value, skip in zip(values, is_bad, strict=True) if not skip]
                column = Text.from_rows(good) if need == "text" else as_column(name, good or [[]])
                table = table.with_columns({name: with_blanks(column[: len(good)], is_bad)})
                bad = np.union1d(bad, np.flatnonzero(is_bad))
        return table, bad

    def _error(self, table: Columns, row: int) -> DataError:
        one = table.take(slice(row, row + 1))
        values, needs = next(one.rows()), self.columns(table)
        name = next(
            name
            for name, need in needs.items()
            if len(one.misfit_rows([name])) or not _serves(values[name], need)
        )
        spec, value = table.spec()[name], values[name]
        numbers = "numbers" if spec.dtype == object else f"an array of {spec.dtype}"
        others = "name the columns to tokenize" if needs[name] == "text" else "select() others"
        skip = "" if self.stage.facts.stored else " or the reader's bad_records='skip'"
        cause = (
            f"{name!r} is {'null or missing' if value is None else reprlib.repr(value)}, but"
            f" {self.stage.name} needs it as {'text' if needs[name] == 'text' else numbers}. Leave"
            f" such examples out with filter(){skip}; or, if the column is not needed, {others}"
        )
        if isinstance(value, float) and needs[name] == "numbers":
            cause += f". If it has fractions, pass dtypes={{{name!r}: float}} to the reader"
        return self.stage.bad_row(table, row, cause)


def arrays_among(table: Columns) -> dict[str, Need]:
    """The columns that a batch turns into arrays of numbers."""
    return {name: "numbers" for name, kind in table.kinds.items() if kind in ("fixed", "sequence")}


def without_misfits(table: Columns, counts: Counts) -> tuple[Columns, Counts]:
    """Skips the rows that have any misfit as bad records, as readers did in release 0.3.0."""
    if (misfits := table.misfits) is None:
        return table, counts
    kept = np.flatnonzero(~misfits.astype(bool))
    return table.take(kept), add_counts(counts, {"filtered/bad_record": len(table) - len(kept)})


def had_misfits(reader: Stage, evidence: Evidence) -> bool:
    """Whether any of the records that release 0.3.0 skipped is one that the reader now delivers."""
    return bool(evidence.counts.get("filtered/bad_record")) and any(
        table.misfits is not None and table.misfits.astype(bool).any()
        for table in tables_from(reader)
    )


def _serves(value: Any, need: Need) -> bool:
    with suppress(ValueError):  # Half of a surrogate pair, or lists nested unevenly.
        if need == "text":
            return isinstance(value, str) and (value.isascii() or bool(value.encode()))
        return np.asarray(value).dtype.kind in "biuf"
    return False


def _without_rows(block: Block, bad: np.ndarray) -> Iterator[Block]:
    """The runs of good rows, and for each run of bad ones an empty block that moves past it."""
    is_bad = np.zeros(len(block.table), bool)
    is_bad[bad] = True
    starts = np.flatnonzero(np.diff(is_bad, prepend=~is_bad[0]))
    for start, size in zip(starts, np.diff(starts, append=len(is_bad)).tolist(), strict=True):
        run, block = block.head(size), block.tail(size)
        if is_bad[start]:
            counts = add_counts(run.counts, {"filtered/bad_record": size})
            run = run._replace(table=EMPTY, counts=counts)
        yield run
