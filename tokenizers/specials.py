"""Gives a text its special ids, and no second BOS or EOS if it holds one already."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.columns.spans import offsets_of
from pipeline.tokenizers.lists import as_text

# Where a text's own EOS may lie, counted back from the end of its row: just before the added one,
# or before a few ids of whitespace.
_BACKS = range(2, 7)


def with_ids_after_bos(ids: Ragged, extra: tuple[int, ...], has_eos: bool) -> Ragged:
    """Puts `extra` after each row's added BOS, unless the text spells out a start of its own."""
    values, starts = ids.values, ids.offsets[:-1]
    lacks = (ids.lengths == 1 + has_eos) | (values.take(starts + 1, mode="clip") != values[starts])
    places = np.repeat(starts[lacks] + 1, len(extra))
    values = np.insert(values, places, np.tile(extra, np.count_nonzero(lacks)))
    return Ragged(values, offsets_of(ids.lengths + len(extra) * lacks))


def holds_doubles(column: Any, bos_id: int | None, eos_id: int | None) -> bool:
    """Whether a column has ids of which `without_doubles` would have taken one back.

    In packed rows and batches any two neighbours count, so the answer may be a needless True.
    """
    if type(column) is Ragged and column.dtype.kind in "iu" and not column.trailing:
        ends = column.starts + column.lengths
        places = [(bos_id, column.starts, column.starts + 1, 2)]
        places += [(eos_id, ends - 1, ends - back, back) for back in _BACKS]
        for special, one, other, least in places:
            rows = column.lengths >= least
            if (
                (column.buffer[one[rows]] == special) & (column.buffer[other[rows]] == special)
            ).any():
                return True
        return False
    if not isinstance(column, np.ndarray):
        return False
    if column.dtype == object:
        return any(holds_doubles(each, bos_id, eos_id) for each in column.flat)
    if column.dtype.kind not in "iu" or column.ndim < 2:
        return False
    pairs = ((bos_id, 1), (eos_id, 1), (eos_id, 2))
    return any(((column[:, n:] == id) & (column[:, :-n] == id)).any() for id, n in pairs)


def without_doubles(
    ids: Ragged,
    texts: Text,
    encode: Callable[[Text], Ragged],
    bos_id: int | None,
    eos_id: int | None,
) -> Ragged:
    """Takes back the added ids that a text has of its own. An id is None if it was not added."""
    added = (bos_id is not None) + (eos_id is not None)
    if not added or not len(ids):
        return ids
    own, ends = ids.lengths - added, ids.starts + ids.lengths
    first = last = np.zeros(len(ids), bool)
    if bos_id is not None:
        first = (own > 0) & (ids.buffer.take(ids.starts + 1, mode="clip") == bos_id)
    if eos_id is not None:
        own = own - first  # Where BOS and EOS are one token, a single one cannot be both.
        last = (own > 0) & (ids.buffer.take(ends - 2, mode="clip") == eos_id)
        # A chat template may put line breaks after its EOS. T5 and BERT drop whitespace, so an id
        # after EOS may be a word's all the same, and only the text without them can tell.
        is_near = np.zeros(len(ids), bool)
        for back in _BACKS[1:]:
            is_near |= (own > back - 2) & (ids.buffer.take(ends - back, mode="clip") == eos_id)
        if rows := [row for row in np.flatnonzero(is_near & ~last) if texts[row][-1:].isspace()]:
            stripped = encode(as_text([texts[row].rstrip() for row in rows]))
            last[rows] = [each[-1:] == [eos_id] for each in stripped.tolist()]
    if not (first.any() or last.any()):
        return ids
    return ids.cut(first.astype(np.int64), ids.lengths - first - last)
