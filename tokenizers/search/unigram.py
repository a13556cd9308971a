"""The unigram model's search for the best, or a random, way to cut words into pieces."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.hashing import uniform
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.tokenizers.rows import cut_rows, join_rows, longest_first, rows_holding, spaced
from pipeline.tokenizers.search.trie import NO_ID, PieceTrie, in_parts, is_continuation

#: At the first character whose best total is beyond this, SentencePiece counts from zero again.
RESTART = 100_000
# The low bits of a float32 that can carry the length of a piece, which is under 8,000 bytes.
_LENGTH_BITS = np.uint32(0x1FFF)
# The score where there is no piece. Unlike infinity, it can be subtracted from itself.
_IMPOSSIBLE = -1e30
_NO_RUNNER_UP = np.float32(1e9).view(np.uint32)
# Each column of a lattice takes as long as finding the seams in some 1,000 bytes.
_BYTES_A_COLUMN = 1000


class Unigram:
    """Runs the Viterbi search on all words side by side, a character at a time, in float32."""

    def __init__(
        self,
        pieces: Bytes,
        ids: np.ndarray,
        scores: np.ndarray,
        byte_ids: np.ndarray,
        byte_scores: np.ndarray,
    ) -> None:
        self._trie = trie = PieceTrie(pieces, ids, byte_ids)
        self._given_scores = trie.by_number(scores, byte_scores, _IMPOSSIBLE).astype(np.float64)
        self._scores = self._given_scores.astype(np.float32)
        # A match lies in the row of the lattice for its number of characters, less one.
        characters = offsets_of(~is_continuation(pieces.buffer))
        counts = characters[pieces.starts + pieces.lengths] - characters[pieces.starts]
        self._rows = trie.by_number(counts - 1, np.zeros(256), 0).astype(np.intp)

    def best(self, words: Bytes, totals: np.ndarray) -> tuple[Ragged, np.ndarray]:
        """The best ids of each word after text that scored `totals`, and their margins.

        A margin is the least by which any choice on the best path beat its runner-up. No total may
        reach `RESTART` within a word.
        """
        margins = np.empty(len(words), np.float32)

        def encode(part: slice) -> Ragged:
            lattice = _Lattice(self._trie, self._rows, words[part])
            gaps = np.empty(lattice.size, np.uint32)
            # Among equal scores the longest piece wins, as it does in the library.
            codes = _LENGTH_BITS - np.arange(lattice.depth, dtype=np.uint32)[:, None]

            def choose(candidates: np.ndarray, cells: slice) -> tuple[np.ndarray, np.ndarray]:
                best = np.maximum.reduce(candidates)
                # Floats that are not negative sort as their bits do. With the length in the low
                # bits, one minimum finds the winner and its length. Subtracting the winner and 1
                # then wraps it round to the top, so that a second minimum finds the runner-up.
                losses = np.subtract(best, candidates, out=candidates).view(np.uint32)
                losses &= ~_LENGTH_BITS
                losses |= codes[: len(losses)]
                winners = np.minimum.reduce(losses)
                losses -= winners + np.uint32(1)
                np.minimum.reduce(losses, out=gaps[cells])
                return best, _LENGTH_BITS - winners

            lattice.forward(self._scores, totals[part], choose)
            ids, least = lattice.backward(gaps)
            margins[part] = least.view(np.float32)
            return ids

        return in_parts(words, encode), margins

    def best_in_float64(self, words: Bytes) -> Ragged:
        """The best ids of each word with Hugging Face's arithmetic, which starts from zero."""

        def choose(candidates: np.ndarray, cells: slice) -> tuple[np.ndarray, np.ndarray]:
            # Among equal scores the longest piece wins, which is the last.
            return np.maximum.reduce(candidates), len(candidates) - 1 - candidates[::-1].argmax(0)

        def encode(part: slice) -> Ragged:
            lattice = _Lattice(self._trie, self._rows, words[part])
            lattice.forward(self._given_scores, np.zeros(len(words[part])), choose)
            return lattice.backward()[0]

        return in_parts(words, encode)

    def best_of_one(self, word: bytes, total: np.float32) -> tuple[list[int], np.float32]:
        """The best ids of one word after text that scored `total`, and the total after it."""
        characters = [place for place, byte in enumerate(word) if not is_continuation(byte)]
        totals, last_pieces = {0: total}, {}
        for start, following in pairwise([*characters, len(word)]):
            total = totals.pop(start)
            if abs(total) > RESTART:
                total, totals = np.float32(0), {end: own - total for end, own in totals.items()}
            matches = dict(self._trie.prefixes(word, start))
            matches.setdefault(following, 1 + word[start])
            for end, match in matches.items():
                candidate = total + self._scores[match]
                if end not in totals or candidate > totals[end]:
                    totals[end], last_pieces[end] = candidate, (start, match)
        path, end = [], len(word)
        while end:
            start, match = last_pieces[end]
            path += [match] if match > 256 else [1 + byte for byte in word[start:end][::-1]]
            end = start
        return [id for id in self._trie.ids[path[::-1]].tolist() if id != NO_ID], totals[len(word)]

    def cut_at_seams(self, words: Bytes, longest: int) -> tuple[Bytes, np.ndarray]:
        """Cuts words of over `longest` bytes where every path breaks. Gives parts and borders."""
        words, long = spaced(words, filler=0xFF), np.flatnonzero(words.lengths > longest)
        own = spaced(words[long], filler=0xFF, slack=1)
        seams = self._trie.seams(own)
        return cut_rows(words, seams + (words.starts[long] - own.starts)[rows_holding(own, seams)])

    def sample(self, words: Bytes, keys: np.ndarray, alpha: float) -> Ragged:
        """Draws ids for each word, with odds in proportion to exp(alpha * score)."""
        scores = np.where(self._scores > _IMPOSSIBLE / 2, self._scores * float(alpha), _IMPOSSIBLE)
        scores = scores.astype(np.float64)

        def encode(part: slice) -> Ragged:
            own = words[part]
            if own.lengths.max(initial=0) * _BYTES_A_COLUMN < own.lengths.sum():
                return self._draw(own, keys[part], np.zeros(len(own), np.int64), scores)
            # The text between seams can be drawn side by side.
            parts, borders = self.cut_at_seams(own, longest=0)
            counts = np.diff(borders)
            shifts = parts.starts - np.repeat(parts.starts[borders[:-1]], counts)
            return join_rows(
                self._draw(parts, np.repeat(keys[part], counts), shifts, scores), borders
            )

        return in_parts(words, encode)

    def _draw(
        self, words: Bytes, keys: np.ndarray, shifts: np.ndarray, scores: np.ndarray
    ) -> Ragged:
        """A choice is drawn from its word's key and the place of its last byte, plus a shift."""
        lattice = _Lattice(self._trie, self._rows, words)
        owners = lattice.order.take(lattice.words)
        draws = uniform(keys.take(owners), lattice.last_bytes + shifts.take(owners))

        def choose(candidates: np.ndarray, cells: slice) -> tuple[np.ndarray, np.ndarray]:
            best = np.maximum.reduce(candidates)
            odds = np.exp(np.maximum(candidates - best, -80).astype(np.float32))
            odds *= candidates > _IMPOSSIBLE / 2
            for level in range(1, len(odds)):
                odds[level] += odds[level - 1]
            choices = np.add.reduce(odds[:-1] <= draws[cells] * odds[-1], dtype=np.uint16)
            return best + np.log(np.maximum(odds[-1], 1)), choices

        lattice.forward(scores, np.zeros(len(words)), choose)
        return lattice.backward()[0]


