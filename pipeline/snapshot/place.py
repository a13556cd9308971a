"""A place in a snapshot. It means the same on the pass that writes as on those that read."""

from __future__ import annotations

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from pipeline.engine.block import START, Counts, Position, Step, add_counts
from pipeline.engine.table import EMPTY, PLACE, Table


class Place(NamedTuple):
    row: int = 0  # Rows delivered.
    counts: Counts | None = None  # Upstream's counts delivered. They come at other rows when read.
    blocks: str | None = None  # Under a shuffle, a digest of the blocks that it permutes.

    def deliver(self, table: Table, counts: Counts) -> Generator[Step, None, Place]:
        """The steps for some rows and counts. Returns the place after them."""
        place = self
        if counts:
            # In a step of their own, so that every place among the rows includes them.
            place = place._replace(counts=dict(add_counts(place.counts or {}, counts)))
            yield Step(EMPTY, place, counts)
        if len(table):
            place = place._replace(row=place.row + len(table))
            yield Step(table, place)
        return place

    def owed(self, totals: Counts, *, exactly: bool = False) -> Counts:
        """What brings the counts delivered up to `totals`."""
        given = self.counts or {}
        rest = {key: total - given.get(key, 0) for key, total in totals.items()}
        return {k: n for k, n in rest.items() if n > 0 or k not in given or (n and exactly)}

    def among(self, blocks: str) -> Place:
        if self.blocks not in (None, blocks):
            raise ValueError(
                "the state does not fit this dataset: the snapshot has been written again, with"
                " other content, since the state was saved"
            )
        return self._replace(blocks=blocks)


def folded(position: Position | None) -> Position:
    """The same position with nothing to skip, so that resuming seeks."""
    state, skip = position or START
    if not skip:
        return state, 0
    place = Place(*state or ())
    return place._replace(row=place.row + skip), 0


def place_in(path: str, level: str, key: np.ndarray) -> str:
    unit = {"examples": "example", "rows": "row", "batches": "batch"}[level]
    return f"the snapshot in {path}, {unit} {key[PLACE]}"
