"""The saved form of an iterator's place."""

import base64
import json
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pipeline.engine.block import Position
from pipeline.planner.continuing import Carried, Progress
from pipeline.stages.order.continued import IS_PAST, Rest

STATE_VERSION = 2


class State(NamedTuple):
    position: Position
    counts: dict[str, int]
    step: int | None  # The outputs before the position. Version 1 did not record it.
    order: int  # The planner's.
    settled: list[dict[str, Any]]  # Of each `Settling` stage.
    identity: dict[str, Any]  # What is needed to tell whether the recipe or the data has changed.
    carried: Carried = Carried()


def saved_form(state: State) -> dict[str, Any]:
    # Flat, and with lists as text, so that checkpointers that walk a tree or turn its leaves into
    # arrays see the same structure at every step.
    return {
        "version": STATE_VERSION,
        "step": -1 if state.step is None else state.step,
        "position": _text(state.position),
        "counts": _text(dict(sorted(state.counts.items()))),
        "identity": _packed(_text([state.order, state.settled, state.identity]).encode()),
        "carried": _carried_text(state.carried, _text(state.position)),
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
        step, (order, settled, identity) = (
            saved["step"],
            json.loads(_unpacked(saved["identity"])),
        )
        return State(
            position,
            counts,
            None if step < 0 else int(step),
            order,
            settled,
            identity,
            _carried_of(saved["carried"]),
        )
    except (KeyError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise ValueError(f"the state is damaged: {error!r}") from None


def _carried_text(carried: Carried, position: str) -> str:
    """It lists the rows that the old recipe left only until the position has passed them."""
    sources = []
    for number, (rests, passes_begun) in carried.sources.items():
        is_needed = _text([IS_PAST, number]) not in position
        texts = [(*rest[:-1], _left_text(rest.left) if is_needed else "") for rest in rests]
        sources.append((number, texts, passes_begun))
    return _text([sources, carried.cut_columns]) if sources else ""


def _carried_of(text: str) -> Carried:
    sources, cut_columns = json.loads(text or "[[], []]")
    progress = {
        number: Progress(
            tuple(Rest(*rest[:-1])._replace(left=_left_of(rest[-1])) for rest in rests), begun
        )
        for number, rests, begun in sources
    }
    return Carried(progress, tuple(cut_columns))


def _left_text(left: np.ndarray) -> str:
    # The gaps between rows are small and most spans are 0, so their byte planes compress well.
    numbers = np.stack([np.diff(left[:, 0], prepend=0), left[:, 1]], axis=1).astype("<i8")
    return _packed(numbers.view(np.uint8).T.tobytes()) if len(left) else ""


def _left_of(text: str) -> np.ndarray:
    planes = np.frombuffer(_unpacked(text) if text else b"", np.uint8).reshape(16, -1)
    gaps, spans = planes.T.copy().view("<i8").T
    return np.stack([np.cumsum(gaps), spans], axis=1)


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


@lru_cache(maxsize=1)  # Some programs save the state after every step.
def _packed(data: bytes) -> str:
    return base64.b85encode(zlib.compress(data)).decode()


def _unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b85decode(text))
