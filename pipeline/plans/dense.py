"""Dense packing: choose which examples share a row so that little of it is padding."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray


def plan_dense(
    lengths: NDArray[np.int64], widths: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return `(order, offsets)`: row r holds the examples `order[offsets[r]:offsets[r + 1]]`."""
    rows = np.empty(len(lengths), np.int64)
    room = np.tile(widths, (len(lengths) + 1, 1))
    first = used = 0
    for example, length in enumerate(lengths):
        row = first + int((room[first : used + 1] >= length).all(axis=1).argmax())
        room[row] -= length
        rows[example] = row
        used = max(used, row + 1)
        first = max(0, used - 128)
    offsets = np.concatenate([[0], np.cumsum(np.bincount(rows))]).astype(np.int64)
    return np.argsort(rows, kind="stable"), offsets
