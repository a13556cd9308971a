"""Protobuf's wire format, read with NumPy for thousands of messages at once.

Each round reads one more field of every message. A field's owner is the message that it is in.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pipeline.columns import Bytes, Text
from pipeline.columns.varint import BEYOND_END, read_varint
from pipeline.sources.text.utf8 import invalid_utf8_rows

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5

RAW_ADVICE = "to read other kinds of record as bytes, pass raw=True"

_MALFORMED = f"the record is not a well-formed protobuf message of the type expected; {RAW_ADVICE}"
_FEWEST_AT_ONCE = 48  # Fewer messages than this are quicker to read one by one.
# The size of a value, by wire type. A type that is not valid makes its message overrun.
_FIXED_SIZES = np.array([0, 8, 0, BEYOND_END, BEYOND_END, 4, BEYOND_END, BEYOND_END])


def tag(number: int, wire_type: int = DELIMITED) -> int:
    return number << 3 | wire_type


def items_at(buffer: np.ndarray, dtype: str) -> np.ndarray:
    """Item i is the value that starts at byte i."""
    count = max(0, len(buffer) - np.dtype(dtype).itemsize + 1)
    return np.ndarray(count, dtype, buffer, strides=(1,))


class Fields(NamedTuple):
    """Where some fields' values lie in the buffer, in the order of their owners and then bytes."""

    owners: np.ndarray  # A record's row, unless the caller has renumbered them.
    tags: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def take(self, index: np.ndarray) -> Fields:
        return Fields(*(array.take(index) for array in self))

    def where(self, mask: np.ndarray) -> Fields:
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def spans(self, buffer: np.ndarray, count: int) -> Bytes:
        """The value of each of `count` owners: the last if it has several, and empty if none."""
        last = self.where(np.append(self.owners[1:], -1) != self.owners)
        if len(last.owners) == count:
            return Bytes.from_spans(buffer, last.starts, last.ends - last.starts)
        starts, lengths = np.zeros((2, count), np.int64)
        starts[last.owners], lengths[last.owners] = last.starts, last.ends - last.starts
        return Bytes.from_spans(buffer, starts, lengths)


class Split:
    """The fields of many messages, as they were found: every first one, every second, and so on.

    A round nearly always has one tag throughout, so choosing by tag before ordering moves nothing.
    """

    def __init__(self, rounds: list[Fields]) -> None:
        self._rounds = rounds

    def tagged(self, first: int, *others: int) -> Fields:
        rounds = []
        for each in self._rounds:
            wanted = each.tags == first
            for other in others:
                wanted |= each.tags == other
            rounds.append(each.where(wanted))
        return _in_order([each for each in rounds if len(each.owners)] or rounds[:1])


class Records:
    """A block of messages, and what has been found wrong with each."""

    def __init__(self, column: Any) -> None:
        self.buffer, self.count = column.buffer, len(column)
        rows = np.arange(self.count)
        self.whole = Fields(rows, rows, column.starts, column.starts + column.lengths)
        self.bad = np.zeros(self.count, bool)
        self.first_fault: tuple[int, str] | None = None

    def complain(self, rows: np.ndarray, cause: str) -> None:
        """Marks these rows as bad. `cause` need describe only the first of them."""
        if len(rows):
            self.bad[rows] = True
            if self.first_fault is None or rows.min() < self.first_fault[0]:
                self.first_fault = int(rows.min()), cause

    def fields(self, messages: Fields, rows: np.ndarray | None = None) -> Split:
        """Splits messages into fields. `rows` maps their owners to records, if those differ."""
        found, broken = _split(self.buffer, messages)
        self.malformed(broken if rows is None else rows[broken])
        return found

    def malformed(self, rows: np.ndarray) -> None:
        self.complain(rows, _MALFORMED)


def as_text(values: Bytes) -> tuple[Text, np.ndarray]:
    """The values as text, and which of them are left empty because they are not UTF-8."""
    text = Text(values.values, values.offsets)
    invalid = np.array(invalid_utf8_rows(text), np.int64)
    if len(invalid):
        lengths = text.lengths.copy()
        lengths[invalid] = 0
        text = Text.from_spans(text.buffer, text.starts, lengths).copy()
    return text, invalid


