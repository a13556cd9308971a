"""Splitting a block of text into words."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipeline.columns import Bytes
from pipeline.tokenizers.rows import spaced

#: Words of more bytes are not cached. A buffer of words goes on this far beyond its last word.
LONGEST_KEY = 128


class Words(NamedTuple):
    """Row i of a block consists of `spans[borders[i] : borders[i + 1]]`, of which some are empty."""

    spans: Bytes
    borders: np.ndarray

    def rows_of(self, words: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.borders, words, "right") - 1


def split_words(texts: Bytes, separators: bytes, *, keep_runs: bool = False) -> Words:
    """Cuts rows at each separator byte. The first separator is the one that text has most of.

    With `keep_runs`, only a separator that follows something else cuts, and not at the end of a
    row. The others stay in the words.
    """
    rows = spaced(texts, separators[0], slack=LONGEST_KEY)
    row_ends = rows.starts + rows.lengths
    data = rows.buffer[: row_ends[-1] + 1]
    cuts = np.flatnonzero(_is_any_of(data, separators))
    if keep_runs:
        keep = np.diff(cuts, prepend=0) > 1
        last = np.searchsorted(cuts, row_ends)
        keep[last - 1] &= cuts[last - 1] + 1 < row_ends
        keep[0] = keep[last] = True
        cuts = cuts[keep]
    borders = np.zeros(len(rows) + 1, np.int64)
    borders[1:] = np.searchsorted(cuts, row_ends)
    starts = cuts[:-1] + 1
    return Words(Bytes.from_spans(rows.buffer, starts, cuts[1:] - starts), borders)


def _is_any_of(data: np.ndarray, values: bytes) -> np.ndarray:
    # A comparison is some thirty times quicker than a look-up in a table of bytes.
    found = data == values[0]
    for value in values[1:]:
        found |= data == value
    return found
