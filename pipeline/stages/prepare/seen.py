"""A set of 64-bit hashes that costs 8 bytes a member, and takes them an array at a time."""

import numpy as np

_GROWTH = 8  # Each sorted run is at least this many times as long as the next.
_MOST_IN_A_PIECE = 1 << 22
_LEAST_TO_INTERPOLATE = 1 << 17  # A shorter array stays in the processor's cache.
_GUESSES, _NEARBY = 3, 16


class SeenHashes:
    """Keeps a few sorted arrays, and merges the short ones into the long ones as they grow.

    The longest is held in pieces, each for a range of hashes, so that it is never copied whole.
    """

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []
        self._pieces = [np.zeros(0, np.uint64)]
        self._piece_starts = np.zeros(0, np.uint64)  # The least hash of each but the first.
        self._in_pieces = 0

    def add(self, hashes: np.ndarray) -> np.ndarray:
        """Adds the hashes, and returns the rising indices of the first of each that was new."""
        if not len(hashes):
            return np.zeros(0, np.int64)
        # A stable sort would find the first of equal hashes too, but is several times slower.
        order = np.argsort(hashes)
        ordered = hashes[order]
        starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
        distinct, firsts = ordered[starts], np.minimum.reduceat(order, starts)
        is_new = ~np.concatenate(list(map(_is_in, self._by_piece(distinct), self._pieces)))
        for run in self._runs:
            is_new &= ~_is_in(distinct, run)
        self._add_run(distinct[is_new])
        return np.sort(firsts[is_new])

    def _by_piece(self, ordered: np.ndarray) -> list[np.ndarray]:
        return np.split(ordered, np.searchsorted(ordered, self._piece_starts))

    def _add_run(self, run: np.ndarray) -> None:
        while self._runs and len(self._runs[-1]) < _GROWTH * len(run):
            run = _merged(self._runs.pop(), run)
        if not self._runs and self._in_pieces < _GROWTH * len(run):
            self._merge_into_pieces(run)
        elif len(run):
            self._runs.append(run)

    def _merge_into_pieces(self, run: np.ndarray) -> None:
        additions, old, self._pieces = self._by_piece(run), self._pieces, []
        for addition in additions:
            piece = _merged(old.pop(0), addition)
            if len(piece) > _MOST_IN_A_PIECE:
                self._pieces += [half.copy() for half in np.array_split(piece, 2)]
            else:
                self._pieces.append(piece)
        self._piece_starts = np.array([piece[0] for piece in self._pieces[1:]], np.uint64)
        self._in_pieces += len(run)


def _is_in(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    if len(ordered) < _LEAST_TO_INTERPOLATE:
        return ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes
    # A binary search waits for memory at each of its steps. Hashes are spread evenly, so a value
    # tells about where it lies, and the misses of one round of guesses overlap.
    per_unit = len(ordered) / float(ordered[-1] - ordered[0])
    places = ((hashes.astype(np.float64) - float(ordered[0])) * per_unit).astype(np.int64)
    for _ in range(_GUESSES):
        np.clip(places, 0, len(ordered) - 1, out=places)
        places += ((hashes - ordered.take(places)).view(np.int64) * per_unit).astype(np.int64)
    places -= _NEARBY // 2
    for step in _NEARBY >> np.arange(1, _NEARBY.bit_length()):
        places += step * (ordered.take(places + step, mode="clip") <= hashes)
    found, following = (ordered.take(places + i, mode="clip") for i in (0, 1))
    missed = np.flatnonzero((found > hashes) | (following <= hashes))
    found[missed] = ordered.take(np.searchsorted(ordered, hashes[missed]), mode="clip")
    return found == hashes


def _merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    both = np.concatenate([first, second])
    both.sort(kind="stable")  # Timsort finds the two runs, and merges them in one sweep.
    return both
