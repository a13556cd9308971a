"""Walking over a recipe."""

from collections.abc import Callable
from typing import TypeGuard

from pipeline.engine.stage import Stage, Transform, with_inputs

Later = tuple[Stage, ...]  # The stages between one stage and the output, nearest first.


def rewritten(stage: Stage, rule: Callable[[Stage, Later], Stage], later: Later = ()) -> Stage:
    """The recipe with `rule` applied to each stage, sources first. `later` is not yet rewritten."""
    inputs = [rewritten(each, rule, (stage, *later)) for each in stage.inputs]
    return rule(with_inputs(stage, inputs), later)


def is_row_work(stage: Stage) -> TypeGuard[Transform]:
    """Whether the stage makes one row of each row, whichever others it sees."""
    return stage.facts.by_row and stage.facts.keeps_rows
