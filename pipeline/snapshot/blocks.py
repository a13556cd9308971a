"""The stored block: some whole rows of every column, as docs/snapshot-format.md specifies."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise, zip_longest
from math import prod
from operator import itemgetter
from typing import Any

import msgpack
import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.scattered import Scattered
from pipeline.columns.spans import offsets_of
from pipeline.engine.values import Column, LazyColumn, kind_of, object_column
from pipeline.errors import DataError
from pipeline.snapshot.arrays import INT64, Encoded, Planes, decode_array, encode_array, is_narrowed
from pipeline.snapshot.compression import compressor
from pipeline.snapshot.objects import UnstorableError, describe_dtype, described_dtype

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
    compress, packed, blocks = compressor(compression, not only_ids), msgpack.packb(layouts), []
    for number, (start, stop) in enumerate(pairwise(borders.tolist())):
        parts = [array[number] for array in arrays]
        sizes = [[base, len(planes), len(planes[0])] for base, planes in parts]
        header = msgpack.packb([stop - start, packed, sizes])
        blocks.append(compress(_sections(header, parts)))
    return layouts, blocks


def _sections(header: bytes, parts: Sequence[Encoded]) -> list[bytes]:
    """Every array's first plane, then every second one, and so on: like bytes lie together."""
    levels = zip_longest(*(planes for _, planes in parts), fillvalue=b"")
    first = [len(header).to_bytes(4, "little"), header, *next(levels, ())]
    return [b"".join(level) for level in (first, *levels)]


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
    for packed, run in groupby(map(_parse, payloads), itemgetter(1)):
        counts, _, parts = zip(*run, strict=True)
        rows, arrays = sum(counts), zip(*parts, strict=True)
        layouts = msgpack.unpackb(packed)
        yield rows, {name: _column(rows, arrays, lazily, *layout) for name, *layout in layouts}


def _parse(payload: Any) -> tuple[int, bytes, list[Encoded]]:
    view = memoryview(payload)
    at = 4 + int.from_bytes(view[:4], "little")
    rows, packed, sizes = msgpack.unpackb(view[4:at])
    parts: list[Encoded] = [(base, []) for base, _, _ in sizes]
    level, waiting = 0, list(zip(parts, sizes, strict=True))
    while waiting:
        for (_, planes), (_, _, size) in waiting:
            planes.append(view[at : at + size])
            at += size
        level += 1
        waiting = [entry for entry in waiting if entry[1][1] > level]
    return rows, packed, parts


def _column(
    rows: int, arrays: Iterator[Any], lazily: bool, kind: str, dtype: Any, shape: list[Any]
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
