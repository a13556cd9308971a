"""Replaces each example with any number of them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from pipeline.columns.table import EMPTY, Columns, salted
from pipeline.engine.block import NO_COUNTS, Block, Step, Steps, add_counts
from pipeline.engine.facts import Facts
from pipeline.engine.threads import Workers
from pipeline.stages.rowwise.calling import PerRow
from pipeline.stages.rowwise.results import Function, Row, kept_result, tables_of, until_error

# One example may give millions, so a step ends after this many results, wherever that falls.
_RESULTS_PER_STEP = 2048


@dataclass(frozen=True, eq=False, repr=False)
class FlatMap(PerRow):
    """Its state is the position before an input, whose first results resuming may then skip."""

    name = "flat_map"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.upstream.facts.level != "examples":
            raise ValueError("flat_map works on examples; call it before pack, bucket or batch")

    def describe(self) -> Facts:
        given, seeded = self.upstream.facts, self.seed is not None
        # It is not declared `by_row`, which would let the planner move it in front of a shuffle
        # and so put the results of one example on both sides of a later `take`.
        return given.inherited(
            kinds=None,
            shuffled=False,
            varies_by_pass=given.varies_by_pass or seeded,
            filters_at_random=given.filters_at_random or seeded,
            # One example's results may fill many windows, so a shuffle must copy a finite pass.
            input_order="any" if given.endless else "needed",
        )

    @property
    def chunks(self) -> range | None:
        return self.upstream.chunks

    def results(self, function: Function, rows: list[Row], workers: Workers) -> Iterator[Any]:
        """Each row's results, followed by None."""
        check = workers.check
        for row in rows:
            check()
            returned = function(row)
            if isinstance(returned, Mapping | str | bytes) or not isinstance(returned, Iterable):
                raise TypeError(
                    "flat_map: the function must return or yield several dicts of columns, such as"
                    f" a list of them, not {type(returned).__name__}"
                )
            for result in returned:
                check()
                # A generator may fill even the row's own arrays again, so all are copied.
                yield kept_result(self, result, {})
            yield None

    def steps_of(self, block: Block, table: Columns, results: Iterator[Any]) -> Steps:
        row = number = empty = 0  # The input, its results so far, and the inputs that gave none.
        counts = block.counts
        while row < len(table):
            some, error = until_error(islice(results, _RESULTS_PER_STEP))
            places = []  # Each result's `row` and `number`.
            for result in some:
                if result is None:
                    row, number, empty = row + 1, 0, empty + (not number)
                else:
                    places.append((row, number))
                    number += 1
            step, counts = Step(EMPTY, None, counts), NO_COUNTS
            if row == len(table):
                all_counts = add_counts(step.counts, {"filtered/flat_map": empty})
                step = Step(EMPTY, block.end, all_counts, block.ends_pass)
            found = [result for result in some if result is not None]
            yield from self._steps_with(table, found, places, step) if found else [step]
            if error is not None:
                raise self.with_place(error, table, row)

    def _steps_with(
        self, inputs: Columns, results: list[Row], places: list[tuple[int, int]], like: Step
    ) -> Steps:
        rows, numbers = np.array(places).T
        sources = inputs.take(rows)
        sources = sources.with_columns({}, salted(sources.keys, numbers))
        for table in tables_of(self, sources, results):
            is_whole = len(table) == len(results)
            yield like._replace(table=table) if is_whole else Step(table, None, like.counts)
