"""Passes over a dataset, each with its own order and random draws."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.columns.hashing import scramble
from pipeline.columns.table import EMPTY
from pipeline.engine.block import START, Step, Steps, filtered_counts, further
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Request, Transform


@dataclass(frozen=True, eq=False, repr=False)
class Repeat(Transform):
    name = "repeat"
    count: int | None = None

    @property
    def length(self) -> int | None:
        length = self.upstream.length
        if self.count == 0:
            return 0
        return None if length is None or self.count is None else length * self.count

    def describe(self) -> Facts:
        given = self.upstream.facts
        return given.inherited(
            endless=self.count is None or (self.count > 0 and given.endless),
            repeats=True,
            input_order="any",
            makes_windows=given.makes_windows,
            counts_rounds=given.counts_rounds,
        )

    def advanced(self, state: Any, rows: int) -> Any:
        # Rows that ran over the end of the pass would be lost in the input's position. Those that
        # the iterator hands to a `shard` never do, since they lie within one of its steps.
        if state is None or not self.facts.counts_rounds:
            return None
        return state[0], further(state[1] or START, rows)

    def steps(self, request: Request, state: Any) -> Steps:
        done, position = state or (0, None)
        while done is not None and (self.count is None or done < self.count):
            this_pass = request._replace(
                epoch=nested_pass(request.epoch, done),
                order_epoch=nested_pass(request.order_epoch, done),
            )
            # A changed run may have nothing left of its first pass, but more in the next.
            empty = position is None and done > 0
            with closing(self.upstream.open(this_pass, position)) as blocks:
                for block in blocks:
                    # A filter may let nothing through in one pass and something in the next.
                    empty = empty and not (len(block.table) or filtered_counts(block.counts))
                    yield Step(block.table, (done, block.end), block.counts, block.ends_pass)
            if empty:
                yield Step(EMPTY, (None, None))  # No pass is left.
                return
            done, position = done + 1, None
            yield Step(EMPTY, (done, None), {"passes": 1}, ends_pass=True)


def nested_pass(outer: int, inner: int) -> int:
    """A number for pass `inner` of a `repeat` that is itself in pass `outer` of another."""
    return inner if outer == 0 else int(scramble(np.array(outer), inner)[0]) >> 1
