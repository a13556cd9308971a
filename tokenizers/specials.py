"""Gives a text its special ids, and no second BOS or EOS if it holds one already."""

from typing import Any

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.columns.spans import offsets_of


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
        places += [(eos_id, ends - 1, ends - back, back) for back in (2, 3)]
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


def without_doubles(ids: Ragged, texts: Text, bos_id: int | None, eos_id: int | None) -> Ragged:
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
        # A chat template puts a line break after its EOS.
        rows = np.flatnonzero((own > 1) & (ids.buffer.take(ends - 3, mode="clip") == eos_id))
        last[rows] |= np.array([_ends_with_name(text) for text in texts[rows]], bool)
    if not (first.any() or last.any()):
        return ids
    return ids.cut(first.astype(np.int64), ids.lengths - first - last)


def _ends_with_name(text: str) -> bool:
    """Whether a name such as `</s>` or `[SEP]` and then whitespace end the text.

    Whitespace alone is no proof: T5 and BERT drop it, so the id after EOS may be a word's.
    """
    return text[-1:].isspace() and text.rstrip().endswith((">", "]"))
