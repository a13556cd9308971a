"""The one gather: sequences laid side by side in padded rows."""

from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.spans import copy_spans, offsets_of


class Placement:
    """Where sequences land when row r, `widths[r]` wide, takes the next `counts[r]` of them.

    Results are flat, with the rows end to end, so that rows of many widths cost one pass.
    """

    def __init__(self, lengths: np.ndarray, counts: np.ndarray, widths: np.ndarray) -> None:
        self.lengths, self.counts = lengths, counts
        self._first = offsets_of(counts)
        ends, row_starts = offsets_of(lengths), offsets_of(widths)
        row_tokens = ends[self._first]
        self._padding = widths - np.diff(row_tokens)
        self.starts = ends[:-1] + np.repeat(row_starts[:-1] - row_tokens[:-1], counts)
        self.size = int(row_starts[-1])

    def values(self, sequences: Ragged, fill: Any = 0) -> np.ndarray:
        """The sequences' values, with `fill` on padding."""
        shape = (self.size, *sequences.buffer.shape[1:])
        flat = np.zeros(shape, sequences.dtype)
        if fill != 0:
            flat[...] = fill
        copy_spans(sequences.buffer, sequences.starts, flat, self.starts, self.lengths)
        return flat

    def spread(self, values: np.ndarray, fill: Any = 0) -> np.ndarray:
        """Each sequence's one value at all of its positions, with `fill` on padding."""
        slots = np.arange(len(values)) + np.repeat(np.arange(len(self.counts)), self.counts)
        runs = np.full(len(values) + len(self.counts), fill, values.dtype)
        run_lengths = np.empty(len(runs), np.int64)
        runs[slots], run_lengths[slots] = values, self.lengths
        run_lengths[self._first[1:] + np.arange(len(self.counts))] = self._padding
        return np.repeat(runs, run_lengths)

    def segments(self) -> tuple[np.ndarray, np.ndarray]:
        """The int32 segment ids and positions.

        Both are running sums of their own changes. Unlike `np.repeat`, those release the GIL,
        unless they are made in place.
        """
        numbers = np.arange(1, len(self.lengths) + 1) - np.repeat(self._first[:-1], self.counts)
        starts, lengths = self.starts, self.lengths
        if not lengths.all():
            starts, lengths, numbers = (each[lengths > 0] for each in (starts, lengths, numbers))
        ends = starts + lengths
        changes = np.zeros(self.size + 1, np.int32)
        changes[starts] = numbers
        changes[ends] -= numbers
        ids = np.cumsum(changes, dtype=np.int32)
        np.greater(ids, 0, out=changes)
        changes[starts] = 0
        changes[ends] -= lengths - 1
        return ids[:-1], np.cumsum(changes[:-1], dtype=np.int32)
