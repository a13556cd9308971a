"""Dense packing: choose which examples share a row, so that little of it is padding.

Rows are filled in waves (see `Wave`). Each wave starts its rows with the longest examples that
are left, since those are the hardest to place, and opens only part of the rows that are still
needed, so that it has plenty of spare examples to close them with. First fit, longest first,
places the last few hundred.
"""

import numpy as np

from pipeline.columns.hashing import permutation
from pipeline.columns.spans import offsets_of
from pipeline.plans.first_fit import first_fit
from pipeline.plans.wave import NOTHING, Wave

# The share of the rows still needed that a wave fills; and after a wave that came out full.
_WAVE_SHARE, _BOLD_SHARE = 0.5, 0.8
# First fit places this many examples in the time of one wave.
_FEW = 400
# The most examples that first fit is given at a time.
_SLICE = 4096


def plan_dense(lengths: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `(order, offsets)`: row r holds the examples `order[offsets[r] : offsets[r + 1]]`.

    Each of `lengths[example, column]` must be at most `widths[column]`. Every example is placed
    once and no row is empty. The plan depends on the arguments alone.
    """
    if len(lengths) == 0:
        return np.zeros(0, np.int64), np.zeros(1, np.int64)
    row_of = _fill_in_waves(lengths, widths)
    row_of = _first_fit_if_better(lengths, widths, row_of)
    counts = np.bincount(row_of)
    # NumPy sorts integers of up to 16 bits by radix.
    order = np.argsort(row_of.astype(np.min_scalar_type(len(counts))), kind="stable")
    return order, offsets_of(counts)


def _fill_in_waves(lengths: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The row of each example."""
    # Examples count from 1 here, after NOTHING. The narrower the dtype, the quicker a trade.
    columns = np.zeros((len(widths), 1 + len(lengths)), np.min_scalar_type(-int(widths.max()) - 2))
    columns[:, 1:] = lengths.T
    totals = columns.sum(axis=1)
    waiting = _longest_first(columns[:, 1:], widths) + 1
    pool = permutation(len(lengths), 0) + 1
    row_of = np.full(1 + len(lengths), -1, np.int32)
    row_of[NOTHING] = rows = 0
    share = _WAVE_SHARE

    while len(waiting) > _FEW and (totals > widths).any():
        loads = totals / widths
        numbers = np.arange(rows, rows + max(1, int(share * loads.max())), dtype=np.int32)
        seeds = waiting[: len(numbers)]
        row_of[seeds] = numbers
        wave = Wave(columns, widths, loads, seeds, pool.compress(row_of.take(pool) < 0))
        row_of[wave.hands] = numbers
        row_of[wave.spare] = -1
        row_of[NOTHING] = 0
        pool, waiting = wave.spare, waiting.compress(row_of.take(waiting) < 0)
        totals -= len(numbers) * widths - wave.room.sum(axis=1)
        rows += len(numbers)
        # With more columns, a bold wave can use up what the rest needs to keep them level.
        easy = len(widths) == 1 and wave.room.mean() < 0.001 * widths[0]
        share = _BOLD_SHARE if easy else _WAVE_SHARE

    last_rows = first_fit(lengths[waiting - 1], widths) if (totals > widths).any() else 0
    row_of[waiting] = rows + last_rows
    return row_of[1:]


def _first_fit_if_better(lengths: np.ndarray, widths: np.ndarray, row_of: np.ndarray) -> np.ndarray:
    """The given rows, or first fit's where those are fewer.

    Trading is greedy, and a few mixes of lengths lead it astray. First fit takes ten times as
    long, so it is tried on one slice, and goes on only while it is ahead.
    """
    slices = -(-len(lengths) // _SLICE)
    load = (np.array([column.sum() for column in lengths.T]) / widths).max()
    for longest_first in (False, True):
        rows = row_of.max() + 1
        # This near the fewest possible, slices that each end in a part-empty row gain little.
        if rows < load + 2 * slices - 1:
            break
        ranked = _longest_first(lengths.T, widths)
        rival, used, done = np.empty_like(row_of), 0, 0
        for index in range(slices):
            # Every slice has its share of the long examples and of the short ones.
            examples = ranked[index::slices] if longest_first else np.sort(ranked[index::slices])
            own = first_fit(lengths[examples], widths)
            rival[examples] = used + own
            used += own.max() + 1
            done += lengths[examples].sum(axis=0)
            if used * load >= rows * (done / widths).max():
                break
        else:
            row_of = rival
    return row_of


def _longest_first(columns: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The examples, by the largest share of a row that they take in any column."""
    shares = columns * (0xFFFF / widths[:, None]).astype(np.float32)
    return np.argsort(~shares.max(axis=0).astype(np.uint16), kind="stable")
