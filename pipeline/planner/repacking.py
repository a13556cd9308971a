"""What changes for packed rows that a later `pack` or `bucket` makes examples of again."""

from dataclasses import replace

from pipeline.engine.stage import Stage
from pipeline.planner.walking import Later
from pipeline.stages.rowwise.functions import Map
from pipeline.stages.shape.unpack import WithoutFillers
from pipeline.stages.shard.base import Shard


def ready_to_repack(stage: Stage, later: Later) -> Stage:
    """Such rows need neither come in whole rounds of the ranks, nor keep one length."""
    if stage.facts.level != "rows" or all(each.facts.level != "examples" for each in later):
        return stage
    if isinstance(stage, Shard):
        return WithoutFillers(stage)
    return replace(stage, keeps_shapes=False) if isinstance(stage, Map) else stage
