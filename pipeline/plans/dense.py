"""Dense packing: choose which examples share a row, so that little of it is padding.

Rows are filled in waves (see `Wave`). Each wave starts its rows with the longest examples that
are left, since those are the hardest to place, and opens only part of the rows that are still
needed, so that it has plenty of spare examples to close them with. First fit, longest first,
places the last few hundred.
"""

from functools import lru_cache
from operator import gt

import numpy as np

from pipeline.columns.hashing import permutation
from pipeline.columns.spans import offsets_of
from pipeline.plans.first_fit import first_fit
from pipeline.plans.wave import Wave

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
    totals, limits = columns.sum(axis=1).tolist(), widths.tolist()
    waiting = _longest_first(columns[:, 1:], widths) + 1
    pool = _shuffled(len(lengths).bit_length())
    row_of, unplaced = np.empty(1 + len(lengths), np.int32), np.zeros(1 + len(pool), bool)
    unplaced[1 : 1 + len(lengths)] = True
    rows, share = 0, _WAVE_SHARE

    while len(waiting) > _FEW and any(map(gt, totals, limits)):
        loads = [total / limit for total, limit in zip(totals, limits, strict=True)]
        seeds = waiting[: max(1, int(share * max(loads)))]
        unplaced[seeds] = False
        wave = Wave(columns, limits, loads, seeds, pool.compress(unplaced.take(pool)))
        row_of[wave.hands] = np.arange(rows, rows + len(seeds), dtype=np.int32)
        unplaced[seeds] = True  # A seed may have been traded away.
        unplaced[wave.hands] = False
        pool, waiting = wave.spare, waiting.compress(unplaced.take(waiting))
        room = wave.room.sum(axis=1).tolist()
        for column, limit in enumerate(limits):
            totals[column] -= len(seeds) * limit - room[column]
        rows += len(seeds)
        # With several columns, a large wave can use up the examples that balance later rows.
        easy = len(limits) == 1 and room[0] / len(seeds) < 0.001 * limits[0]
        share = _BOLD_SHARE if easy else _WAVE_SHARE

    last_rows = first_fit(lengths[waiting - 1], widths) if any(map(gt, totals, limits)) else 0
    row_of[waiting] = rows + last_rows
    return row_of[1:]


@lru_cache(maxsize=4)
def _shuffled(bits: int) -> np.ndarray:
    """The examples of the largest window whose size has so many bits, in a fixed random order.

    Leaving out those that a smaller window lacks gives that window's own `permutation`.
    """
    return permutation((1 << bits) - 1, 0) + 1


def _first_fit_if_better(lengths: np.ndarray, widths: np.ndarray, row_of: np.ndarray) -> np.ndarray:
    """The given rows, or first fit's where those are fewer.

    Trading is greedy, and a few mixes of lengths lead it astray. First fit takes ten times as
    long, so it is tried on one slice, and goes on only while it is ahead.
    """
    slices = -(-len(lengths) // _SLICE)
    load = (np.array([column.sum() for column in lengths.T]) / widths).max()
    for longest_first in (False, True):
        rows = row_of.max() + 1
        # The plan is nearly optimal, and first fit would waste part of a row in each slice.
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
