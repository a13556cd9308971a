"""A block is some whole rows of every column, as docs/snapshot-format.md specifies.

Its record, which is part of the index, holds the lengths and the columns of small numbers. The
other values lie apart from it, in units. In format 1 the record holds everything.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from math import prod
from typing import Any, NamedTuple

import msgpack
import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.misfits import MISFITS
from pipeline.columns.scattered import Location, Scattered, Store
from pipeline.columns.spans import offsets_of
from pipeline.columns.values import (
    RAGGED_TYPES,
    Column,
    LazyColumn,
    kind_of,
    object_column,
    one_value_a_row,
)
from pipeline.errors import DataError
from pipeline.snapshot.format.arrays import (
    INT64,
    Planes,
    Vector,
    decode_array,
    encode_array,
    is_narrowed,
)
from pipeline.snapshot.format.compression import compress
from pipeline.snapshot.format.objects import (
    UnstorableError,
    describe_dtype,
    described_dtype,
    pack_objects,
)
from pipeline.snapshot.format.units import (
    MOST_UNIT_BYTES,
    TOKEN_BYTES,
    UnitList,
    UnitSource,
    UnitStore,
    add_units,
    unit_borders,
)

# A column's name, kind, dtype and shape. In the shape, None is a size that varies.
Layout = list[Any]

_INDEXED_ROW_BYTES = 16  # Columns of numbers up to this size, such as durations, are in the index.
_SHORT_ROW_BYTES = 512  # Shorter rows, such as sentences, get one unit a block.
_LONGEST_TOKENS = MOST_UNIT_BYTES // TOKEN_BYTES
_SAMPLED_OBJECTS = 16


class EncodedBlocks(NamedTuple):
    layouts: list[Layout]
    records: list[bytes]  # For each block.
    values: list[bytes]


class _Flat(NamedTuple):
    """A column as flat arrays."""

    kind: str
    shape: list[Any]
    sizes: np.ndarray | None  # [rows, any], for the kinds whose rows vary in size.
    values: np.ndarray
    offsets: np.ndarray  # Where each row starts in `values`.

    @classmethod
    def of(cls, column: Column) -> _Flat:
        if isinstance(column, Ragged):
            sizes, offsets = column.lengths[:, None], column.offsets * prod(column.trailing)
            shape = [None, *column.trailing]
            return cls(kind_of(column), shape, sizes, column.values.reshape(-1), offsets)
        if _holds_arrays(column):
            sizes = np.array([item.shape for item in column], np.int64)
            values = np.concatenate([item.reshape(-1) for item in column], dtype=column[0].dtype)
            shape = [int(axis[0]) if (axis == axis[0]).all() else None for axis in sizes.T]
            return cls("arrays", shape, sizes, values, offsets_of(sizes.prod(axis=1)))
        offsets = np.arange(len(column) + 1) * prod(column.shape[1:])
        return cls(kind_of(column), list(column.shape[1:]), None, column.reshape(-1), offsets)

    @property
    def is_indexed(self) -> bool:
        """Whether the values belong in the record: they are small, or a plan must see them."""
        if self.kind == "fixed":
            return self.offsets[1] * self.values.itemsize <= _INDEXED_ROW_BYTES
        if self.kind == "object":  # The size of a row that is an array decides where windows end.
            return not len(self.values) or any(isinstance(v, np.ndarray) for v in self.values)
        return self.kind == "sequence" and (self.values.dtype.hasobject or 0 in self.shape)

    @property
    def is_tokens(self) -> bool:
        return self.kind == "sequence" and self.values.dtype.kind in "iu"

    @property
    def value_bytes(self) -> float:
        if self.values.dtype.hasobject and len(self.values):
            sample = self.values[:: -(-len(self.values) // _SAMPLED_OBJECTS)].tolist()
            return len(pack_objects(sample)) / len(sample)
        return TOKEN_BYTES if is_narrowed(self.values.dtype) else self.values.itemsize


def _holds_arrays(column: np.ndarray) -> bool:
    """Whether each row is an array of one dtype and rank, as in a column of batches."""
    if column.dtype != object or column.ndim != 1 or set(map(type, column)) != {np.ndarray}:
        return False
    return len({(item.dtype, item.ndim) for item in column}) == 1


def encode_blocks(
    columns: Mapping[str, Column], borders: np.ndarray, compression: str
) -> EncodedBlocks:
    """A block for the rows between each two `borders`."""
    flats = {name: _Flat.of(column) for name, column in columns.items()}
    layouts = [[name, f.kind, describe_dtype(f.values.dtype), f.shape] for name, f in flats.items()]
    values, vectors = [b""] * (len(borders) - 1), list[Vector | list[UnitList]]()
    try:
        value_bytes = {}
        for name, flat in flats.items():
            if name != MISFITS and not flat.is_indexed:
                value_bytes[name] = flat.value_bytes
        size = sum(len(flats[name].values) * each for name, each in value_bytes.items())
        for name, flat in flats.items():
            if flat.sizes is not None:
                vectors.append(encode_array(flat.sizes.ravel(), borders * flat.sizes.shape[1]))
            ends = flat.offsets[borders]
            if name not in value_bytes:
                vectors.append(encode_array(flat.values, ends))
                continue
            if size < _SHORT_ROW_BYTES * borders[-1]:
                cuts = np.unique(ends)
            else:
                longest = _LONGEST_TOKENS * prod(flat.shape[1:]) if flat.is_tokens else None
                cuts = unit_borders(flat.offsets, value_bytes[name], longest, ends)
            vectors.append(
                add_units(flat.values, cuts, ends, values, compression, token_ids=flat.is_tokens)
            )
    except UnstorableError as error:
        raise DataError(
            f"snapshot: column {name!r} holds a value of type {error}, which cannot be stored;"
            " map() it to arrays, numbers, text, bytes, lists or dicts"
        ) from None
    packed = msgpack.packb(layouts)
    records = [_record(i, n, packed, vectors) for i, n in enumerate(np.diff(borders).tolist())]
    return EncodedBlocks(layouts, compress(compression, records), values)


def _record(
    block: int, rows: int, layouts: bytes, vectors: list[Vector | list[UnitList]]
) -> list[bytes]:
    """The header and every vector's first plane, then every second plane, and so on."""
    described: list[Any] = []
    levels: list[list[Any]] = [[] for _ in range(INT64.itemsize)]
    for vector in vectors:
        if isinstance(vector, list):
            described.append(vector[block])
            continue
        described.append((vector.bases[block], len(vector.planes), len(vector.planes[0][block])))
        for level, plane in zip(levels, vector.planes, strict=False):
            level.append(plane[block])
    header = msgpack.packb((rows, layouts, described))
    levels[0][:0] = [len(header).to_bytes(4, "little"), header]
    return [b"".join(level) for level in levels if level]


