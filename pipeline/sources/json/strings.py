"""The escapes in JSON's strings, undone for a whole block at once."""

from binascii import unhexlify
from functools import cache
from typing import NamedTuple

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.sources.text.gaps import GAP, closed, runs_of

_BACKSLASH = ord("\\")
_MEANINGS = np.zeros(256, np.uint8)  # By the letter after the backslash.
_MEANINGS[list(b'"\\/bfnrtu')] = [*b'"\\/\b\f\n\r\t', GAP]


class Escapes(NamedTuple):
    places: np.ndarray  # Of the backslashes that are not themselves escaped.
    letters: np.ndarray  # The byte after each.


def find_escapes(buffer: np.ndarray) -> Escapes:
    """`buffer` ends with an LF."""
    places = np.flatnonzero(buffer == _BACKSLASH)
    letters = buffer[1:].take(places)
    if len(doubled := np.flatnonzero(letters == _BACKSLASH)):
        starts, lengths = runs_of(doubled)
        # Neighbours in `places` that each have a backslash next are neighbours in the buffer.
        escaped = doubled[(doubled - np.repeat(starts, lengths)) & 1 == 0] + 1
        places, letters = np.delete(places, escaped), np.delete(letters, escaped)
    return Escapes(places, letters)


def unescaped(
    buffer: np.ndarray, escapes: Escapes, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The buffer with the UTF-8 of each escape, and how far that moves each of the sorted `stops`.

    Raises `ValueError` for an escape that JSON lacks, and for half of a surrogate pair.
    """
    places = escapes.places
    if not len(places):
        return buffer, np.zeros_like(stops)
    if not (meanings := _MEANINGS.take(escapes.letters)).all():
        raise ValueError("an unknown escape")
    marked, before = bytearray(buffer.data), np.searchsorted(places, stops)
    text = np.frombuffer(marked, np.uint8)
    text[places], text[1:][places] = GAP, meanings
    if not len(coded := np.flatnonzero(escapes.letters == ord("u"))):
        return closed(marked, len(places)), before
    saved = np.ones(len(places), np.uint8)
    saved[coded] = _write_code_points(marked, places.take(coded) + 2)
    shifts = offsets_of(saved)
    return closed(marked, shifts[-1]), shifts.take(before)


def _write_code_points(marked: bytearray, places: np.ndarray) -> np.ndarray:
    """Puts UTF-8 for the four hex digits at each place. Returns the bytes saved by each."""
    if places[-1] + 4 > len(marked):
        raise ValueError("an escape is cut short")
    fours = np.ndarray(len(marked) - 3, "<u4", marked, strides=(1,))  # One from each byte.
    units = np.frombuffer(unhexlify(fours[places].data), ">u2").astype(np.intp)
    utf8, saved = (table.take(units) for table in _utf8_tables())
    if len(halves := np.flatnonzero(units >> 11 == 0xD800 >> 11)):
        high, low = (halves[units[halves] >> 10 == first >> 10] for first in (0xD800, 0xDC00))
        if not np.array_equal(places[high] + 6, places[low]):
            raise ValueError("half of a surrogate pair")
        utf8[low] |= ((units[high] & 3) << 20).astype(np.uint32)
    fours[places] = utf8
    return saved


@cache
def _utf8_tables() -> tuple[np.ndarray, np.ndarray]:
    """For each UTF-16 code unit: four bytes that are gaps and then its UTF-8, and the bytes saved.

    Each half of a surrogate pair has two bytes. The low half's lack two bits of the high half.
    """
    unit = np.arange(1 << 16, dtype="<u4")
    utf8 = 0x8080E0FF | unit >> 12 << 8 | (unit & 0xFC0) << 10 | (unit & 0x3F) << 24
    utf8[:0x800] |= 0x40FF00
    utf8[:0x80] = unit[:0x80] << 24 | 0xFFFFFF
    top = unit[:0x400] + 0x40  # A code point less its last ten bits.
    utf8[0xD800:0xDC00] = 0x80F0FFFF | top >> 8 << 16 | (top & 0xFC) << 22
    utf8[0xDC00:0xE000] = utf8[0xDC00:0xE000] & 0xFFCFFFFF | 0xFF00
    saved = np.full(1 << 16, 3, np.uint8)
    saved[:0x800], saved[:0x80], saved[0xD800:0xE000] = 4, 5, 4
    return utf8, saved
