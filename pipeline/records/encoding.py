"""Columns become framed Examples, a block at a time."""

from collections.abc import Collection, Mapping
from math import prod
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import copy_spans, offsets_of
from pipeline.engine.values import Column
from pipeline.errors import DataError
from pipeline.records.checksums import length_checksums, payload_checksums
from pipeline.records.example import STEP_LENGTHS
from pipeline.records.features import BYTES_LIST, FLOAT_LIST, INT_LIST
from pipeline.records.framing import LARGEST_RECORD
from pipeline.records.lists import CONTEXT, FEATURE_LISTS
from pipeline.records.varints import encode_varints
from pipeline.records.wire import tag

# Row i of a message is row i of each part in turn. Nesting adds parts, and only `_joined` copies.
Message = list[Bytes]


class Values:
    """A column as protobuf sees it: rows of steps, each of which is values in some `shape`."""

    def __init__(self, name: str, column: Column) -> None:
        self.is_sequence = isinstance(column, Ragged) and not isinstance(column, Bytes)
        self.steps, self.shape = np.ones(len(column), np.int64), ()
        self.flat: Any = column
        if isinstance(column, Ragged) and self.is_sequence:
            self.steps, self.flat = column.lengths, column.values
        if isinstance(self.flat, np.ndarray):
            self.shape, self.flat = self.flat.shape[1:], self.flat.ravel()
            if self.flat.dtype.kind in "OUS":
                self.flat = _strings(name, self.flat.tolist())
            elif self.flat.dtype.kind not in "biuf":
                raise DataError(f"column {name!r} holds {self.flat.dtype}, which no feature can")
        if isinstance(self.flat, Bytes):
            self.dtype = "str" if isinstance(self.flat, Text) else "bytes"
        else:
            self.dtype = "float32" if self.flat.dtype.kind == "f" else self.flat.dtype.name
            self.flat = _stored(name, self.flat)


def _strings(name: str, values: list[Any]) -> Bytes:
    types = set(map(type, values))
    if types == {int}:  # NumPy leaves them as objects only when they are too large.
        raise DataError(f"column {name!r} holds a value that does not fit in int64")
    if others := {each.__name__ for each in types if not issubclass(each, str | bytes)}:
        raise DataError(
            f"column {name!r} holds {min(others)} objects; a feature must be numbers or strings,"
            " or an even array of either"
        )
    return (Text if all(issubclass(each, str) for each in types) else Bytes).from_rows(values)


def _stored(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            stored = values.astype("<f4", copy=False)
        if stored is not values and (np.isinf(stored) > np.isinf(values)).any():
            raise DataError(f"column {name!r} holds a value that does not fit in float32")
        return stored
    if values.dtype == np.uint64 and int(values.max(initial=0)) >> 63:
        raise DataError(f"column {name!r} holds a value that does not fit in int64")
    return values


def encode_examples(columns: Mapping[str, Values], lists: Collection[str], rows: int) -> Bytes:
    """Examples, or SequenceExamples if some of the columns are to be feature `lists`."""
    context: Message = []
    feature_lists: Message = []
    for name, values in columns.items():
        size = prod(values.shape)
        if name in lists:
            steps, sizes = values.steps, np.full(values.steps.sum(), size)
            if cuts := columns.get(name + STEP_LENGTHS):
                steps, sizes = cuts.steps, _step_sizes(name, values, cuts) * size
            features = _grouped(_field(1, _feature(values.flat, sizes)), steps)
            feature_lists += _entry(name, [features])
        elif name.removesuffix(STEP_LENGTHS) not in lists:
            context += _entry(name, _feature(values.flat, values.steps * size))
    message = _field(CONTEXT, context or [_constant(b"", rows)])
    return _joined(message + (_field(FEATURE_LISTS, feature_lists) if feature_lists else []))


def _step_sizes(name: str, values: Values, cuts: Values) -> np.ndarray:
    if not len(cuts.flat) or (not cuts.shape and "int" in cuts.dtype and cuts.flat.min() >= 0):
        sizes = np.asarray(cuts.flat if len(cuts.flat) else (), np.int64)
        if np.array_equal(np.diff(offsets_of(sizes)[offsets_of(cuts.steps)]), values.steps):
            return sizes
    raise DataError(f"column {name + STEP_LENGTHS!r} does not add up to the length of {name!r}")


def framed(payloads: Bytes) -> Bytes:
    lengths = payloads.lengths
    if (longest := lengths.max(initial=0)) > LARGEST_RECORD:
        raise DataError(f"a record of {longest} bytes is over the format's {LARGEST_RECORD}")
    headers = np.zeros((len(lengths), 3), "<u4")
    headers[:, 0], headers[:, 2] = lengths, length_checksums(lengths)
    checksums = payload_checksums(Bytes.tolist(payloads)).astype("<u4")
    return _joined([_items(headers), payloads, _items(checksums)])


def _entry(name: str, value: Message) -> Message:
    key = _joined(_field(1, [_constant(name.encode(), 1)]))[0]
    return _field(1, [_constant(key, len(value[0])), *_field(2, value)])


def _feature(flat: Any, counts: np.ndarray) -> Message:
    """A Feature for each count of values."""
    if isinstance(flat, Bytes):
        kind, held = BYTES_LIST, [_grouped(_field(1, [flat]), counts)]
    elif flat.dtype.kind == "f":
        kind, held = FLOAT_LIST, _field(1, [Bytes(flat.view(np.uint8), 4 * offsets_of(counts))])
    else:
        kind, held = INT_LIST, _field(1, [_grouped([encode_varints(flat)], counts)])
    # An empty Python list has no type, so an empty feature names none. Any spec can then read it.
    return [
        Bytes.from_spans(part.buffer, part.starts, part.lengths * (counts > 0))
        for part in _field(kind, held)
    ]


def _field(number: int, message: Message) -> Message:
    sizes = encode_varints(_sizes(message))
    return [_constant(bytes([tag(number)]), len(sizes)), sizes, *message]


def _sizes(message: Message) -> np.ndarray:
    return sum((part.lengths for part in message[1:]), message[0].lengths)


def _constant(value: bytes, rows: int) -> Bytes:
    starts = np.zeros(rows, np.int64)
    return Bytes.from_spans(np.frombuffer(value, np.uint8), starts, starts + len(value))


def _items(array: np.ndarray) -> Bytes:
    size = array.itemsize * prod(array.shape[1:])
    return Bytes(array.ravel().view(np.uint8), np.arange(len(array) + 1) * size)


def _grouped(message: Message, counts: np.ndarray) -> Bytes:
    """Row i is the next `counts[i]` rows of the message."""
    rows = message[0] if len(message) == 1 else _joined(message)
    return Bytes(rows.values, rows.offsets[offsets_of(counts)])


def _joined(message: Message) -> Bytes:
    offsets = offsets_of(_sizes(message))
    data, at = np.empty(offsets[-1], np.uint8), offsets[:-1].copy()
    for part in message:
        copy_spans(part.buffer, part.starts, data, at, part.lengths)
        at += part.lengths
    return Bytes(data, offsets)
