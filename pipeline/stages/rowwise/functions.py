"""`map` and `filter`, whose functions give one result for each row."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pipeline.columns.table import Columns
from pipeline.engine.block import Block, Steps, further
from pipeline.engine.facts import Facts
from pipeline.engine.fields import ADDED
from pipeline.engine.threads import Workers
from pipeline.stages.rowwise.calling import PerRow
from pipeline.stages.rowwise.padding import call_guarded
from pipeline.stages.rowwise.results import Function, Row, kept_result, tables_of, until_error


@dataclass(frozen=True, eq=False, repr=False)
class _OneResultEach(PerRow):
    @abstractmethod
    def collect(self, block: Block, table: Columns, results: list[Any]) -> Steps:
        """The step for `block`, whose gathered rows `table` gave `results`."""

    def steps_of(self, block: Block, table: Columns, results: Iterator[Any]) -> Steps:
        found, error = until_error(results)
        if done := len(found):
            yield from self.collect(block.head(done), table.take(slice(0, done)), found)
        if error is not None:
            raise self.with_place(error, table, done)


@dataclass(frozen=True, eq=False, repr=False)
class Map(_OneResultEach):
    name = "map"
    # Whether a column of fixed-shape arrays stays one, so that all rows must have one length there.
    keeps_shapes: bool = field(default=True, metadata=ADDED, kw_only=True)

    def describe(self) -> Facts:
        return super().describe()._replace(kinds=None)

    def callable_for(self, seeds: np.ndarray | None) -> Function:
        if not (self.facts.layout.has_fillers or self.facts.layout.padded_batches):
            return super().callable_for(seeds)
        if seeds is None:
            return partial(call_guarded, self, self.function)
        following = iter(seeds.tolist())
        return lambda row: call_guarded(self, partial(self._call_seeded, next(following)), row)

    def _call_seeded(self, seed: int, row: Row) -> Any:
        return self.function(row, np.random.default_rng(seed))

    def advanced(self, state: Any, rows: int) -> Any:
        return further(state, rows) if state and self.facts.level != "examples" else None

    def results(self, function: Function, rows: list[Row], workers: Workers) -> Iterator[Row]:
        check = workers.check
        for row in rows:
            check()
            given = {**row}
            yield kept_result(self, function(row), given)

    def collect(self, block: Block, table: Columns, results: list[Row]) -> Steps:
        for made in tables_of(self, table, results, self.keeps_shapes):
            yield block.head(len(made)).step(made)


@dataclass(frozen=True, eq=False, repr=False)
class Filter(_OneResultEach):
    name = "filter"
    reason: str = "filter"

    def describe(self) -> Facts:
        facts = super().describe()
        at_random = facts.filters_at_random or self.seed is not None
        return facts._replace(keeps_rows=False, counts_rounds=False, filters_at_random=at_random)

    def results(self, function: Function, rows: list[Row], workers: Workers) -> Iterator[bool]:
        check = workers.check
        for row in rows:
            check()
            yield bool(function(row))

    def collect(self, block: Block, table: Columns, results: list[bool]) -> Steps:
        kept = block.table.part(np.flatnonzero(results))
        dropped = len(results) - len(kept)
        yield block.step(kept, {f"filtered/{self.reason}": dropped})
