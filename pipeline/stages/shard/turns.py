"""Sharding among the worker processes of one rank."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.engine.block import START, Steps
from pipeline.engine.stage import Request, Transform


@dataclass(frozen=True, eq=False, repr=False)
class Turns(Transform):
    """Cuts the outputs into runs of `run`, and builds only every `count`-th run from `index` on."""

    name = "worker"
    count: int
    index: int
    run: int = 1

    def steps(self, request: Request, state: Any) -> Steps:
        position, seen = state or (START, 0)
        with closing(self.upstream.open(request._replace(sharded=True), position)) as blocks:
            for block in blocks:
                turns = (seen + np.arange(len(block.table))) // self.run % self.count
                seen = (seen + len(block.table)) % (self.run * self.count)
                own = block.table.take(np.flatnonzero(turns == self.index))
                yield block.step(own)._replace(state=(block.end, seen))
