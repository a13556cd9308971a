"""Finds the named features in a block of Examples, and decodes all their lists at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.columns import Bytes
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.records.proto.features import BYTES_LIST, FLOAT_LIST, INT_LIST, LIST_NAMES
from pipeline.records.proto.varints import decode_varints
from pipeline.records.proto.wire import FIXED32, VARINT, Fields, Records, Split, items_at, tag

CONTEXT, FEATURE_LISTS = 1, 2  # An Example is a SequenceExample that has only a context.


class Entries(NamedTuple):
    """The entries of each record's map from names to features, or to feature lists."""

    rows: np.ndarray
    keys: Bytes
    values: Fields  # Owned by entries.

    @classmethod
    def of(cls, records: Records, top: Split, number: int) -> Entries:
        entries = records.fields(top.tagged(tag(number))).tagged(tag(1))
        rows = entries.owners
        parts = records.fields(entries._replace(owners=np.arange(len(rows))), rows)
        keys = parts.tagged(tag(1)).spans(records.buffer, len(rows))
        return cls(rows, keys, parts.tagged(tag(2)))

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """For each entry, the index of its key in `names`, or -1."""
        keys, numbers = self.keys, np.full(len(self.rows), -1)
        by_length: dict[int, dict[bytes, int]] = {}
        for number, name in enumerate(map(str.encode, names)):
            by_length.setdefault(len(name), {})[name] = number
        for length, known in by_length.items():
            alike = np.flatnonzero(keys.lengths == length)
            if not length:
                numbers[alike] = known[b""]
                continue
            wanted = sorted(known)
            found = items_at(keys.buffer, f"S{length}")[keys.starts[alike]]
            table = np.array(wanted, found.dtype)
            nearest = table[:-1].searchsorted(found) if len(wanted) > 1 else 0
            matched = np.array([known[name] for name in wanted])[nearest]
            numbers[alike] = np.where(table[nearest] == found, matched, -1)
        return numbers

    def slots(self, numbers: np.ndarray, names: int, rows: int) -> tuple[Fields, np.ndarray]:
        """Sorts the values into a grid of names by records, whose cells are called slots.

        Returns the values, each owned by slot `number * rows + row`, and which slots have an entry.
        """
        known = np.flatnonzero(numbers >= 0)
        winners = np.full(names * rows, -1)  # If a name comes twice, the later entry counts.
        np.maximum.at(winners, numbers[known] * rows + self.rows[known], known)
        present = winners >= 0
        slots = np.flatnonzero(present)
        values, chosen = self.values, winners[slots]
        if not np.array_equal(values.owners, np.arange(len(numbers))):  # Not one value an entry.
            counts = np.bincount(values.owners, minlength=len(numbers))
            slots = np.repeat(slots, counts[chosen])
            chosen = span_indices(offsets_of(counts)[chosen], counts[chosen])
        return Fields(slots, *(array.take(chosen) for array in values[1:])), present


