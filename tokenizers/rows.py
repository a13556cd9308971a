"""Ways of laying out rows of text and rows of ids."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.spans import copy_spans, offsets_of


class Room(NamedTuple):
    """The slots kept before and after the ids of each row, for BOS and EOS."""

    before: int = 0
    after: int = 0

    @property
    def gap(self) -> int:
        """How many slots `within` needs before, between and after the rows."""
        return max(sum(self), 1)

    def within(self, buffer: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Ragged:
        """These spans, widened into the gaps around them."""
        return Ragged.from_spans(buffer, starts - self.before, lengths + sum(self))

    def around(self, ids: Ragged) -> Ragged:
        """The same rows, with these slots added."""
        if not any(self):
            return ids
        offsets = offsets_of(ids.lengths + sum(self))
        values = np.empty(offsets[-1], np.int32)
        copy_spans(ids.buffer, ids.starts, values, offsets[:-1] + self.before, ids.lengths)
        return Ragged(values, offsets)

    def fill(self, ids: Ragged, first: int | None, last: int | None) -> None:
        if self.before:
            ids.buffer[ids.starts] = first
        if self.after:
            ids.buffer[ids.starts + ids.lengths - 1] = last


def spaced(texts: Bytes, filler: int, gap: int = 1, slack: int = 0) -> Bytes:
    """The rows in order in a new buffer, with `gap` filler bytes before, between and after them.

    `slack` more bytes of filler end the buffer.
    """
    borders = offsets_of(texts.lengths + gap) + gap
    starts, end = borders[:-1], borders[-1] - gap
    buffer = np.empty(borders[-1] + slack, np.uint8)
    if len(texts) and np.array_equal(starts - gap, texts.starts - texts.starts[0]):
        # The lines and fields of a file lie this way already, so they move as one piece.
        buffer[gap:end] = texts.buffer[texts.starts[0] :][: end - gap]
    else:
        copy_spans(texts.buffer, texts.starts, buffer, starts, texts.lengths)
    for back in range(1, gap + 1):
        buffer[starts - back] = filler
    buffer[end:] = filler
    return Bytes.from_spans(buffer, starts, texts.lengths)


def rows_ended_by(data: bytes, terminator: int) -> Bytes:
    """The rows of `data`, each of which is followed by the terminator."""
    buffer = np.frombuffer(data, np.uint8)
    return Bytes.from_spans(buffer, *spans_ended_by(buffer, terminator))


def spans_ended_by(values: np.ndarray, terminator: int) -> tuple[np.ndarray, np.ndarray]:
    """The start and the length of what lies before each terminator."""
    ends = np.flatnonzero(values == terminator)
    lengths = np.diff(ends, prepend=-1) - 1
    return ends - lengths, lengths


def rows_holding(rows: Ragged, positions: np.ndarray) -> np.ndarray:
    """The row at each position of the buffer. The rows must lie in order."""
    return np.searchsorted(rows.starts, positions, "right") - 1


def longest_first(lengths: np.ndarray) -> np.ndarray:
    shortfall = lengths.max(initial=0) - lengths
    # NumPy sorts small integers by radix, which is several times quicker.
    return np.argsort(shortfall.astype(np.min_scalar_type(shortfall.max(initial=0))), kind="stable")


def ids_from_lists(rows: Sequence[Sequence[int]]) -> Ragged:
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    return Ragged(np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1]), offsets)


def replace_rows(column: Ragged, rows: np.ndarray, replacements: Ragged) -> Ragged:
    """`column` with other contents in the given rows. Its buffer may be overwritten."""
    buffer, starts, lengths = column.buffer, column.starts.copy(), column.lengths.copy()
    if (replacements.lengths <= lengths[rows]).all():
        sources = replacements.buffer, replacements.starts
        copy_spans(*sources, buffer, starts[rows], replacements.lengths)
    else:
        starts[rows] = replacements.starts + len(buffer)
        buffer = np.concatenate([buffer, replacements.buffer])
    lengths[rows] = replacements.lengths
    return Ragged.from_spans(buffer, starts, lengths)


def join_rows(column: Ragged, borders: np.ndarray) -> Ragged:
    """Row i is the rows `borders[i]` up to `borders[i + 1]` of `column`, end to end."""
    return Ragged(column.values, column.offsets[borders])


def cut_rows(rows: Bytes, positions: np.ndarray) -> tuple[Bytes, np.ndarray]:
    """Cuts `spaced` rows at positions of their buffer. Gives the parts, and each row's borders."""
    is_start = np.zeros(len(rows.buffer), bool)
    is_start[positions] = is_start[rows.starts] = True
    starts = np.flatnonzero(is_start)
    borders = np.append(np.searchsorted(starts, rows.starts), len(starts))
    ends = np.append(starts[1:], 0)
    ends[borders[1:] - 1] = rows.starts + rows.lengths
    return Bytes.from_spans(rows.buffer, starts, ends - starts), borders


def drop_values(column: Ragged, places: np.ndarray) -> Ragged:
    """`column`, which it may overwrite, without these rising places of `column.values`."""
    if not len(places):
        return column
    offsets = column.offsets
    if len(places) < len(column) // 16:  # Then only the rows concerned are copied.
        owners = np.searchsorted(offsets, places, "right") - 1
        rows, owners = np.unique(owners, return_inverse=True)
        few = column[rows]
        places = places + (few.offsets[:-1] - offsets[rows])[owners]
        return replace_rows(column, rows, drop_values(few, places))
    return Ragged(np.delete(column.values, places), offsets - np.searchsorted(places, offsets))


def slices_of_size(lengths: np.ndarray, size: int) -> list[slice]:
    """Cuts rows into one or more runs that are about equally long, and not much over `size`."""
    total = int(lengths.sum())
    if total <= size:
        return [slice(0, len(lengths))]
    count = -(-total // size)
    cuts = np.searchsorted(np.cumsum(lengths), np.arange(1, count) * (total / count), "right")
    return [slice(*run) for run in pairwise(sorted({0, *cuts.tolist(), len(lengths)}))]


def is_any_of(data: np.ndarray, values: bytes) -> np.ndarray:
    # A comparison is some thirty times quicker than a look-up in a table of bytes.
    found = data == values[0]
    for value in values[1:]:
        found |= data == value
    return found
