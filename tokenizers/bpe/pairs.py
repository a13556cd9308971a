"""BPE's merging, by a list of pairs of ids: the first pair of the list that occurs merges first."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.rows import ids_from_lists, longest_first, slices_of_size

#: Each round scans a whole word, so words of more symbols than this go through a heap.
LONG_WORD = 1024
# A round of calls into NumPy costs as much as this many merges in Python.
_FEW_WORDS = 24
_PART_SYMBOLS = 1 << 17
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_NO_RANK = (1 << 31) - 1
_GAP = (1 << 31) - 1  # An id that is in no pair.


class PairMerger:
    """`left[i]` and `right[i]` merge into `merged[ranks[i]]`. Lower ranks merge first, and among
    equal ranks the leftmost pair does. No pair may be listed twice.
    """

    def __init__(
        self, left: np.ndarray, right: np.ndarray, ranks: np.ndarray, merged: np.ndarray
    ) -> None:
        keys = np.append(_keys_of(left.astype(np.int64), right), np.iinfo(np.int64).max)
        order = np.argsort(keys)
        self._keys, self._ranks = keys[order], np.append(ranks, _NO_RANK).astype(np.int64)[order]
        self._merged = merged.astype(np.int64)
        # A sparse hash table finds most pairs in one step. A slot that several pairs share holds
        # -1, which sends the search to the sorted keys.
        bits = len(keys).bit_length() + 3
        self._shift = np.uint64(64 - bits)
        homes, entries = self._homes(self._keys), np.arange(len(keys))
        self._slots = np.zeros(1 << bits, np.int32)
        self._slots[homes] = entries
        self._slots[homes[self._slots[homes] != entries]] = -1

    @classmethod
    def of_names(cls, vocab: Mapping[str, int], merges: Sequence[Sequence[str]]) -> PairMerger:
        """The merger for the "vocab" and "merges" of a tokenizer.json."""
        halves = np.fromiter(map(vocab.__getitem__, chain.from_iterable(merges)), np.int64)
        merged = np.fromiter(map(vocab.__getitem__, map("".join, merges)), np.int64)
        return cls(halves[::2], halves[1::2], np.arange(len(merges)), merged)

    def merge(self, words: Ragged) -> Ragged:
        """Each word's ids, given the ids of its first symbols, such as its bytes."""
        order = longest_first(words.lengths)
        long, short = np.split(order, [np.count_nonzero(words.lengths > LONG_WORD)])
        parts = slices_of_size(words.lengths[short], _PART_SYMBOLS)
        merged = [ids_from_lists([self._by_heap(word) for word in words[long].tolist()])]
        merged += [self._in_rounds(words[short[part]]) for part in parts if len(short)]
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return Ragged.concatenate(merged)[places]

    def _in_rounds(self, words: Ragged) -> Ragged:
        """Each round makes one merge in every word. The longest words must come first."""
        # A gap lies before, between and after the words. The symbols form a linked list, in which
        # a merged symbol takes the place of its left half, and the right half becomes a gap.
        borders = offsets_of(words.lengths + 1) + 1
        ids = np.full(borders[-1], _GAP)
        ids[span_indices(borders[:-1], words.lengths)] = words.values
        places = np.arange(len(ids))
        following, preceding = places + 1, places - 1
        # The least of these numbers in a word gives both its best rank and the place of that pair.
        pairs = np.append(self._ranks_of(ids[:-1], ids[1:]), _NO_RANK) << 32 | places
        live = np.arange(len(words))
        while len(live) > _FEW_WORDS:
            best = np.minimum.reduceat(pairs[: borders[live[-1] + 1]], borders.take(live))
            goes_on = best < _NO_RANK << 32
            live, best = live[goes_on], best[goes_on]
            left = best & 0xFFFFFFFF
            right = following.take(left)
            ids[left], ids[right], pairs[right] = (
                self._merged.take(best >> 32),
                _GAP,
                _NO_RANK << 32,
            )
            following[left] = after = following.take(right)
            preceding[after] = left
            changed = np.concatenate([preceding.take(left), left])
            ranks = self._ranks_of(ids.take(changed), ids.take(following.take(changed)))
            pairs[changed] = ranks << 32 | changed
        for start, end in zip(borders[live].tolist(), borders[live + 1].tolist(), strict=True):
            word = self._by_heap([id for id in ids[start:end].tolist() if id != _GAP])
            ids[start:end] = word + [_GAP] * (end - start - len(word))
        kept = np.flatnonzero(ids != _GAP)
        return Ragged(ids.take(kept).astype(np.int32), np.searchsorted(kept, borders))

    def _by_heap(self, ids: list[int]) -> list[int]:
        """Merges one word in plain Python."""
        rank_of, merged = self._rank_by_key.get, self._merged.data
        ids = [_GAP, *ids, _GAP]
        following, preceding = list(range(1, len(ids) + 1)), list(range(-1, len(ids)))
        ranks = [rank_of(left << 32 | right) for left, right in pairwise(ids)]
        heap = [(rank, place) for place, rank in enumerate(ranks) if rank is not None]
        heapq.heapify(heap)
        while heap:
            rank, left = heapq.heappop(heap)
            if ranks[left] != rank:  # One of the two has merged with another since.
                continue
            right = following[left]
            ids[left], ids[right], ranks[right] = merged[rank], _GAP, None
            following[left] = after = following[right]
            preceding[after] = left
            for place in (preceding[left], left):
                ranks[place] = new = rank_of(ids[place] << 32 | ids[following[place]])
                if new is not None:
                    heapq.heappush(heap, (new, place))
        return [id for id in ids if id != _GAP]

    def _ranks_of(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        keys = _keys_of(left, right)
        entries = self._slots.take(self._homes(keys))
        shared = (entries < 0).nonzero()[0]
        entries[shared] = self._keys.searchsorted(keys.take(shared))
        return np.where(self._keys.take(entries) == keys, self._ranks.take(entries), _NO_RANK)

    def _homes(self, keys: np.ndarray) -> np.ndarray:
        return (keys.view(np.uint64) * _MULTIPLIER >> self._shift).view(np.int64)

    @lazy
    def _rank_by_key(self) -> dict[int, int]:
        return dict(zip(self._keys.tolist(), self._ranks.tolist(), strict=True))


def _keys_of(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left << 32 | right
