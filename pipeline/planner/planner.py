"""The planner: the one place that rewrites a recipe, once, before it runs.

A rewrite may move a stage only where no user can tell.
"""

from pipeline.engine.stage import Stage
from pipeline.engine.threads import Workers
from pipeline.planner.sharding import place_shard, with_strategies
from pipeline.planner.shuffling import with_known_chunks, with_reshuffle
from pipeline.planner.turns import share_of
from pipeline.planner.walking import rewritten
from pipeline.stages.order.cut import Cut
from pipeline.stages.order.shuffle import Shuffle
from pipeline.stages.shard.base import Shard


def plan(
    recipe: Stage, workers: Workers | None = None, *, worker: tuple[int, int] | None = None
) -> Stage:
    """The stages that carry out `recipe`.

    Args:
        workers: they write any snapshot whose chunks the plan depends on. Without them, the plan
            is good for looking at, but not for running.
        worker: the number of processes that take turns at the outputs, and this one's index.
    """

    def placed(stage: Stage, later: tuple[Stage, ...]) -> Stage:
        if isinstance(stage, Shard):
            return place_shard(stage)
        if isinstance(stage, Cut):
            stage = with_reshuffle(stage)
        return with_known_chunks(stage, workers) if isinstance(stage, Shuffle) else stage

    stage = with_strategies(rewritten(recipe, placed), alone=worker is None)
    return stage if worker is None else share_of(stage, *worker)
