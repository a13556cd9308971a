"""Building pieces by merging neighbours, the best-ranked pair first, as WPM and BPE do."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.hashing import uniform
from pipeline.columns.spans import span_indices
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.rows import ids_from_lists, longest_first, spaced
from pipeline.tokenizers.search.trie import NO_ID, PieceTrie, in_parts, is_continuation

# Merging in step scans a word once for each merge, so long words take the heap. Where there are
# many, they share the cost of the rounds, and only still longer ones do.
_LONG_WORD, _MANY_WORDS, _HUGE_WORD = 130, 100, 2048
_NO_PAIR = 1 << 62
_POSITION_BITS = 32


def merge_parts(
    parts: list[str],
    ranks: Mapping[str, int],
    limit: float = np.inf,
    skips: Iterable[bool] = repeat(False),
) -> list[str]:
    """Merges the parts of one word, at most `limit` times. `skips` passes over a pair or not."""
    count = len(parts)
    parts = [*parts, ""]
    following, preceding = list(range(1, count + 1)), list(range(-1, count))
    pairs = enumerate(map(str.__add__, parts, parts[1:count]))
    heap = [(ranks[pair], left, len(pair)) for left, pair in pairs if pair in ranks]
    heapq.heapify(heap)
    skips = iter(skips)
    while heap and limit > 0:
        _, left, length = heapq.heappop(heap)
        right = following[left]
        merged = parts[left] + parts[right]
        if len(merged) != length or not (parts[left] and parts[right]) or next(skips):
            continue
        limit -= 1
        parts[left], parts[right] = merged, ""
        after = following[left] = following[right]
        before, preceding[after] = preceding[left], left
        if before >= 0 and (pair := parts[before] + merged) in ranks:
            heapq.heappush(heap, (ranks[pair], before, len(pair)))
        if after < count and (pair := merged + parts[after]) in ranks:
            heapq.heappush(heap, (ranks[pair], left, len(pair)))
    return [part for part in parts if part]


def _draws(keys: np.ndarray, turns: Any, lengths: np.ndarray) -> np.ndarray:
    """Dropout's draw for a word's turn. Saved positions rely on long words mixing the other way."""
    is_long = lengths > _LONG_WORD
    return uniform(np.where(is_long, turns, keys), np.where(is_long, keys, turns))


class Merger:
    """Merges many words at once. A character that is no piece gives the `byte_ids` of its bytes."""

    def __init__(
        self, pieces: Bytes, ids: np.ndarray, ranks: np.ndarray, byte_ids: np.ndarray
    ) -> None:
        self._vocabulary, self._byte_ids = (pieces, ids, ranks), byte_ids.tolist()
        self._trie = PieceTrie(pieces, ids, byte_ids)
        priorities = ranks.astype(np.int64) << _POSITION_BITS
        self._priorities = self._trie.by_number(priorities, np.full(256, _NO_PAIR), _NO_PAIR)

    def merge(
        self,
        words: Bytes,
        limits: np.ndarray | None = None,
        dropout: tuple[float, np.ndarray] | None = None,
    ) -> Ragged:
        """Each word's ids, after at most `limits` merges.

        `dropout` is the chance of passing over a pair, and a key for each word.
        """
        order = longest_first(words.lengths)
        longs, huge = (np.count_nonzero(words.lengths > size) for size in (_LONG_WORD, _HUGE_WORD))
        long, short = np.split(order, [huge if longs - huge >= _MANY_WORDS else longs])

        def merge_short(part: slice) -> Ragged:
            own = short[part]
            own_dropout = dropout and (dropout[0], dropout[1][own])
            return self._in_step(words[own], None if limits is None else limits[own], own_dropout)

        merged = []
        for word in long:
            text = words[word].decode()
            limit = np.inf if limits is None else limits[word]
            skips: Iterable[bool] = repeat(False)
            if dropout:
                turns = np.arange(3 * len(text), dtype=np.uint64)
                skips = _draws(dropout[1][[word]], turns, words.lengths[[word]]) < dropout[0]
            merged.append(self._ids_of(merge_parts(list(text), self._lookups[0], limit, skips)))
        ids = Ragged.concatenate([ids_from_lists(merged), in_parts(words[short], merge_short)])
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return ids[places]

    def _in_step(
        self, words: Bytes, limits: np.ndarray | None, dropout: tuple[float, np.ndarray] | None
    ) -> Ragged:
        """Each round makes one merge in every word. The longest words must come first."""
        # The filler is a part that merges with nothing. Parts are known by their first byte.
        words = spaced(words, filler=0xFF, slack=1)
        data = words.buffer
        matches = self._trie.matches(data)
        firsts = np.flatnonzero(~is_continuation(data))
        sizes, preceding = np.zeros(len(data), np.intp), np.zeros(len(data), np.intp)
        sizes[firsts[:-1]], preceding[firsts[1:]] = np.diff(firsts), firsts[:-1]

        def match(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
            # The last row of matches is empty, and so serves for all greater lengths.
            return matches.take((lengths - 1) * len(data) + starts, mode="clip")

        def pair_at(starts: np.ndarray) -> np.ndarray:
            lengths = sizes.take(starts)
            lengths += sizes.take(starts + lengths)
            return self._priorities.take(match(starts, lengths)) | starts

        pairs = np.full(len(data), _NO_PAIR)
        pairs[firsts[:-2]] = pair_at(firsts[:-2])
        live, turn = len(words), 0
        while live:
            end = words.starts[live - 1] + words.lengths[live - 1] + 1
            best = np.minimum.reduceat(pairs[:end], words.starts[:live])
            goes_on = best < _NO_PAIR
            if limits is not None:
                goes_on &= limits[:live] > turn
            merging = np.flatnonzero(goes_on)
            left = best.take(merging) & ((1 << _POSITION_BITS) - 1)
            if dropout:
                keys = dropout[1].take(merging)
                is_skipped = _draws(keys, np.uint64(turn), words.lengths.take(merging)) < dropout[0]
                pairs[left[is_skipped]] = _NO_PAIR
                left = left[~is_skipped]
            right = left + sizes.take(left)
            after = right + sizes.take(right)
            sizes[left], sizes[right], pairs[right] = after - left, 0, _NO_PAIR
            preceding[after] = left
            changed = np.concatenate([preceding.take(left), left])
            pairs[changed] = pair_at(changed)
            live, turn = merging[-1] + 1 if len(merging) else 0, turn + 1

        starts = np.flatnonzero((sizes != 0) & (data != 0xFF))
        chosen = np.zeros(len(data), np.int32)
        chosen[starts] = numbers = match(starts, sizes.take(starts))
        unknown = starts[numbers == 0]
        unknown_bytes = span_indices(unknown, sizes.take(unknown))
        chosen[unknown_bytes] = matches[0].take(unknown_bytes)
        return self._trie.collect(chosen, words)

    @lazy
    def _lookups(self) -> list[dict[str, int]]:
        """The rank and the id of each piece."""
        pieces, ids, ranks = self._vocabulary
        texts = [piece.decode(errors="surrogateescape") for piece in pieces]  # Not all are UTF-8.
        return [dict(zip(texts, values.tolist(), strict=True)) for values in (ranks, ids)]

    def _ids_of(self, parts: list[str]) -> list[int]:
        known, ids = self._lookups[1], []
        for part in parts:
            ids += [known[part]] if part in known else [self._byte_ids[b] for b in part.encode()]
        return [id for id in ids if id != NO_ID]
