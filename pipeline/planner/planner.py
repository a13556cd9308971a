"""The planner: the one place that rewrites a recipe, once, before it runs.

A rewrite may move a stage only where no user can tell.
"""

from dataclasses import replace

from pipeline.engine.stage import Revised, Stage, with_inputs
from pipeline.engine.threads import Workers
from pipeline.planner.repacking import ready_to_repack
from pipeline.planner.sharding import place_shard, with_strategy
from pipeline.planner.shuffling import with_known_chunks, with_reshuffle, with_whole_pass
from pipeline.planner.splitting import with_fixed_members
from pipeline.planner.turns import share_of
from pipeline.planner.walking import Later, rewritten, stores
from pipeline.sources.base import SequentialSource
from pipeline.stages.order.cut import Cut
from pipeline.stages.shard.base import Shard

# Saved state is a place in one order of the rows, so a run keeps the order that it began with.
# Order 1 is that of release 0.3.0 and earlier.
LATEST_ORDER = 2


def _seeking(stage: Stage, later: Later) -> Stage:
    """Reads remote files as local ones are read, unless that would orphan a snapshot of them."""
    if isinstance(stage, SequentialSource) and not any(map(stores, later)):
        return stage.seekable
    return stage


def _unrevised(stage: Stage) -> Stage:
    """The recipe with each stage as release 0.3.0 ran it."""
    # A snapshot looks at the stages above it, so those must not have been replaced yet.
    stage = stage.unrevised() if isinstance(stage, Revised) else stage
    return with_inputs(stage, [_unrevised(each) for each in stage.inputs])


def plan(
    recipe: Stage,
    workers: Workers | None = None,
    *,
    worker: tuple[int, int] | None = None,
    order: int = LATEST_ORDER,
) -> Stage:
    """The stages that carry out `recipe`.

    Args:
        workers: they write any snapshot whose chunks the plan depends on. Without them, the plan
            is good for looking at, but not for running.
        worker: the number of processes that take turns at the outputs, and this one's index.
    """
    is_latest = order == LATEST_ORDER

    def placed(stage: Stage, later: Later) -> Stage:
        if isinstance(stage, Shard):
            return place_shard(stage, in_step=is_latest)
        return (
            with_reshuffle(replace(stage, redraws=is_latest)) if isinstance(stage, Cut) else stage
        )

    def prepared(stage: Stage, later: Later) -> Stage:
        if isinstance(stage, Shard):
            return with_strategy(stage, later, alone=worker is None)
        stage = with_whole_pass(stage) if is_latest else stage
        return with_known_chunks(stage, later, workers, same_draws=is_latest) if workers else stage

    if is_latest:
        stage = rewritten(rewritten(recipe, _seeking), with_fixed_members)
    else:
        stage = _unrevised(recipe)
    stage = rewritten(rewritten(rewritten(stage, placed), prepared), ready_to_repack)
    return stage if worker is None else share_of(stage, *worker)