class _Record(NamedTuple):
    rows: int
    layouts: bytes
    vectors: list[list[Any]]  # As in the header: three entries, or the five of a `UnitList`.
    planes: list[list[memoryview]]  # For each vector.


def _parsed(payload: memoryview) -> _Record:
    at = 4 + int.from_bytes(payload[:4], "little")
    rows, layouts, vectors = msgpack.unpackb(payload[4:at])
    planes: list[list[memoryview]] = [[] for _ in vectors]
    for level in range(max((v[1] for v in vectors if len(v) == 3), default=0)):
        for own, vector in zip(planes, vectors, strict=True):
            if len(vector) == 3 and level < vector[1]:
                own.append(payload[at : (at := at + vector[2])])
    return _Record(rows, layouts, vectors, planes)


def decode_records(
    payloads: Sequence[memoryview], source: UnitSource
) -> Iterator[tuple[int, dict[str, LazyColumn]]]:
    """The number of rows and the columns of each run of blocks of one layout. No unit is read."""
    done = 0
    for _, run in groupby(map(_parsed, payloads), lambda r: (r.layouts, *map(len, r.vectors))):
        records = list(run)
        own = slice(done, done := done + len(records))
        units = source._replace(shards=source.shards[own], offsets=source.offsets[own])
        rows = sum(record.rows for record in records)
        vectors = (_joined_vector(records, i) for i in range(len(records[0].vectors)))
        layouts = msgpack.unpackb(records[0].layouts)
        yield rows, {name: _column(rows, vectors, units, *layout) for name, *layout in layouts}