class Lists:
    """The values of many Features. Number i lies in record `rows[i]`."""

    def __init__(self, records: Records, features: Fields, rows: np.ndarray) -> None:
        self._records, self.rows = records, rows
        decoders = {BYTES_LIST: self._strings, FLOAT_LIST: self._floats, INT_LIST: self._integers}
        lists = _last_of_one_kind(records.fields(features, rows).tagged(*map(tag, decoders)))
        self.kinds = np.zeros(len(rows), np.int8)
        self.kinds[lists.owners] = lists.tags >> 3
        self._decoded = {
            kind: decode(records.fields(lists.where(lists.tags == tag(kind)), rows))
            for kind, decode in decoders.items()
            if (self.kinds == kind).any()
        }

    def values(self, kind: int, part: slice) -> tuple[Bytes | np.ndarray, np.ndarray]:
        """What some Features hold in this kind of list, end to end, and how many each has."""
        if kind not in self._decoded:
            nothing = Bytes.from_rows([]) if kind == BYTES_LIST else np.zeros(0, LIST_NAMES[kind])
            return nothing, np.zeros(len(self.rows[part]), np.int64)
        values, offsets = self._decoded[kind]
        borders = offsets[part.start : part.stop + 1]
        return values[borders[0] : borders[-1]], borders[1:] - borders[:-1]

    def _spans(self, items: Fields) -> tuple[Bytes, np.ndarray]:
        """The items' bytes, and each Feature's first item."""
        spans = Bytes.from_spans(self._records.buffer, items.starts, items.ends - items.starts)
        return spans, offsets_of(np.bincount(items.owners, minlength=len(self.rows)))

    def _strings(self, found: Split) -> tuple[Bytes | np.ndarray, np.ndarray]:
        return self._spans(found.tagged(tag(1)))

    def _sound(self, items: Fields, cut_short: np.ndarray) -> Fields:
        self._records.malformed(self.rows[items.owners[cut_short]])
        return items.where(~cut_short)

    def _floats(self, found: Split) -> tuple[Bytes | np.ndarray, np.ndarray]:
        items = _packed_runs(found, FIXED32)
        spans, firsts = self._spans(self._sound(items, (items.ends - items.starts) & 3 != 0))
        values = np.require(spans.values.view("<f4"), np.float32, "A")
        return values, spans.offsets[firsts] >> 2

    def _integers(self, found: Split) -> tuple[Bytes | np.ndarray, np.ndarray]:
        items = _packed_runs(found, VARINT)
        items = self._sound(items, self._records.buffer.take(items.ends - 1) > 127)
        spans, firsts = self._spans(items)
        values, offsets, overlong = decode_varints(spans)
        self._records.malformed(self.rows[items.owners[overlong]])
        return values, offsets[firsts]


def _packed_runs(found: Split, unpacked: int) -> Fields:
    """An unpacked number, of this wire type, has the same bytes as a packed run of one."""
    items = found.tagged(tag(1), tag(1, unpacked))
    return items.where(items.ends > items.starts)


def _last_of_one_kind(lists: Fields) -> Fields:
    """Merges a Feature's lists as protobuf does: one of another kind replaces those before it."""
    new_owner = lists.owners[1:] != lists.owners[:-1]
    if new_owner.all():
        return lists
    runs = offsets_of(new_owner | (lists.tags[1:] != lists.tags[:-1]))
    last_runs = runs[np.append(new_owner, True)]
    return lists.where(runs == last_runs[offsets_of(new_owner)])


class Named(NamedTuple):
    """The Features under one name: one for each record, or for each step of its feature list."""

    lists: Lists
    part: slice
    present: np.ndarray  # Whether each record has the name.
    first_steps: np.ndarray  # Where each record's Features start, and where the last ends.

    @property
    def rows(self) -> np.ndarray:
        return self.lists.rows[self.part]

    @property
    def kinds(self) -> np.ndarray:
        return self.lists.kinds[self.part]

    def values(self, kind: int) -> tuple[Bytes | np.ndarray, np.ndarray]:
        return self.lists.values(kind, self.part)


def context_lists(
    records: Records, entries: Entries, numbers: np.ndarray, names: int
) -> list[Named]:
    """What each of the names holds, given the entries' `numbers`."""
    values, present = entries.slots(numbers, names, records.count)
    lists = Lists(records, values, np.tile(records.whole.owners, names))
    each = np.arange(records.count + 1)
    return [
        Named(lists, part, present[part], each) for part in _slots_by_name(names, records.count)
    ]


def step_lists(records: Records, entries: Entries, numbers: np.ndarray, names: int) -> list[Named]:
    """As `context_lists`, for entries that are feature lists."""
    values, present = entries.slots(numbers, names, records.count)
    rows = np.tile(records.whole.owners, names)
    steps = records.fields(values, rows).tagged(tag(1))
    lists = Lists(records, steps._replace(owners=np.arange(len(steps.owners))), rows[steps.owners])
    firsts, named = offsets_of(np.bincount(steps.owners, minlength=len(rows))), []
    for slots in _slots_by_name(names, records.count):
        own = firsts[slots.start : slots.stop + 1]
        named.append(Named(lists, slice(own[0], own[-1]), present[slots], own - own[0]))
    return named


def _slots_by_name(names: int, rows: int) -> list[slice]:
    return [slice(number * rows, (number + 1) * rows) for number in range(names)]
