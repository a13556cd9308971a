"""Cutting normalised text into the pieces of a SentencePiece model."""

from __future__ import annotations

import re

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.hashing import scramble, uniform
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.tokenizers.rows import (
    cut_rows,
    drop_values,
    join_rows,
    replace_rows,
    rows_holding,
    spaced,
)
from pipeline.tokenizers.search.merging import Merger
from pipeline.tokenizers.search.unigram import Unigram
from pipeline.tokenizers.sentencepiece.model import UNIGRAM, SpmModel


class Bpe:
    """Merges by score. A user-defined symbol is cut out first, and merges with nothing."""

    def __init__(self, model: SpmModel) -> None:
        # The library compares the bits of scores, so that 0 comes before -0.
        bits = model.scores.view(np.int32).astype(np.int64)
        ranks = np.unique(np.where(bits < 0, bits + 2**31, -1 - bits), return_inverse=True)[1]
        self._merger = Merger(model.pieces, model.ids, ranks, model.byte_ids)
        symbols = model.pieces[model.is_symbol].tolist()
        self._symbols = dict(zip(symbols, model.ids[model.is_symbol].tolist(), strict=True))
        self._pattern = b"|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))

    def merge(self, words: Bytes, dropout: tuple[float, np.ndarray] | None = None) -> Ragged:
        if not self._symbols:
            return self._merger.merge(words, dropout=dropout)
        words = spaced(words, filler=0xFF)
        matches = re.finditer(self._pattern, words.buffer.tobytes())
        found = [(*match.span(), self._symbols[match[0]]) for match in matches]
        starts, ends, symbols = np.array(found, np.int64).reshape(-1, 3).T
        parts, borders = cut_rows(words, np.concatenate([starts, ends]))
        if dropout:
            dropout = dropout[0], _keys_of_parts(dropout[1], borders)
        ids = self._merger.merge(parts, dropout=dropout)
        whole = Ragged(symbols.astype(np.int32), np.arange(len(symbols) + 1))
        return join_rows(replace_rows(ids, rows_holding(parts, starts), whole), borders)


def search_of(model: SpmModel) -> Unigram | Bpe:
    if model.kind == UNIGRAM:
        return Unigram(model.pieces, model.ids, model.scores, model.byte_ids, model.byte_scores)
    return Bpe(model)


def sample(
    model: SpmModel, search: Unigram | Bpe, normalized: Bytes, keys: np.ndarray, alpha: float
) -> Ragged:
    """Draws from all ways to cut each row: by score for unigram, and by dropout for BPE."""
    rows = spaced(normalized, filler=0xFF)
    is_space = (rows.buffer == ord(" ")) & model.breaks_at_spaces
    words, borders = cut_rows(rows, np.flatnonzero(is_space[1:] > is_space[:-1]) + 1)
    keys = _keys_of_parts(keys, borders)
    if isinstance(search, Unigram):
        ids = search.sample(words, keys, alpha)
    else:
        ids = search.merge(words, (alpha, keys))
    return merge_unknowns(join_rows(ids, borders), model.unknown_id)


def draw_paths(
    model: SpmModel, paths: Ragged, counts: np.ndarray, keys: np.ndarray, alpha: float
) -> Ragged:
    """Draws one of each row's `counts` paths, with odds of exp(alpha * score)."""
    totals = np.append(0, np.cumsum(model.score_of_id[paths.values], dtype=np.float64))
    borders = offsets_of(counts)
    # The highest score after Gumbel noise is added is a draw with just those odds.
    noise = -np.log(-np.log(np.maximum(uniform(_keys_of_parts(keys, borders)), 1e-300)))
    scores = alpha * np.diff(totals[paths.offsets]) + noise
    order = np.lexsort((-scores, np.repeat(np.arange(len(counts)), counts)))
    return paths[order[borders[:-1]]].copy()


def merge_unknowns(ids: Ragged, unknown_id: int | None) -> Ragged:
    """Makes one id of each run of unknown characters in a row, as the library does."""
    if unknown_id is None:
        return ids
    unknown = np.flatnonzero(ids.values == unknown_id)
    repeats = unknown[1:][np.diff(unknown) == 1]
    offsets = ids.offsets
    return drop_values(ids, repeats[offsets[np.searchsorted(offsets, repeats)] != repeats])


def _keys_of_parts(keys: np.ndarray, borders: np.ndarray) -> np.ndarray:
    counts = np.diff(borders)
    return scramble(np.repeat(keys, counts), span_indices(0, counts))
