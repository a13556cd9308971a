"""Encoding a text of many megabytes a stretch at a time, so that memory stays in proportion."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.tokenizers.sentencepiece.library import SpmLibrary
from pipeline.tokenizers.sentencepiece.model import SpmModel
from pipeline.tokenizers.sentencepiece.parts import LONGEST_PART, PartCache, Seams
from pipeline.tokenizers.sentencepiece.search import merge_unknowns
from pipeline.tokenizers.sentencepiece.ties import Ties

_STRETCH_BYTES = 1 << 18


def encode_long_text(
    text: bytes, model: SpmModel, library: SpmLibrary, search: Ties | PartCache, separators: bytes
) -> np.ndarray:
    """The library's ids, for a model that `is_separable`."""
    cache = search.parts if isinstance(search, Ties) else search

    def merged(ids: np.ndarray) -> np.ndarray:
        return merge_unknowns(Ragged(ids, [0, len(ids)]), model.unknown_id).values

    encoded, total = [], np.float32(0)
    for stretch in _stretches(text, separators):
        for parts in _parts_of(model.shorten(library.normalize(stretch)), cache.seams):
            if parts.lengths.max() > LONGEST_PART:
                return library.encode(text)
            if isinstance(search, Ties):
                ids, total = search.decide_in_order(parts, total)
            else:
                ids = cache.look_up(parts)[0].values
            encoded.append(merged(ids))
    return merged(np.concatenate(encoded))  # A run of unknown characters may have been cut.


def _parts_of(normalized: bytes, seams: Seams) -> Iterator[Bytes]:
    """The parts between the seams, some at a time, since a stretch may be a text without spaces."""
    start, size = 0, 2 * max(_STRETCH_BYTES, LONGEST_PART)
    while len(normalized) - start > size:
        whole_characters = normalized[start : start + size].decode(errors="ignore")
        parts = seams.cut(Bytes.from_rows([whole_characters])).spans
        # The last part may go on. If it is the only one, it is too long anyway.
        parts = parts[: max(len(parts) - 1, 1)]
        yield parts
        start += int(parts.lengths.sum())
    yield seams.cut(Bytes.from_rows([normalized[start:]])).spans


def _stretches(text: bytes, separators: bytes) -> Iterator[bytes]:
    """Cuts out a separator now and then. The library starts each stretch with a space again."""
    start, separator = 0, re.compile(b"[%s]" % separators)
    at = _STRETCH_BYTES
    while found := separator.search(text, at, len(text) - 1):
        at = found.end()
        # After a letter, a digit or a full stop, the separator begins a run of spaces.
        before = text[found.start() - 4 : found.start()].decode(errors="ignore")[-1]
        if before.isalnum() or before in ".,;。":
            yield text[start : found.start()]
            start, at = at, at + _STRETCH_BYTES
    yield text[start:]
