"""The stored block: some whole rows of every column, as docs/snapshot-format.md specifies."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise, repeat, zip_longest
from math import prod
from operator import itemgetter
from typing import Any

import msgpack
import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.scattered import Scattered
from pipeline.columns.spans import offsets_of
from pipeline.columns.values import Column, LazyColumn, kind_of, object_column
from pipeline.errors import DataError
from pipeline.snapshot.format.arrays import (
    INT64,
    Planes,
    Vector,
    decode_array,
    encode_array,
    is_narrowed,
)
from pipeline.snapshot.format.compression import compressor
from pipeline.snapshot.format.objects import UnstorableError, describe_dtype, described_dtype

_RAGGED: dict[str, type[Ragged]] = {"sequence": Ragged, "text": Text, "bytes": Bytes}

# A column's name, kind, dtype and shape. In the shape, None is a size that varies.
Layout = list[Any]


def encode_blocks(
    columns: Mapping[str, Column], borders: np.ndarray, compression: str
) -> tuple[list[Layout], list[bytes]]:
    """The columns' layouts, and a compressed block for the rows between each two `borders`."""
    layouts, arrays = [], []
    for name, column in columns.items():
        try:
            kind, dtype, shape, vectors = _flatten(column)
            arrays += [encode_array(flat, offsets[borders]) for flat, offsets in vectors]
        except UnstorableError as error:
            raise DataError(
                f"snapshot: column {name!r} holds a value of type {error}, which cannot be stored;"
                " map() it to arrays, numbers, text, bytes, lists or dicts"
            ) from None
        layouts.append([name, kind, describe_dtype(dtype), shape])
    only_ids = all(kind_of(c) == "sequence" and c.dtype.kind in "iu" for c in columns.values())
    compress = compressor(compression, not only_ids)
    return layouts, list(map(compress, _sections(np.diff(borders).tolist(), layouts, arrays)))


def _sections(rows: list[int], layouts: list[Layout], vectors: list[Vector]) -> Iterator[Any]:
    """For each block, its header and every vector's first plane, then every second one, and so
    on: like bytes lie together."""
    described = (zip(bases, repeat(len(planes)), map(len, planes[0])) for bases, planes in vectors)
    pack, packed = msgpack.Packer().pack, msgpack.packb(layouts)
    headers = [pack((count, packed, own)) for count, *own in zip(rows, *described, strict=True)]
    sizes = [len(header).to_bytes(4, "little") for header in headers]
    planes = zip_longest(*(vector.planes for vector in vectors))
    first, *later = [list(filter(None, level)) for level in planes] or [[]]
    levels = [[sizes, headers, *first], *later]
    return zip(*(map(b"".join, zip(*level, strict=True)) for level in levels), strict=True)


def _flatten(column: Column) -> tuple[str, np.dtype, list[Any], list[Any]]:
    """A column's kind, dtype and shape; and its vectors, each with the offsets of the rows."""
    rows = np.arange(len(column) + 1)
    if isinstance(column, Ragged):
        values, trailing = column.values, column.buffer.shape[1:]
        vectors = [(column.lengths, rows), (values.reshape(-1), column.offsets * prod(trailing))]
        return kind_of(column), values.dtype, [None, *trailing], vectors
    if _holds_arrays(column):
        shapes = np.array([item.shape for item in column], np.int64)
        flat = np.concatenate([item.reshape(-1) for item in column], dtype=column[0].dtype)
        vectors = [
            (shapes.reshape(-1), rows * shapes.shape[1]),
            (flat, offsets_of(shapes.prod(axis=1))),
        ]
        shape = [int(sizes[0]) if (sizes == sizes[0]).all() else None for sizes in shapes.T]
        return "arrays", flat.dtype, shape, vectors
    trailing = column.shape[1:]
    vectors = [(column.reshape(-1), rows * prod(trailing))]
    return kind_of(column), column.dtype, list(trailing), vectors


def _holds_arrays(column: np.ndarray) -> bool:
    """Whether each row is an array of one dtype and rank, as in a column of batches."""
    if column.dtype != object or column.ndim != 1 or set(map(type, column)) != {np.ndarray}:
        return False
    return len({(item.dtype, item.ndim) for item in column}) == 1


def decode_blocks(
    payloads: Sequence[Any], lazily: bool = False
) -> Iterator[tuple[int, dict[str, LazyColumn]]]:
    """The number of rows and the columns of each run of uncompressed blocks of one layout.

    `lazily` leaves sequences of integers encoded, for a reader that may not want them all.
    """
    for packed, run in groupby(map(_header_and_body, payloads), itemgetter(1)):
        counts, _, described, bodies = zip(*run, strict=True)
        rows, arrays = sum(counts), _vectors(described, bodies)
        layouts = msgpack.unpackb(packed)
        yield rows, {name: _column(rows, arrays, lazily, *layout) for name, *layout in layouts}


def _header_and_body(payload: Any) -> tuple[Any, ...]:
    view = memoryview(payload)
    end = 4 + int.from_bytes(view[:4], "little")
    return *msgpack.unpackb(view[4:end]), view[end:]


def _vectors(described: Sequence[Any], bodies: Sequence[memoryview]) -> Iterator[Vector]:
    """A plane that only some of the blocks have is zeros in the others."""
    bases, counts, sizes = np.array(described).T  # Each is [vector, block].
    stored = sizes * (np.arange(counts.max())[:, None, None] < counts)
    ends = stored.reshape(-1, len(bodies)).cumsum(axis=0).reshape(stored.shape)
    starts, stops = (ends - stored).tolist(), ends.tolist()
    for number, count in enumerate(counts.max(axis=1).tolist()):
        own = sizes[number].tolist()
        spans = (zip(bodies, starts[k][number], stops[k][number], own) for k in range(count))  # noqa: B905
        planes = [[body[a:b] or bytes(size) for body, a, b, size in each] for each in spans]
        yield Vector(bases[number].tolist(), planes)


def _column(
    rows: int, arrays: Iterator[Vector], lazily: bool, kind: str, dtype: Any, shape: list[Any]
) -> LazyColumn:
    dtype = described_dtype(dtype)
    if kind in ("fixed", "object"):
        return decode_array(dtype, next(arrays)).reshape(rows, *shape)
    sizes = decode_array(INT64, next(arrays))
    if lazily and kind == "sequence" and len(shape) == 1 and is_narrowed(dtype):
        return Scattered([Planes(dtype, next(arrays))], offsets_of(sizes)[:-1], sizes)
    flat = decode_array(dtype, next(arrays))
    if kind == "arrays":
        shapes = sizes.reshape(rows, len(shape))
        spans = zip(
            pairwise(offsets_of(shapes.prod(axis=1)).tolist()), shapes.tolist(), strict=True
        )
        return object_column(flat[start:stop].reshape(own) for (start, stop), own in spans)
    offsets = offsets_of(sizes)
    return _RAGGED[kind].from_spans(flat.reshape(offsets[-1], *shape[1:]), offsets[:-1], sizes)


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
