"""Where the fields of a table end, found for a whole block at once, with the quoting of CSV.

As in Python's `csv`, a quote opens a field only at its start, and is plain text elsewhere in it.
"""

import re
from typing import NamedTuple

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.sources.text.line_blocks import CR, LF

QUOTE, SPACE = b'" '

_TAIL_BYTES, _SLAB_BYTES = 4 << 10, 1 << 20
_NONE = np.zeros(0, np.int64)


class Marks(NamedTuple):
    """What a scan of some records found. Each but `last_fields` holds places in their buffer."""

    ends: np.ndarray  # The separator or LF after each field.
    last_fields: np.ndarray  # Of each record, as an index of `ends`.
    quoted_breaks: np.ndarray = _NONE
    escapes: np.ndarray = _NONE  # One of each pair of quotes that stands for one.
    closed_early: np.ndarray = _NONE  # Closing quotes that more of their field follows.


class Dialect(NamedTuple):
    separator: int
    quoted: bool
    padded: bool  # A space may stand between a separator and an opening quote.

    def scan(self, buffer: np.ndarray) -> Marks:
        """`buffer` starts outside quotes, and ends with an LF."""
        special = buffer == self.separator
        special |= buffer == LF
        if self.quoted:
            special |= buffer == QUOTE
        places = np.flatnonzero(special)
        found = buffer.take(places)
        if not self.quoted:
            return Marks(places, np.flatnonzero(found == LF))
        is_quote = found == QUOTE
        indices = np.flatnonzero(is_quote)
        quotes, turns = places.take(indices), is_quote
        # Quotes that are not text open and close by turns. A pair closes, and opens again at once.
        reopens = buffer.take(quotes[::2] - 1) == QUOTE
        if not (reopens | self._starts_field(buffer, quotes[::2])).all():
            is_text, turns = self._is_text(buffer, quotes), is_quote.copy()
            quotes, turns[indices[is_text]] = quotes[~is_text], False
            reopens = buffer.take(quotes[::2] - 1) == QUOTE
        inside = np.logical_xor.accumulate(turns)
        outside = np.flatnonzero(~(inside | is_quote))
        return Marks(
            places.take(outside),
            np.flatnonzero(found.take(outside) == LF),
            places.take(np.flatnonzero(inside & (found == LF))),
            quotes[::2].take(np.flatnonzero(reopens)),
            self._closed_early(buffer, quotes[1::2]),
        )

    def _starts_field(self, buffer: np.ndarray, places: np.ndarray) -> np.ndarray:
        before = buffer.take(places - 1)  # For place 0, the last LF.
        starts = (before == self.separator) | (before == LF)
        if self.padded:
            starts |= (before == SPACE) & (buffer.take(places - 2, mode="clip") == self.separator)
        return starts

    def _is_text(self, buffer: np.ndarray, quotes: np.ndarray) -> np.ndarray:
        """Which quotes stand in a field that is not quoted."""
        starts, lengths = _runs_of(quotes)
        opens, odd = self._starts_field(buffer, starts), (lengths & 1).astype(bool)
        # A run of even length changes nothing. An odd one after a separator opens a field or closes
        # the open one. After any other odd run, be it text or a closing quote, none is open.
        flips = np.cumsum(odd & opens)
        flips -= np.maximum.accumulate(flips * (odd & ~opens))
        return np.repeat(~opens & np.append(True, flips[:-1] & 1 == 0), lengths)

    def _closed_early(self, buffer: np.ndarray, closing: np.ndarray) -> np.ndarray:
        after = buffer.take(closing + 1)
        odd = closing[(after != self.separator) & (after != LF) & (after != QUOTE)]
        first, second, third = (buffer.take(odd + step, mode="clip") for step in (1, 2, 3))
        return odd[(first != CR) | ((second != LF) & ((second != CR) | (third != LF)))]

    def end_of_records(self, data: bytearray) -> int:
        """The size of the whole records that `data` starts with."""
        # No field is open after a single quote that follows text, so the tail is mostly enough.
        single = re.compile(rb'(?<=[^" \n\x%02x])"(?=[^"])' % self.separator)
        known = single.search(data, max(0, len(data) - _TAIL_BYTES))
        return (known and self._last_end(data, known.end())) or self._last_end(data, 0)

    def _last_end(self, data: bytearray, start: int) -> int:
        """Scans a slab at a time, since a quote that is never closed makes `data` very large."""
        end, opening = 0, b""
        while stop := data.find(b"\n", start + _SLAB_BYTES) + 1 or data.rfind(b"\n", start) + 1:
            marks = self.scan(np.frombuffer(opening + data[start:stop], np.uint8))
            if len(marks.last_fields):
                end = start - len(opening) + int(marks.ends[marks.last_fields[-1]]) + 1
            start, opening = stop, b"" if end == stop else b'"\n'
        return end


def unescaped(buffer: np.ndarray, marks: Marks) -> tuple[np.ndarray, np.ndarray]:
    """The buffer with one quote for each pair, and how far that moves each border of fields."""
    fields = np.searchsorted(marks.ends, marks.escapes)
    shifts = offsets_of(np.bincount(fields, minlength=len(marks.ends)))
    return np.delete(buffer, marks.escapes), shifts


def _runs_of(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of the runs of consecutive numbers in sorted `places`."""
    is_border = np.ones(len(places) + 1, bool)
    is_border[1:-1] = places[1:] - places[:-1] != 1
    borders = np.flatnonzero(is_border)
    return places[borders[:-1]], borders[1:] - borders[:-1]
