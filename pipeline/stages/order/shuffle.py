"""Shuffling: the source permutes its chunks, and this stage the examples in each window."""

import warnings
from contextlib import closing
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from pipeline.columns.hashing import permutations
from pipeline.engine.block import BLOCK_BYTES, START, Step, Steps
from pipeline.engine.stage import Request, Stage, Transform
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS, WindowReader
from pipeline.stages.order.shuffle_reach import why_only_nearby, with_known_chunks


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
        # A snapshot's rows are smaller while they are still encoded.
        stored = any(stage.name in ("snapshot", "read_snapshot") for stage in self.lineage())
        with WindowReader(upstream, request._replace(shuffle_seed=seed), position) as reader:
            while reader.more():
                rows, last = reader.look_ahead(*limits)
                count = 1
                if not last:
                    count = 1 if request.window_by_window else self._windows_at_once(reader, rows)
                    # A third stays behind, so that the last window is never a few chunks alone.
                    rows -= rows // 3
                    first = window == 0 and request.epoch == 0
                    if first and (reason := why_only_nearby(upstream)):
                        warnings.warn(reason, stacklevel=1)
                block, numbers = reader.take(count * rows), np.arange(count)
                if not (request.sharded or stored):  # Collected now, the blocks can go at once.
                    block = block._replace(table=block.table.settled())
                seeds = np.full(count, seed, np.uint64)
                order = permutations(rows, seeds, request.order_epoch, window + numbers)
                table = block.table.take((order + rows * numbers[:, None]).ravel())
                window += count * (rows > 0)
                yield Step(table, (block.end, window), block.counts, block.ends_pass)

    def _windows_at_once(self, reader: WindowReader, full: int) -> int:
        """A step has a price, so small windows share one, which is less than half a default one."""
        if not self.buffer_size or self.level == "batches":  # `shard` regroups batches by step.
            return 1
        room = reader.in_first_block(WINDOW_ROWS // 4, 2 * BLOCK_BYTES)
        return max(1, -(-(room - full) // (full - full // 3)))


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
