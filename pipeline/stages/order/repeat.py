"""Passes over a dataset, each with its own order and random draws."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.columns.hashing import scramble
from pipeline.columns.table import EMPTY
from pipeline.engine.block import START, Step, Steps, further
from pipeline.engine.stage import Request, Transform, filtered_counts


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

    @property
    def endless(self) -> bool:
        return self.count is None or (self.count > 0 and self.upstream.endless)

    @property
    def makes_windows(self) -> bool:
        return self.upstream.makes_windows

    def advanced(self, state: Any, rows: int) -> Any:
        return state and (state[0], further(state[1] or START, rows))

    def steps(self, request: Request, state: Any) -> Steps:
        done, position = state or (0, None)
        while done is not None and (self.count is None or done < self.count):
            this_pass = request._replace(
                epoch=_nested_pass(request.epoch, done),
                order_epoch=_nested_pass(request.order_epoch, done),
            )
            empty = position is None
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


def _nested_pass(outer: int, inner: int) -> int:
    return inner if outer == 0 else int(scramble(np.array(outer), inner)[0]) >> 1
