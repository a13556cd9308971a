"""A place in a snapshot. It means the same on the pass that writes as on those that read."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipeline.columns.table import PLACE


class Place(NamedTuple):
    row: int = 0  # Rows delivered.
    ended: bool = False  # Whether the step after the last row has been delivered.
    blocks: str | None = None  # Under a shuffle, a digest of the blocks that it permutes.

    def after(self, rows: int) -> Place:
        return self._replace(row=self.row + rows)

    def among(self, blocks: str) -> Place:
        if self.blocks not in (None, blocks):
            raise ValueError(
                "the state does not fit this dataset: the snapshot has been written again, with"
                " other content, since the state was saved"
            )
        return self._replace(blocks=blocks)


def place_in(path: str, level: str, key: np.ndarray) -> str:
    unit = {"examples": "example", "rows": "row", "batches": "batch"}[level]
    return f"the snapshot in {path}, {unit} {key[PLACE]}"
