"""Shuffling: the source permutes its chunks, and this stage the examples in each window."""

import warnings
from contextlib import closing
from dataclasses import dataclass
from math import inf
from typing import Any

from pipeline.columns.hashing import permutation
from pipeline.engine.block import START, Step, Steps
from pipeline.engine.stage import Request, Stage, Transform
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS, WindowReader
from pipeline.stages.shuffle_reach import why_only_nearby, with_known_chunks


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Transform):
    name = "shuffle"
    seed: int = 0
    buffer_size: int | None = None

    @property
    def length(self) -> int | None:
        return self.upstream.length

    @property
    def makes_windows(self) -> bool:
        return True

    def _input(self, request: Request) -> Stage:
        # Kept from pass to pass, since `enumerate` keeps in it what it has counted.
        if "_upstream" not in vars(self):
            vars(self)["_upstream"] = with_known_chunks(self.upstream, request.workers)
        return vars(self)["_upstream"]

    def steps(self, request: Request, state: Any) -> Steps:
        position, window = state or (START, 0)
        upstream, seed = self._input(request), self.seed_for(self.seed)
        limits = (self.buffer_size, inf) if self.buffer_size else (WINDOW_ROWS, WINDOW_BYTES)
        with WindowReader(upstream, request._replace(shuffle_seed=seed), position) as reader:
            while reader.more():
                rows, last = reader.look_ahead(*limits)
                if not last:
                    # A third stays behind, so that the last window is never a few chunks alone.
                    rows -= rows // 3
                    first = window == 0 and request.epoch == 0
                    if first and (reason := why_only_nearby(upstream)):
                        warnings.warn(reason, stacklevel=1)
                block = reader.take(rows)
                table = block.table.take(permutation(rows, seed, request.order_epoch, window))
                window += rows > 0
                yield Step(table, (block.end, window), block.counts, block.ends_pass)


@dataclass(frozen=True, eq=False, repr=False)
class Reshuffle(Shuffle):
    """Follows a `take` or `skip` of shuffled rows, which gives the same ones in every pass.

    It leaves the first pass as it is, and gives each later pass a new order.
    """

    name = "reshuffle"

    def recipe(self) -> list[str]:
        return self.upstream.recipe()

    @property
    def makes_windows(self) -> bool:
        return False

    def steps(self, request: Request, state: Any) -> Steps:
        if request.order_epoch:
            yield from super().steps(request, state)
            return
        with closing(self.upstream.open(request, state)) as blocks:
            for block in blocks:
                yield block.step(block.table)
