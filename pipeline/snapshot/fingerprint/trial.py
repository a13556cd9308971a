"""Runs the start of a recipe again, for functions that read things where Python cannot see it."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from pipeline.engine.stage import Request, Stage, Storing, with_inputs
from pipeline.engine.threads import Workers
from pipeline.snapshot.fingerprint.recording import Recorder
from pipeline.snapshot.fingerprint.sampling import observed
from pipeline.snapshot.format.objects import pack_objects
from pipeline.stages.order.cut import Take

ROWS = 32


class Trial(NamedTuple):
    """A way to get the first outputs again, which gave the stored ones just after the write."""

    source_rows: int | None  # Reading no more than this of each source keeps it short.
    digest: str

    def passes(self, stage: Stage) -> bool:
        return _digest(first_outputs(stage, self.source_rows)) == self.digest


def trial_for(stage: Stage, stored: list[bytes], recorder: Recorder) -> Trial | None:
    """None if the recipe does not repeat itself, because it is random or remembers its rows.

    A trial would then reject a sound snapshot, and might spoil the write that followed.
    """
    for source_rows in (ROWS, None):
        outputs = first_outputs(stage, source_rows, recorder)
        if outputs is not None and outputs == stored[: len(outputs) or 1]:
            return Trial(source_rows, _digest(outputs))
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
    if not stage.inputs:
        return stage if source_rows is None else Take(stage, source_rows)
    if isinstance(stage, Storing):  # A trial stores nothing.
        stage = replace(stage, mode="passthrough")  # type: ignore[call-arg]
    return with_inputs(stage, [_shortened(each, source_rows) for each in stage.inputs])


def _digest(outputs: list[bytes] | None) -> str:
    return xxh3_64_hexdigest(pack_objects(outputs))
