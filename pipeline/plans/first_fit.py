"""First fit: each example in turn goes to the lowest row that has room for it in every column."""

from bisect import bisect_right
from itertools import accumulate

import numpy as np


def first_fit(lengths: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The row of each example, for `lengths[example, column]` that all fit an empty row.

    Time and memory are quadratic, with a small constant: it suits a few thousand examples.
    """
    is_alone = ((lengths == widths) & lengths.all(axis=0)).any(axis=1)
    if is_alone.any():
        # Most pieces of split documents fill a row. Such a row needs no search.
        others, opener = np.flatnonzero(~is_alone), np.arange(len(lengths))
        rows = _searched(lengths[others], widths)
        opener[others] = others[np.unique(rows, return_index=True)[1]][rows]
        return np.cumsum(opener == np.arange(len(lengths)))[opener] - 1
    return _searched(lengths, widths)


def _searched(lengths: np.ndarray, widths: np.ndarray) -> np.ndarray:
    # Filling one row at a time, each with the first examples that fit, gives the same rows.
    # Sets of examples are the bits of an integer, so "the first that fits" is an AND a column.
    count = len(lengths)
    bits = [1 << place for place in reversed(range(count))]
    columns = []
    for index, column in enumerate(lengths.T):
        rising = np.argsort(column, kind="stable")
        shortest = list(accumulate(map(bits.__getitem__, rising.tolist()), initial=0))
        columns.append((index, column.tolist(), column[rising].tolist(), shortest))

    row_of = [0] * count
    waiting, row, empty_row = (1 << count) - 1, 0, widths.tolist()
    while waiting:
        room, fitting = empty_row.copy(), waiting
        while fitting:
            example = count - fitting.bit_length()
            row_of[example] = row
            waiting ^= bits[example]
            fitting &= waiting
            for index, length, sorted_lengths, shortest in columns:
                room[index] -= length[example]
                fitting &= shortest[bisect_right(sorted_lengths, room[index])]
        row += 1
    return np.array(row_of, np.int64)
