"""Decodes the records of blocks into columns, whose values stay in their units until asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

import msgpack
import numpy as np

from pipeline.columns.scattered import Location, Scattered, Store
from pipeline.columns.spans import offsets_of
from pipeline.columns.values import (
    RAGGED_TYPES,
    LazyColumn,
    object_column,
    one_value_a_row,
)
from pipeline.snapshot.format.arrays import (
    INT64,
    Planes,
    Vector,
    decode_array,
    is_narrowed,
)
from pipeline.snapshot.format.objects import (
    described_dtype,
)
from pipeline.snapshot.format.units import (
    UnitSource,
    UnitStore,
)


def decode_records(
    payloads: Sequence[memoryview], source: UnitSource
) -> Iterator[tuple[int, dict[str, LazyColumn]]]:
    """The number of rows and the columns of each run of blocks of one layout. No unit is read."""
    ends = [4 + int.from_bytes(payload[:4], "little") for payload in payloads]
    headers = [msgpack.unpackb(p[4:end]) for p, end in zip(payloads, ends, strict=True)]
    done = 0
    for (layouts, *_), run in groupby(headers, lambda header: (header[1], *map(len, header[2]))):
        counts, _, described = zip(*run, strict=True)
        own, rows = slice(done, done := done + len(counts)), sum(counts)
        units = source._replace(shards=source.shards[own], offsets=source.offsets[own])
        vectors = iter(_vectors(payloads[own], ends[own], list(zip(*described, strict=True))))
        yield (
            rows,
            {
                name: _column(rows, vectors, units, *rest)
                for name, *rest in msgpack.unpackb(layouts)
            },
        )


def _vectors(records: Sequence[memoryview], starts: list[int], described: list[Any]) -> list[Any]:
    """Each vector of some records, as a `Vector`, or as it is described if it lies in units.

    `described[v][b]` is what block b's header says of vector v. Its planes begin at `starts[b]`.
    """
    vectors = [Vector([d[0] for d in own], []) if len(own[0]) == 3 else own for own in described]
    in_record = [(v, own) for v, own in zip(vectors, described, strict=True) if v is not own]
    widths = [max([width for _, width, _ in own]) for _, own in in_record]
    for level in range(max(widths, default=0)):
        for (vector, own), widest in zip(in_record, widths, strict=True):
            if level >= widest:
                continue
            vector.planes.append(planes := list[Any]())
            for block, (_, width, size) in enumerate(own):
                if level < width:
                    planes.append(records[block][starts[block] : starts[block] + size])
                    starts[block] += size
                else:  # This block's integers are small enough to need no such plane.
                    planes.append(bytes(size))
    return vectors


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
        self._flat, self._offsets, self.shapes = flat, offsets, shapes
        self.shape = (len(shapes),)

    @property
    def location(self) -> Location:
        return self._flat.location

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        firsts = self._offsets[starts]
        counts = self._offsets[starts + 1] - firsts
        values, _ = Scattered([self._flat], firsts, counts).collect()
        arrays = _cut_into_arrays(values, offsets_of(counts), self.shapes[starts])
        return arrays, np.arange(len(starts))