def _split(buffer: np.ndarray, messages: Fields) -> tuple[Split, np.ndarray]:
    """The fields of all the messages, and the owners of those that break off."""
    live = messages.where(messages.starts < messages.ends)
    rounds, broken = [], [live.owners[:0]]
    while len(live.owners) >= _FEWEST_AT_ONCE:
        found = Fields(live.owners, *_next_fields(buffer, live.starts))
        live = Fields(live.owners, live.tags, found.ends, live.ends)
        if (over := live.starts > live.ends).any():
            broken.append(live.owners[over])
            found = found.where(~over)
        rounds.append(found)
        live = live.where(live.starts < live.ends)
    if len(live.owners) or not rounds:
        found, stopped = _split_one_by_one(buffer.data, live)
        rounds.append(found)
        broken.append(stopped)
    return Split(rounds), np.concatenate(broken)


def _in_order(rounds: list[Fields]) -> Fields:
    if len(rounds) == 1:
        return rounds[0]
    if all(each.owners is rounds[0].owners for each in rounds):  # As many fields in each message.
        return Fields(*(np.stack(arrays, axis=1).ravel() for arrays in zip(*rounds, strict=True)))
    found = Fields(*map(np.concatenate, zip(*rounds, strict=True)))
    # An owner may have several messages, whose fields then follow each other as their bytes do.
    size = int(found.starts.max(initial=0)) + 1
    return found.take(np.argsort(found.owners * size + found.starts, kind="stable"))


def _next_fields(buffer: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tag, start and end of the field at each place. A bad one ends past any message."""
    first = buffer.take(at, mode="clip")  # Quicker than checking the places.
    if (first & 0x87 == DELIMITED).all() and first.min() >= 8:  # Nearly always.
        sizes, starts = _read_sizes(buffer, at + 1)
        return first, starts, starts + sizes
    tags, after_tag = _read_sizes(buffer, at)
    sizes, after_size = _read_sizes(buffer, after_tag)
    types = tags & 7
    starts = np.where(types == DELIMITED, after_size, after_tag)
    ends = starts + np.where(types == DELIMITED, sizes, _FIXED_SIZES[types])
    ends = np.where(types == VARINT, after_size, ends)
    return tags, starts, np.where((tags < 8) | (tags >> 32 > 0), BEYOND_END, ends)


def _read_sizes(buffer: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The varint at each place, capped at `BEYOND_END`, and its end as `read_varint` gives it."""
    first = buffer.take(at, mode="clip")
    values, ends = (first & 127).astype(np.int64), at + 1
    longer = (first > 127).nonzero()[0]
    for shift in range(7, 70, 7):
        if not len(longer):
            break
        places = ends[longer]
        byte = buffer.take(places, mode="clip")
        values[longer] |= (byte & 127).astype(np.int64) << shift
        ends[longer] = places + 1
        longer = longer[byte > 127]
    ends[longer] = BEYOND_END
    if 1 << shift > BEYOND_END:
        values = np.minimum(values.view(np.uint64), BEYOND_END).view(np.int64)
    return values, ends


def _split_one_by_one(data: memoryview, messages: Fields) -> tuple[Fields, np.ndarray]:
    found: list[int] = []
    broken, fixed_sizes = [], _FIXED_SIZES.tolist()
    for message, _, at, limit in zip(*(array.tolist() for array in messages), strict=True):
        while at < limit:
            key, start = read_varint(data, at, limit)
            size, at = read_varint(data, start, limit)
            if key & 7 == DELIMITED:
                start, at = at, at + size
            elif key & 7 != VARINT:
                at = start + fixed_sizes[key & 7]
            if at > limit or not 8 <= key < 1 << 32:
                broken.append(message)
                break
            found += message, key, start, at
    return Fields(*np.array(found, np.int64).reshape(-1, 4).T.copy()), np.array(broken, np.int64)
