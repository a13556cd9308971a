"""Finding every piece of a vocabulary at every position of a text."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.spans import offsets_of
from pipeline.tokenizers.rows import drop_values, longest_first, slices_of_size

#: In a table of ids for bytes: this byte gives no id.
NO_ID = -1
# Node 0 is where failed walks end. No walk from there finds a child, so slots 0 to 255 are unused.
_ROOT = 256
# A table of matches takes four bytes for each byte of text and each length of piece.
_PART_BYTES = 1 << 18


class PieceTrie:
    """A byte trie in flat arrays: the child of node n for byte b, if any, is `bases[n] + b`.

    Matches are numbers: 0 for none, 1 + b for a byte b that no piece covers, and from 257 on the
    pieces, shortest first. With `backward`, pieces are matched from their last byte.
    """

    def __init__(
        self, pieces: Bytes, ids: np.ndarray, byte_ids: np.ndarray, *, backward: bool = False
    ) -> None:
        self._step = -1 if backward else 1
        self._order = longest_first(pieces.lengths)[::-1]
        pieces = pieces[self._order]
        self.lengths = np.concatenate([[0], np.ones(256, np.int64), pieces.lengths])
        self.ids = self.by_number(ids, byte_ids, NO_ID).astype(np.int32)
        self._build(pieces)

    def by_number(self, of_pieces: np.ndarray, of_bytes: np.ndarray, of_none: float) -> np.ndarray:
        """A table from a match to one of these values."""
        return np.concatenate([[of_none], of_bytes, of_pieces[self._order]])

    def _build(self, pieces: Bytes) -> None:
        # Level by level, each node gets the slots from its lowest child byte to its highest.
        positions = pieces.starts + (pieces.lengths - 1) * (self._step < 0)
        nodes = np.zeros(len(pieces), np.intp)  # Counted within the level.
        slots = np.array([_ROOT])
        size, done = _ROOT + 1, 0
        levels: list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]] = []
        while done < len(pieces):
            depth = len(levels)
            labels = pieces.buffer.take(positions + depth * self._step).astype(np.intp)
            lowest, highest = np.full(len(slots), 255), np.full(len(slots), 0)
            np.minimum.at(lowest, nodes, labels)
            np.maximum.at(highest, nodes, labels)
            borders = offsets_of(np.maximum(highest - lowest + 1, 0))
            bases = borders[:-1] - lowest
            places = bases.take(nodes) + labels
            is_used = np.zeros(borders[-1], bool)
            is_used[places] = True
            ended = int(np.searchsorted(pieces.lengths, depth + 1, "right")) - done
            levels.append((slots, bases + size, places + size, slots.take(nodes), ended))
            slots = np.flatnonzero(is_used) + size
            nodes = np.cumsum(is_used, dtype=np.int32).take(places[ended:]) - np.intp(1)
            positions = positions[ended:]
            size, done = size + borders[-1], done + ended
        self._bases, self._parents = (
            np.zeros(size + 256, np.int32),
            np.full(size + 256, -1, np.int32),
        )
        self._numbers = np.zeros(size + 256, np.int32)
        number = 257
        for slots, bases, children, parents, ended in levels:
            self._bases[slots], self._parents[children] = bases, parents
            self._numbers[children[:ended]] = np.arange(number, number + ended)
            number += ended
        self._first_nodes = self._children(np.full(256, _ROOT), np.arange(256))
        singles = self._numbers.take(self._first_nodes)
        self._first_numbers = np.where(singles, singles, np.arange(1, 257, dtype=np.int32))

    def _children(self, nodes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        slots = np.add(self._bases[nodes], labels, dtype=np.intp)
        slots *= self._parents[slots] == nodes
        return slots

    def walk(self, data: np.ndarray, positions: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        """For each length from 1, an index into `positions`, and the matches that start (or end)
        at those. No other position has a match that long.
        """
        labels = data[positions].astype(np.intp)
        nodes = self._first_nodes[labels]
        walkers: np.ndarray | slice = slice(None)
        yield walkers, self._first_numbers[labels]
        depth = 1
        while alive := np.count_nonzero(is_alive := nodes != 0):
            if alive < 0.6 * len(nodes):  # Until then, dead walkers cost less than removing them.
                kept = is_alive.nonzero()[0]
                walkers = kept if isinstance(walkers, slice) else walkers[kept]
                nodes, positions = nodes[kept], positions[kept]
            nodes = self._children(nodes, data.take(positions + depth * self._step, mode="clip"))
            yield walkers, self._numbers[nodes]
            depth += 1

    def matches(self, data: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Entry [n - 1, i] is the match of n bytes at `positions[i]`."""
        levels = list(self.walk(data, positions))
        table = np.zeros((len(levels), len(positions)), np.int32)
        for row, (walkers, numbers) in zip(table, levels, strict=True):
            row[walkers] = numbers
        return table

    def collect(self, chosen: np.ndarray, words: Bytes) -> Ragged:
        """The ids of words that lie in order, given a match or 0 for each byte of their buffer."""
        places = np.flatnonzero(chosen != 0)
        offsets = np.append(np.searchsorted(places, words.starts), len(places))
        ids = Ragged(self.ids.take(chosen.take(places)), offsets)
        return drop_values(ids, np.flatnonzero(ids.values == NO_ID))


def in_parts(words: Bytes, encode: Callable[[slice], Ragged]) -> Ragged:
    """Encodes a few words at a time, which keeps the tables of matches small."""
    return Ragged.concatenate([encode(part) for part in slices_of_size(words.lengths, _PART_BYTES)])


def is_continuation(data: np.ndarray) -> np.ndarray:
    """Whether each byte of UTF-8 lies within a character, not at its start."""
    return data & 0xC0 == 0x80


def one_id_a_character(id: int) -> np.ndarray:
    """The ids for bytes that give `id` once for each character."""
    return np.where(is_continuation(np.arange(256)), NO_ID, id)
