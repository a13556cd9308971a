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

    def around(self, ids: Ragged) -> Ragged:
        """The same rows, with these slots added."""
        if not any(self):
            return ids
        offsets = offsets_of(ids.lengths + sum(self))
        values = np.zeros(offsets[-1], np.int32)
        copy_spans(ids.buffer, ids.starts, values, offsets[:-1] + self.before, ids.lengths)
        return Ragged(values, offsets)


def spaced(texts: Bytes, filler: int, gap: int = 1, slack: int = 0) -> Bytes:
    """The rows in order in a new buffer, with at least `gap` filler bytes on each side of each.

    Nothing but filler lies between the rows, and `slack` more bytes of it end the buffer.
    """
    starts, lengths = texts.starts, texts.lengths
    ends = starts + lengths
    gaps = starts[1:] - ends[:-1]
    if len(gaps) and gaps.min() >= gap and gaps.max() <= 2:
        # Lines and fields of a file already lie this way, so they move as one piece.
        first, size = starts[0], ends[-1] - starts[0]
        buffer = np.empty(size + 2 * gap + slack, np.uint8)
        buffer[gap : gap + size] = texts.buffer[first : first + size]
        buffer[:gap] = buffer[gap + size :] = filler
        starts = starts + (gap - first)
        buffer[starts - 1] = buffer[starts + lengths] = filler
    else:
        borders = offsets_of(lengths + gap) + gap
        buffer = np.full(borders[-1] + slack, filler, np.uint8)
        starts = borders[:-1]
        copy_spans(texts.buffer, texts.starts, buffer, starts, lengths)
    return Bytes.from_spans(buffer, starts, lengths)


def ids_from_lists(rows: Sequence[Sequence[int]]) -> Ragged:
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    return Ragged(np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1]), offsets)


def replace_rows(column: Ragged, rows: np.ndarray, replacements: Ragged) -> Ragged:
    """`column` with other contents in the given rows."""
    starts, lengths = column.starts.copy(), column.lengths.copy()
    starts[rows] = replacements.starts + len(column.buffer)
    lengths[rows] = replacements.lengths
    return Ragged.from_spans(np.concatenate([column.buffer, replacements.buffer]), starts, lengths)


def join_rows(column: Ragged, borders: np.ndarray) -> Ragged:
    """Row i is the rows `borders[i]` up to `borders[i + 1]` of `column`, end to end."""
    return Ragged(column.values, column.offsets[borders])


def keep_values(column: Ragged, keep: np.ndarray) -> Ragged:
    """`column` with only those values that a mask over `column.values` keeps."""
    offsets = column.offsets
    dropped_before = np.searchsorted(np.flatnonzero(~keep), offsets)
    return Ragged(column.values[keep], offsets - dropped_before)


def slices_of_size(lengths: np.ndarray, size: int) -> list[slice]:
    """Cuts rows into one or more runs that are about equally long, and not much over `size`."""
    total = int(lengths.sum())
    if total <= size:
        return [slice(0, len(lengths))]
    count = -(-total // size)
    cuts = np.searchsorted(np.cumsum(lengths), np.arange(1, count) * (total / count), "right")
    return [slice(*run) for run in pairwise(sorted({0, *cuts.tolist(), len(lengths)}))]
