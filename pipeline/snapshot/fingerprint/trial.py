"""Runs a little of a recipe again, for functions that read things where Python cannot see it."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from pipeline.columns.table import join_tables
from pipeline.engine.block import Step, Steps
from pipeline.engine.stage import Request, Stage, Storing, Transform, with_inputs
from pipeline.engine.threads import Workers
from pipeline.snapshot.fingerprint.recording import Recorder
from pipeline.snapshot.fingerprint.sampling import observed
from pipeline.snapshot.format.objects import pack_objects
from pipeline.stages.order.cut import Take

ROWS = 32
SPREAD = -1  # As `source_rows`, it asks for rows from across each source.
_SPREAD_CHUNKS = 8


class Trial(NamedTuple):
    """A way to get the first outputs again, which gave the stored ones just after the write."""

    source_rows: int | None  # Reading no more than this of each source keeps it short.
    digest: str
    spread_digest: str | None = None  # Of the outputs for rows from across the sources.

    def passes(self, stage: Stage) -> bool:
        if _digest(first_outputs(stage, self.source_rows)) != self.digest:
            return False
        return self.spread_digest is None or self.spread_digest == _spread_digest(stage)


@dataclass(frozen=True, eq=False, repr=False)
class _Spread(Transform):
    """Up to `ROWS` rows from across a source that can seek, the last one included."""

    name = "spread"

    def steps(self, request: Request, state: Any) -> Steps:
        chunks = self.upstream.chunks or ()
        for place in _evenly(len(chunks), _SPREAD_CHUNKS).tolist():
            one = request._replace(chunks=range(chunks[place], chunks[place] + 1))
            table = join_tables([block.table for block in self.upstream.open(one)])
            yield Step(table.take(_evenly(len(table), ROWS // _SPREAD_CHUNKS)), None)


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def _can_seek(source: Stage) -> bool:
    return source.chunks is not None and not (source.facts.streams or source.facts.may_be_endless)


def _spread_digest(stage: Stage, recorder: Recorder | None = None) -> str | None:
    if not any(_can_seek(each) for each in stage.lineage() if not each.inputs):
        return None
    return _digest(first_outputs(stage, SPREAD, recorder))


def trial_for(stage: Stage, stored: list[bytes], recorder: Recorder) -> Trial | None:
    """None if the recipe does not repeat itself, because it is random or remembers its rows.

    A trial would then reject a sound snapshot, and might spoil the write that followed.
    """
    for source_rows in (ROWS, None):
        outputs = first_outputs(stage, source_rows, recorder)
        if outputs is not None and outputs == stored[: len(outputs) or 1]:
            spread = _spread_digest(stage, recorder)
            repeats = spread == _spread_digest(stage)
            return Trial(source_rows, _digest(outputs), spread if repeats else None)
    return None


def first_outputs(
    stage: Stage, source_rows: int | None, recorder: Recorder | None = None
) -> list[bytes] | None:
    """As bytes that can be compared. None if the recipe fails, which a write will then report."""
    rows = _rows(_shortened(stage, source_rows))
    with suppress(Exception):
        return [pack_objects(row) for row in (observed(rows, recorder) if recorder else rows)]
    return None


def _rows(stage: Stage) -> Generator[dict[str, Any], None, None]:
    with Workers(0) as workers, closing(stage.open(Request(workers))) as blocks:
        tables = (block.table.take(slice(0, ROWS)) for block in blocks if len(block.table))
        yield from islice((row for table in tables for row in table.gather().rows()), ROWS)


def _shortened(stage: Stage, source_rows: int | None) -> Stage:
    if not stage.inputs and source_rows == SPREAD:
        return _Spread(stage) if _can_seek(stage) else Take(stage, ROWS)
    if not stage.inputs:
        return stage if source_rows is None else Take(stage, source_rows)
    if isinstance(stage, Storing):  # A trial stores nothing.
        stage = replace(stage, mode="passthrough")  # type: ignore[call-arg]
    return with_inputs(stage, [_shortened(each, source_rows) for each in stage.inputs])


def _digest(outputs: list[bytes] | None) -> str:
    return xxh3_64_hexdigest(pack_objects(outputs))
