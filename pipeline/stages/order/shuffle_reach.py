"""How far a shuffle reaches: whether the stages above it let it permute the source's chunks."""

from dataclasses import replace

from pipeline.engine.stage import Stage, Transform
from pipeline.engine.threads import Workers
from pipeline.sources.base import SequentialSource
from pipeline.stages.order.row_order import ordered_chunks

_ENOUGH_STREAMS = 8
_COUNTING = ("enumerate", "take", "skip", "shard")


def with_known_chunks(stage: Stage, workers: Workers, counted: bool = False) -> Stage:
    """The recipe with its snapshot built and read as a source, if a stage counts rows after it.

    Such a stage lets a shuffle permute chunks only if it knows them, and a snapshot that may not
    exist yet has none.
    """
    shuffles = stage.name in ("shuffle", "reshuffle")
    if not isinstance(stage, Transform) or shuffles or stage.level != "examples":
        return stage
    if stage.name == "snapshot":
        return stage.built(workers) if counted and _is_stored(stage) else stage
    above = with_known_chunks(stage.upstream, workers, counted or stage.name in _COUNTING)
    return stage if above is stage.upstream else replace(stage, upstream=above)


def why_only_nearby(stage: Stage, in_order_for: str | None = None) -> str | None:
    """What keeps a shuffle of this stage from drawing on all of every source, if anything does.

    `in_order_for` names a stage between the two that reads its input in order.
    """
    if stage.name == "shuffle" or (_is_stored(stage) and not in_order_for):
        return None
    if in_order_for and not stage.inputs:
        return (
            f"{in_order_for} needs its input in order here, so the shuffle after it mixes nearby"
            f" examples only. To mix them all, call shuffle() before {in_order_for}()."
        )
    if isinstance(stage, SequentialSource) and stage.num_chunks < _ENOUGH_STREAMS:
        return (
            f"{stage.name} can read its {stage.num_chunks} input(s) only from start to end, so"
            " shuffle mixes nearby examples only. To mix them all, call snapshot() first."
        )
    if _reads_in_order(stage):
        in_order_for = stage.name
    reasons = (why_only_nearby(each, in_order_for) for each in stage.inputs)
    return next(filter(None, reasons), None)


def _is_stored(stage: Stage) -> bool:
    return stage.name == "snapshot" and stage.parameters()["stored"]


def _reads_in_order(stage: Stage) -> bool:
    """Whether the stage withholds a shuffle's request from its input."""
    if stage.name in _COUNTING:
        by_chunk = stage.chunks is not None or ordered_chunks(stage) is not None
        return not (by_chunk or getattr(stage, "deals_by_number", False))
    if stage.name == "pack":
        return stage.parameters()["strategy"] != "dense"
    return stage.name in ("batch", "bucket")
