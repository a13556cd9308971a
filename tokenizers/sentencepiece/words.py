"""SentencePiece through the word cache, with exactly the library's ids."""

from __future__ import annotations

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import span_indices
from pipeline.tokenizers.cache.table import TooManyNewWords, WordCache
from pipeline.tokenizers.cache.words import LONGEST_KEY, Words, split_words
from pipeline.tokenizers.parts import PART_BYTES
from pipeline.tokenizers.rows import Room, replace_rows
from pipeline.tokenizers.search.trie import NO_ID
from pipeline.tokenizers.search.unigram import Unigram
from pipeline.tokenizers.sentencepiece.library import SpmLibrary
from pipeline.tokenizers.sentencepiece.long_texts import encode_long_text
from pipeline.tokenizers.sentencepiece.model import WHITESPACE, SpmModel
from pipeline.tokenizers.sentencepiece.normalizing import normalize_words
from pipeline.tokenizers.sentencepiece.parts import UNDECIDED, PartCache
from pipeline.tokenizers.sentencepiece.search import Bpe, merge_unknowns
from pipeline.tokenizers.sentencepiece.ties import Ties

# In a longer row the library's unigram total restarts, and near-ties after that are left to it.
_LONGEST_UNIGRAM_ROW = 50_000
# In a short row, a longer word suggests a script without spaces, whose "words" never recur.
_LONG_WORD, _LONG_ROW = 64, 1024
# The share of a row's bytes that may lie in such words, or in words too long for the cache.
_MOST_COSTLY = 1 / 16
# Costs are counted in the time that the library takes for one byte. Each byte of a block costs
# this much to look up, and each byte of a new word this much more to encode.
_LOOKUP_COST, _NEW_WORD_COST = 0.25, {Unigram: 1.6, Bpe: 0.5}
# Once the cache has cost this much more than the library would have, blocks go to the library.
_MOST_DEBT = 1 << 20
# Each byte that goes there cancels this much of the debt, so that the cache is tried again.
_DEBT_RELIEF = 1 / 32


class SpmWords:
    """Encodes blocks for a model that `is_separable`, and leaves some rows to the library."""

    def __init__(self, model: SpmModel, search: Unigram | Bpe, library: SpmLibrary) -> None:
        self._model, self._library, self._cache = model, library, WordCache()
        self._new_word_cost = _NEW_WORD_COST[type(search)]
        self._search: Ties | PartCache = (
            Ties(model, search, library)
            if isinstance(search, Unigram)
            else PartCache(model.pieces, lambda parts: (search.merge(parts), None))
        )
        self._debt = 0.0  # Threads may lose each other's updates, which costs only time.
        plain = library.normalize(b"a a")
        self._separators = bytes(b for b in WHITESPACE if library.normalize(b"a%ca" % b) == plain)

    def encode(self, texts: Text, room: Room) -> Ragged:
        size = int(texts.lengths.sum())
        if self._debt < _MOST_DEBT:
            try:
                return self._through_cache(texts, room, size)
            except TooManyNewWords:
                self._debt = _MOST_DEBT + _LOOKUP_COST * size
        self._debt -= _DEBT_RELIEF * size
        return self._without_cache(texts, room)

    def _without_cache(self, texts: Text, room: Room) -> Ragged:
        """The library's ids. It would need too much memory for a huge text, so it gets none."""
        is_huge = texts.lengths > PART_BYTES
        ids = self._library.encode_list(Bytes.tolist(_emptied(texts, is_huge)))
        if is_huge.any():
            tools = self._model, self._library, self._search, self._separators
            huge = [encode_long_text(text, *tools) for text in Bytes.tolist(texts[is_huge])]
            ids = replace_rows(ids, np.flatnonzero(is_huge), Ragged.from_rows(huge))
        return room.around(ids)

    def _through_cache(self, texts: Text, room: Room, size: int) -> Ragged:
        ties = self._search if isinstance(self._search, Ties) else None
        for_library = texts.lengths > (_LONGEST_UNIGRAM_ROW if ties else PART_BYTES)
        keep_runs = self._model.keeps_whitespace
        words = split_words(_emptied(texts, for_library), self._separators, keep_runs=keep_runs)
        if ties:
            _leave_rows_of_long_words(words, texts.lengths, for_library)
        debt = (_LOOKUP_COST - 1) * size

        def encode_new(new: Bytes) -> tuple[Ragged, np.ndarray]:
            nonlocal debt
            debt += self._new_word_cost * int(new.lengths.sum())
            if debt > _MOST_DEBT:
                raise TooManyNewWords
            return self._encode_words(new)

        word_ids, tolerances = self._cache.look_up(words.spans, encode_new)
        ids, offsets = words.join(word_ids, room)
        if ties:
            placed = Ragged.from_spans(ids.buffer[room.before :], offsets[:-1], word_ids.lengths)
            ties.decide_in_rows(words, placed, tolerances, for_library)
        else:
            for_library[words.rows_of(np.flatnonzero(tolerances == UNDECIDED))] = True

        left = np.flatnonzero(for_library)
        self._debt = max(self._debt + debt + int(texts.lengths[left].sum()), 0)
        room.fill(ids, NO_ID, NO_ID)  # Whatever lies in the room must not pass for an unknown id.
        ids = merge_unknowns(ids, self._model.unknown_id)
        return replace_rows(ids, left, self._without_cache(texts[left], room)) if len(left) else ids

    def _encode_words(self, words: Bytes) -> tuple[Ragged, np.ndarray]:
        """The ids of each word, and its tolerance as the note for the cache."""
        normalized, needs_context = normalize_words(self._model, self._library, words)
        if isinstance(self._search, Ties):
            ids, tolerances = self._search.decide_alone(normalized)
        else:
            ids, tolerances = self._search.encode(normalized)
        return ids, np.where(needs_context, UNDECIDED, tolerances)


def _leave_rows_of_long_words(words: Words, sizes: np.ndarray, for_library: np.ndarray) -> None:
    """Marks the rows that the library's unigram search encodes sooner, and empties their words."""
    lengths = words.spans.lengths
    long = np.flatnonzero(lengths > _LONG_WORD)
    rows = words.rows_of(long)
    is_costly = (lengths[long] > LONGEST_KEY) | (sizes[rows] < _LONG_ROW)
    for_library |= np.bincount(rows, lengths[long] * is_costly, len(sizes)) > _MOST_COSTLY * sizes
    left = np.flatnonzero(for_library)
    lengths[span_indices(words.borders[left], np.diff(words.borders)[left])] = 0


def _emptied(texts: Text, rows: np.ndarray) -> Text:
    return Text.from_spans(texts.buffer, texts.starts, texts.lengths * ~rows)
