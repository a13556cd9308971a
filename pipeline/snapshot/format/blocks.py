"""Encodes blocks, as docs/snapshot-format.md specifies. A block is some whole rows.

Its record, which is part of the index, holds the lengths and the columns of small numbers. The
other values lie apart from it, in units.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple

import msgpack
import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.misfits import MISFITS
from pipeline.columns.spans import offsets_of
from pipeline.columns.values import (
    Column,
    kind_of,
)
from pipeline.errors import DataError
from pipeline.snapshot.format.arrays import (
    INT64,
    Vector,
    encode_array,
    is_narrowed,
)
from pipeline.snapshot.format.compression import compress
from pipeline.snapshot.format.objects import (
    UnstorableError,
    describe_dtype,
    pack_objects,
)
from pipeline.snapshot.format.units import (
    MOST_UNIT_BYTES,
    TOKEN_BYTES,
    BlockUnits,
    encode_units,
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
    # Blocks are stored in runs. A run's first block has all its units here, the others None.
    runs: list[list[bytes] | None]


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
    columns: Mapping[str, Column], borders: np.ndarray, compression: str, run_bytes: int
) -> EncodedBlocks:
    """A block for the rows between each two `borders`."""
    flats = {name: _Flat.of(column) for name, column in columns.items()}
    layouts = [[name, f.kind, describe_dtype(f.values.dtype), f.shape] for name, f in flats.items()]
    sizes = {}  # The bytes of one value, for the columns that are stored in units.
    for name, flat in flats.items():
        if name != MISFITS and not flat.is_indexed:
            with _naming_unstorable(name):
                sizes[name] = flat.value_bytes
    row_bytes = sum(len(flats[name].values) * size for name, size in sizes.items()) / borders[-1]
    vectors: list[Vector | list[BlockUnits]] = []
    for name, flat in flats.items():
        if flat.sizes is not None:
            vectors.append(encode_array(flat.sizes.ravel(), borders * flat.sizes.shape[1]))
        with _naming_unstorable(name):
            if name in sizes:
                vectors.append(_units_of(flat, borders, sizes[name], row_bytes, compression))
            else:
                vectors.append(encode_array(flat.values, flat.offsets[borders]))
    in_units = [vector for vector in vectors if isinstance(vector, list)]
    runs, offsets = _in_runs(in_units, len(borders) - 1, run_bytes)
    packed, counts = msgpack.packb(layouts), np.diff(borders).tolist()
    records = [_record(i, n, packed, vectors, iter(offsets[i])) for i, n in enumerate(counts)]
    return EncodedBlocks(layouts, compress(compression, records), runs)


@contextmanager
def _naming_unstorable(name: str) -> Iterator[None]:
    try:
        yield
    except UnstorableError as error:
        raise DataError(
            f"snapshot: column {name!r} holds a value of type {error}, which cannot be stored;"
            " map() it to arrays, numbers, text, bytes, lists or dicts"
        ) from None


def _units_of(
    flat: _Flat, borders: np.ndarray, value_bytes: float, row_bytes: float, compression: str
) -> list[BlockUnits]:
    ends = flat.offsets[borders]
    if row_bytes < _SHORT_ROW_BYTES:
        cuts = np.unique(ends)
    else:
        longest = _LONGEST_TOKENS * prod(flat.shape[1:]) if flat.is_tokens else None
        cuts = unit_borders(flat.offsets, value_bytes, longest, ends)
    return encode_units(flat.values, cuts, ends, compression, token_ids=flat.is_tokens)


def _in_runs(
    columns: list[list[BlockUnits]], blocks: int, run_bytes: int
) -> tuple[list[list[bytes] | None], list[list[int]]]:
    """`EncodedBlocks.runs`, and for each block where each column's units start in their run.

    A run holds one column after another, so that one read in order gets many blocks of a column.
    """
    runs: list[list[bytes] | None] = [None] * blocks
    offsets: list[list[int]] = [[] for _ in range(blocks)]
    ends = list(accumulate(sum(column[i].size for column in columns) for i in range(blocks)))
    first = 0
    while first < blocks:
        end = bisect_right(ends, run_bytes + (ends[first - 1] if first else 0), lo=first + 1)
        pieces, offset = list[bytes](), 0
        for column, block in product(columns, range(first, end)):
            offsets[block].append(offset)
            pieces += column[block].pieces
            offset += column[block].size
        runs[first], first = pieces, end
    return runs, offsets


def _record(
    block: int,
    rows: int,
    layouts: bytes,
    vectors: list[Vector | list[BlockUnits]],
    offsets: Iterator[int],
) -> list[bytes]:
    """The header and every vector's first plane, then every second plane, and so on."""
    described: list[Any] = []
    levels: list[list[Any]] = [[] for _ in range(INT64.itemsize)]
    for vector in vectors:
        if isinstance(vector, list):
            described.append((*vector[block].encoding, next(offsets), vector[block].listed))
            continue
        described.append((vector.bases[block], len(vector.planes), len(vector.planes[0][block])))
        for level, plane in zip(levels, vector.planes, strict=False):
            level.append(plane[block])
    header = msgpack.packb((rows, layouts, described))
    levels[0][:0] = [len(header).to_bytes(4, "little"), header]
    return [b"".join(level) for level in levels if level]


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
