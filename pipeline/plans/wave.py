"""Fills thousands of rows at once: deal examples out, then trade them for ones that fit better."""

import numpy as np

# Example 0 stands for none: it has no length, so giving it up in a trade just adds an example.
NOTHING = 0
# In a trade, a row weighs giving up each of _HELD examples for each of _OFFERS spare ones.
# The product must not pass 256: a choice is numbered by one byte.
_HELD, _OFFERS = 4, 32
_MAX_TRADES = 64
# Trading stops when this share of the wave is padding, or when a trade removes less than that.
_NEGLIGIBLE = 2e-4
# How many bits a column's gap loses, for each unit of its load below the fullest column's.
_DISCOUNT = 80


class Wave:
    """Rows that are filled together, each starting with one of the `seeds`.

    `lengths[column, example]` is signed, in a dtype whose maximum is above every width.
    `loads[column]` is the number of rows that the seeds and the `pool` would fill in that column.

    Attributes:
        hands: `hands[place, row]` is an example, or NOTHING past the row's last one.
        room: `room[column, row]` is what is still free.
        spare: the examples that no row took, with NOTHING here and there.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        widths: np.ndarray,
        loads: np.ndarray,
        seeds: np.ndarray,
        pool: np.ndarray,
    ) -> None:
        self._lengths = lengths
        # Gaps are compared across columns after a shift. It brings the widths to one scale, to the
        # nearest power of two, and discounts a column with room to spare, where a gap costs no row.
        fullest = loads.argmax()
        shifts = np.frexp(1.4 * widths / widths[fullest])[1]
        shifts += (_DISCOUNT * (1 - loads / loads[fullest])).astype(shifts.dtype)
        self._shifts = np.minimum(shifts - shifts.min(), 8 * lengths.itemsize - 1).tolist()
        self._negligible = _NEGLIGIBLE * int(widths[fullest] >> self._shifts[fullest]) * len(seeds)

        # Half as many examples again as an average row takes leave few hands short.
        depth = min(len(pool) // len(seeds), int(1.5 * len(pool) / loads[fullest]))
        self._deal(widths, seeds, pool, depth)
        self._trade_while_it_pays()
        self.hands: np.ndarray = self._hands[: self._counts.max()]

    def _deal(self, widths: np.ndarray, seeds: np.ndarray, pool: np.ndarray, depth: int) -> None:
        """Offers each row `depth` examples, which it takes up to the first that does not fit."""
        rows = len(seeds)
        self._hands = np.zeros((1 + depth + _MAX_TRADES, rows), np.int64)
        dealt = self._hands[: 1 + depth]
        dealt[0], dealt[1:] = seeds, pool[: depth * rows].reshape(depth, rows)

        lengths = self._lengths.take(dealt, axis=1)
        ends = _running_sums(lengths, (1 + depth) * int(widths.max()))
        taken = (ends <= widths.astype(ends.dtype)[:, None, None]).all(axis=0)
        self._counts = taken.sum(axis=0)
        used = (lengths * taken).sum(axis=1, dtype=lengths.dtype)
        self.room: np.ndarray = widths.astype(lengths.dtype)[:, None] - used

        self.spare = np.concatenate([dealt.compress(~taken.ravel()), pool[depth * rows :]])
        self._spare_lengths = self._lengths.take(self.spare, axis=1)
        dealt *= taken

    def _trade_while_it_pays(self) -> None:
        previous = np.inf
        for turn in range(_MAX_TRADES):
            waste = self._waste(self.room.copy())
            total = int(waste.sum())
            if min(total, previous - total) <= self._negligible:
                return
            rows = np.flatnonzero(waste > 0)[: len(self.spare) // 2]
            self._trade(rows, waste[rows], turn)
            previous = total

    def _trade(self, rows: np.ndarray, waste: np.ndarray, turn: int) -> None:
        """Each row makes the exchange that leaves it least waste, if that is an improvement."""
        counts = self._counts[rows]
        places = (np.arange(_HELD)[:, None] + turn * (_HELD - 1)) % counts
        places[-1] = counts  # The first empty place.
        places = places * len(self._counts) + rows
        held = self._hands.take(places)
        budgets = self._lengths.take(held, axis=1) + self.room.take(rows, axis=1)[:, None]

        # Offer j to the i-th row is spare[first + j * step + i]: a view, which costs no gather.
        # Each turn has another `first`, so that a row sees new offers.
        starts = len(self.spare) - len(rows) + 1
        count = min(_OFFERS, starts)
        step = starts // count
        first = turn * 40503 % (starts - (count - 1) * step)
        spare, size = self._spare_lengths, self._spare_lengths.itemsize
        shape, strides = (len(spare), count, len(rows)), (spare.strides[0], step * size, size)
        offers = np.ndarray(shape, spare.dtype, spare, first * size, strides)

        outcomes = self._waste(budgets[:, :, None] - offers[:, None]).reshape(_HELD * count, -1)
        best = outcomes.min(axis=0)
        # An argmin, several times quicker than NumPy's along this axis. Ties go to adding.
        numbers = np.arange(len(outcomes), dtype=np.uint8)[:, None]
        choices = ((outcomes == best).view(np.uint8) * numbers).max(axis=0).astype(np.int64)
        given = choices // count
        wanted = first + (choices - given * count) * step + np.arange(len(rows))

        # Of the rows that want one example, the last gets it.
        takers = np.flatnonzero(best < waste + (given == _HELD - 1))
        claims = np.empty(len(self.spare), np.int32)
        claims[wanted[takers]] = takers
        takers = takers.compress(claims[wanted[takers]] == takers)
        self._exchange(rows[takers], places[given[takers], takers], wanted[takers])

    def _exchange(self, rows: np.ndarray, places: np.ndarray, wanted: np.ndarray) -> None:
        hands = self._hands.ravel()
        given = hands[places]
        hands[places], self.spare[wanted] = self.spare[wanted], given
        for lengths, spare, room in zip(self._lengths, self._spare_lengths, self.room, strict=True):
            freed = lengths[given]
            room[rows] += freed - spare[wanted]
            spare[wanted] = freed
        added = np.flatnonzero(given == NOTHING)
        self._counts[rows[added]] += 1
        # The hole that an added example leaves must fit no row.
        self._spare_lengths[0][wanted[added]] = np.iinfo(self._lengths.dtype).max

    def _waste(self, gaps: np.ndarray) -> np.ndarray:
        """The largest shifted gap of any column, computed in place.

        It is unsigned, so that a column that overflows reads as more waste than any row has.
        """
        unsigned = gaps.view(f"u{gaps.itemsize}")
        for column, shift in enumerate(self._shifts):
            if shift:
                gaps[column] >>= shift
            if column:
                np.maximum(unsigned[0], unsigned[column], out=unsigned[0])
        return unsigned[0]


def _running_sums(values: np.ndarray, limit: int) -> np.ndarray:
    """`values.cumsum(axis=1)`, up to `limit`. Doubling uses SIMD, which NumPy's cumsum does not."""
    sums = values.astype(np.min_scalar_type(-limit - 1))
    for power in range((sums.shape[1] - 1).bit_length()):
        sums[:, 1 << power :] += sums[:, : -(1 << power)]
    return sums
