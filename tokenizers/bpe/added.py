"""Hugging Face's added tokens, which are taken out of a text before the rest is encoded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.tokenizers.parts import PART_BYTES
from pipeline.tokenizers.rows import Room, is_any_of, rows_holding, spaced
from pipeline.tokenizers.search.trie import NO_ID, PieceTrie

# Unicode's White_Space, which is what the library strips. Python's own idea of it is wider.
WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


class Segments(NamedTuple):
    """Row i was split into `texts[borders[i] : borders[i + 1]]`, with a token between each two."""

    texts: Text
    borders: np.ndarray
    token_ids: np.ndarray

    def join(self, ids: Ragged, room: Room) -> Ragged:
        """Each row's ids, from those of the segments, which have one free slot at their end."""
        values, offsets = ids.values, ids.offsets
        values[np.delete(offsets[1:], self.borders[1:] - 1) - 1] = self.token_ids
        starts = offsets[self.borders]
        spare = min(room.after, 1)  # The slot after a row's last segment can serve for EOS.
        rows = Ragged.from_spans(values, starts[:-1], np.diff(starts) - 1 + spare)
        return Room(room.before, room.after - spare).around(rows)


class AddedTokens:
    """Finds tokens from left to right, and takes the longest where several start together.

    `tokens` are entries of "added_tokens" in tokenizer.json, none of which is `single_word`. With
    `splits_specials`, the special ones stay in the text, though they still hide the others.
    """

    def __init__(self, tokens: Sequence[Mapping[str, Any]], splits_specials: bool) -> None:
        contents = Bytes.from_rows(token["content"] for token in tokens)
        self._first_bytes = bytes(set(contents.buffer.take(contents.starts).tolist()))
        self._may_begin = np.zeros((256, 256), bool)  # By the first two bytes.
        for content in contents:
            self._may_begin[tuple(content[:2])] = True
        self._trie = PieceTrie(contents, np.arange(len(tokens)), np.full(256, NO_ID))
        self._ids, self._strips_left, self._strips_right, is_special = (
            np.array([token[key] for token in tokens], int)
            for key in ("id", "lstrip", "rstrip", "special")
        )
        self._is_taken = (is_special == 0) | (not splits_specials)

    def encode(
        self, texts: Text, room: Room, encode_rest: Callable[[Text, Room], Ragged]
    ) -> Ragged:
        """The ids of the texts, where `encode_rest` gives those of the text between the tokens."""
        if (segments := self.split(texts)) is None:
            return encode_rest(texts, room)
        return segments.join(encode_rest(segments.texts, Room(after=1)), room)

    def split(self, texts: Text) -> Segments | None:
        """The text around the tokens, or None if there are no tokens in it."""
        if not self._is_taken.any():
            return None
        rows = spaced(texts, filler=0xFF, slack=1)
        places, ends, tokens = self._find(rows.buffer)
        if not len(places):
            return None
        owners = rows_holding(rows, places)
        starts = np.insert(rows.starts, owners + 1, ends)
        lengths = np.insert(rows.starts + rows.lengths, owners, places) - starts
        segments = Text.from_spans(rows.buffer, starts, lengths)
        before = owners + np.arange(len(places))  # The segment before each token.
        for index in before[self._strips_left[tokens] != 0].tolist():
            lengths[index] = len(segments[index].rstrip(WHITESPACE).encode())
        for index in (before[self._strips_right[tokens] != 0] + 1).tolist():
            kept = len(segments[index].lstrip(WHITESPACE).encode())
            starts[index], lengths[index] = starts[index] + lengths[index] - kept, kept
        numbers = np.arange(len(rows) + 1)
        return Segments(segments, numbers + np.searchsorted(owners, numbers), self._ids[tokens])

    def _find(self, data: np.ndarray) -> np.ndarray:
        """The starts, the ends and the indices of the tokens, as three rows."""
        found, start = [np.zeros((3, 0), np.intp)], 0
        while start < len(data):
            stretch = data[start : start + PART_BYTES]
            places = np.flatnonzero(is_any_of(stretch, self._first_bytes))
            seconds = data[start + 1 :].take(places)
            places = places[self._may_begin[stretch.take(places), seconds]]
            if not len(places):  # As in most text.
                start += PART_BYTES
                continue
            places, ends, tokens = self._longest_at(data[start:], places)
            chosen = _from_left_to_right(places, ends)
            found.append(np.stack([places[chosen] + start, ends[chosen] + start, tokens[chosen]]))
            start += max(PART_BYTES, int(ends[chosen].max(initial=0)))
        matches = np.concatenate(found, axis=1)
        return matches[:, self._is_taken[matches[2]]]

    def _longest_at(self, data: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, ...]:
        """Those of the places at which a token starts, and the end and index of the longest."""
        trie = self._trie
        longest = np.empty(min(len(data), PART_BYTES), np.int32)
        longest[places] = trie.singles(data.take(places))
        for starts, numbers in trie.walk(data, places):
            longest[starts] = np.maximum(longest.take(starts), numbers)
        places = places[trie.ids.take(longest.take(places)) != NO_ID]
        numbers = longest.take(places)
        return places, places + trie.lengths.take(numbers), trie.ids.take(numbers)


def _from_left_to_right(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The matches that a scan takes when it goes on from the end of each match that it takes."""
    # The scan is sure to take a match that no earlier one overlaps. The others follow from those.
    is_chosen = np.ones(len(starts) + 1, bool)
    is_chosen[1:-1] = starts[1:] >= np.maximum.accumulate(ends[:-1])
    latest = np.flatnonzero(is_chosen[:-1])
    while len(latest):
        latest = starts.searchsorted(ends.take(latest))
        latest = latest[~is_chosen.take(latest)]
        is_chosen[latest] = True
    return np.flatnonzero(is_chosen[:-1])
