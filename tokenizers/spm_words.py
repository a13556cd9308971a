"""SentencePiece through the word cache, with the library's very ids.

The library's unigram search adds scores in float32 along a whole text, so a near-tie in a word
can fall either way, depending on the total before it. Each cached word therefore notes its
tolerance: the largest such total that cannot change its ids.
"""

from __future__ import annotations

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import copy_spans, span_indices
from pipeline.tokenizers.cache import WordCache
from pipeline.tokenizers.rows import Room, replace_rows, rows_ended_by, rows_holding, spaced
from pipeline.tokenizers.spm_library import SpmLibrary
from pipeline.tokenizers.spm_model import MARK, WHITESPACE, SpmModel
from pipeline.tokenizers.spm_search import Bpe, merge_unknowns
from pipeline.tokenizers.trie import NO_ID
from pipeline.tokenizers.unigram import Unigram
from pipeline.tokenizers.words import LONGEST_KEY, Words, split_words

# The tolerance of a word whose ids depend on its neighbours' text.
_IRREGULAR = -1.0
# The library encodes a row of fewer bytes sooner than a word of it can be decided again.
_LONG_ROW = 1024
# In a short row, a longer word suggests a script without spaces, whose "words" never recur.
_LONG_WORD = 64
# Past this total the library starts again from zero, at a point that is hard to foresee.
_RESTART = 100_000
# A row of more bytes is likely to pass that total and to have a near-tie after it.
_HUGE_ROW = 40_000
# The library encodes the rows of so few words sooner than they can be decided once more.
_FEW_WORDS, _MOST_ROUNDS = 16, 4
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
        self._model, self._search, self._library = model, search, library
        self._cache = WordCache()
        self._loss = 0.0  # Threads may lose each other's updates, which costs only time.
        self._worst_score = float(np.abs(model.score_of_id).max())
        plain = library.normalize(b"a a")
        self._separators = bytes(b for b in WHITESPACE if library.normalize(b"a%ca" % b) == plain)

    def encode(self, texts: Text, room: Room) -> Ragged:
        size = int(texts.lengths.sum())
        if self._loss < _MOST_LOSS:
            try:
                ids, left = self._through_cache(texts, room, size)
            except _TooManyNewWords:
                self._loss = _MOST_LOSS + _LOOKUP_COST * size
            else:
                if not len(left):
                    return ids
                rest = room.around(self._library.encode_list(Bytes.tolist(texts[left])))
                return replace_rows(ids, left, rest)
        self._loss -= _FORGIVEN * size
        return room.around(self._library.encode_list(Bytes.tolist(texts)))

    def _through_cache(self, texts: Text, room: Room, size: int) -> tuple[Ragged, np.ndarray]:
        """The ids of each row, with room, and the rows for which they are not to be trusted."""
        is_left = (texts.lengths > _HUGE_ROW) & isinstance(self._search, Unigram)
        kept = Text.from_spans(texts.buffer, texts.starts, texts.lengths * ~is_left)
        words = split_words(kept, self._separators, keep_runs=self._model.keeps_whitespace)
        self._leave_long_words(words, texts.lengths, is_left)
        loss = (_LOOKUP_COST - 1) * size

        def encode_new(new: Bytes) -> tuple[Ragged, np.ndarray]:
            nonlocal loss
            loss += _SEARCH_COST[type(self._search)] * int(new.lengths.sum())
            if loss > _MOST_LOSS:
                raise _TooManyNewWords
            return self._encode_words(new)

        word_ids, tolerances = self._cache.look_up(words.spans, encode_new)
        ids, offsets = words.join(word_ids, room)
        room.fill(ids, NO_ID, NO_ID)

        # No total exceeds the worst score times the number of ids, which clears nearly all words.
        doubtful = np.flatnonzero(tolerances < np.float32(self._worst_score * ids.lengths.max()))
        rows, tolerances = words.rows_of(doubtful), tolerances[doubtful]
        stays = tolerances < self._worst_score * (offsets[doubtful] - ids.starts[rows])
        is_cheap = (tolerances == _IRREGULAR) | (texts.lengths[rows] < _LONG_ROW)
        is_left[rows[stays & is_cheap]] = True
        stays &= ~is_left[rows]
        if stays.any():
            doubtful, rows, tolerances = doubtful[stays], rows[stays], tolerances[stays]
            shifted = ids.buffer[room.before :]
            cached = Ragged.from_spans(shifted, offsets[doubtful], word_ids.lengths[doubtful])
            failed = self._decide_again(words.spans[doubtful], cached, tolerances, ids.starts[rows])
            is_left[rows[failed]] = True
        self._loss = max(self._loss + loss + int(texts.lengths[is_left].sum()), 0)
        return merge_unknowns(ids, self._model.unknown_id), np.flatnonzero(is_left)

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
        ids, margins = self._search.best(normalized, np.zeros(len(words), np.float32))
        # Two paths take under twice as many additions as the word has bytes. Each may be off by
        # 2**-24 of the total, both here and in context, and the word adds to that total itself.
        sizes = normalized.lengths
        tolerances = margins * 0.99 * 2**23 / np.maximum(sizes, 1) - 2 * self._worst_score * sizes
        return ids, np.where(is_irregular, _IRREGULAR, np.maximum(tolerances, 0))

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

    def _decide_again(
        self, words: Bytes, cached: Ragged, tolerances: np.ndarray, row_starts: np.ndarray
    ) -> np.ndarray:
        """Corrects the ids of words where they lie in their rows. Says for which that failed."""
        assert isinstance(self._search, Unigram)
        totals = np.abs(before := self._totals_before(cached, row_starts))
        failed = totals > _RESTART - 4 * LONGEST_KEY * self._worst_score
        unsafe = np.flatnonzero((tolerances < totals) & ~np.isin(row_starts, row_starts[failed]))
        stale = unsafe
        for _ in range(_MOST_ROUNDS if len(stale) else 0):
            decided = self._search.best(self._normalize(words[stale])[0], before[stale])[0]
            old = cached[stale]
            failed[stale[decided.lengths != old.lengths]] = True
            changed = _changed(old, decided)
            new = decided[changed]
            copy_spans(new.buffer, new.starts, old.buffer, old.starts[changed], new.lengths)
            # Other ids may round to another total, and then the rest of the row is open again.
            unsafe = unsafe[np.isin(row_starts[unsafe], row_starts[stale[changed]])]
            now = self._totals_before(cached[unsafe], row_starts[unsafe])
            stale, before[unsafe] = unsafe[now != before[unsafe]], now
            if len(stale) <= _FEW_WORDS:
                break
        failed[stale] = True
        return failed

    def _totals_before(self, words: Ragged, row_starts: np.ndarray) -> np.ndarray:
        """The library's running total where each word starts. None is the first of its row."""
        scores, ids = self._model.score_of_id, words.buffer
        totals = np.empty(len(ids), np.float32)
        lasts = np.flatnonzero(np.diff(row_starts, append=-1))
        for start, end in zip(
            row_starts[lasts].tolist(), words.starts[lasts].tolist(), strict=True
        ):
            np.add.accumulate(scores.take(ids[start:end], mode="wrap"), out=totals[start:end])
        return totals[words.starts - 1]


def _changed(rows: Ragged, others: Ragged) -> np.ndarray:
    """The rows that have other values in `others`, but as many."""
    alike = np.flatnonzero(rows.lengths == others.lengths)
    rows, others = rows[alike], others[alike]
    unequal = np.flatnonzero(rows.values != others.values)
    return alike[np.unique(np.searchsorted(rows.offsets, unequal, "right") - 1)]
