"""A place in a snapshot. It means the same on the pass that writes as on those that read."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pipeline.columns.table import PLACE


class Place(NamedTuple):
    row: int = 0  # How many rows have been delivered.
    ended: bool = False  # Whether the step after the last row has been delivered.
    # If the pass is shuffled, the snapshot's `borders_digest`. In a large snapshot it comes with
    # the number of the section being read and the rows before that, where resuming can start.
    order: str | tuple[str, int, int] | Any = None

    def after(self, rows: int) -> Place:
        return self._replace(row=self.row + rows)

    @property
    def section(self) -> tuple[int, int]:
        """The number of a section at or before this place, and the number of rows before it."""
        return (0, 0) if isinstance(self.order, str | None) else (self.order[1], self.order[2])

    def checked(self, digest: str) -> Place:
        """This place in a snapshot with that digest. Raises if it was saved in another."""
        if self.order is None:
            return self._replace(order=digest)
        if digest != (self.order if isinstance(self.order, str) else self.order[0]):
            raise ValueError(
                "the state does not fit this dataset: the snapshot has been written again, with"
                " other content, since the state was saved"
            )
        return self


def place_in(path: str, level: str, key: np.ndarray) -> str:
    unit = {"examples": "example", "rows": "row", "batches": "batch"}[level]
    return f"the snapshot in {path}, {unit} {key[PLACE]}"
