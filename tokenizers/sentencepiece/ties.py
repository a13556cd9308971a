"""Near-ties in the unigram search, decided as the library decides them.

The library adds up scores in float32 along a whole text. When two ways to cut a word score almost
the same, rounding picks the winner, and the rounding depends on the total before the word. Each
cached word therefore has a tolerance: the least size of that total which might change its ids. A
word is doubtful where the total reaches its tolerance, and is searched again from that total.
"""

from __future__ import annotations

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.tokenizers.cache.words import LONGEST_KEY, Words
from pipeline.tokenizers.rows import join_rows
from pipeline.tokenizers.search.unigram import RESTART, Unigram
from pipeline.tokenizers.sentencepiece.library import SpmLibrary
from pipeline.tokenizers.sentencepiece.model import SpmModel
from pipeline.tokenizers.sentencepiece.normalizing import normalize_words
from pipeline.tokenizers.sentencepiece.parts import UNDECIDED, PartCache

# A longer part is cut again, wherever no matching piece crosses. That widens its tolerance.
_LONGEST_UNCUT = 64
# The library encodes a row of fewer ids sooner than a word of it can be searched again.
_LONG_ROW = 300
# A doubtful part changes the totals after it, so few are added up ahead of time.
_PARTS_AT_ONCE = 2048


def search_with_tolerances(
    search: Unigram, worst: float, words: Bytes
) -> tuple[Ragged, np.ndarray]:
    """The ids and the tolerance of each word, where no score is larger in size than `worst`."""
    parts, borders = search.cut_at_seams(words, _LONGEST_UNCUT)
    # Parts are searched side by side, so all would wait for a long run such as "-----".
    is_long = parts.lengths > LONGEST_KEY + 1
    parts.lengths[is_long] = 0
    ids, margins = search.best(parts, np.zeros(len(parts), np.float32))
    # Two paths take under twice as many additions as the part has bytes. Each may be off by
    # 2**-24 of the total, both here and in context, and the word adds to that total itself.
    tolerances = margins * 0.99 * 2**23 / np.maximum(parts.lengths, 1)
    tolerances -= 2 * worst * np.repeat(words.lengths, np.diff(borders))
    tolerances = np.where(is_long, UNDECIDED, np.maximum(tolerances, 0))
    return join_rows(ids, borders), np.minimum.reduceat(tolerances, borders[:-1])


