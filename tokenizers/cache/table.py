"""Natural text repeats its words, so each is encoded once and then looked up."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.hashing import scramble
from pipeline.tokenizers.cache.words import LONGEST_KEY, WORDS_AT_ONCE
from pipeline.tokenizers.lazy import WRITING

#: Gives each word's ids. It may also give each word a note, which is a number that is cached with
#: the ids. SentencePiece notes how close the word's second-best cut came.
WordEncoder = Callable[[Bytes], tuple[Ragged, np.ndarray | None]]

# Where a word's ids lie in the pool, and its note. NumPy gathers items of 16 bytes quickly.
_RECORD = np.dtype([("start", np.int64), ("length", np.int32), ("note", np.float32)])
# The widths of the keys in bytes, each with the share of the capacity that its table gets.
_TIERS = ((16, 1), (32, 1 / 2), (LONGEST_KEY, 1 / 8))
_IDS_A_WORD = 8
_MOST_PROBES = 32
# How many of a block's words are counted as used. A sample is enough to tell the frequent ones.
_COUNTED_WORDS = 1 << 14
_MULTIPLIERS = scramble(np.arange(LONGEST_KEY // 8)) | np.uint64(1)


class TooManyNewWords(Exception):
    """A `WordEncoder` raises it to give a block up. The cache stays as it was."""


class _Misses(NamedTuple):
    """Words that a table lacks. Word `places[i]` of the block is the same as `new[groups[i]]`."""

    table: _Table | None
    places: np.ndarray
    groups: np.ndarray
    new: np.ndarray
    new_keys: np.ndarray


class WordCache:
    """Maps words to ids, a block at a time and from many threads.

    It holds about `capacity` words, a power of two. When it is full, it keeps the words that were
    used most, which fill at most half of it, and drops the others.
    """

    def __init__(self, capacity: int = 1 << 20) -> None:
        self._store = _Store(capacity)

    def look_up(self, words: Bytes, encode: WordEncoder) -> tuple[Ragged, np.ndarray]:
        """The ids and the note of each word from `split_words`. `encode` gets the new words.

        An empty word has no ids and an infinite note.
        """
        store = self._store
        records, misses = store.find(words)
        pool = store.pool
        if misses:
            ids, notes = encode(words[np.concatenate([miss.new for miss in misses])])
            fresh = np.empty(len(ids), _RECORD)
            fresh["start"], fresh["length"] = ids.offsets[:-1], ids.lengths
            fresh["note"] = np.inf if notes is None else notes
            parts = np.split(fresh, np.cumsum([len(miss.new) for miss in misses[:-1]], dtype=int))
            values = ids.values
            with WRITING:
                fresh["start"] += store.used
                if not store.add(values, misses, parts):
                    pool = np.concatenate([pool[: store.used], values])
                    if self._store is store:
                        self._store = store.frequent_words()
            for miss, part in zip(misses, parts, strict=True):
                records.put(miss.places, part.take(miss.groups))
        return Ragged.from_spans(pool, records["start"], records["length"]), records["note"]


class _Store:
    """A table for each width of key, and the ids of all their words. Nothing in it ever moves."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.tables = [_Table(width, max(int(capacity * share), 4)) for width, share in _TIERS]
        self.pool = np.zeros(capacity * _IDS_A_WORD, np.int32)
        self.used = 0

    def find(self, words: Bytes) -> tuple[np.ndarray, list[_Misses]]:
        """A record for each word, which is right unless the word is among the misses."""
        first, *wider = self.tables
        records, missed, keys = first.find(words)
        misses = [_group(first, missed, keys)] if len(missed) else []
        places = np.flatnonzero(words.lengths > first.width)
        for table in wider:
            fits = words.lengths[places] <= table.width
            own, places = places[fits], places[~fits]
            if len(own):
                found, missed, keys = table.find(words[own])
                records.put(own, found)
                if len(missed):
                    misses.append(_group(table, own[missed], keys))
        if len(places):
            misses.append(_Misses(None, places, np.arange(len(places)), places, places))
        return records, misses

    def add(self, ids: np.ndarray, misses: list[_Misses], records: list[np.ndarray]) -> bool:
        """Stores all the new words, or none if they do not fit."""
        if self.used + len(ids) > len(self.pool) or any(
            miss.table and miss.table.free_entries < len(miss.new) for miss in misses
        ):
            return False
        self.pool[self.used : self.used + len(ids)] = ids
        self.used += len(ids)
        for miss, own in zip(misses, records, strict=True):
            if miss.table:
                miss.table.insert(miss.new_keys, own)
        return True

    def frequent_words(self) -> _Store:
        """A new store with the most used words. Other threads may go on reading this one."""
        kept = _Store(self._capacity)
        for old, new in zip(self.tables, kept.tables, strict=True):
            # Each table may take a quarter of the pool that is still free.
            keys, records, uses = old.most_used(
                new.free_entries // 2, (len(kept.pool) - kept.used) // 4
            )
            ids = Ragged.from_spans(self.pool, records["start"], records["length"].astype(np.int64))
            kept.pool[kept.used :][: len(ids.values)] = ids.values
            records["start"] = kept.used + ids.offsets[:-1]
            kept.used += len(ids.values)
            # Halving the counts lets the words of an earlier part of the corpus fade.
            new.insert(keys, records, uses // 2)
        return kept


class _Table:
    """An open-addressing table whose keys are whole words, padded with 0xFF, which UTF-8 lacks.

    Slots hold the numbers of entries, which lie in order of arrival: frequent words come early
    and so lie together. A slot is written after its entry, so readers need no lock. A free slot
    holds 0, an entry that matches no word.
    """

    def __init__(self, width: int, capacity: int) -> None:
        self.width = width
        self._slots = np.zeros(2 * capacity, np.int32)
        self._shift = np.uint64(64 - capacity.bit_length())
        self._keys = np.empty((capacity, width // 8), np.uint64)
        self._records = np.empty(capacity, _RECORD)
        self._uses = np.zeros(capacity, np.int32)  # Threads may lose each other's counts.
        # Row n pads a word of n bytes. The last row makes a word that is too long look empty.
        is_padding = np.arange(width) >= np.arange(width + 2)[:, None] % (width + 1)
        self._padding = (is_padding * np.uint8(0xFF)).view(np.uint64)
        self._keys[0] = np.frombuffer(b"\xfe" * width, np.uint64)
        self._count = 1
        self.insert(self._padding[:1], np.array([(0, 0, np.inf)], _RECORD))

    @property
    def free_entries(self) -> int:
        return len(self._keys) - self._count

    def find(self, words: Bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A record for each word, then the indices and keys of the words that are missing."""
        entries, others = np.empty(len(words), np.intp), [np.zeros(0, np.intp)]
        for first in range(0, len(words), WORDS_AT_ONCE):
            part = slice(first, first + WORDS_AT_ONCE)
            keys = self._keys_of(words[part])
            entries[part] = self._slots.take(self._home(keys), mode="wrap")
            stored = self._keys.take(entries[part], axis=0, mode="wrap")
            others.append(_differ(stored, keys).nonzero()[0] + first)
        # The few words that are not in their first slot go on together.
        places = np.concatenate(others)
        keys = self._keys_of(words[places])
        homes, unsure, missed = self._home(keys), np.arange(len(places)), []
        found = entries.take(places)
        for step in range(1, _MOST_PROBES):
            is_free = found == 0
            missed.append(unsure[is_free])
            unsure = unsure[~is_free]
            if not len(unsure):
                break
            found = self._slots.take(homes.take(unsure) + step * step, mode="wrap")
            entries[places.take(unsure)] = found
            differs = _differ(self._keys.take(found, axis=0), keys.take(unsure, axis=0))
            unsure, found = unsure[differs], found[differs]
        missing = np.concatenate([*missed, unsure])
        self._uses[entries[:: len(entries) // _COUNTED_WORDS + 1]] += 1
        return self._records.take(entries, mode="wrap"), places[missing], keys.take(missing, axis=0)

    def _keys_of(self, words: Bytes) -> np.ndarray:
        count = len(words.buffer) - self.width + 1
        windows = np.ndarray(count, f"V{self.width}", words.buffer, strides=(1,))
        keys = windows[words.starts].view(np.uint64).reshape(-1, self.width // 8)
        keys |= self._padding.take(words.lengths, axis=0, mode="clip")
        return keys

    def most_used(self, words: int, ids: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The keys, records and counts of at most so many words, with at most so many ids."""
        used = np.flatnonzero(self._uses[2 : self._count]) + 2  # Every table has entries 0 and 1.
        used = used[np.argsort(-self._uses[used], kind="stable")[:words]]
        used = used[np.cumsum(self._records["length"][used]) <= ids]
        return self._keys[used], self._records[used], self._uses[used]

    def insert(self, keys: np.ndarray, records: np.ndarray, uses: np.ndarray | int = 0) -> None:
        place = slice(self._count, self._count + len(keys))
        self._keys[place], self._records[place], self._uses[place] = keys, records, uses
        self._count = place.stop
        entries, homes = np.arange(place.start, place.stop), self._home(keys)
        for step in range(_MOST_PROBES):
            slots = (homes + step * step) & (len(self._slots) - 1)
            free = np.flatnonzero(self._slots[slots] == 0)
            self._slots[slots[free]] = entries[free]
            unplaced = np.flatnonzero(self._slots[slots] != entries)
            if not len(unplaced):
                break
            entries, homes = entries[unplaced], homes[unplaced]

    def _home(self, keys: np.ndarray) -> np.ndarray:
        return _hash(keys, self._shift)


def _hash(keys: np.ndarray, shift: np.uint64) -> np.ndarray:
    if keys.shape[1] == 2:
        hashes = keys[:, 0] * _MULTIPLIERS[0]
        hashes += keys[:, 1] * _MULTIPLIERS[1]
    else:
        hashes = keys @ _MULTIPLIERS[: keys.shape[1]]
    hashes >>= shift
    return hashes.view(np.int64)


def _differ(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    unequal = keys != others
    if keys.shape[1] > 8:
        return unequal.any(axis=1)
    return unequal.view(f"u{keys.shape[1]}").reshape(-1) != 0


def _group(table: _Table, places: np.ndarray, keys: np.ndarray) -> _Misses:
    """Finds the equal keys, by letting each claim a slot of a scratch hash table.

    A key whose slot went to another key tries once more in a larger table. The few that fail again
    are not grouped, which only means that they are encoded more than once.
    """
    leaders, unsure = np.arange(len(keys)), np.arange(len(keys))
    own = keys
    for bits in (len(keys).bit_length() + 1, len(keys).bit_length() + 3):
        slots = _hash(own, np.uint64(64 - bits))
        claims = np.empty(1 << bits, np.int32)
        claims[slots] = unsure
        winners = claims[slots]
        lost = _differ(keys.take(winners, axis=0), own)
        leaders[unsure] = winners
        unsure = unsure[lost]
        own = keys.take(unsure, axis=0)
    leaders[unsure] = unsure
    is_new = leaders == np.arange(len(keys))
    new = np.flatnonzero(is_new)
    groups = (np.cumsum(is_new) - 1)[leaders]
    return _Misses(table, places, groups, places[new], keys.take(new, axis=0))
