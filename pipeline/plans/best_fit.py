"""Best fit decreasing: longest first, each example goes to the fullest row that has room."""

import numpy as np

from pipeline.columns.spans import offsets_of


def best_fit_decreasing(lengths: np.ndarray, width: int) -> np.ndarray:
    """The row of each example. Ties go to the earlier example and the lower row."""
    # A row that takes an example stays the fullest that has room, so it goes on taking examples
    # of the same length. That places all the examples of one length in one step.
    order = np.argsort(-lengths, kind="stable")
    values, counts = (each[::-1] for each in np.unique(lengths, return_counts=True))
    room, opened = np.full(len(lengths), width, np.int64), 0
    row_of = np.empty(len(lengths), np.int64)
    for length, count, first in zip(values, counts, offsets_of(counts), strict=False):
        rows = np.flatnonzero(room[:opened] >= length)
        rows = rows[np.argsort(room[rows], kind="stable")[:count]]
        rows = np.concatenate([rows, np.arange(opened, min(opened + count, len(room)))])
        capacity = room[rows] // length if length else np.full(len(rows), count)
        taken = np.diff(np.minimum(offsets_of(capacity), count))
        room[rows] -= taken * length
        row_of[order[first : first + count]] = np.repeat(rows, taken)
        opened = max(opened, int(rows[taken > 0].max()) + 1)
    return row_of
