"""Adds to a plan what a changed run has carried over from its old recipe."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from pipeline.engine.stage import Stage, with_inputs
from pipeline.planner.walking import Later, rewritten
from pipeline.stages.order.continued import Continued, Rest, Trim
from pipeline.stages.order.mix import Mix
from pipeline.stages.order.repeat import Repeat
from pipeline.stages.shard.base import Shard


class Progress(NamedTuple):
    """How far one source had got when the recipe changed."""

    rests: tuple[Rest, ...]
    passes_begun: int


class Carried(NamedTuple):
    """What a run has taken over from an earlier recipe."""

    sources: Mapping[
        int, Progress
    ] = {}  # By the place of their last stage in the plan's `lineage`.
    cut_columns: tuple[str, ...] = ()  # See `Trim`.


def with_carried(planned: Stage, carried: Carried) -> Stage:
    if not carried.sources:
        return planned
    numbers = count()

    def continued(stage: Stage, later: Later) -> Stage:
        if (number := next(numbers)) not in carried.sources:
            return stage
        repeat = next((each for each in later if isinstance(each, Repeat)), None)
        most = repeat.count if repeat else None
        return Continued(stage, *carried.sources[number], bool(repeat), most, number)

    def trimmed(stage: Stage) -> Stage:
        """Puts a `Trim` wherever continued examples are first shaped or dealt."""
        if not any(isinstance(each, Continued) for each in stage.lineage()):
            return stage
        shapes = (
            isinstance(s, Shard) or s.facts.level != "examples" for s in _down_to_sources(stage)
        )
        if not any(shapes):
            return Trim(rewritten(stage, _weighing_pieces), carried.cut_columns)
        is_source = isinstance(stage, Continued)
        return stage if is_source else with_inputs(stage, list(map(trimmed, stage.inputs)))

    return trimmed(rewritten(planned, continued))


def _weighing_pieces(stage: Stage, later: Later) -> Stage:
    is_continued = any(isinstance(each, Continued) for each in stage.lineage())
    return replace(stage, weighs_pieces=True) if is_continued and isinstance(stage, Mix) else stage


def _down_to_sources(stage: Stage) -> list[Stage]:
    """The stage and those before it, as far as the continued sources."""
    if isinstance(stage, Continued):
        return [stage]
    return [stage, *(each for above in stage.inputs for each in _down_to_sources(above))]