class _Lattice:
    """The pieces that end at each character of some words.

    Its cells are the first characters of all words, then the second characters, and so on. The
    longest word comes first, so the words that reach any column are the first so many.
    """

    def __init__(self, trie: PieceTrie, rows: np.ndarray, words: Bytes) -> None:
        self._trie, self._words = trie, spaced(words, filler=0xFF, slack=1)
        data = self._words.buffer
        characters = np.flatnonzero(~is_continuation(data[:-1]))
        fillers = np.flatnonzero(data.take(characters) == 0xFF)
        lengths = np.diff(fillers) - 1
        self.order = longest_first(lengths)
        self._lengths = lengths.take(self.order)
        heights = len(words) - np.cumsum(np.bincount(lengths))[:-1]
        self._borders = offsets_of(heights)
        self.size = int(self._borders[-1])
        self.words = span_indices(0, heights)
        own = fillers.take(self.order).take(self.words)
        own += np.repeat(np.arange(len(heights)), heights)
        self._starts, self._ends = characters[1:].take(own), characters[2:].take(own)

        # A piece that is not valid UTF-8 may end within a character. It goes to a spare cell.
        cell_before = np.full(len(data), self.size)
        cell_before[self._ends] = np.arange(self.size)
        found = []
        for length, (starts, numbers) in enumerate(trie.walk(data, characters), 2):
            whole = (numbers != 0).nonzero()[0]
            cells, numbers = cell_before[length:].take(starts.take(whole)), numbers.take(whole)
            found.append((rows.take(numbers), cells, numbers))
        self.depth = 1 + max((int(levels.max(initial=0)) for levels, *_ in found), default=0)
        self._matches = np.zeros((self.depth, self.size + 1), np.int32)
        self._matches[0, :-1] = trie.singles(data.take(self._starts))
        for levels, cells, numbers in found:
            self._matches.reshape(-1)[levels * (self.size + 1) + cells] = numbers
        self._choices = np.empty(self.size, np.intp)

    @property
    def last_bytes(self) -> np.ndarray:
        """For each cell, where in its word the last byte of its character lies."""
        return self._ends - 1 - self._words.starts.take(self.order).take(self.words)

    def forward(
        self,
        scores: np.ndarray,
        totals: np.ndarray,
        choose: Callable[[np.ndarray, slice], tuple[np.ndarray, np.ndarray]],
    ) -> None:
        """Has `choose` pick the last piece for each cell, from a row of totals for each length."""
        # The totals of the last columns, latest first, in a window that slides up this array.
        recent = np.empty((2 * self.depth + 8, len(totals)), scores.dtype)
        top = len(recent) - 1
        recent[top] = totals.take(self.order)
        borders = self._borders.tolist()
        for column, cells in enumerate(map(slice, borders, borders[1:])):
            height, depth = cells.stop - cells.start, min(column + 1, self.depth)
            candidates = scores.take(self._matches[:depth, cells], mode="wrap")
            candidates += recent[top : top + depth, :height]
            if top == 0:
                top = len(recent) - depth
                recent[top:, :height] = recent[:depth, :height]
            top -= 1
            recent[top, :height], self._choices[cells] = choose(candidates, cells)

    def backward(self, values: np.ndarray | None = None) -> tuple[Ragged, np.ndarray]:
        """Follows the choices. Also gives the least of the cells' `values` along each path."""
        words = np.flatnonzero(self._lengths)
        columns = self._lengths.take(words) - 1
        steps = [words[:0]]
        while len(words):
            steps.append(self._borders.take(columns) + words)
            columns -= self._choices.take(steps[-1]) + 1
            going = (columns >= 0).nonzero()[0]
            words, columns = words.take(going), columns.take(going)
        cells = np.concatenate(steps)
        data = self._words.buffer
        chosen = np.zeros(len(data), np.int32)
        numbers = self._matches.take(self._choices.take(cells) * (self.size + 1) + cells)
        chosen[self._starts.take(cells)] = numbers
        unknown = cells[numbers <= 256]  # Each byte of these characters is a match of its own.
        spelled = span_indices(self._starts[unknown], self._ends[unknown] - self._starts[unknown])
        chosen[spelled] = self._trie.singles(data.take(spelled))
        least = np.full(len(self.order), _NO_RUNNER_UP)
        if values is not None:
            np.minimum.at(least, self.order.take(self.words.take(cells)), values.take(cells))
        return self._trie.collect(chosen, self._words), least
