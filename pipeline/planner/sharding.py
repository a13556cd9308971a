"""Where a `shard` runs, and by which strategy."""

from dataclasses import replace

from pipeline.engine.stage import Stage, Transform
from pipeline.planner.walking import Later, is_row_work, rewritten, stacked
from pipeline.stages.order.cut import Cut, Take
from pipeline.stages.order.repeat import Repeat
from pipeline.stages.order.shuffle import Reshuffle, Shuffle
from pipeline.stages.shard.base import Shard
from pipeline.stages.shard.batches import DealBatches
from pipeline.stages.shard.rows import DealRows, DivideChunks

_EVEN_CHUNKS = 16  # With this many chunks each, the ranks' parts are about equal.


def place_shard(shard: Shard, *, in_step: bool) -> Stage:
    """Moves the shard in front of the stages that can run on this rank's part alone."""
    stage = shard.upstream
    if stage.facts.level == "examples":
        # Shuffled examples are dealt on over the end of a pass, which keeps the ranks in step.
        # Others are divided alike in each pass, so that a later shuffle can still permute chunks.
        is_shuffled = any(isinstance(each, Shuffle) for each in stage.lineage())
        if in_step and stage.facts.repeats and is_shuffled:
            return replace(shard, across_passes=True)
        if isinstance(stage, Repeat):
            inner = place_shard(replace(shard, upstream=stage.upstream), in_step=in_step)
            return replace(stage, upstream=inner)
        return shard
    functions: list[Transform] = []
    orderings: list[Transform] = []
    while isinstance(stage, Transform) and stage.upstream.facts.level == stage.facts.level:
        if is_row_work(stage):
            functions.append(stage)
        elif isinstance(stage, Repeat | Reshuffle | Cut):
            orderings.append(stage)
        else:
            break
        stage = stage.upstream
    return stacked(stage, [*reversed(orderings), shard, *reversed(functions)])


def with_strategy(shard: Shard, later: Later, *, alone: bool) -> Stage:
    """The stage that carries out a shard. Unless `alone`, workers will divide its outputs."""
    given = shard.upstream, shard.num_shards, shard.index, shard.drop_remainder, shard.across_passes
    if divides_evenly(shard):
        return DivideChunks(*given)
    any_ranks = alone and all(map(_passes_positions_on, later))
    held = any(isinstance(each, Shuffle) for each in later)
    if shard.facts.level != "batches":
        repeated = any(isinstance(each, Repeat) for each in later)
        return DealRows(*given, any_ranks=any_ranks, held=held, repeated=repeated)
    facts = (each.facts for each in shard.lineage())
    filtered = any(f.level == "batches" and f.by_row and not f.keeps_rows for f in facts)
    return DealBatches(*given, any_ranks=any_ranks, held=held, after_filter=filtered)


def divides_evenly(shard: Shard) -> bool:
    """Whether the ranks get about equal parts by dividing the source's chunks among them."""
    if shard.facts.level != "examples" or shard.drop_remainder:
        return False
    if (chunks := shard.upstream.chunks) is None:
        return False
    whole_files = shard.facts.streams and len(chunks) % shard.num_shards == 0
    return whole_files or len(chunks) >= _EVEN_CHUNKS * shard.num_shards


def _passes_positions_on(stage: Stage) -> bool:
    """Whether the stage turns a count of its own rows into one of its input's; see `advanced`."""
    plain = stage.facts.level != "examples" and (is_row_work(stage) or isinstance(stage, Take))
    return plain or isinstance(stage, Repeat)


def shard_counts(recipe: Stage) -> list[int]:
    """The `num_shards` of each `shard` in the recipe."""
    return [stage.num_shards for stage in recipe.lineage() if isinstance(stage, Shard)]


def without_shards(recipe: Stage, num_shards: int) -> Stage:
    """The recipe with every `shard` into so many parts left out."""

    def unsharded(stage: Stage, later: Later) -> Stage:
        is_match = isinstance(stage, Shard) and stage.num_shards == num_shards
        return stage.inputs[0] if is_match else stage

    return rewritten(recipe, unsharded)
