"""The check that a state of format version 1, which holds only digests, fits a recipe."""

import json
from hashlib import sha256
from typing import Any

from pipeline.engine.stage import Stage
from pipeline.iteration.identity import does_not_fit
from pipeline.snapshot.source import Stored
from pipeline.stages.shard.base import Dealing


def check_digests(saved: list[str], planned: Stage, epoch: int) -> None:
    """`saved` has "name:digest" for each stage of the plan of order 1, and for a later `epoch`."""
    now = [(stage.name, _parameters(stage, epoch)) for stage in planned.lineage()]
    now += [("epoch", {"number": epoch})] if epoch else []
    names, saved_names = [name for name, _ in now], [entry.split(":")[0] for entry in saved]
    if names != saved_names:
        raise ValueError(
            f"the state was saved from other stages: {', '.join(saved_names)};"
            f" this dataset has {', '.join(names)}"
        )
    for (name, parameters), entry in zip(now, saved, strict=True):
        digest = sha256(json.dumps(parameters, sort_keys=True).encode()).hexdigest()
        if entry != f"{name}:{digest[:12]}":
            raise does_not_fit(
                f"{name} had other parameters, another vocabulary or files of other sizes"
            )


def _parameters(stage: Stage, epoch: int) -> dict[str, Any]:
    if isinstance(stage, Stored):
        return stage.state_parameters()
    any_ranks = isinstance(stage, Dealing) and stage.any_ranks and not epoch
    return {} if any_ranks else stage.parameters()
