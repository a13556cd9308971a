"""Whether a list of texts goes through the word cache or to the library. The ids are the same."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pipeline.tokenizers.lists import sample_of
from pipeline.tokenizers.sentencepiece.library import library_threads
from pipeline.tokenizers.threads import default_threads

#: The library is quicker on a block of fewer bytes than this.
LEAST_FOR_CACHE = 1 << 16
# On sentences, an empty cache overtakes the library after about this many bytes.
_BREAK_EVEN = 4_000_000
# Measured milliseconds a megabyte, for rows of these sizes. On long rows a unigram model costs the
# library less, and a full cache more, since they have more near-ties.
_ROW_BYTES = (200, 500, 2000, 20_000, 90_000)
_LIBRARY_COST, _CACHE_COST = (40, 29, 27, 27, 27), (9, 9, 10, 13, 23)
_BPE_COSTS = (100, 9)  # The same two, for rows of any size.
# New words thin out slowly, so half the gain on each byte takes far more than twice the text.
_PATIENCE = 3.5
# In a sample of this size, distinct words make up about 0.8 of even a mix of a hundred languages.
# They make up nearly all of a script without spaces, and of text whose words never recur.
_SAMPLE_BYTES, _MOST_DISTINCT = 1 << 17, 0.92
# So few texts are measured sooner than sampled.
_FEW_TEXTS = 512


def listed_bytes(texts: list[Any]) -> int:
    """About how large the texts are, or 0 if they are too small for the cache."""
    if len(texts) < _FEW_TEXTS and sum(map(len, texts)) < LEAST_FOR_CACHE:
        return 0
    some, times = sample_of(texts)
    return size if (size := times * len(some)) >= LEAST_FOR_CACHE else 0


def may_break_even(size: float) -> bool:
    """Tells so without reading the model, which takes longer than a small list does."""
    return size >= _BREAK_EVEN


def break_even(row_bytes: float, is_unigram: bool) -> float:
    """After how many bytes of such rows an empty cache has overtaken the library."""
    unigram = (np.interp(row_bytes, _ROW_BYTES, cost) for cost in (_LIBRARY_COST, _CACHE_COST))
    library, cache = unigram if is_unigram else _BPE_COSTS
    # The library can use every CPU, and the cache only a few.
    gain = library * max(default_threads(), 1) / max(library_threads(), 1) - cache
    if gain <= 0:
        return math.inf
    return _BREAK_EVEN * max((_LIBRARY_COST[0] - _CACHE_COST[0]) / float(gain), 1) ** _PATIENCE


def words_recur(texts: list[Any], size: int) -> bool:
    words = sample_of(texts, len(texts) * _SAMPLE_BYTES // (size + 1) + 1)[0].split()
    return sum(map(len, set(words))) <= _MOST_DISTINCT * sum(map(len, words))
