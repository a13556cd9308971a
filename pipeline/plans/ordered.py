"""Packing that keeps the order of the examples."""

import numpy as np

from pipeline.columns.spans import offsets_of


def plan_ordered(lengths: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The borders of rows that each take examples, of `lengths` [n, columns], while they fit."""
    ends = [offsets_of(column) for column in lengths.T]
    reach = [
        np.searchsorted(end, end[:-1] + width, "right") - 1
        for end, width in zip(ends, widths, strict=True)
    ]
    next_row = np.minimum.reduce(reach).tolist()  # Where the next row starts if one starts here.
    borders = [0]
    while borders[-1] < len(next_row):
        borders.append(next_row[borders[-1]])
    return np.array(borders)
