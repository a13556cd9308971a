"""Columns become framed Examples, a block at a time."""

from collections.abc import Callable, Collection, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns import Bytes
from pipeline.columns.spans import copy_spans, offsets_of
from pipeline.errors import DataError
from pipeline.records.proto.example import STEP_LENGTHS
from pipeline.records.proto.features import BYTES_LIST, FLOAT_LIST, INT_LIST
from pipeline.records.proto.lists import CONTEXT, FEATURE_LISTS
from pipeline.records.proto.values import Values
from pipeline.records.proto.varints import encode_varints, put_varints, varint_lengths
from pipeline.records.proto.wire import items_at, tag
from pipeline.records.tfrecord.checksums import length_checksums, payload_checksums
from pipeline.records.tfrecord.framing import LARGEST_RECORD


class _Part(NamedTuple):
    """Some bytes of every row. All the sizes are known first, so each byte is written once."""

    sizes: np.ndarray
    write: Callable[[np.ndarray, np.ndarray], None]  # Into a buffer, at a place for each row.


def encode_examples(columns: Mapping[str, Values], lists: Collection[str], rows: int) -> Bytes:
    """Examples, or SequenceExamples if some of the columns are to be feature `lists`."""
    context, feature_lists = [], []
    for name, values in columns.items():
        size = prod(values.shape)
        if name in lists:
            steps, sizes = values.steps, np.full(values.steps.sum(), size)
            if cuts := columns.get(name + STEP_LENGTHS):
                steps, sizes = cuts.steps, _step_sizes(name, values, cuts) * size
            features = _grouped(_field(1, _feature(values.flat, sizes)), steps)
            feature_lists.append(_entry(name, features))
        elif name.removesuffix(STEP_LENGTHS) not in lists:
            context.append(_entry(name, _feature(values.flat, values.steps * size)))
    message = _field(CONTEXT, _constant(b"", rows), *context)
    if feature_lists:
        message = _joined(message, _field(FEATURE_LISTS, *feature_lists))
    return _written(message)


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
    checksums = payload_checksums(payloads).astype("<u4")
    return _written(_joined(_items(headers), _spans(payloads), _items(checksums)))


def _entry(name: str, value: _Part) -> _Part:
    key = _constant(name.encode(), len(value.sizes))
    return _field(1, _field(1, key), _field(2, value))


def _feature(flat: Any, counts: np.ndarray) -> _Part:
    """A Feature for each count of values."""
    # An empty Python list has no type, so an empty feature names none. Any spec can then read it.
    filled = counts > 0
    if not filled.all():
        return _grouped(_feature(flat, counts[filled]), filled)
    if isinstance(flat, Bytes):
        return _field(BYTES_LIST, _grouped(_field(1, _spans(flat)), counts))
    borders = offsets_of(counts)
    if flat.dtype.kind == "f":
        return _field(FLOAT_LIST, _field(1, _spans(Bytes(flat.view(np.uint8), 4 * borders))))
    digits, lengths = encode_varints(flat)
    return _field(INT_LIST, _field(1, _spans(Bytes(digits, offsets_of(lengths)[borders]))))


def _field(number: int, *parts: _Part) -> _Part:
    value = _joined(*parts)
    headers = 1 + varint_lengths(value.sizes)

    def write(data: np.ndarray, at: np.ndarray) -> None:
        data[at] = tag(number)
        put_varints(data, at + 1, value.sizes)
        value.write(data, at + headers)

    return _Part(headers + value.sizes, write)


def _joined(first: _Part, *others: _Part) -> _Part:
    def write(data: np.ndarray, at: np.ndarray) -> None:
        for part in (first, *others):
            part.write(data, at)
            at = at + part.sizes

    return _Part(sum((part.sizes for part in others), first.sizes), write) if others else first


def _grouped(part: _Part, counts: np.ndarray) -> _Part:
    """Row i is the next `counts[i]` rows of the part."""
    offsets = offsets_of(part.sizes)
    borders = offsets[offsets_of(counts)]

    def write(data: np.ndarray, at: np.ndarray) -> None:
        part.write(data, offsets[:-1] + np.repeat(at - borders[:-1], counts))

    return _Part(np.diff(borders), write)


def _spans(rows: Bytes) -> _Part:
    return _Part(
        rows.lengths, lambda data, at: copy_spans(rows.buffer, rows.starts, data, at, rows.lengths)
    )


def _items(array: np.ndarray) -> _Part:
    """Each row's bytes, as they lie in memory."""
    size = array.itemsize * prod(array.shape[1:])

    def write(data: np.ndarray, at: np.ndarray) -> None:
        if size:
            items_at(data, f"V{size}")[at] = array.reshape(-1).view(f"V{size}")

    return _Part(np.full(len(array), size), write)


def _constant(value: bytes, rows: int) -> _Part:
    return _items(np.tile(np.frombuffer(value, np.uint8), (rows, 1)))


def _written(part: _Part) -> Bytes:
    offsets = offsets_of(part.sizes)
    data = np.empty(offsets[-1], np.uint8)
    part.write(data, offsets[:-1])
    return Bytes(data, offsets)
