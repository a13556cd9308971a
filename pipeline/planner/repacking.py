"""What changes for packed rows in which a later stage has to find the examples again."""

from dataclasses import replace

from pipeline.engine.stage import Stage
from pipeline.planner.walking import Later
from pipeline.stages.objectives.base import Objective
from pipeline.stages.rowwise.base import Select
from pipeline.stages.rowwise.functions import Map
from pipeline.stages.shape.unpack import WithoutFillers
from pipeline.stages.shard.base import Shard


def ready_to_repack(stage: Stage, later: Later) -> Stage:
    """Such rows need neither come in whole rounds of the ranks, nor keep one length."""
    if stage.facts.level != "rows":
        return stage
    is_repacked = any(each.facts.level == "examples" for each in later)
    if isinstance(stage, Select) and (is_repacked or any(isinstance(s, Objective) for s in later)):
        return replace(stage, keeps_segments=True)
    if not is_repacked:
        return stage
    if isinstance(stage, Shard):
        return WithoutFillers(stage)
    return replace(stage, keeps_shapes=False) if isinstance(stage, Map) else stage
