"""Makes the members of a `take` or `skip` after a `shuffle` independent of how rows are stored."""

from dataclasses import replace

from pipeline.engine.stage import Stage, Storing, with_inputs
from pipeline.planner.walking import Later, is_row_work, stacked
from pipeline.stages.order.choose import Choose
from pipeline.stages.order.cut import Cut
from pipeline.stages.order.enumerate import Enumerate
from pipeline.stages.order.shuffle import Shuffle


def with_fixed_members(cut: Stage, later: Later) -> Stage:
    """Replaces `shuffle().take(n)` by a choice of n rows and their shuffle; likewise `skip`."""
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


def _commutes(stage: Stage) -> bool:
    """Whether the stage gives the same rows, whatever the order of its input."""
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
