"""Repeating an input so small that opening it costs more than reading it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.columns.hashing import scramble
from pipeline.columns.table import Columns, salted
from pipeline.engine.block import BLOCK_BYTES, Step, Steps
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Request, Transform
from pipeline.engine.windows import WindowReader

_STEP_ROWS = 16_384


@dataclass(frozen=True, eq=False, repr=False)
class Cycle(Transform):
    """Holds its input in memory and makes many passes a step. With a `seed`, each is shuffled.

    `shuffle` and `repeat` would open the files again for each pass, which for a few dozen lines
    takes far longer than the rest of the recipe. Its state is the number of passes done.
    """

    name = "cycle"
    count: int | None
    seed: int | None

    def describe(self) -> Facts:
        shuffled = self.seed is not None
        return self.upstream.facts.inherited(
            endless=self.count is None, shuffled=shuffled, varies_by_pass=shuffled
        )

    def steps(self, request: Request, state: Any) -> Steps:
        with WindowReader(self.upstream, request, None) as reader:
            one_pass = reader.take(reader.fill(2**63))
        table, done = one_pass.table.gather(), state or 0
        if not len(table):
            if not done:
                yield Step(table, 1, one_pass.counts)
            return
        per_step = max(1, min(_STEP_ROWS // len(table), BLOCK_BYTES // self._size(table)))
        while self.count is None or done < self.count:
            passes = np.arange(done, min(done + per_step, self.count or done + per_step))
            repeated = table.take(self._order(request, passes, len(table)))
            keys = salted(repeated.keys, np.repeat(passes, len(table)))
            counts = {name: count * len(passes) for name, count in one_pass.counts.items()}
            done += len(passes)
            yield Step(
                Columns(repeated.columns, keys), done, {**counts, "passes": len(passes)}, True
            )

    @staticmethod
    def _size(table: Columns) -> int:
        return max(1, int(table.row_bytes().sum()))

    def _order(self, request: Request, passes: np.ndarray, rows: int) -> np.ndarray:
        if self.seed is None:
            return np.tile(np.arange(rows), len(passes))
        places = np.arange(passes[0] * rows, (passes[-1] + 1) * rows)
        draws = scramble(places, self.seed_for(self.seed, request.order_epoch))
        return draws.reshape(-1, rows).argsort(axis=1).reshape(-1)
