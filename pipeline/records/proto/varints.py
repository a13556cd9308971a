"""Runs of protobuf's varints: seven bits a byte, lowest first, with the top bit for "more"."""

import numpy as np

from pipeline.columns import Bytes

_SLAB = 256 << 10  # Bytes decoded at once, so that the temporaries stay in the cache.
_LONGEST = 10
# Flags above three bytes' 21 bits: the varint goes on, and a run of varints starts here.
_MORE, _BORDER = 1 << 21, 1 << 22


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
        triples = _triples(data[at : at + _SLAB + _LONGEST])
        triples[borders[inside] - at] |= _BORDER
        firsts, tenths = _decode(triples, starts, values[done : done + len(starts)])
        offsets[inside] = done + firsts
        overlong.append(at + tenths[data[at + tenths] > 127])
        done += len(starts)
    return values, offsets, borders.searchsorted(np.concatenate(overlong), "right") - 1


def _triples(data: np.ndarray) -> np.ndarray:
    """What the three bytes at each place are worth, if a varint starts there.

    Arithmetic on every byte is far cheaper than a gather, and one gather then serves any token id.
    """
    second = (data > 127).view(np.uint8)
    second[:-1] *= data[1:]
    third = (second > 127).view(np.uint8)
    third[:-2] *= data[2:]
    upper = np.multiply(third, 128, dtype=np.uint16)
    upper |= second & 127
    triples = np.multiply(upper, 128, dtype=np.uint32)
    triples |= data & 127
    return triples


def _decode(triples: np.ndarray, starts: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """Fills `values`. Returns those that start a run, and the place of every tenth byte."""
    bits = triples.take(starts, mode="wrap")
    flagged = (bits >= _MORE).nonzero()[0]
    flags = bits.take(flagged)
    bits &= _MORE - 1
    values[:] = bits
    longer = flagged.compress(flags & _MORE != 0)
    for step in range(3, _LONGEST, 3):
        places = starts.take(longer) + step
        if not len(places):
            break
        bits = triples.take(places)
        values[longer] |= (bits & _MORE - 1).astype(np.int64) << 7 * step
        longer = longer[bits >= _MORE]
    return flagged.compress(flags >= _BORDER), places


def encode_varints(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of all the int64s end to end, and how many each takes."""
    rest = values.astype(np.int64, copy=False).view(np.uint64)
    width = max(1, -(-int(rest.max(initial=0)).bit_length() // 7))
    rest = rest.astype(np.uint32 if width <= 4 else np.uint64)
    digits, used = np.empty((len(rest), width), np.uint8), np.ones((len(rest), width), bool)
    lengths = np.ones(len(rest), np.uint8)
    for place in range(width):
        more = rest > 127
        digits[:, place] = rest.astype(np.uint8) | more.view(np.uint8) * np.uint8(128)
        if place + 1 < width:
            used[:, place + 1] = more
            lengths += more
            rest >>= rest.dtype.type(7)
    return digits.ravel().compress(used.ravel()), lengths


def varint_lengths(sizes: np.ndarray) -> np.ndarray:
    """How many bytes each takes. None may be negative."""
    lengths = np.ones(len(sizes), np.int64)
    for bits in range(7, int(sizes.max(initial=0)).bit_length(), 7):
        lengths += sizes >= 1 << bits
    return lengths


def put_varints(data: np.ndarray, at: np.ndarray, sizes: np.ndarray) -> None:
    """Writes each at its place. None may be negative."""
    while len(at):
        data[at] = sizes.astype(np.uint8)
        longer = np.flatnonzero(sizes > 127)
        at, sizes = at.take(longer), sizes.take(longer)
        data[at] |= 128
        at, sizes = at + 1, sizes >> 7
