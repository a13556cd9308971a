"""SentencePiece through the word cache, with the library's very ids."""

from __future__ import annotations

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import span_indices
from pipeline.tokenizers.cache import WordCache
from pipeline.tokenizers.rows import Room, replace_rows, rows_ended_by, rows_holding, spaced
from pipeline.tokenizers.spm_library import SpmLibrary
from pipeline.tokenizers.spm_model import MARK, WHITESPACE, SpmModel
from pipeline.tokenizers.spm_search import Bpe, merge_unknowns
from pipeline.tokenizers.spm_ties import HUGE_ROW, Ties
from pipeline.tokenizers.trie import NO_ID
from pipeline.tokenizers.unigram import Unigram
from pipeline.tokenizers.words import LONGEST_KEY, Words, split_words

# A word's note in the cache is its tolerance (see `spm_ties`), or this where its ids depend on
# its neighbours' text.
_IRREGULAR = -1.0
# The library encodes a row of fewer bytes sooner than a word of it can be decided again.
_LONG_ROW = 1024
# In a short row, a longer word suggests a script without spaces, whose "words" never recur.
_LONG_WORD = 64
# What the cache costs, as a share of the library's time: for any text, and for new words.
_LOOKUP_COST, _SEARCH_COST = 0.25, {Unigram: 1.6, Bpe: 1.0}
# While it fills, the cache may lose as much time as the library takes for this many bytes.
# Once it has, each byte that goes without it earns this share back, towards another try.
_MOST_LOSS, _FORGIVEN = 1 << 20, 1 / 32


class _TooManyNewWords(Exception):
    """One block would cost more than the cache may lose."""


class SpmWords:
    """Encodes blocks for a model that `is_separable`, and leaves some rows to the library."""

    def __init__(self, model: SpmModel, search: Unigram | Bpe, library: SpmLibrary) -> None:
        self._model, self._library, self._cache = model, library, WordCache()
        self._search = Ties(search, model.score_of_id) if isinstance(search, Unigram) else search
        self._search_cost = _SEARCH_COST[type(search)]
        self._loss = 0.0  # Threads may lose each other's updates, which costs only time.
        plain = library.normalize(b"a a")
        self._separators = bytes(b for b in WHITESPACE if library.normalize(b"a%ca" % b) == plain)

    def encode(self, texts: Text, room: Room) -> Ragged:
        size = int(texts.lengths.sum())
        if self._loss < _MOST_LOSS:
            try:
                return self._through_cache(texts, room, size)
            except _TooManyNewWords:
                self._loss = _MOST_LOSS + _LOOKUP_COST * size
        self._loss -= _FORGIVEN * size
        return self._by_library(texts, room)

    def _by_library(self, texts: Text, room: Room) -> Ragged:
        return room.around(self._library.encode_list(Bytes.tolist(texts)))

    def _through_cache(self, texts: Text, room: Room, size: int) -> Ragged:
        is_left = (texts.lengths > HUGE_ROW) & isinstance(self._search, Ties)
        kept = Text.from_spans(texts.buffer, texts.starts, texts.lengths * ~is_left)
        words = split_words(kept, self._separators, keep_runs=self._model.keeps_whitespace)
        self._leave_long_words(words, texts.lengths, is_left)
        loss = (_LOOKUP_COST - 1) * size

        def encode_new(new: Bytes) -> tuple[Ragged, np.ndarray]:
            nonlocal loss
            loss += self._search_cost * int(new.lengths.sum())
            if loss > _MOST_LOSS:
                raise _TooManyNewWords
            return self._encode_words(new)

        word_ids, tolerances = self._cache.look_up(words.spans, encode_new)
        ids, offsets = words.join(word_ids, room)
        room.fill(ids, NO_ID, NO_ID)

        # A bound on the total before each word clears nearly all of them.
        worst = self._search.worst_score if isinstance(self._search, Ties) else 0
        doubtful = np.flatnonzero(tolerances < np.float32(worst * ids.lengths.max()))
        rows, tolerances = words.rows_of(doubtful), tolerances[doubtful]
        stays = tolerances < worst * (offsets[doubtful] - ids.starts[rows])
        is_cheap = (tolerances == _IRREGULAR) | (texts.lengths[rows] < _LONG_ROW)
        is_left[rows[stays & is_cheap]] = True
        stays &= ~is_left[rows]
        if isinstance(self._search, Ties) and stays.any():
            doubtful, rows, tolerances = doubtful[stays], rows[stays], tolerances[stays]
            shifted = ids.buffer[room.before :]
            cached = Ragged.from_spans(shifted, offsets[doubtful], word_ids.lengths[doubtful])
            normalized = self._normalize(words.spans[doubtful])[0]
            failed = self._search.decide_in_rows(normalized, cached, tolerances, ids.starts[rows])
            is_left[rows[failed]] = True

        left = np.flatnonzero(is_left)
        self._loss = max(self._loss + loss + int(texts.lengths[left].sum()), 0)
        ids = merge_unknowns(ids, self._model.unknown_id)
        return replace_rows(ids, left, self._by_library(texts[left], room)) if len(left) else ids

    def _leave_long_words(self, words: Words, row_lengths: np.ndarray, is_left: np.ndarray) -> None:
        """Marks the rows that the library will encode sooner, and empties their words."""
        lengths = words.spans.lengths
        long = np.flatnonzero(lengths > _LONG_WORD)
        rows = words.rows_of(long)
        is_costly = (lengths[long] > LONGEST_KEY) | (row_lengths[rows] < _LONG_ROW)
        costly_bytes = np.bincount(rows, lengths[long] * is_costly, len(row_lengths))
        # Merging can afford a few such words in a long row. The unigram search would wait on each.
        is_left |= costly_bytes > (row_lengths // 64 if isinstance(self._search, Bpe) else 0)
        left = np.flatnonzero(is_left)
        lengths[span_indices(words.borders[left], np.diff(words.borders)[left])] = 0

    def _encode_words(self, words: Bytes) -> tuple[Ragged, np.ndarray]:
        normalized, is_irregular = self._normalize(words)
        if isinstance(self._search, Bpe):
            return self._search.merge(normalized), np.where(is_irregular, _IRREGULAR, np.inf)
        ids, tolerances = self._search.decide_alone(normalized)
        return ids, np.where(is_irregular, _IRREGULAR, tolerances)

    def _normalize(self, words: Bytes) -> tuple[Bytes, np.ndarray]:
        """Each word as the library normalises it, and whether that depends on its neighbours."""
        # One call serves all words, since NUL passes through and shows where each ends.
        lines = spaced(words, filler=ord(" "), gap=2)
        is_irregular = np.zeros(len(words), bool)
        nuls = np.flatnonzero(lines.buffer == 0)
        is_irregular[rows_holding(lines, nuls)] = True
        lines.buffer[nuls] = ord("?")
        lines.buffer[lines.starts + lines.lengths] = 0
        text = self._library.normalize(lines.buffer[2:-1].tobytes())
        normalized = rows_ended_by(self._model.shorten(text), 0)
        is_open = normalized.buffer[normalized.starts + normalized.lengths - 1] == ord(" ")
        if is_open.any() and not self._model.keeps_whitespace:
            # A space at the end merges with the next one. A mark that the text itself has may not.
            opened = np.flatnonzero(is_open)
            is_open[opened] = [MARK in word for word in words[opened]]
            normalized.lengths[opened] -= 1
        return normalized, is_irregular | is_open
