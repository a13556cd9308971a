"""Keeps a text that holds its BOS or EOS already from getting a second one."""

import numpy as np

from pipeline.columns import Ragged, Text

_WHITESPACE = np.frombuffer(b" \t\r\n", np.uint8)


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
        last[rows] |= np.isin(texts.buffer[(texts.starts + texts.lengths)[rows] - 1], _WHITESPACE)
    if not (first.any() or last.any()):
        return ids
    return ids.cut(first.astype(np.int64), ids.lengths - first - last)
