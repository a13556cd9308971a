"""What a `shuffle` needs of the stages before it."""

from dataclasses import replace
from itertools import dropwhile

from pipeline.engine.stage import Stage, Storing, Transform, with_inputs
from pipeline.engine.threads import Workers
from pipeline.planner.walking import Later, stores
from pipeline.stages.order.choose import Choose
from pipeline.stages.order.copy import SeekableCopy
from pipeline.stages.order.cut import Cut, Take
from pipeline.stages.order.enumerate import Enumerate
from pipeline.stages.order.mix import Mix
from pipeline.stages.order.shuffle import Reshuffle, Shuffle
from pipeline.stages.rowwise.functions import Filter
from pipeline.stages.shard.base import Shard

# A shuffle reads 16 streams side by side. With this many, a pass has enough such sets to be mixed.
_ENOUGH_STREAMS = 100


def with_reshuffle(cut: Cut) -> Stage:
    """A cut holds its input at the first pass's order, so later passes need a shuffle after it."""
    shuffles = [stage for stage in cut.lineage() if isinstance(stage, Shuffle)]
    # Once batches are dealt, the ranks must stay in step, and their windows would differ.
    dealt = any(isinstance(s, Shard) and s.facts.level != "examples" for s in cut.lineage())
    if shuffles and cut.splits and not dealt:
        return Reshuffle(cut, shuffles[-1].seed, shuffles[-1].buffer_size)
    return cut


def with_known_chunks(stage: Stage, later: Later, workers: Workers, *, same_draws: bool) -> Stage:
    """Writes a snapshot now, if a stage between it and a shuffle counts rows.

    Such a stage lets chunks be permuted only if it knows them, and a snapshot that may not exist
    yet has none. Chunks are part of the keys from which a seeded filter draws, so with `same_draws`
    such a filter rules this out.
    """
    if not (isinstance(stage, Storing) and stage.stores):
        return stage
    after_mix = dropwhile(lambda each: not isinstance(each, Mix) or each.facts.endless, later)
    if same_draws and any(isinstance(each, Shuffle) and not each.buffer_size for each in after_mix):
        # How a mixture is shuffled depends on whether its length is known, so that must not
        # depend on whether the snapshot was written before.
        stage.as_source(workers)
    counted = False
    for each in later:
        if each.facts.level != "examples" or not isinstance(each, Transform):
            break
        if same_draws and each.facts.filters_at_random:
            break
        if isinstance(each, Shuffle):
            return stage.reading_as_source(workers) if counted else stage
        counted = counted or isinstance(each, Choose | Cut | Enumerate | Shard)
    return stage


def with_whole_pass(shuffle: Stage) -> Stage:
    """Sees to it that a shuffle with no `buffer_size` draws on the whole of a finite pass."""
    if not isinstance(shuffle, Shuffle) or isinstance(shuffle, Reshuffle):
        return shuffle
    if shuffle.buffer_size is None:
        return replace(shuffle, upstream=_permutable(shuffle.upstream))
    return (
        replace(shuffle, permutes_chunks=False) if _order_picks_rows(shuffle.upstream) else shuffle
    )


def _permutable(stage: Stage) -> Stage:
    """The same rows, from stages that can all give their chunks in a random order.

    A copy is made as early as it can be, where it is cheapest and serves every pass.
    """
    facts = stage.facts
    if facts.shuffled or _seeks(stage):
        return stage
    if isinstance(stage, Mix) and not facts.endless:
        if stage.stop == "first" or stage.length is None:
            return SeekableCopy(stage)
        # Every row comes out, so the weights decide only the order, which is to be random.
        sizes = [
            float(w and (s.length or 1)) for s, w in zip(stage.sources, stage.weights, strict=True)
        ]
        stage = replace(stage, weights=tuple(sizes), by="examples")
    if stage.inputs and facts.input_order == "any" and not isinstance(stage, Shard):
        inputs = [_permutable(each) for each in stage.inputs]
        is_filter = isinstance(stage, Filter) and stage.seed is None
        if is_filter and isinstance(inputs[0], SeekableCopy) and inputs[0].inputs == stage.inputs:
            return SeekableCopy(stage)  # The rows that it drops need no room.
        return with_inputs(stage, inputs)
    return stage if facts.endless else SeekableCopy(stage)


def _seeks(stage: Stage, divided: range | None = None) -> bool:
    """Whether a request for permuted chunks gets through to a source that can meet it."""
    facts = stage.facts
    if stores(stage):
        return True
    if not stage.inputs:
        return not facts.streams or len(divided or stage.chunks or ()) >= _ENOUGH_STREAMS
    if facts.input_order == "needed" or isinstance(stage, Mix):
        return False
    if isinstance(stage, Take) and facts.streams:
        return False  # Its rows may all lie in the first few streams.
    return _seeks(stage.inputs[0], divided or (stage.chunks if isinstance(stage, Shard) else None))


def _order_picks_rows(stage: Stage) -> bool:
    """Whether permuting the chunks would change which rows there are."""
    if stage.facts.input_order != "any" or stores(stage):
        return False
    if isinstance(stage, Mix) and stage.stop == "first" and not stage.facts.endless:
        return True
    return any(map(_order_picks_rows, stage.inputs))
