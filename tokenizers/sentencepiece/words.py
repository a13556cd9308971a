"""SentencePiece through the word cache, with the library's very ids."""

from __future__ import annotations

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import span_indices
from pipeline.tokenizers.cache.table import TooManyNewWords, WordCache
from pipeline.tokenizers.cache.words import LONGEST_KEY, Words, split_words
from pipeline.tokenizers.rows import Room, replace_rows
from pipeline.tokenizers.search.trie import NO_ID
from pipeline.tokenizers.search.unigram import Unigram
from pipeline.tokenizers.sentencepiece.library import SpmLibrary
from pipeline.tokenizers.sentencepiece.model import WHITESPACE, SpmModel
from pipeline.tokenizers.sentencepiece.normalizing import normalize_words
from pipeline.tokenizers.sentencepiece.parts import PartCache
from pipeline.tokenizers.sentencepiece.search import Bpe, merge_unknowns
from pipeline.tokenizers.sentencepiece.ties import HUGE_ROW, IRREGULAR, Ties

# In a short row, a longer word suggests a script without spaces, whose "words" never recur.
_LONG_WORD, _LONG_ROW = 64, 1024
# The share of a row's bytes that may lie in such words, or in words too long for the cache.
_MOST_COSTLY = 1 / 16
# What the cache costs, as a share of the library's time: for any text, and for new words.
_LOOKUP_COST, _SEARCH_COST = 0.25, {Unigram: 1.6, Bpe: 1.0}
# While it fills, the cache may lose as much time as the library takes for this many bytes.
# Once it has, each byte that goes without it earns this share back, towards another try.
_MOST_LOSS, _FORGIVEN = 1 << 20, 1 / 32


class SpmWords:
    """Encodes blocks for a model that `is_separable`, and leaves some rows to the library."""

    def __init__(self, model: SpmModel, search: Unigram | Bpe, library: SpmLibrary) -> None:
        self._model, self._library, self._cache = model, library, WordCache()
        self._search_cost = _SEARCH_COST[type(search)]
        self._search: Ties | PartCache = (
            Ties(model, search, library)
            if isinstance(search, Unigram)
            else PartCache(model.pieces, lambda parts: (search.merge(parts), None))
        )
        self._loss = 0.0  # Threads may lose each other's updates, which costs only time.
        plain = library.normalize(b"a a")
        self._separators = bytes(b for b in WHITESPACE if library.normalize(b"a%ca" % b) == plain)

    def encode(self, texts: Text, room: Room) -> Ragged:
        size = int(texts.lengths.sum())
        if self._loss < _MOST_LOSS:
            try:
                return self._through_cache(texts, room, size)
            except TooManyNewWords:
                self._loss = _MOST_LOSS + _LOOKUP_COST * size
        self._loss -= _FORGIVEN * size
        return self._by_library(texts, room)

    def _by_library(self, texts: Text, room: Room) -> Ragged:
        return room.around(self._library.encode_list(Bytes.tolist(texts)))

    def _through_cache(self, texts: Text, room: Room, size: int) -> Ragged:
        # `is_left` collects the rows that the library will encode. A word's note is its tolerance.
        is_left = (texts.lengths > HUGE_ROW) & isinstance(self._search, Ties)
        kept = Text.from_spans(texts.buffer, texts.starts, texts.lengths * ~is_left)
        words = split_words(kept, self._separators, keep_runs=self._model.keeps_whitespace)
        _leave_rows_of_long_words(words, texts.lengths, is_left)
        loss = (_LOOKUP_COST - 1) * size

        def encode_new(new: Bytes) -> tuple[Ragged, np.ndarray]:
            nonlocal loss
            loss += self._search_cost * int(new.lengths.sum())
            if loss > _MOST_LOSS:
                raise TooManyNewWords
            return self._encode_words(new)

        word_ids, tolerances = self._cache.look_up(words.spans, encode_new)
        ids, offsets = words.join(word_ids, room)
        if isinstance(self._search, PartCache):
            is_left[words.rows_of(np.flatnonzero(tolerances == IRREGULAR))] = True
        else:
            placed = Ragged.from_spans(ids.buffer[room.before :], offsets[:-1], word_ids.lengths)
            self._search.decide_in_rows(words, placed, tolerances, is_left)

        left = np.flatnonzero(is_left)
        self._loss = max(self._loss + loss + int(texts.lengths[left].sum()), 0)
        room.fill(ids, NO_ID, NO_ID)  # Lest what lies there pass for an unknown character.
        ids = merge_unknowns(ids, self._model.unknown_id)
        return replace_rows(ids, left, self._by_library(texts[left], room)) if len(left) else ids

    def _encode_words(self, words: Bytes) -> tuple[Ragged, np.ndarray]:
        normalized, is_irregular = normalize_words(self._model, self._library, words)
        if isinstance(self._search, PartCache):
            return self._search.encode(normalized)[0], np.where(is_irregular, IRREGULAR, np.inf)
        ids, tolerances = self._search.decide_alone(normalized)
        return ids, np.where(is_irregular, IRREGULAR, tolerances)


def _leave_rows_of_long_words(words: Words, row_lengths: np.ndarray, is_left: np.ndarray) -> None:
    """Marks in `is_left` the rows that the library will encode sooner, and empties their words."""
    lengths = words.spans.lengths
    long = np.flatnonzero(lengths > _LONG_WORD)
    rows = words.rows_of(long)
    is_costly = (lengths[long] > LONGEST_KEY) | (row_lengths[rows] < _LONG_ROW)
    costly_bytes = np.bincount(rows, lengths[long] * is_costly, len(row_lengths))
    is_left |= costly_bytes > _MOST_COSTLY * row_lengths
    left = np.flatnonzero(is_left)
    lengths[span_indices(words.borders[left], np.diff(words.borders)[left])] = 0
