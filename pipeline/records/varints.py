"""Runs of protobuf's varints: seven bits a byte, lowest first, with the top bit for "more"."""

import numpy as np

from pipeline.columns import Bytes
from pipeline.columns.spans import offsets_of

_SLAB = 128 << 10  # Bytes decoded at once, so that the temporaries stay in the cache.
_LONGEST = 10


def decode_varints(data: np.ndarray, borders: np.ndarray) -> tuple[np.ndarray, ...]:
    """The int64s in `data`, the number before each border, and where any overlong ones start."""
    padded = np.zeros(len(data) + _LONGEST + 2, np.uint8)
    padded[1 : len(data) + 1] = data
    first_bytes = padded[: len(data)] < 128
    values = np.empty(np.count_nonzero(first_bytes), np.int64)
    counts, overlong, done = np.full(len(borders), len(values)), [borders[:0]], 0
    for at in range(0, len(data), _SLAB):
        starts = np.flatnonzero(first_bytes[at : at + _SLAB])
        inside = slice(*borders.searchsorted([at, at + _SLAB]))
        counts[inside] = done + starts.searchsorted(borders[inside] - at)
        slab = padded[at + 1 : at + _SLAB + _LONGEST + 2]
        overlong.append(at + _decode(slab, starts, values[done : done + len(starts)]))
        done += len(starts)
    return values, counts, np.concatenate(overlong)


def _decode(data: np.ndarray, starts: np.ndarray, values: np.ndarray) -> np.ndarray:
    # Arithmetic on every byte is far cheaper than a gather, so what the two bytes at each place
    # would add is worked out everywhere, and one gather then serves most ids.
    more, bits = data > 127, data & 127
    pairs = (bits[1:] * more[:-1].view(np.uint8)).astype(np.uint16)
    pairs *= 128
    pairs |= bits[:-1]
    goes_on = more[:-1] & more[1:]
    values[:] = pairs.take(starts, mode="wrap")
    longer = np.flatnonzero(goes_on.take(starts, mode="wrap"))
    for step in range(2, _LONGEST, 2):
        if not len(longer):
            break
        places = starts[longer] + step
        values[longer] |= pairs[places].astype(np.int64) << 7 * step
        longer = longer[goes_on[places]]
    return starts[longer]


def encode_varints(values: np.ndarray) -> Bytes:
    """A row for each int64."""
    rest = values.astype(np.int64).view(np.uint64)
    width = max(1, -(-int(rest.max(initial=0)).bit_length() // 7))
    rest = rest.astype(np.uint32) if width <= 4 else rest
    digits, used = np.empty((len(rest), width), np.uint8), np.ones((len(rest), width), bool)
    lengths = np.ones(len(rest), np.uint8)
    for place in range(width):
        more = rest > 127
        digits[:, place] = rest.astype(np.uint8) | more.view(np.uint8) * np.uint8(128)
        if place + 1 < width:
            used[:, place + 1] = more
            lengths += more
            rest >>= rest.dtype.type(7)
    offsets = offsets_of(lengths)
    return Bytes(digits.ravel().take(np.flatnonzero(used)), offsets)
