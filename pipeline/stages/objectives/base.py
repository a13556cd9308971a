"""What the objectives share: they see single sequences, whether or not those have been packed."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.hashing import scramble
from pipeline.columns.layout.gather import SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.layout.losses import ATTENTION_MASK
from pipeline.columns.layout.segments import Segments
from pipeline.columns.table import Columns
from pipeline.columns.values import Column, as_sequences
from pipeline.engine.block import NO_COUNTS, Block, Counts, Cursor, merge_blocks, split_blocks
from pipeline.engine.checks import need_sequences
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.needs import Need, Needs
from pipeline.errors import DataError
from pipeline.stages.rowwise.base import RowWise

_LEAST_BLOCK_BYTES = 256 << 10

Blame = Callable[[int, str], DataError]  # Makes the error for a sequence, given its number and why.


@dataclass(frozen=True, eq=False, repr=False)
class Objective(RowWise):
    """Subclasses write `noised`, for sequences, and `in_rows`, which lays its results out."""

    column: str | None  # None stands for the only sequence column.
    seed: int

    adds: ClassVar[tuple[str, ...]]  # The columns that it makes.
    keeps_column: ClassVar[bool]

    @abstractmethod
    def noised(self, name: str, ids: Ragged, seeds: np.ndarray, blame: Blame) -> dict[str, Ragged]:
        """The new columns for these sequences of the column `name`, which have a seed each."""

    @abstractmethod
    def in_rows(
        self, name: str, new: Ragged, rows: Column, segments: Segments
    ) -> dict[str, Column]:
        """One result of `noised`, in the packed `rows` whose `segments` it was made of."""

    def __post_init__(self) -> None:
        given = self.upstream.facts
        if given.level == "batches":
            raise ValueError(
                f"{self.name} works on examples or packed rows; call it before batch or bucket"
            )
        if given.kinds is not None:
            self._column_among(given.kinds)

    def _column_among(self, kinds: Kinds) -> str:
        name = self.column
        if name is None:
            found = [each for each in kinds if each + SEGMENT_IDS in kinds]
            found = found or [each for each, kind in kinds.items() if kind == "sequence"]
            found = found or ([*kinds] if len(kinds) == 1 else [])
            if len(found) != 1:
                raise ValueError(
                    f"{self.name}: call tokenize() first, and name the column of ids if there are"
                    f" several; the columns are {list(kinds)}"
                )
            (name,) = found
        need_sequences(self.name, [name], kinds)
        for added in self.adds:
            if added in kinds and (added != name or self.keeps_column):
                raise ValueError(
                    f"{self.name} makes the column {added!r}, which exists; rename() it, or leave"
                    " it out with select()"
                )
        return name

    def describe(self) -> Facts:
        given, kinds = self.upstream.facts, None
        if given.kinds is not None and not any(n.endswith(SEGMENT_IDS) for n in given.kinds):
            name = self._column_among(given.kinds)
            kinds = {each: kind for each, kind in given.kinds.items() if each != name}
            kinds |= dict.fromkeys([name] * self.keeps_column + [*self.adds], "sequence")
        return given.row_wise(kinds=kinds, varies_by_pass=True)

    def sized(self, blocks: Cursor) -> Iterable[Block]:
        if self.facts.level != "examples":
            return split_blocks(blocks)
        usable = Needs(self, self._needed).blocks(split_blocks(blocks))
        return merge_blocks(usable, _LEAST_BLOCK_BYTES)

    def _needed(self, table: Columns) -> dict[str, Need]:
        return {self._column_among(table.kinds): "numbers"}

    def _check_is_one_sequence(self, table: Columns, name: str) -> None:
        """Raises if other columns show that this one holds padding or several examples."""
        for other in table.kinds:
            if other.endswith(SEGMENT_IDS) and (table.lengths(other) == table.lengths(name)).all():
                raise ValueError(
                    f"{self.name}: {name!r} has no segment ids. Return a copy of {other!r} as"
                    f" {name + SEGMENT_IDS!r} or, to make each row one sequence, leave that out"
                )
        # An objective that leaves the tokens in place passes over padding by its id.
        if self.keeps_column or ATTENTION_MASK not in table.kinds:
            return
        mask = as_sequences(table[ATTENTION_MASK])
        if len(padding := np.flatnonzero(mask.values == 0)):
            row = int(np.searchsorted(mask.offsets, padding[0], "right")) - 1
            cause = f"{self.name} would hide padding, which {ATTENTION_MASK!r} marks"
            raise self.bad_row(table, row, f"{cause}; cut it off with map()")

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        name = self._column_among(table.kinds)
        table = Needs(self, self._needed).met(table)
        dtype, shape = table.spec()[name]
        if len(shape) != 1 or (np.dtype(dtype).kind not in "iu" and table.lengths(name).any()):
            raise ValueError(f"{self.name}: column {name!r} does not hold sequences of ids")
        seeds, rows = self.row_seeds(self.seed, table), table[name]
        new: dict[str, Column] = {}
        if name + SEGMENT_IDS not in table.kinds:
            self._check_is_one_sequence(table, name)
            new |= self.noised(name, as_sequences(rows), seeds, partial(self.bad_row, table))
        else:
            segments = Segments.of(table[name + SEGMENT_IDS])
            if (row := segments.first_mismatch(rows)) is not None:
                raise self.bad_row(table, row, f"{name!r} and its segment ids differ in length")
            results = self.noised(
                name,
                segments.cut(rows),
                scramble(seeds[segments.rows], segments.numbers),
                lambda at, cause: self.bad_row(table, int(segments.rows[at]), cause),
            )
            for each, sequences in results.items():
                new |= self.in_rows(each, sequences, rows, segments)
        used = () if self.keeps_column else (name, name + SEGMENT_IDS, name + SEGMENT_POS)
        kept = table.renamed({each: each for each in table.kinds if each not in used})
        return kept.with_columns(new), NO_COUNTS
