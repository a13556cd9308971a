"""Shuffling: the source permutes its chunks, and this stage the examples in each window."""

from contextlib import closing
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np

from pipeline.columns.hashing import permutations
from pipeline.engine.block import BLOCK_BYTES, START, Step, Steps
from pipeline.engine.facts import Facts
from pipeline.engine.fields import ADDED
from pipeline.engine.stage import Request, Transform
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS, WindowReader


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Transform):
    name = "shuffle"
    seed: int = 0
    buffer_size: int | None = None
    # The planner turns this off where the order of the chunks would decide which rows there are.
    permutes_chunks: bool = field(default=True, metadata=ADDED)

    @property
    def length(self) -> int | None:
        return self.upstream.length

    def describe(self) -> Facts:
        given = self.upstream.facts
        shuffled = given.shuffled or self.buffer_size is None
        return given.inherited(shuffled=shuffled, varies_by_pass=True, makes_windows=True)

    def steps(self, request: Request, state: Any) -> Steps:
        position, window = state or (START, 0)
        seed = self.seed_for(self.seed)
        limits = (self.buffer_size, inf) if self.buffer_size else (WINDOW_ROWS, WINDOW_BYTES)
        above = request._replace(shuffle_seed=seed if self.permutes_chunks else None)
        with WindowReader(self.upstream, above, position) as reader:
            while reader.more():
                rows, last = reader.look_ahead(*limits)
                count = 1
                if not last:
                    count = self._windows_at_once(reader, rows)
                    # A third is left for the last window, so that it too mixes many chunks.
                    rows -= rows // 3
                block, numbers = reader.take(count * rows), np.arange(count)
                # Copying the values now frees the blocks. A snapshot's are smaller left unread.
                if not (request.sharded or self.facts.stored):
                    block = block._replace(table=block.table.settled())
                seeds = np.full(count, seed, np.uint64)
                order = permutations(rows, seeds, request.order_epoch, window + numbers)
                table = block.table.take((order + rows * numbers[:, None]).ravel())
                window += count * (rows > 0)
                yield Step(table, (block.end, window), block.counts, block.ends_pass)

    def _windows_at_once(self, reader: WindowReader, full: int) -> int:
        """Each step takes a fixed time, so several small windows go into one step.

        It stays under half of the smallest window that a later stage reads, that of `map_blocks`,
        which would otherwise take it for a whole window.
        """
        if not self.buffer_size or self.facts.level == "batches":  # `shard` regroups those by step.
            return 1
        room = reader.in_first_block(WINDOW_ROWS // 33, BLOCK_BYTES // 3)
        return max(1, -(-(room - full) // (full - full // 3)))


@dataclass(frozen=True, eq=False, repr=False)
class Reshuffle(Shuffle):
    """Follows a `take` or `skip` of shuffled rows, which gives the same ones in every pass.

    It leaves the first pass as it is, and gives each later pass a new order.
    """

    name = "reshuffle"

    def describe(self) -> Facts:
        return self.upstream.facts.inherited(input_order="any")

    def steps(self, request: Request, state: Any) -> Steps:
        if request.order_epoch:
            yield from super().steps(request, state)
            return
        with closing(self.upstream.open(request, state)) as blocks:
            for block in blocks:
                yield block.step(block.table)
