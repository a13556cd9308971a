"""Encoding a text of many megabytes a stretch at a time, so that memory stays in proportion."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.tokenizers.sentencepiece.library import SpmLibrary
from pipeline.tokenizers.sentencepiece.model import SpmModel
from pipeline.tokenizers.sentencepiece.parts import LONGEST_PART, PartCache
from pipeline.tokenizers.sentencepiece.search import merge_unknowns
from pipeline.tokenizers.sentencepiece.ties import Ties

_STRETCH_BYTES = 1 << 18
# With no separator in so many bytes, the library needs less memory than we do.
_LONGEST_STRETCH = 1 << 21


def encode_long_text(
    text: bytes, model: SpmModel, library: SpmLibrary, search: Ties | PartCache, separators: bytes
) -> np.ndarray:
    """The library's ids, for a model that `is_separable`."""
    cache = search.parts if isinstance(search, Ties) else search
    encoded, total = [], np.float32(0)
    for stretch in _stretches(text, separators):
        if len(stretch) > _LONGEST_STRETCH:
            return library.encode(text)
        parts = cache.seams.cut(Bytes.from_rows([model.shorten(library.normalize(stretch))])).spans
        if parts.lengths.max() > LONGEST_PART:
            return library.encode(text)
        if isinstance(search, Ties):
            ids, total = search.decide_in_order(parts, total)
        else:
            ids = cache.look_up(parts)[0].values
        encoded.append(merge_unknowns(Ragged(ids, [0, len(ids)]), model.unknown_id).values)
    return np.concatenate(encoded)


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
