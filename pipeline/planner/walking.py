"""Walking over a recipe."""

from collections.abc import Callable, Iterable
from typing import TypeGuard

from pipeline.engine.stage import Stage, Storing, Transform, with_inputs

# The stages that follow one stage, nearest first, as far as the output or the next snapshot.
Later = tuple[Stage, ...]


def rewritten(stage: Stage, rule: Callable[[Stage, Later], Stage], later: Later = ()) -> Stage:
    """The recipe with `rule` applied to each stage, sources first. `later` is not yet rewritten."""
    # What a snapshot holds must not depend on what is done with it afterwards.
    seen = (stage,) if stores(stage) else (stage, *later)
    inputs = [rewritten(each, rule, seen) for each in stage.inputs]
    return rule(with_inputs(stage, inputs), later)


def stores(stage: Stage) -> bool:
    return isinstance(stage, Storing) and stage.stores


def is_row_work(stage: Stage) -> TypeGuard[Transform]:
    """Whether the stage makes one row of each row, whichever others it sees."""
    return stage.facts.by_row and stage.facts.keeps_rows


def stacked(stage: Stage, later: Iterable[Stage]) -> Stage:
    """`stage`, followed by each of `later` in turn, whatever those were reading before."""
    for each in later:
        stage = with_inputs(each, [stage])
    return stage
