"""Keeps held-out sets apart: their members depend neither on how rows are stored nor on a pass."""

from dataclasses import replace

from pipeline.engine.stage import Stage, Storing, with_inputs
from pipeline.planner.walking import Later, is_row_work, stacked, stores
from pipeline.stages.order.choose import Choose
from pipeline.stages.order.cut import Cut
from pipeline.stages.order.enumerate import Enumerate
from pipeline.stages.order.shuffle import Shuffle
from pipeline.stages.prepare.deduplicate import Deduplicate
from pipeline.stages.prepare.split import Split
from pipeline.stages.rowwise.calling import Calling
from pipeline.stages.rowwise.functions import Filter


def with_fixed_members(cut: Stage, later: Later) -> Stage:
    """Replaces `shuffle().take(n)` by a choice of n rows and their shuffle; likewise `skip`."""
    if isinstance(cut, Split) and cut.by is None and (drawing := _draws_values(cut.upstream)):
        raise ValueError(
            f"split goes by all columns, but the {drawing} before it gives other values in each"
            " pass, so examples would change parts. Call split first, or name columns that never"
            " change in by="
        )
    if not isinstance(cut, Cut) or not cut.splits or cut.facts.level != "examples":
        return cut
    between: list[Stage] = []  # From the shuffle to the cut.
    shuffle = cut.upstream
    while not isinstance(shuffle, Shuffle):
        if not (shuffle.inputs and _commutes(shuffle)):
            return cut
        between.insert(0, shuffle)
        shuffle = shuffle.inputs[0]
    if shuffle.buffer_size and shuffle.upstream.facts.may_be_endless:
        # Counting might never end. Windows of rows read in order are as independent of storage.
        return stacked(replace(shuffle, permutes_chunks=False), [*between, cut])
    # The stages up to the last that decides which rows there are go in front of the shuffle.
    moved = max((i + 1 for i, stage in enumerate(between) if not stage.facts.keeps_rows), default=0)
    if any(isinstance(stage, Enumerate) for stage in between[:moved]):
        return cut
    skipped = 0 if cut.takes else cut.count
    after = [
        replace(stage, start=stage.start + skipped) if isinstance(stage, Enumerate) else stage
        for stage in between[moved:]
    ]
    chosen = _chosen(stacked(shuffle.upstream, between[:moved]), shuffle.seed, cut)
    return stacked(chosen, [shuffle, *after])


def _draws_values(stage: Stage) -> str | None:
    """The name of this stage or of one before it, if that gives an example new values each pass."""
    if stores(stage):
        return None
    is_seeded = isinstance(stage, Calling) and stage.seed is not None
    if is_seeded and not isinstance(stage, Filter):
        return f"seeded {stage.name}"
    if isinstance(stage, Enumerate) and stage.facts.varies_by_pass:
        return stage.name
    return next(filter(None, map(_draws_values, stage.inputs)), None)


def _commutes(stage: Stage) -> bool:
    """Whether the stage gives the same rows, whatever the order of its input."""
    if isinstance(stage, Deduplicate):
        return stage.by is None  # Otherwise the order decides which of the equal rows is kept.
    return stage.facts.by_row or stage.facts.keeps_rows or isinstance(stage, Storing)


def _chosen(stage: Stage, seed: int, cut: Cut) -> Stage:
    """Chooses as early as it can, so that functions run on the chosen rows alone."""
    if is_row_work(stage) or isinstance(stage, Shuffle):
        return with_inputs(stage, [_chosen(stage.inputs[0], seed, cut)])
    # A further cut narrows the same range: `skip(a).take(b)` lies within `take(a + b)`.
    choice = stage if isinstance(stage, Choose) and stage.seed == seed else Choose(stage, seed)
    border = choice.start + cut.count
    if not cut.takes:
        return replace(choice, start=border)
    return replace(choice, stop=border if choice.stop is None else min(border, choice.stop))
