"""Finding every piece of a vocabulary at every position of a text."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.spans import offsets_of
from pipeline.tokenizers.rows import longest_first, slices_of_size

#: In a table of ids for bytes: this byte gives no id.
NO_ID = -1
# Node 0 means no node. Every leaf has 0 as its base, so slots 0 to 255 are kept empty.
_ROOT = 256
# A table of matches takes four bytes for each byte of text and each length of piece.
_PART_BYTES = 1 << 18


class PieceTrie:
    """A byte trie in flat arrays: the child of node n for byte b, if any, is `bases[n] + b`.

    A match is a number. 0 means no match, 1 + b means a byte b that no piece covers, and the
    numbers from 257 on are the pieces, shortest first.
    """

    def __init__(self, pieces: Bytes, ids: np.ndarray, byte_ids: np.ndarray) -> None:
        self._order = longest_first(pieces.lengths)[::-1]
        pieces = pieces[self._order]
        self.lengths = np.concatenate([[0], np.ones(256, np.int64), pieces.lengths])
        self.ids = self.by_number(ids, byte_ids, NO_ID).astype(np.int32)
        self._build(pieces)

    def by_number(self, of_pieces: np.ndarray, of_bytes: np.ndarray, of_none: float) -> np.ndarray:
        """A table that maps each match to the value given for its piece, its byte, or no match."""
        return np.concatenate([[of_none], of_bytes, of_pieces[self._order]])

    def _build(self, pieces: Bytes) -> None:
        # Level by level, each node gets the slots from its lowest child byte to its highest.
        positions = pieces.starts
        nodes = np.zeros(len(pieces), np.intp)  # Nodes are numbered within their level.
        slots = np.array([_ROOT])
        size, done = _ROOT + 1, 0
        levels: list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]] = []
        ends = [slots[:0]]
        while done < len(pieces):
            depth = len(levels)
            labels = pieces.buffer[depth:].take(positions).astype(np.intp)
            lowest, highest = np.full(len(slots), 255), np.full(len(slots), 0)
            np.minimum.at(lowest, nodes, labels)
            np.maximum.at(highest, nodes, labels)
            borders = offsets_of(np.maximum(highest - lowest + 1, 0))
            bases = borders[:-1] - lowest
            places = bases.take(nodes) + labels
            parents = np.full(borders[-1], -1, np.int32)
            parents[places] = nodes
            used = np.flatnonzero(parents >= 0)
            levels.append((slots, bases + size, used + size, slots.take(parents.take(used))))
            ended = int(np.searchsorted(pieces.lengths, depth + 1, "right")) - done
            ends.append(places[:ended] + size)
            parents[used] = np.arange(len(used))  # From here on it numbers the children.
            nodes, positions = parents.take(places[ended:]).astype(np.intp), positions[ended:]
            slots, size, done = used + size, size + borders[-1], done + ended
        self._bases, self._parents, self._numbers = np.zeros((3, size + 256), np.int32)
        for slots, bases, children, parents in levels:
            self._bases[slots], self._parents[children] = bases, parents
        self._numbers[np.concatenate(ends)] = np.arange(257, 257 + len(pieces))

        # Most walks are short, so tables take their first two steps. Entry 256 * b + a is for ab.
        firsts = self._children(np.full(256, _ROOT), np.arange(256))
        singles = self._numbers.take(firsts)
        self._singles = np.where(singles, singles, np.arange(1, 257, dtype=np.int32))
        self._pairs = self._children(firsts, np.arange(256)[:, None]).reshape(-1)

    def _children(self, nodes: np.ndarray, labels: np.ndarray) -> np.ndarray:
        slots = self._bases[nodes] + labels
        return np.where((self._parents[slots] == nodes) & (nodes != 0), slots, 0)

    def singles(self, data: np.ndarray) -> np.ndarray:
        """The match of each byte by itself, which is never 0."""
        return self._singles.take(data, mode="wrap")

    def walk(self, data: np.ndarray, starts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each length from 2, the `starts` at which some piece begins with so many bytes of
        the text, and the matches there. `data` must end with two bytes that no piece has.
        """
        pairs = np.ndarray(len(data) - 1, "<u2", data, strides=(1,))
        slots = self._pairs.take(pairs.take(starts), mode="wrap")
        is_alive, depth = slots != 0, 2
        while len(alive := is_alive.nonzero()[0]):
            nodes, starts = slots.take(alive, mode="wrap"), starts.take(alive, mode="wrap")
            yield starts, self._numbers.take(nodes, mode="wrap")
            labels = data[depth:].take(starts, mode="wrap")
            slots = (self._bases.take(nodes, mode="wrap") + labels).astype(np.intp)
            is_alive, depth = self._parents.take(slots, mode="wrap") == nodes, depth + 1

    def prefixes(self, text: bytes, start: int) -> Iterator[tuple[int, int]]:
        """Where each piece that begins at `start` ends, and its match."""
        bases, parents, numbers = self._bases.data, self._parents.data, self._numbers.data
        node = _ROOT
        for end in range(start, len(text)):
            slot = bases[node] + text[end]
            if parents[slot] != node:
                return
            node = slot
            if numbers[node]:
                yield end + 1, numbers[node]

    def matches(self, data: np.ndarray) -> np.ndarray:
        """Entry [n - 1, i] is the match of n bytes at i. The last row is all 0."""
        levels = list(self.walk(data, np.flatnonzero(~is_continuation(data[:-1]))))
        table = np.zeros((len(levels) + 2, len(data)), np.int32)
        table[0] = self.singles(data)
        for row, (starts, numbers) in zip(table[1:], levels, strict=False):
            row[starts] = numbers
        return table

    def seams(self, words: Bytes) -> np.ndarray:
        """The places within words that no match crosses. `words` come from `spaced` with 0xFF."""
        data = words.buffer
        starts = np.flatnonzero(~is_continuation(data[:-1]))
        reach = np.zeros(len(data), np.int32)
        for length, (places, numbers) in enumerate(self.walk(data, starts), 2):
            places = places[numbers != 0]
            reach[places] = places + length
        seams = starts[1:][np.maximum.accumulate(reach.take(starts[:-1])) <= starts[1:]]
        return seams[data.take(seams) != 0xFF]

    def collect(self, chosen: np.ndarray, words: Bytes) -> Ragged:
        """The ids of words that lie in order, given a match or 0 for each byte of their buffer."""
        places = np.flatnonzero(chosen != 0)
        ids = self.ids.take(chosen.take(places))
        if not (has_id := ids != NO_ID).all():
            places, ids = places[has_id], ids[has_id]
        return Ragged(ids, np.append(np.searchsorted(places, words.starts), len(places)))


def in_parts(words: Bytes, encode: Callable[[slice], Ragged]) -> Ragged:
    """Encodes a few words at a time, which keeps the tables of matches small."""
    return Ragged.concatenate([encode(part) for part in slices_of_size(words.lengths, _PART_BYTES)])


def is_continuation(data: Any) -> Any:
    """Whether each byte of UTF-8 lies within a character, not at its start."""
    return data & 0xC0 == 0x80


def one_id_a_character(id: int) -> np.ndarray:
    """The ids for bytes that give `id` once for each character."""
    return np.where(is_continuation(np.arange(256)), NO_ID, id)
