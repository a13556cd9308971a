"""The saved form of an iterator's position, and the check that it fits the recipe."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.engine.block import Counts, Position
from pipeline.engine.stage import Stage

STATE_VERSION = 1


def recipe_of(stage: Stage, epoch: int) -> list[str]:
    """Each stage's name, with a digest of its parameters."""
    described = []
    for each in stage.lineage():
        parameters = getattr(each, "state_parameters", each.parameters)()
        any_ranks = getattr(each, "any_ranks", False) and not epoch
        described.append(f"{each.name}:{_digest({} if any_ranks else parameters)}")
    return described + [f"epoch:{_digest({'number': epoch})}"] * bool(epoch)


def _digest(parameters: dict[str, Any]) -> str:
    from hashlib import sha256  # Loading OpenSSL would be a tenth of `import pipeline`.

    return sha256(json.dumps(parameters, sort_keys=True).encode()).hexdigest()[:12]


def save_state(recipe: list[str], position: Position, counts: Counts) -> dict[str, Any]:
    # Flat, and with the position as text, so that checkpointers that walk a tree or turn its
    # leaves into arrays see the same structure at every step.
    return {
        "version": STATE_VERSION,
        "recipe": " ".join(recipe),
        "position": json.dumps(position, separators=(",", ":")),
        "counts": json.dumps(counts, separators=(",", ":"), sort_keys=True),
    }


def load_state(recipe: list[str], state: Mapping[str, Any]) -> tuple[Position, Counts]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not an iterator's state; pass what state_dict() returned")
    if state["version"] != STATE_VERSION:
        raise ValueError(
            f"the state has format version {state['version']!r}, and this release reads"
            f" {STATE_VERSION}; upgrade input-pipeline"
        )
    try:
        saved, counts = state["recipe"].split(), dict(json.loads(state["counts"]))
        own, skip = json.loads(state["position"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the state is damaged: {error!r}") from None
    names, saved_names = ([entry.split(":")[0] for entry in each] for each in (recipe, saved))
    if names != saved_names:
        raise ValueError(
            f"the state was saved from other stages: {', '.join(saved_names)};"
            f" this dataset has {', '.join(names)}"
        )
    for name, now, then in zip(names, recipe, saved, strict=True):
        if now != then:
            raise ValueError(
                f"the state does not fit this dataset: {name} had other parameters, another"
                " vocabulary or files of other sizes when it was saved"
            )
    return (own, skip), counts
