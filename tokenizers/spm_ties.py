"""Near-ties in the unigram search, decided as the library decides them.

The library adds scores in float32 along a whole text, so a near-tie in a word can fall either way,
depending on the total before it. Each cached word therefore notes its tolerance: the largest such
total that cannot change its ids.
"""

from __future__ import annotations

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.spans import copy_spans
from pipeline.tokenizers.unigram import Unigram
from pipeline.tokenizers.words import LONGEST_KEY

# Past this total the library starts again from zero, at a point that is hard to foresee.
_RESTART = 100_000
#: A row of more bytes is likely to pass that total and to have a near-tie after it.
HUGE_ROW = 40_000
# The library encodes the rows of so few words sooner than they can be decided once more.
_FEW_WORDS, _MOST_ROUNDS = 16, 4


class Ties:
    """Searches words on their own, and again in their rows where that may matter."""

    def __init__(self, search: Unigram, score_of_id: np.ndarray) -> None:
        self._search, self._scores = search, score_of_id
        #: No total exceeds this times the number of ids before it.
        self.worst_score = float(np.abs(score_of_id).max())

    def decide_alone(self, normalized: Bytes) -> tuple[Ragged, np.ndarray]:
        """The ids and the tolerance of each word."""
        ids, margins = self._search.best(normalized, np.zeros(len(normalized), np.float32))
        # Two paths take under twice as many additions as the word has bytes. Each may be off by
        # 2**-24 of the total, both here and in context, and the word adds to that total itself.
        sizes = normalized.lengths
        tolerances = margins * 0.99 * 2**23 / np.maximum(sizes, 1) - 2 * self.worst_score * sizes
        return ids, np.maximum(tolerances, 0)

    def decide_in_rows(
        self, normalized: Bytes, ids: Ragged, tolerances: np.ndarray, row_starts: np.ndarray
    ) -> np.ndarray:
        """Corrects `ids` where they lie among those of their rows. Says for which that failed."""
        before = self._totals_before(ids, row_starts)
        failed = np.abs(before) > _RESTART - 4 * LONGEST_KEY * self.worst_score
        rows = np.cumsum(np.diff(row_starts, prepend=-1) != 0)

        def shares_row_with(some: np.ndarray) -> np.ndarray:
            return np.bincount(rows[some], minlength=len(rows) + 1)[rows] > 0

        stale = unsafe = np.flatnonzero((tolerances < np.abs(before)) & ~shares_row_with(failed))
        for _ in range(_MOST_ROUNDS if len(stale) else 0):
            old, new = ids[stale], self._search.best(normalized[stale], before[stale])[0]
            failed[stale[new.lengths != old.lengths]] = True
            changed = _changed(old, new)
            old, new = old[changed], new[changed]
            copy_spans(new.buffer, new.starts, old.buffer, old.starts, new.lengths)
            # Other ids may round to another total, and then the rest of the row is open again.
            unsafe = unsafe[shares_row_with(stale[changed])[unsafe]]
            totals = self._totals_before(ids[unsafe], row_starts[unsafe])
            stale, before[unsafe] = unsafe[totals != before[unsafe]], totals
            if len(stale) <= _FEW_WORDS:
                break
        failed[stale] = True
        return failed

    def _totals_before(self, ids: Ragged, row_starts: np.ndarray) -> np.ndarray:
        """The library's running total where each word starts. None is the first of its row."""
        totals = np.empty(len(ids.buffer), np.float32)
        lasts = np.flatnonzero(np.diff(row_starts, append=-1))
        for row in map(slice, row_starts[lasts].tolist(), ids.starts[lasts].tolist()):
            np.add.accumulate(self._scores.take(ids.buffer[row], mode="wrap"), out=totals[row])
        return totals[ids.starts - 1]


def _changed(rows: Ragged, others: Ragged) -> np.ndarray:
    """The rows that have other values in `others`, but as many."""
    alike = np.flatnonzero(rows.lengths == others.lengths)
    rows, others = rows[alike], others[alike]
    unequal = np.flatnonzero(rows.values != others.values)
    return alike[np.flatnonzero(np.bincount(np.searchsorted(rows.offsets, unequal, "right") - 1))]
