"""The members of a `take` or `skip` that follows a `shuffle`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.columns.hashing import scramble
from pipeline.columns.layout.groups import in_another_pass
from pipeline.engine.block import Steps
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Request, Transform
from pipeline.errors import DataError
from pipeline.stages.order.counting import Numbering
from pipeline.stages.order.cut import with_first_filters

_ROUNDS = 6


@dataclass(frozen=True, eq=False, repr=False)
class Choose(Transform):
    """Keeps the rows whose places in a random permutation lie in `[start, stop)`.

    The planner puts it before the shuffle. The shuffle's own order depends on how the source is cut
    into chunks, but this permutation depends only on the seed and the number of rows.
    """

    name = "choose"
    seed: int
    start: int = 0
    stop: int | None = None

    def describe(self) -> Facts:
        return self.upstream.facts.counted()

    @property
    def length(self) -> int | None:
        return None if (total := self.upstream.length) is None else self._kept_of(total)

    def _kept_of(self, total: int) -> int:
        return len(range(total)[self.start : self.stop])

    @cached_property
    def _numbering(self) -> Numbering:
        return Numbering(self.upstream)

    def steps(self, request: Request, state: Any) -> Steps:
        counted, kept, *saved = state or (None, 0)
        above = with_first_filters(self, request)
        if not self.facts.keys_in_order:
            above = above._replace(order_epoch=0)
        total = self._numbering.total(Request(request.workers))
        digest = self._numbering.digest
        if digest and any(saved) and saved[0] != digest:
            raise ValueError(
                "the state does not fit this dataset: take or skip after shuffle chose from other"
                f" examples (their digest was {saved[0]} and is now {digest}), so a held-out set"
                " would leak. A function before it keeps other examples"
            )
        self._check_same(total, self._numbering.total(above))
        stop = total if self.stop is None else self.stop
        for block, numbers, after in self._numbering.blocks(above, counted):
            self._check_same(total, max(total, numbers.max(initial=-1) + 1))
            places = permuted(numbers, total, self.seed)
            table = block.table.take(np.flatnonzero((places >= self.start) & (places < stop)))
            table = table.trimmed(int(block.table.row_bytes().sum()))
            kept += len(table)
            if above.epoch != request.epoch:
                table = in_another_pass(table, request.epoch)
            yield block.step(table)._replace(state=(after, kept, digest))
        if request.chunks is None:
            self._check_same(self._kept_of(total), kept)

    def _check_same(self, counted: int, found: int) -> None:
        if counted != found:
            raise DataError(
                f"take or skip after shuffle counted {counted:,} examples and then found {found:,},"
                " so a held-out set would leak. A filter before it must keep the same examples"
                " each time; move it after the split, or put snapshot(path) in between"
            )


def permuted(numbers: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Where a random permutation of `range(count)` sends each number, without building it.

    A Feistel network permutes the numbers of an even count of bits. Applying it again to results
    that are too large gives a permutation of the smaller range.
    """
    half = np.uint64(max(2, -(-count.bit_length() // 2)))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = scramble(np.arange(_ROUNDS), seed)
    places, pending = numbers.astype(np.uint64), np.arange(len(numbers))
    while len(pending):
        left, right = places[pending] >> half, places[pending] & mask
        for key in round_keys:
            left, right = right, left ^ (scramble(right ^ key) & mask)
        places[pending] = moved = left << half | right
        pending = pending[moved >= count]
    return places.view(np.int64)
