"""Near-ties in the unigram search, decided as the library decides them.

The library adds scores in float32 along a whole text, so a near-tie in a word can fall either way,
depending on the total before it. Each cached word therefore notes its tolerance: the least such
total that might change its ids. Where the total reaches that, the word is searched again.
"""

from __future__ import annotations

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.tokenizers.cache.words import LONGEST_KEY, Words
from pipeline.tokenizers.rows import ids_from_lists, join_rows, replace_rows
from pipeline.tokenizers.search.unigram import RESTART, Unigram
from pipeline.tokenizers.sentencepiece.library import SpmLibrary
from pipeline.tokenizers.sentencepiece.model import SpmModel
from pipeline.tokenizers.sentencepiece.normalizing import normalize_words
from pipeline.tokenizers.sentencepiece.parts import PartCache

#: The tolerance of a word whose whole row is for the library to encode.
IRREGULAR = -1.0
#: A row of more bytes is too likely to have a near-tie that cannot be corrected in place.
HUGE_ROW = 200_000
# Longer words are searched in parts, between seams. That is quicker, and widens their tolerance.
_LONGEST_UNCUT = 64
# The library encodes a row of fewer ids sooner than a word of it can be searched again.
_LONG_ROW = 300
_FEW_BYTES = 200  # Python searches so many before a search in step has started.
_IDS_AT_ONCE = 1 << 13  # What is added up beyond a restart is wasted.


