"""Splitting a block of text into words."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.spans import offsets_of
from pipeline.tokenizers.rows import Room, is_any_of, spaced

#: Words of more bytes are not cached. A buffer of words goes on this far beyond its last word.
LONGEST_KEY = 128
#: The temporary arrays for this many words stay in the CPU's cache.
WORDS_AT_ONCE = 1 << 16
_ROW_END = 0xFF  # UTF-8 has no such byte.


class Words(NamedTuple):
    """Row i of a block has the words `spans[borders[i] : borders[i + 1]]`. Some may be empty."""

    spans: Bytes
    borders: np.ndarray

    def rows_of(self, words: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.borders, words, "right") - 1

    def join(self, ids: Ragged, room: Room) -> tuple[Ragged, np.ndarray]:
        """Joins the ids of each row's words, with free slots for BOS and EOS.

        Also returns the offset of each word's ids, counted from the end of the first free slot.
        """
        # Every row has at least one word. Copying a few ids too many after its last word makes
        # the slots for this row's EOS and the next row's BOS, which the caller overwrites.
        lengths = ids.lengths.astype(np.int64)
        lengths[self.borders[1:] - 1] += sum(room)
        offsets = offsets_of(lengths)
        values = np.empty(room.before + offsets[-1], np.int32)
        for first in range(0, len(lengths), WORDS_AT_ONCE):
            own = offsets[first : first + WORDS_AT_ONCE + 1]
            target = values[room.before + own[0] : room.before + own[-1]]
            _gather(ids.buffer, ids.starts[first : first + WORDS_AT_ONCE], own - own[0], target)
        return Ragged(values, offsets[self.borders]), offsets


def _gather(source: np.ndarray, starts: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Copies short spans of `source`, so that span i fills `out[offsets[i] : offsets[i + 1]]`."""
    # The running sum of these steps is the index of each id. That beats np.repeat, which also
    # holds the GIL. Where spans are empty, several jumps fall on one step.
    shifts = starts - offsets[:-1]
    jumps = np.empty(len(shifts), np.int64)
    np.subtract(shifts[1:], shifts[:-1], out=jumps[1:])
    jumps += 1
    jumps[0] = shifts[0]
    steps = np.ones(len(out) + 1, np.intp)
    steps[offsets[:-1]] = jumps
    if len(empty := (offsets[:-2] == offsets[1:-1]).nonzero()[0]):
        np.add.at(steps, offsets[empty], jumps[empty] - 1)
    source.take(np.cumsum(steps[:-1]), out=out, mode="clip")


def split_words(texts: Bytes, separators: bytes, *, keep_runs: bool = False) -> Words:
    """Cuts rows at each separator byte. Name the most common separator first, which is quickest.

    With `keep_runs`, only the first separator of a run cuts, and none cuts at the start or the end
    of a row. The others stay in the words, so "a   b " gives "a" and "  b ".
    """
    rows = spaced(texts, separators[0], slack=LONGEST_KEY)
    row_ends = rows.starts + rows.lengths
    data = rows.buffer[: row_ends[-1] + 1]
    cuts = np.flatnonzero(data <= max(separators))
    data[0] = data[row_ends] = _ROW_END
    found = data.take(cuts, mode="wrap")
    is_cut = is_any_of(found, bytes([_ROW_END, *separators]))
    if not is_cut.all():
        cuts, found = cuts[is_cut], found[is_cut]
    borders = np.flatnonzero(found == _ROW_END)
    if keep_runs:
        keep, last = np.diff(cuts, prepend=0) > 1, borders[1:]
        keep[last - 1] &= cuts[last - 1] + 1 < row_ends
        keep[borders] = True
        cuts, borders = cuts[keep], np.flatnonzero(found[keep] == _ROW_END)
    starts, ends = cuts[:-1] + 1, cuts[1:]
    is_kept = starts != ends
    # Empty words do no harm, so they are removed only where they are many, as in indented text.
    if np.count_nonzero(is_kept) < 0.9 * len(starts):
        is_kept[borders[1:] - 1] = True
        kept = np.flatnonzero(is_kept)
        starts, ends, borders = starts.take(kept), ends.take(kept), np.searchsorted(kept, borders)
    return Words(Bytes.from_spans(rows.buffer, starts, ends - starts), borders)