def _joined_vector(records: list[_Record], number: int) -> Vector | list[UnitList]:
    if not records[0].planes[number]:
        return [record.vectors[number] for record in records]  # type: ignore[misc]
    own = [record.planes[number] for record in records]
    # A plane that only some of the blocks have is zeros in the others.
    planes = [
        [each[k] if k < len(each) else bytes(len(each[0])) for each in own]
        for k in range(max(map(len, own)))
    ]
    return Vector([record.vectors[number][0] for record in records], planes)


def _column(
    rows: int, vectors: Iterator[Any], units: UnitSource, kind: Any, dtype: Any, shape: list[Any]
) -> LazyColumn:
    dtype = described_dtype(dtype)
    if kind in ("fixed", "object"):
        if isinstance(values := next(vectors), Vector):
            return decode_array(dtype, values).reshape(rows, *shape)
        return one_value_a_row(UnitStore(units, values, dtype, (rows, *shape), rows))
    sizes, values = decode_array(INT64, next(vectors)), next(vectors)
    if kind == "arrays":
        shapes = sizes.reshape(rows, len(shape))
        offsets = offsets_of(counts := shapes.prod(axis=1))
        if isinstance(values, Vector):
            return _cut_into_arrays(decode_array(dtype, values), offsets, shapes)
        flat = UnitStore(units, values, dtype, (int(offsets[-1]),), rows)
        return one_value_a_row(_ArraysStore(flat, offsets, shapes), counts * dtype.itemsize)
    offsets = offsets_of(sizes)
    whole_shape = (int(offsets[-1]), *shape[1:])
    if not isinstance(values, Vector):
        store = UnitStore(units, values, dtype, whole_shape, rows)
        return Scattered([store], offsets[:-1], sizes, kind)
    if len(shape) == 1 and is_narrowed(dtype):
        return Scattered([Planes(dtype, values)], offsets[:-1], sizes)
    buffer = decode_array(dtype, values).reshape(whole_shape)
    return RAGGED_TYPES[kind].from_spans(buffer, offsets[:-1], sizes)


def _cut_into_arrays(flat: np.ndarray, offsets: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    spans = zip(pairwise(offsets.tolist()), shapes.tolist(), strict=True)
    return object_column(flat[start:stop].reshape(shape) for (start, stop), shape in spans)


class _ArraysStore:
    """A `Store` whose values are whole arrays, such as batches. Every span is one value long."""

    dtype = np.dtype(object)

    def __init__(self, flat: Store, offsets: np.ndarray, shapes: np.ndarray) -> None:
        self._flat, self._offsets, self._shapes = flat, offsets, shapes
        self.shape = (len(shapes),)

    @property
    def location(self) -> Location:
        return self._flat.location

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        firsts = self._offsets[starts]
        counts = self._offsets[starts + 1] - firsts
        values, _ = Scattered([self._flat], firsts, counts).collect()
        arrays = _cut_into_arrays(values, offsets_of(counts), self._shapes[starts])
        return arrays, np.arange(len(starts))


def merge_layouts(known: Sequence[Layout], more: Sequence[Layout]) -> list[Layout]:
    """A schema that is true of both. What they disagree on becomes None."""
    merged = {layout[0]: layout for layout in known}
    for layout in more:
        name, kind, dtype, shape = layout
        old = merged.setdefault(name, layout)
        if shape is not None and old[3] is not None and len(shape) == len(old[3]):
            shape = [_agreed(*sizes) for sizes in zip(shape, old[3], strict=True)]
        else:
            shape = None
        merged[name] = [name, _agreed(kind, old[1]), _agreed(dtype, old[2]), shape]
    return list(merged.values())


def _agreed(one: Any, other: Any) -> Any:
    return one if one == other else None
