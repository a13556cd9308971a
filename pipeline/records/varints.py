"""Runs of protobuf's varints: seven bits a byte, lowest first, with the top bit for "more"."""

import numpy as np

from pipeline.columns import Bytes
from pipeline.columns.spans import offsets_of

_SLAB = 256 << 10  # Bytes decoded at once, so that the temporaries stay in the cache.
_LONGEST = 10
# Flags above a pair of bytes' 14 bits: the varint goes on, and a run of varints starts here.
_MORE, _BORDER = 1 << 14, 1 << 15


def decode_varints(runs: Bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The int64s in all the runs, each run's offset among them, and the runs with overlong ones.

    Every run must end with the last byte of a varint.
    """
    data, borders = runs.values, runs.offsets
    slabs = range(0, len(data), _SLAB)
    values = np.empty(sum(np.count_nonzero(data[at : at + _SLAB] < 128) for at in slabs), np.int64)
    offsets, overlong, done = np.full(len(borders), len(values)), [borders[:0]], 0
    for at in slabs:
        before = data[at - 1 : -1] if at else np.append(np.uint8(0), data[:-1][:_SLAB])
        starts = (before[:_SLAB] < 128).nonzero()[0]
        inside = slice(*borders.searchsorted([at, at + _SLAB]).clip(max=len(runs)))
        pairs = _pairs(data[at : at + _SLAB + _LONGEST])
        pairs[borders[inside] - at] |= _BORDER
        firsts, unended = _decode(pairs, starts, values[done : done + len(starts)])
        offsets[inside] = done + firsts
        overlong.append(at + unended)
        done += len(starts)
    return values, offsets, borders.searchsorted(np.concatenate(overlong), "right") - 1


def _pairs(data: np.ndarray) -> np.ndarray:
    """What the two bytes at each place are worth, if a varint starts there.

    Arithmetic on every byte is far cheaper than a gather, and one gather then serves most ids.
    """
    second = (data > 127).view(np.uint8)
    second[:-1] *= data[1:]
    pairs = second.astype(np.uint16)
    pairs *= 128
    pairs |= data & 127
    return pairs


def _decode(pairs: np.ndarray, starts: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """Fills `values`. Returns those that start a run, and the places of any that are too long."""
    bits = pairs.take(starts, mode="wrap")
    values[:] = bits & _MORE - 1
    flagged = (bits >= _MORE).nonzero()[0]
    flags = bits.take(flagged)
    longer = flagged.compress(flags & _MORE != 0)
    for step in range(2, _LONGEST, 2):
        if not len(longer):
            break
        bits = pairs.take(starts.take(longer) + step)
        values[longer] |= (bits & _MORE - 1).astype(np.int64) << 7 * step
        longer = longer[bits >= _MORE]
    return flagged.compress(flags >= _BORDER), starts[longer]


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
