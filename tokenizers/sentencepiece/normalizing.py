"""Normalising many words, each on its own, with one call to the `sentencepiece` library."""

from __future__ import annotations

import numpy as np

from pipeline.columns import Bytes
from pipeline.tokenizers.rows import rows_ended_by, rows_holding, spaced
from pipeline.tokenizers.sentencepiece.library import SpmLibrary
from pipeline.tokenizers.sentencepiece.model import MARK, SpmModel


def normalize_words(model: SpmModel, library: SpmLibrary, words: Bytes) -> tuple[Bytes, np.ndarray]:
    """Each word as the library normalises it, and whether that depends on its neighbours."""
    # NUL passes through the library, and so shows where each word ends.
    lines = spaced(words, filler=ord(" "), gap=2)
    has_nul = np.zeros(len(words), bool)
    nuls = np.flatnonzero(lines.buffer == 0)
    has_nul[rows_holding(lines, nuls)] = True
    lines.buffer[nuls] = ord("?")
    lines.buffer[lines.starts + lines.lengths] = 0
    text = library.normalize(lines.buffer[2:-1].tobytes())
    normalized = rows_ended_by(model.shorten(text), 0)
    ends_in_space = normalized.buffer[normalized.starts + normalized.lengths - 1] == ord(" ")
    if ends_in_space.any() and not model.keeps_whitespace:
        # A space at the end merges with the separator after it, unless the text spelled it "▁".
        spaced_out = np.flatnonzero(ends_in_space)
        ends_in_space[spaced_out] = [MARK in word for word in words[spaced_out]]
        normalized.lengths[spaced_out] -= 1
    return normalized, has_nul | ends_in_space
