"""Finds the examples in packed rows that are arrays already, by their segment ids."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.values import Column, as_sequences


class Segments(NamedTuple):
    """Each run of one segment id other than 0. For the rows [1 1 2 0] and [1 0 0 0]:

    rows: 0 0 1    numbers: 1 2 1    starts: 0 2 0    lengths: 2 1 1
    """

    ids: Ragged  # The rows of segment ids themselves.
    rows: np.ndarray
    numbers: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, segment_ids: Column) -> Segments:
        ids = as_sequences(segment_ids)
        values, offsets = ids.values, ids.offsets
        is_border = np.ones(len(values) + 1, bool)
        np.not_equal(values[1:], values[:-1], out=is_border[1:-1])
        is_border[offsets] = True
        borders = np.flatnonzero(is_border)
        real = np.flatnonzero(values[borders[:-1]])
        starts, lengths = borders[real], np.diff(borders)[real]
        rows = np.searchsorted(offsets, starts, "right") - 1
        return cls(ids, rows, values[starts].astype(np.int64), starts - offsets[rows], lengths)

    def first_mismatch(self, column: Column) -> int | None:
        """The first row in which the column is not as long as the segment ids, if there is one."""
        wrong = np.flatnonzero(as_sequences(column).lengths != self.ids.lengths)
        return int(wrong[0]) if len(wrong) else None

    def cut(self, column: Column) -> Ragged:
        """The part of the column that each segment covers. No values are copied."""
        return as_sequences(column)[self.rows].cut(self.starts, self.lengths)