class Ties:
    """Searches words on their own, and again in their rows where that may matter."""

    def __init__(self, model: SpmModel, search: Unigram, library: SpmLibrary) -> None:
        self._model, self._search, self._library = model, search, library
        self._parts = PartCache(model.pieces, self._search_alone)
        self._scores, self._worst = model.score_of_id, float(np.abs(model.score_of_id).max())
        self._most_gain = float(model.scores.max(initial=0))
        # Within a piece, the best total at any character is this near the total before the piece.
        self._strays = np.abs(self._scores) + 1
        self._strays[model.ids] = search.spelling_costs(model.pieces) + self._most_gain + 1
        self._far_from_restart = float(RESTART - self._strays.max())

    def decide_alone(self, normalized: Bytes) -> tuple[Ragged, np.ndarray]:
        """The ids and the tolerance of each word."""
        ids, tolerances = self._parts.encode(normalized)
        # The total before a part includes the parts before it in the same word.
        lowered = np.maximum(tolerances - self._worst * normalized.lengths, 0)
        return ids, np.where(tolerances == IRREGULAR, IRREGULAR, lowered)

    def _search_alone(self, normalized: Bytes) -> tuple[Ragged, np.ndarray]:
        parts, borders = self._search.cut_at_seams(normalized, _LONGEST_UNCUT)
        # Parts are searched in step, so all would wait for a long run such as "-----".
        is_long = parts.lengths > LONGEST_KEY + 1
        parts.lengths[is_long] = 0
        ids, margins = self._search.best(parts, np.zeros(len(parts), np.float32))
        # Two paths take under twice as many additions as the part has bytes. Each may be off by
        # 2**-24 of the total, both here and in context, and the word adds to that total itself.
        tolerances = margins * 0.99 * 2**23 / np.maximum(parts.lengths, 1)
        tolerances -= 2 * self._worst * np.repeat(normalized.lengths, np.diff(borders))
        tolerances = np.where(is_long, IRREGULAR, np.maximum(tolerances, 0))
        return join_rows(ids, borders), np.minimum.reduceat(tolerances, borders[:-1])

    def decide_in_rows(
        self, words: Words, ids: Ragged, tolerances: np.ndarray, is_left: np.ndarray
    ) -> None:
        """Corrects the words' `ids`, which lie row after row. Or marks their row in `is_left`."""
        row_starts = ids.starts[words.borders[:-1]]
        counts = np.diff(row_starts, append=len(ids.buffer))
        # A bound on the total before each word clears nearly all of them.
        doubtful = np.flatnonzero(tolerances <= self._most_total(counts.max()))
        rows = words.rows_of(doubtful)
        is_left[rows[tolerances[doubtful] == IRREGULAR]] = True
        stays = tolerances[doubtful] <= self._most_total(ids.starts[doubtful] - row_starts[rows])
        is_left[rows[stays & (counts[rows] < _LONG_ROW)]] = True
        stays &= ~is_left[rows]
        doubtful, rows = doubtful[stays], rows[stays]

        totals = np.empty(len(ids.buffer) + 1, np.float32)
        ends = ids.starts[doubtful] + ids.lengths[doubtful]
        for row, end in dict(zip(rows.tolist(), ends.tolist(), strict=True)).items():
            is_left[row] = not self._add_up(words.spans, ids, int(row_starts[row]), end, totals)
        doubtful = doubtful[~is_left[rows]]
        doubtful = doubtful[tolerances[doubtful] <= np.abs(totals[ids.starts[doubtful]])]
        if len(doubtful):
            failed = self._correct(words.spans[doubtful], ids[doubtful], totals)
            is_left[words.rows_of(doubtful[failed])] = True

    def _most_total(self, count: np.ndarray) -> np.ndarray:
        """A bound on the size of the total after so many ids."""
        return np.minimum(self._worst * count, RESTART + self._worst).astype(np.float32)

    def _correct(self, words: Bytes, ids: Ragged, totals: np.ndarray) -> np.ndarray:
        """Searches the doubtful parts of these words again. Gives the words where that failed."""
        normalized = normalize_words(self._model, self._library, words)[0]
        parts, part_ids, tolerances = self._parts.look_up(normalized)
        offsets = part_ids.offsets
        shifts = np.repeat(ids.starts - offsets[parts.borders[:-1]], np.diff(parts.borders))
        placed = Ragged.from_spans(ids.buffer, offsets[:-1] + shifts, np.diff(offsets))
        doubtful = np.flatnonzero(tolerances <= np.abs(totals[placed.starts]))
        old = placed[doubtful]
        failed = self._search_again(parts.spans[doubtful], old, totals[old.starts])
        return parts.rows_of(doubtful[failed])

    def _search_again(self, words: Bytes, ids: Ragged, totals: np.ndarray) -> np.ndarray:
        """Corrects `ids` in place. Fails where that would move later ids, or change their total."""
        # Searched in step, the others would wait for the long ones.
        apart = np.flatnonzero((words.lengths > LONGEST_KEY) | (words.lengths.sum() < _FEW_BYTES))
        new = ids_from_lists([self._search.best_of_one(words[w], totals[w])[0] for w in apart])
        if len(apart) < len(words):
            words.lengths[apart] = 0
            new = replace_rows(self._search.best(words, totals)[0], apart, new)
        failed = new.lengths != ids.lengths
        alike = np.flatnonzero(~failed)
        unequal = np.flatnonzero(ids[alike].values != new[alike].values)
        for word in {*alike[ids[alike].offsets.searchsorted(unequal, "right") - 1].tolist()}:
            before, after = (sum(self._scores[own[word]], totals[word]) for own in (ids, new))
            ids[word][:], failed[word] = new[word], before != after
        return failed

    def _add_up(self, words: Bytes, ids: Ragged, start: int, end: int, totals: np.ndarray) -> bool:
        """Puts the library's total before each of a row's ids into `totals`. Says if it could.

        Where the total restarts depends on ways that were not chosen. So the words there are
        searched one by one, which decides them, and they get NaN.
        """
        totals[start] = 0
        while start < end:
            own = ids.buffer[start : min(start + _IDS_AT_ONCE, end)]
            sums = totals[start : start + len(own) + 1]
            self._scores.take(own, out=sums[1:], mode="wrap")
            np.add.accumulate(sums, out=sums)
            near = self._near_restart(own, sums)
            if near is None:
                start += len(own)
                continue
            word = int(ids.starts.searchsorted(start + near, "right")) - 1
            start = int(ids.starts[word])
            total = totals[start]
            while start < end:
                text = self._model.shorten(self._library.normalize(words[word]))
                new, total = self._search.best_of_one(text, total)
                if len(new) != ids.lengths[word]:
                    return False
                ids[word][:], totals[start] = new, np.nan
                word, start = word + 1, start + len(new)
                if abs(total) < RESTART / 2:
                    break
            totals[start] = total
        return True

    def _near_restart(self, ids: np.ndarray, sums: np.ndarray) -> int | None:
        """The first of these ids within which the total may restart. `sums` lie around them."""
        if max(abs(sums[0]), abs(sums[-1])) + self._most_gain * len(ids) < self._far_from_restart:
            return None
        near = np.flatnonzero(np.abs(sums[:-1]) + self._strays.take(ids) > RESTART)
        return int(near[0]) if len(near) else None
