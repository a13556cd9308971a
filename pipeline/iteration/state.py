"""The saved form of an iterator's place."""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeline.engine.block import Position

STATE_VERSION = 2


class State(NamedTuple):
    position: Position
    counts: dict[str, int]
    step: int | None  # The outputs before the position. Version 1 did not record it.
    order: int  # The planner's.
    dtypes: list[dict[str, str]]  # Of each stage that settles them.
    identity: dict[str, Any]  # What is needed to tell whether the recipe or the data has changed.


def saved_form(state: State) -> dict[str, Any]:
    # Flat, and with lists as text, so that checkpointers that walk a tree or turn its leaves into
    # arrays see the same structure at every step.
    return {
        "version": STATE_VERSION,
        "step": -1 if state.step is None else state.step,
        "position": _text(state.position),
        "counts": _text(dict(sorted(state.counts.items()))),
        "identity": packed_text(_text([state.order, state.dtypes, state.identity]).encode()),
    }


def loaded(saved: Mapping[str, Any]) -> State:
    if not isinstance(saved, Mapping) or "version" not in saved:
        raise ValueError("this is not an iterator's state; pass what state_dict() returned")
    if saved["version"] not in range(1, STATE_VERSION + 1):
        raise ValueError(
            f"the state has format version {saved['version']!r}, and this release reads up to"
            f" {STATE_VERSION}; upgrade input-pipeline"
        )
    try:
        own, skip, *landmark = json.loads(saved["position"])
        position, counts = (own, skip, *landmark), dict(json.loads(saved["counts"]))
        if saved["version"] == 1:
            return State(position, counts, None, 1, [], {"version 1": saved["recipe"].split()})
        step, (order, dtypes, identity) = (
            saved["step"],
            json.loads(unpacked_text(saved["identity"])),
        )
        return State(position, counts, None if step < 0 else int(step), order, dtypes, identity)
    except (KeyError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise ValueError(f"the state is damaged: {error!r}") from None


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def packed_text(data: bytes) -> str:
    return base64.b85encode(zlib.compress(data)).decode()


def unpacked_text(text: str) -> bytes:
    return zlib.decompress(base64.b85decode(text))
