"""What the stages that count rows need to know about those above them."""

from typing import TypeGuard

from pipeline.engine.stage import Stage, Transform
from pipeline.stages.rowwise.base import RowWise
from pipeline.stages.rowwise.functions import Filter, Map, MapBlocks


def ordered_chunks(stage: Stage) -> range | None:
    """The stage's chunks, if its rows are the source's, in its order and under its keys.

    A row's key then tells its place, in whatever order the chunks are read.
    """
    if not isinstance(stage, Transform):
        return stage.chunks
    # `map_blocks` may change the rows, whose keys then only say about where they are from.
    above = None if isinstance(stage, MapBlocks) else ordered_chunks(stage.upstream)
    if above is None or stage.name in ("take", "skip"):
        return above
    row_wise = isinstance(stage, Filter | Map | RowWise) or stage.name == "enumerate"
    if row_wise and stage.upstream.chunks is None:
        return above  # It follows a cut.
    return stage.chunks


def filters_at_random(stage: Stage) -> bool:
    return any(isinstance(each, Filter) and each.seed is not None for each in stage.lineage())


def same_rows(stage: Stage) -> Stage:
    """The earliest stage with the same rows, which is the cheapest place to count them."""
    while isinstance(stage, Transform) and getattr(stage, "keeps_rows", False):
        stage = stage.upstream
    return stage


def is_row_work(stage: Stage) -> TypeGuard[Transform]:
    """Whether the stage gives one row for each, whichever others it sees."""
    return isinstance(stage, Map | RowWise) and stage.keeps_rows
