"""Encoding a block a few megabytes at a time, so that temporary arrays stay small."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.tokenizers.rows import Room, join_rows, slices_of_size

#: Enough text to hide the cost of a call into NumPy, and little enough to stay in the CPU's cache.
PART_BYTES = 2 << 20
# A long text is cut about this often, at a place that is looked for in stretches of this size.
_CUT_BYTES, _STRETCH_BYTES = 1 << 18, 1 << 12
_END_OF_CLAUSE = re.compile("[A-Za-z\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5](?=[,，、。])")

#: Gives the places in a stretch of a text at which it may be cut.
CutFinder = Callable[[np.ndarray], np.ndarray]


def no_cuts(data: np.ndarray) -> np.ndarray:
    return np.zeros(0, np.intp)


def or_clause_ends(cuts: np.ndarray, data: np.ndarray) -> np.ndarray:
    """`cuts`, or failing those the first place between a letter and a comma or a Chinese full stop.

    Text without spaces, such as Chinese or minified JSON, may offer no other place to cut.
    """
    if len(cuts):
        return cuts
    text = data.tobytes().decode(errors="surrogateescape")
    if not (found := _END_OF_CLAUSE.search(text)):
        return cuts
    return np.array([len(text[: found.end()].encode(errors="surrogateescape"))])


def parts_of_block(texts: Text) -> list[slice]:
    return slices_of_size(texts.lengths, PART_BYTES + PART_BYTES // 2)


def encode_in_parts(
    texts: Text, room: Room, encode: Callable[[Text, Room], Ragged], find_cuts: CutFinder
) -> Ragged:
    """The same as `encode(texts, room)`, in calls of bounded size where the texts allow it."""

    def encode_all(rows: Text, room: Room) -> Ragged:
        encoded = [encode(rows[part], room) for part in parts_of_block(rows)]
        return encoded[0] if len(encoded) == 1 else Ragged.concatenate(encoded)

    long = np.flatnonzero(texts.lengths > PART_BYTES)
    cuts = [(row, cut) for row in long for cut in _cuts_of(texts[[row]].values, find_cuts)]
    if not cuts:
        return encode_all(texts, room)
    rows, places = np.array(cuts).T
    starts = np.insert(texts.starts, rows + 1, texts.starts[rows] + places)
    ends = np.insert(texts.starts + texts.lengths, rows, texts.starts[rows] + places)
    numbers = np.arange(len(texts) + 1)
    ids = encode_all(Text.from_spans(texts.buffer, starts, ends - starts), Room())
    return room.around(join_rows(ids, numbers + np.searchsorted(rows, numbers)))


def _cuts_of(text: np.ndarray, find_cuts: CutFinder) -> list[int]:
    cuts, start = [], _CUT_BYTES
    while start < len(text):
        found = find_cuts(text[start : start + _STRETCH_BYTES])
        if len(found):
            cuts.append(start + int(found[0]))
        start += _CUT_BYTES if len(found) else _STRETCH_BYTES
    return cuts
