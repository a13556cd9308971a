"""Fills thousands of rows at once: deal examples out, then trade them for ones that fit better."""

from functools import reduce
from math import frexp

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
# A row's hand is the examples that it holds. In each turn it may trade those at these places.
_TURNS = np.arange(_MAX_TRADES * (_HELD - 1)).reshape(_MAX_TRADES, -1, 1)
_CHOICES = np.arange(_HELD * _OFFERS, dtype=np.uint8)[:, None]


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
        widths: list[int],
        loads: list[float],
        seeds: np.ndarray,
        pool: np.ndarray,
    ) -> None:
        self._lengths = lengths
        self._hole = (1 << 8 * lengths.itemsize - 1) - 1  # A length that fits no row.
        # Gaps are compared across columns after a shift. It brings the widths to one scale, to the
        # nearest power of two, and discounts a column with room to spare, where a gap costs no row.
        fullest = loads.index(max(loads))
        shifts = [
            frexp(1.4 * width / widths[fullest])[1] + int(_DISCOUNT * (1 - load / loads[fullest]))
            for width, load in zip(widths, loads, strict=True)
        ]
        self._shifts = [min(shift - min(shifts), self._hole.bit_length()) for shift in shifts]
        self._negligible = _NEGLIGIBLE * (widths[fullest] >> self._shifts[fullest]) * len(seeds)

        # Offering 1.5 times what an average row takes is enough to fill nearly every row.
        depth = min(len(pool) // len(seeds), int(1.5 * len(pool) / loads[fullest]))
        self._deal(widths, seeds, pool, depth)
        self._trade_while_it_pays(depth)
        self.hands: np.ndarray = self._hands[: self._counts.max()]

    def _deal(self, widths: list[int], seeds: np.ndarray, pool: np.ndarray, depth: int) -> None:
        """Offers each row `depth` examples, which it takes up to the first that does not fit."""
        rows = len(seeds)
        self._hands = np.empty((1 + depth + _MAX_TRADES, rows), np.int64)
        dealt = self._hands[: 1 + depth]
        dealt[0], dealt[1:] = seeds, pool[: depth * rows].reshape(depth, rows)

        lengths = self._lengths.take(dealt, axis=1)
        ends = _running_sums(lengths, (1 + depth) * max(widths))
        taken = reduce(np.logical_and, map(np.less_equal, ends, widths))
        self._counts = taken.view(np.uint8).sum(0, np.min_scalar_type(1 + depth)).astype(np.int64)
        used = ends.reshape(len(ends), -1).take(self._counts * rows + np.arange(-rows, 0), axis=1)
        self.room: np.ndarray = (np.array(widths)[:, None] - used).astype(lengths.dtype)

        left = (~taken).ravel().nonzero()[0]
        self.spare = np.concatenate([dealt.take(left), pool[depth * rows :]])
        self._spare_lengths = self._lengths.take(self.spare, axis=1)
        dealt.ravel()[left] = NOTHING

    def _trade_while_it_pays(self, depth: int) -> None:
        previous, waste = np.inf, self._waste(self.room.copy())
        for turn in range(_MAX_TRADES):
            total = int(waste.sum())
            if min(total, previous - total) <= self._negligible:
                return
            self._hands[1 + depth + turn] = NOTHING  # A hand grows by one a turn at most.
            self._trade((waste > 0).nonzero()[0][: len(self.spare) // 2], waste, turn)
            previous = total

    def _trade(self, rows: np.ndarray, waste: np.ndarray, turn: int) -> None:
        """Each row makes the exchange that leaves it least `waste`, if that is an improvement."""
        counts = self._counts[rows]
        places = np.empty((_HELD, len(rows)), np.int64)
        np.remainder(_TURNS[turn], counts, out=places[:-1])
        places[-1] = counts  # The first empty place.
        places *= len(waste)
        places += rows
        budgets = self._lengths.take(self._hands.take(places), axis=1)
        budgets += self.room.take(rows, axis=1)[:, None]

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
        best = np.minimum.reduce(outcomes)
        # An argmin, several times quicker than NumPy's along this axis. Ties go to adding.
        choices = (outcomes == best).view(np.uint8)
        choices *= _CHOICES[: len(choices)]
        given, offer = np.divmod(np.maximum.reduce(choices), count)
        takers = (best < waste[rows] + (given == _HELD - 1)).nonzero()[0]
        wanted = offer[takers].astype(np.int64) * step + takers + first

        # Of the rows that want one example, the last gets it.
        claims = np.empty(len(self.spare), np.int32)
        claims[wanted] = takers
        won = claims[wanted] == takers
        takers = takers[won]
        rows = rows[takers]
        waste[rows] = best[takers]
        self._exchange(rows, places[given[takers], takers], wanted[won])

    def _exchange(self, rows: np.ndarray, places: np.ndarray, wanted: np.ndarray) -> None:
        hands = self._hands.ravel()
        given = hands[places]
        hands[places], self.spare[wanted] = self.spare[wanted], given
        for column in range(len(self.room)):
            freed, spare = self._lengths[column][given], self._spare_lengths[column]
            self.room[column][rows] += freed - spare[wanted]
            spare[wanted] = freed
        added = (given == NOTHING).nonzero()[0]
        self._counts[rows[added]] += 1
        self._spare_lengths[0][wanted[added]] = self._hole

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
