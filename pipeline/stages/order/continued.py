"""A source that goes on under a changed recipe, from where the old recipe had got to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns.layout.members import starts_and_stops
from pipeline.columns.misfits import MISFITS
from pipeline.columns.table import SPAN, Columns, Table
from pipeline.engine.block import NO_COUNTS, START, Counts, Position, Step, Steps
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Request, Transform
from pipeline.stages.rowwise.base import RowWise
from pipeline.stages.shape.overlong import cut_sequences

IS_PAST = "past"  # Marks a state that no longer needs to know which rows were left.


class Rest(NamedTuple):
    """What is left of one pass over a source."""

    epoch: int
    order_epoch: int
    shuffle_seed: int | None
    position: Position
    # Of this many rows after the position, only the pieces in `left` remain. Later rows are whole.
    rows: int = 0
    left: np.ndarray = np.zeros((0, 2), np.int64)  # A row's number and a `SPAN`, in rising order.

    def request(self, given: Request) -> Request:
        """What to ask the source for, to get this pass."""
        return given._replace(
            epoch=self.epoch,
            order_epoch=self.order_epoch,
            shuffle_seed=self.shuffle_seed,
            on_skip=None,
        )

    def pieces(self, start: int, stop: int) -> np.ndarray:
        """As `left`, for any range of rows."""
        first, last = np.searchsorted(self.left[:, 0], [start, stop])
        whole = np.arange(max(start, self.rows), stop)
        return np.concatenate([self.left[first:last], np.stack([whole, 0 * whole], axis=1)])

    def after(self, rows: int, position: Position) -> Rest:
        """The same without its first rows, which end at `position`."""
        left = self.left[self.left[:, 0] >= rows] - [rows, 0]
        return self._replace(position=position, rows=max(0, self.rows - rows), left=left)


@dataclass(frozen=True, eq=False, repr=False)
class Continued(Transform):
    """Its first pass gives the `rests`. Any later ones are the passes that follow those."""

    name = "continued"
    rests: tuple[Rest, ...]
    passes_begun: int
    repeated: bool  # Whether a later `repeat` opens it for each pass.
    most_passes: int | None  # The count of that `repeat`.
    number: int  # Tells apart the continued sources in a saved position.

    def describe(self) -> Facts:
        return self.upstream.facts.inherited(input_order="any")

    def rests_for(self, request: Request) -> tuple[Rest, ...]:
        if not (self.repeated and request.epoch):
            return self.rests
        number = self.passes_begun - 1 + request.epoch
        if self.most_passes is not None and number >= self.most_passes:
            return ()
        return (Rest(number, number if request.order_epoch else 0, request.shuffle_seed, START),)

    def steps(self, request: Request, state: Any) -> Steps:
        return (step for step, _, _ in self.numbered_steps(request, state))

    def rests_after(self, request: Request, state: Any) -> list[Rest]:
        """What `steps` would give, with its rows numbered from that state."""
        rests = list(self.rests_for(request))
        if state is not None:
            _, index, position, seen = state
            rests[: index + 1] = [rests[index].after(seen, position)]
        return rests

    def numbered_steps(
        self, request: Request, state: Any
    ) -> Iterator[tuple[Step, int, np.ndarray]]:
        """Each step, with the index of its `Rest` in `rests_after` and its rows' numbers there."""
        first, seen_before = (0, 0) if state is None else (state[1], state[3])
        rests = self.rests_after(request, state)
        for index, rest in enumerate(rests):
            seen = 0
            with closing(self.upstream.open(rest.request(request), rest.position)) as blocks:
                for block in blocks:
                    table, counts = block.table, block.counts
                    numbers = seen + np.arange(len(table))
                    if seen < rest.rows:  # The old recipe read these rows, and counted them.
                        numbers, spans = rest.pieces(seen, seen + len(table)).T
                        table, counts = _pieces_of(table, numbers - seen, spans), NO_COUNTS
                    seen += len(block.table)
                    is_past = index == len(rests) - 1 and seen >= rest.rows
                    mark = (IS_PAST, self.number) if is_past else ()
                    after = mark, first + index, block.end, seen_before + seen
                    yield Step(table, after, counts, block.ends_pass), index, numbers
            seen_before = 0


def _pieces_of(table: Table, rows: np.ndarray, spans: np.ndarray) -> Table:
    chosen = table.take(rows).gather()
    keys = chosen.keys.copy()
    keys[:, SPAN] = spans
    return chosen.with_columns({}, keys)


@dataclass(frozen=True, eq=False, repr=False)
class Trim(RowWise):
    """Cuts half-delivered examples down to the tokens that their keys say are left.

    It stands where examples are about to be packed, since a source may not be tokenized yet.
    """

    name = "trim"
    columns: tuple[str, ...]  # Columns of fixed shape that the old recipe cut like sequences.

    @property
    def own_threads(self) -> int | None:
        return 0

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        return what_is_left(table, self.columns), NO_COUNTS


def what_is_left(table: Columns, columns: tuple[str, ...]) -> Columns:
    """The table with its sequences, and these other columns, cut as its keys say."""
    starts, stops = starts_and_stops(table.keys[:, SPAN])
    piece = starts, np.where(stops, stops, np.iinfo(np.int64).max)
    names = [name for name, kind in table.kinds.items() if kind == "sequence" or name in columns]
    cut = cut_sequences(table, dict.fromkeys(names, piece))
    # A null, or another value that is no sequence, has no tokens to cut, and stays what it was.
    return cut if table.misfits is None else cut.with_columns({MISFITS: table.misfits})
