"""The quoting of CSV (RFC 4180), found for a whole block at once.

As in Python's `csv`, a quote opens a field only at its start, and is plain text elsewhere in it.
"""

from typing import NamedTuple

import numpy as np

from pipeline.sources.line_blocks import CR, LF

QUOTE, SPACE = b'" '


class Quotes(NamedTuple):
    """The runs of quotes in a buffer that starts with a record and does not end with a quote."""

    starts: np.ndarray
    lengths: np.ndarray
    opens: np.ndarray  # Whether the run is where a field would start.
    inside: np.ndarray  # Whether a quoted field is open before each run, and after the last.

    def outside(self, places: np.ndarray) -> np.ndarray:
        """Those of some sorted places that are not in a quoted field."""
        if not len(self.starts):
            return places
        borders = np.concatenate([[0], np.searchsorted(places, self.starts), [len(places)]])
        return places[np.repeat(~self.inside, borders[1:] - borders[:-1])]

    def closed_early(self, buffer: np.ndarray, separator: int) -> np.ndarray:
        """The places of closing quotes that more of their field follows."""
        closing = (self.inside[:-1] | self.opens) & ~self.inside[1:]
        ends = (self.starts + self.lengths)[closing]
        after = buffer[ends]
        at_crlf = (after == CR) & (buffer.take(ends + 1, mode="clip") == LF)
        return ends[(after != separator) & (after != LF) & ~at_crlf] - 1

    def escapes(self) -> np.ndarray:
        """The places of the first of each pair of quotes that stands for one."""
        runs = np.flatnonzero(self.lengths > 1)
        opening = self.opens[runs] & ~self.inside[runs]
        pairs = (self.lengths[runs] - opening) // 2 * (opening | self.inside[runs])
        firsts = np.repeat(self.starts[runs] + opening - 2 * (np.cumsum(pairs) - pairs), pairs)
        return firsts + 2 * np.arange(len(firsts))


def find_quotes(buffer: np.ndarray, separator: int, padded: bool) -> Quotes:
    """`padded` lets a space stand between a separator and an opening quote."""
    starts, lengths = runs_of(np.flatnonzero(buffer == QUOTE))
    before = buffer[starts - 1]
    opens = (before == separator) | (before == LF) | (starts == 0)
    if padded:
        opens |= (before == SPACE) & (buffer.take(starts - 2, mode="clip") == separator)
    # A run of even length changes nothing. An odd one after a separator opens a field or closes
    # the open one. After any other odd run, whether it is text or a closing quote, none is open.
    odd = (lengths & 1).astype(bool)
    flips = np.cumsum(odd & opens)
    flips -= np.maximum.accumulate(flips * (odd & ~opens))
    return Quotes(starts, lengths, opens, np.concatenate([[False], (flips & 1).astype(bool)]))


def runs_of(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of the runs of consecutive numbers in sorted `places`."""
    is_border = np.ones(len(places) + 1, bool)
    is_border[1:-1] = places[1:] - places[:-1] != 1
    borders = np.flatnonzero(is_border)
    return places[borders[:-1]], borders[1:] - borders[:-1]


def without(buffer: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The buffer less the bytes at some places."""
    kept = np.ones(len(buffer), bool)
    kept[places] = False
    return buffer[kept]
