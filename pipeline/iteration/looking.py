"""The ways to read a recipe without an iterator."""

from collections.abc import Iterator
from typing import Any

from pipeline.columns.values import Spec
from pipeline.engine.stage import Request, Stage, outputs_of, slice_of
from pipeline.engine.threads import Workers
from pipeline.iteration.outputs import ReadAhead, gathered_blocks, handed_over
from pipeline.iteration.skipping import length_of
from pipeline.planner.planner import plan


def planned(recipe: Stage, workers: Workers | None) -> Stage:
    """The stages that would run now, on the files as they are at this moment."""
    return plan(recipe.refreshed(), workers)


def column_blocks(recipe: Stage, ahead: ReadAhead) -> Iterator[dict[str, Any]]:
    with Workers(ahead.threads) as workers:
        stage = planned(recipe, workers)
        for block in gathered_blocks(stage, Request(workers), ahead):
            table = block.table.gather()
            if stage.facts.level == "batches":
                yield from outputs_of(stage, table)
            elif len(table):
                yield table.columns | table.late_columns


def spec_of(recipe: Stage, ahead: ReadAhead) -> dict[str, Spec]:
    with Workers(ahead.threads) as workers:
        spec = planned(recipe, workers).spec()
    return present(spec) if (present := recipe.facts.present) else spec


def count_of(recipe: Stage, ahead: ReadAhead) -> int:
    with Workers(ahead.threads) as workers:
        return length_of(planned(recipe, workers), Request(workers))


def output_at(recipe: Stage, index: int) -> Any:
    stage = planned(recipe, None)
    if (length := stage.length) is not None:
        if not -length <= index < length:
            raise IndexError(f"index {index} is outside a dataset of {length}")
        if (table := slice_of(stage, index % length, index % length + 1)) is not None:
            return outputs_of(stage, handed_over(table))[0]
    raise TypeError("this dataset can only be read in order; index read_snapshot() instead")
