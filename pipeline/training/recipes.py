"""Changes that the adapters make to a recipe: a worker's share of it, and a later pass."""

from contextlib import closing
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from pipeline.engine.block import START, Cursor, Position, Steps
from pipeline.engine.stage import Request, Stage, Transform
from pipeline.stages.order.repeat import Repeat
from pipeline.stages.order.row_order import is_row_work
from pipeline.stages.shape.batch import Batch


def share_of(stage: Stage, count: int, index: int, run: int = 1) -> Stage:
    """The outputs of one of `count` workers that take turns.

    The choice is made as early as it can be, so that the row-wise work after it is divided too.
    """
    if isinstance(stage, Repeat) and is_row_work(work := stage.upstream):
        stage = replace(work, upstream=replace(stage, upstream=work.upstream))
    if is_row_work(stage):
        return replace(stage, upstream=share_of(stage.upstream, count, index, run))
    if isinstance(stage, Batch) and stage.upstream.level == "examples":
        return replace(stage, upstream=share_of(stage.upstream, count, index, stage.size))
    return Turns(stage, count, index, run)


@dataclass(frozen=True, eq=False, repr=False)
class Turns(Transform):
    """Of the runs of `run` outputs, every `count`-th from `index` on. The rest are not built."""

    name = "worker"
    count: int
    index: int
    run: int = 1

    def steps(self, request: Request, state: Any) -> Steps:
        position, seen = state or (START, 0)
        request = request.in_order()._replace(sharded=True)
        with closing(self.upstream.open(request, position)) as blocks:
            for block in blocks:
                turns = (seen + np.arange(len(block.table))) // self.run % self.count
                seen = (seen + len(block.table)) % (self.run * self.count)
                own = block.table.take(np.flatnonzero(turns == self.index))
                yield block.step(own)._replace(state=(block.end, seen))


@dataclass(frozen=True, eq=False, repr=False)
class Epoch(Transform):
    """The outputs that `repeat` would give in this pass."""

    name = "epoch"
    keeps_rows = True
    number: int

    def _of(self, request: Request) -> Request:
        return request._replace(epoch=self.number, order_epoch=self.number)

    def steps(self, request: Request, state: Any) -> Steps:
        return self.upstream.steps(self._of(request), state)

    def open(self, request: Request, position: Position | None = None) -> Cursor:
        return self.upstream.open(self._of(request), position)


def shard_counts(stage: Stage) -> list[int]:
    """The `num_shards` of each `shard` in the recipe."""
    return [each.num_shards for each in stage.lineage() if each.name == "shard"]  # type: ignore[attr-defined]


def without_shards(stage: Stage, num_shards: int) -> Stage:
    """The recipe with every `shard` into so many parts left out."""
    if (
        isinstance(stage, Transform)
        and shard_counts(stage)[-1:] == [num_shards]
        and stage.name == "shard"
    ):
        return without_shards(stage.upstream, num_shards)
    changes: dict[str, Any] = {}
    for field in fields(stage):
        value = getattr(stage, field.name)
        if isinstance(value, Stage):
            changes[field.name] = without_shards(value, num_shards)
        elif isinstance(value, tuple) and value and value == stage.inputs:
            changes[field.name] = tuple(without_shards(each, num_shards) for each in value)
    return replace(stage, **changes) if num_shards in shard_counts(stage) else stage
