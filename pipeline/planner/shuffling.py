"""What a `shuffle` needs of the stages before it."""

from dataclasses import replace

from pipeline.engine.stage import Stage, Storing, Transform
from pipeline.engine.threads import Workers
from pipeline.stages.order.cut import Cut
from pipeline.stages.order.enumerate import Enumerate
from pipeline.stages.order.shuffle import Reshuffle, Shuffle
from pipeline.stages.shard.base import Shard


def with_reshuffle(cut: Cut) -> Stage:
    """A cut holds its input at the first pass's order, so later passes need a shuffle after it."""
    shuffles = [stage for stage in cut.lineage() if isinstance(stage, Shuffle)]
    # Once batches are dealt, the ranks must stay in step, and their windows would differ.
    dealt = any(isinstance(s, Shard) and s.facts.level != "examples" for s in cut.lineage())
    if shuffles and cut.splits and not dealt:
        return Reshuffle(cut, shuffles[-1].seed, shuffles[-1].buffer_size)
    return cut


def with_known_chunks(shuffle: Shuffle, workers: Workers | None) -> Stage:
    """Reads a snapshot as a source, if a stage between it and the shuffle counts rows.

    Such a stage lets chunks be permuted only if it knows them, and a snapshot that may not exist
    yet has none.
    """

    def known(stage: Stage, counted: bool) -> Stage:
        if isinstance(stage, Shuffle) or stage.facts.level != "examples":
            return stage
        if isinstance(stage, Storing):
            return (stage.as_source(workers) if counted else None) or stage
        if not isinstance(stage, Transform):
            return stage
        above = known(stage.upstream, counted or isinstance(stage, Cut | Enumerate | Shard))
        return stage if above is stage.upstream else replace(stage, upstream=above)

    return replace(shuffle, upstream=known(shuffle.upstream, False))
