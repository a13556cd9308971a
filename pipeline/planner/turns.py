"""One worker's share of a recipe, where the processes of a `DataLoader` take turns."""

from dataclasses import replace

from pipeline.engine.stage import Stage
from pipeline.planner.walking import is_row_work
from pipeline.stages.order.repeat import Repeat
from pipeline.stages.shape.batch import Batch
from pipeline.stages.shard.turns import Turns


def share_of(stage: Stage, count: int, index: int, run: int = 1) -> Stage:
    """The outputs of one of `count` workers.

    The choice is made as early as it can be, so that the row-wise work after it is divided too.
    """
    if isinstance(stage, Repeat) and is_row_work(work := stage.upstream):
        stage = replace(work, upstream=replace(stage, upstream=work.upstream))
    if is_row_work(stage):
        return replace(stage, upstream=share_of(stage.upstream, count, index, run))
    if isinstance(stage, Batch) and stage.upstream.facts.level == "examples":
        return replace(stage, upstream=share_of(stage.upstream, count, index, stage.size))
    return Turns(stage, count, index, run)