class Ties:
    """Searches words on their own, and again in their rows where that may matter."""

    def __init__(self, model: SpmModel, search: Unigram, library: SpmLibrary) -> None:
        self._model, self._search, self._library = model, search, library
        self._scores = model.score_of_id
        self._worst = worst = float(np.abs(self._scores).max())
        self.parts = PartCache(model.pieces, lambda new: search_with_tolerances(search, worst, new))
        # Within a piece, the best total at a character may lie this far from the total before it.
        self._within_piece = worst * (int(model.pieces.lengths.max()) + 1)

    def decide_alone(self, normalized: Bytes) -> tuple[Ragged, np.ndarray]:
        """The ids and the tolerance of each word."""
        ids, tolerances = self.parts.encode(normalized)
        # The total before a part includes the parts before it in the same word.
        lowered = np.maximum(tolerances - self._worst * normalized.lengths, 0)
        return ids, np.where(tolerances == UNDECIDED, UNDECIDED, lowered)

    def decide_in_rows(
        self, words: Words, ids: Ragged, tolerances: np.ndarray, for_library: np.ndarray
    ) -> None:
        """Corrects the words' `ids`, which lie row after row, or marks the row `for_library`."""
        row_starts = ids.starts[words.borders[:-1]]
        counts = np.diff(row_starts, append=len(ids.buffer))
        # A bound on the total before each word clears nearly all of them.
        doubtful = np.flatnonzero(tolerances <= self._most_total(counts.max()))
        rows = words.rows_of(doubtful)
        for_library[rows[tolerances[doubtful] == UNDECIDED]] = True
        stays = tolerances[doubtful] <= self._most_total(ids.starts[doubtful] - row_starts[rows])
        for_library[rows[stays & (counts[rows] < _LONG_ROW)]] = True
        stays &= ~for_library[rows]
        doubtful, rows = doubtful[stays], rows[stays]

        # Each row is added up as far as its last doubtful word.
        totals = np.empty(len(ids.buffer) + 1, np.float32)
        ends = ids.starts[doubtful] + ids.lengths[doubtful]
        for row, end in dict(zip(rows.tolist(), ends.tolist(), strict=True)).items():
            start = row_starts[row]
            sums = self._add_up(np.float32(0), ids.buffer[start:end], totals[start : end + 1])
            if self._worst * len(sums) + self._within_piece > RESTART:
                for_library[row] = np.abs(sums).max() + self._within_piece > RESTART
        doubtful = doubtful[~for_library[rows]]
        doubtful = doubtful[tolerances[doubtful] <= np.abs(totals[ids.starts[doubtful]])]
        if len(doubtful):
            failed = self._correct(words.spans[doubtful], ids[doubtful], totals)
            for_library[words.rows_of(doubtful[failed])] = True

    def decide_in_order(self, parts: Bytes, total: np.float32) -> tuple[np.ndarray, np.float32]:
        """The ids of consecutive parts after text that scored `total`, and the total after them.

        This is slower than `decide_in_rows`, but never needs the library.
        """
        ids, tolerances = self.parts.look_up(parts)
        values, offsets = ids.values, ids.offsets
        # A part within which the library may count from zero again is doubtful too.
        limits = np.minimum(tolerances, RESTART - self._worst * (parts.lengths + 1))
        decided, first = [values[:0]], 0
        while first < len(parts):
            places = offsets[first : first + _PARTS_AT_ONCE + 1]
            own = values[places[0] : places[-1]]
            sums = self._add_up(total, own, np.empty(len(own) + 1, np.float32))[places - places[0]]
            doubtful = np.flatnonzero(np.abs(sums[:-1]) >= limits[first : first + _PARTS_AT_ONCE])
            sure = int(doubtful[0]) if len(doubtful) else len(places) - 1
            decided.append(values[places[0] : places[sure]])
            first, total = first + sure, sums[sure]
            if len(doubtful):
                found, total = self._search.best_of_one(parts[first], total)
                decided.append(np.array(found, np.int32))
                first += 1
        return np.concatenate(decided), total

    def _most_total(self, count: np.ndarray) -> np.ndarray:
        """A bound on the size of the total after so many ids."""
        return np.minimum(self._worst * count, RESTART + self._worst).astype(np.float32)

    def _add_up(self, total: np.float32, ids: np.ndarray, out: np.ndarray) -> np.ndarray:
        """The library's total before each id and after the last, unless it restarts among them."""
        out[0] = total
        self._scores.take(ids, out=out[1:], mode="wrap")
        return np.add.accumulate(out, out=out)

    def _correct(self, words: Bytes, ids: Ragged, totals: np.ndarray) -> np.ndarray:
        """Searches the doubtful parts of these words again, and corrects `ids` in place.

        Gives the words in which that would move the later ids of the row, or change their totals.
        """
        parts = self.parts.seams.cut(normalize_words(self._model, self._library, words)[0])
        part_ids, tolerances = self.parts.look_up(parts.spans)
        offsets = part_ids.offsets
        shifts = np.repeat(ids.starts - offsets[parts.borders[:-1]], np.diff(parts.borders))
        starts = offsets[:-1] + shifts
        doubtful = np.flatnonzero(tolerances <= np.abs(totals[starts]))
        old = Ragged.from_spans(ids.buffer, starts, np.diff(offsets))[doubtful]
        before = totals[old.starts]
        new = self._search.best(parts.spans[doubtful], before)[0]
        failed = new.lengths != old.lengths
        alike = np.flatnonzero(~failed)
        unequal = np.flatnonzero(old[alike].values != new[alike].values)
        for part in {*alike[old[alike].offsets.searchsorted(unequal, "right") - 1].tolist()}:
            after = [sum(self._scores[own[part]], before[part]) for own in (old, new)]
            old[part][:], failed[part] = new[part], after[0] != after[1]
        return parts.rows_of(doubtful[failed])
