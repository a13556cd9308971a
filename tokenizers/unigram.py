"""The unigram model's search for the best, or a random, way to cut words into pieces."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.hashing import uniform
from pipeline.columns.spans import offsets_of
from pipeline.tokenizers.rows import longest_first, spaced
from pipeline.tokenizers.trie import PieceTrie, in_parts

# The low bits of a float32 that can carry the length of a piece, which is under 8,000 bytes.
_LENGTH_BITS = np.uint32(0x1FFF)
# Stands for no piece. Unlike infinity, it can be subtracted from itself.
_IMPOSSIBLE = -1e30
_NO_RUNNER_UP = np.float32(1e9).view(np.uint32)


class Unigram:
    """Searches all words in step, a byte at a time, with the library's float32 arithmetic."""

    def __init__(
        self,
        pieces: Bytes,
        ids: np.ndarray,
        scores: np.ndarray,
        byte_ids: np.ndarray,
        byte_scores: np.ndarray,
    ) -> None:
        self._trie = trie = PieceTrie(pieces, ids, byte_ids, backward=True)
        self._scores = trie.by_number(scores, byte_scores, _IMPOSSIBLE).astype(np.float32)
        lead = pieces.buffer.take(pieces.starts)
        is_character = pieces.lengths == np.searchsorted([0, 0xC0, 0xE0, 0xF0], lead, "right")
        self._is_character = trie.by_number(is_character, np.zeros(256), 0).astype(bool)

    def best(self, words: Bytes, totals: np.ndarray) -> tuple[Ragged, np.ndarray]:
        """The best ids of each word after text that scored `totals`, and their margins.

        A margin is the least by which any choice on the best path beat its runner-up.
        """
        margins = np.empty(len(words), np.float32)

        def encode(part: slice) -> Ragged:
            lattice = _Lattice(self._trie, words[part])
            gaps = np.empty(lattice.size, np.uint32)
            # Among equal scores the longest piece wins, as it does in the library.
            codes = _LENGTH_BITS - np.arange(lattice.depth, dtype=np.uint32)[:, None]

            def choose(candidates: np.ndarray, cells: slice) -> tuple[np.ndarray, np.ndarray]:
                best = np.maximum.reduce(candidates)
                # Floats that are not negative sort as integers do, so one minimum finds the
                # winner with its length, and one more, once the winner has wrapped, the next.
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

    def sample(self, words: Bytes, keys: np.ndarray, alpha: float) -> Ragged:
        """Draws ids for each word, with odds in proportion to exp(alpha * score)."""
        scores = np.where(self._scores > _IMPOSSIBLE / 2, self._scores * float(alpha), _IMPOSSIBLE)

        def encode(part: slice) -> Ragged:
            lattice = _Lattice(self._trie, words[part])
            # A known character of several bytes must not be drawn as an unknown one.
            lattice.matches[0, self._is_character.take(lattice.matches[1:4]).any(axis=0)] = 0
            draws = uniform(keys[part].take(lattice.order).take(lattice.words), lattice.columns)

            def choose(candidates: np.ndarray, cells: slice) -> tuple[np.ndarray, np.ndarray]:
                best = np.maximum.reduce(candidates)
                odds = np.exp(np.maximum(candidates - best, -80).astype(np.float32))
                odds *= candidates > _IMPOSSIBLE / 2
                for level in range(1, len(odds)):
                    odds[level] += odds[level - 1]
                choices = np.add.reduce(odds[:-1] <= draws[cells] * odds[-1], dtype=np.uint16)
                return best + np.log(np.maximum(odds[-1], 1)), choices

            lattice.forward(scores.astype(np.float64), np.zeros(len(lattice.order)), choose)
            return lattice.backward()[0]

        return in_parts(words, encode)


class _Lattice:
    """The pieces that end at each byte of some words.

    Its cells are the first bytes of all words, then the second bytes, and so on. The longest
    word comes first, so the words that reach any column are the first so many.
    """

    def __init__(self, trie: PieceTrie, words: Bytes) -> None:
        self._trie, self._words = trie, spaced(words, filler=0xFF)
        self.order = longest_first(words.lengths)
        self._starts, self._lengths = self._words.starts[self.order], words.lengths[self.order]
        heights = len(words) - np.cumsum(np.bincount(words.lengths))[:-1]
        self._borders = offsets_of(heights)
        self.size = int(self._borders[-1])
        self.columns = np.repeat(np.arange(len(heights)), heights)
        self.words = np.arange(self.size) - self._borders.take(self.columns)
        self.matches = trie.matches(
            self._words.buffer, self._starts.take(self.words) + self.columns
        )
        self.depth = len(self.matches)
        self._choices = np.empty(self.size, np.intp)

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
            candidates = scores.take(self.matches[:depth, cells], mode="wrap")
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
            going = columns >= 0
            words, columns = words[going], columns[going]
        cells = np.concatenate(steps)
        owners = self.words.take(cells)
        chosen = np.zeros(len(self._words.buffer), np.int32)
        places = self._starts.take(owners) + self.columns.take(cells)
        chosen[places] = self.matches.take(self._choices.take(cells) * self.size + cells)
        least = np.full(len(self.order), _NO_RUNNER_UP)
        if values is not None:
            np.minimum.at(least, self.order.take(owners), values.take(cells))
        return self._trie.collect(chosen, self._words), least
