"""Units: the small pieces in which values are stored, each compressed and checksummed by itself."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, groupby, pairwise, product
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import msgpack
import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from pipeline.columns.scattered import Location, new_buffer
from pipeline.columns.spans import are_end_to_end, merged_spans, offsets_of, span_indices
from pipeline.snapshot.format.arrays import (
    Vector,
    decode_array,
    decode_narrow,
    decode_planes,
    encode_array,
    encode_narrow,
    is_narrowed,
)
from pipeline.snapshot.format.compression import OWN_TABLE_BYTES, compress, decompress
from pipeline.snapshot.format.shards import Allowance, ShardFiles

# A unit is about as large as a row, within these limits. Smaller ones would compress worse and
# decode more slowly, and larger ones would make a rank read more of other ranks' rows.
LEAST_UNIT_BYTES, MOST_UNIT_BYTES = 2048, 8192
TOKEN_BYTES = 4  # What an integer counts as, whatever its dtype.

_CHECKSUM_BYTES = 8
_CROWDED_UNIT_ROWS = 64  # With this many rows in a unit, every rank needs nearly every unit.
_LEAST_SHARE_ASKED = 1 / 256  # A source that gives a gather less is one of many in a mixture.
_OBJECT_BYTES = 256
_PIECE_BYTES = 2 << 20
# A mixture of hundreds of snapshots cannot keep the values of all their windows.
_KEPT_BYTES = Allowance(256 << 20)


class BlockUnits(NamedTuple):
    """One column's units in one block."""

    encoding: tuple[int, int, bool]  # The base, the width, and whether integers are in planes.
    listed: bytes  # The salt, the counts and the sizes. A plan has no need to unpack them.
    pieces: list[bytes]  # Each unit, and then its checksum.
    size: int


def unit_borders(
    offsets: np.ndarray, value_bytes: float, longest: int | None, block_borders: np.ndarray
) -> np.ndarray:
    """Where to cut the values of rows that start at `offsets`.

    A unit starts where a row starts, or a multiple of `longest` values into a row. Rows that
    `pack` splits at such a multiple then share no unit.
    """
    starts = offsets[:-1]
    if longest:
        pieces = -(-np.diff(offsets) // longest)
        starts = np.repeat(starts, pieces) + longest * span_indices(0, pieces)
    mean_row_bytes = offsets[-1] * value_bytes / (len(offsets) - 1)
    stretch = max(1, int(np.clip(mean_row_bytes, LEAST_UNIT_BYTES, MOST_UNIT_BYTES) / value_bytes))
    return np.union1d(starts[np.diff(starts // stretch, prepend=-1) != 0], block_borders)


def encode_units(
    flat: np.ndarray,
    borders: np.ndarray,
    block_borders: np.ndarray,
    compression: str,
    *,
    token_ids: bool,
) -> list[BlockUnits]:
    counts, blocks = np.diff(borders).tolist(), []
    # Planes compress better only if each has its own Huffman table, and they decode more slowly.
    if in_planes := not is_narrowed(flat.dtype) or len(flat) >= OWN_TABLE_BYTES * len(counts):
        vector = encode_array(flat, borders)
        base, width = next(iter(vector.bases), 0), len(vector.planes)
        contents = list(zip(*vector.planes, strict=True))
    else:
        base, width, data = encode_narrow(flat)
        contents = [(data[start:stop],) for start, stop in pairwise((borders * width).tolist())]
    units = compress(compression, contents, token_ids=token_ids)
    for first, end in pairwise(borders.searchsorted(block_borders).tolist()):
        own, sizes = units[first:end], list(map(len, units[first:end]))
        # The salt ties each checksum to its place, so that a sound unit from elsewhere fails too.
        salt = xxh3_64_intdigest(own[0]) % 2**32 if own else 0
        checksums = map(xxh3_64_digest, own, range(salt, salt + len(own)))
        pieces = list(chain.from_iterable(zip(own, checksums, strict=True)))
        listed, size = msgpack.packb([salt, counts[first:end], sizes]), sum(map(len, pieces))
        blocks.append(BlockUnits((base, width, in_planes), listed, pieces, size))
    return blocks


class UnitSource(NamedTuple):
    """Where the values of some blocks lie, and how they will be asked for."""

    files: ShardFiles
    compression: str
    shards: np.ndarray  # For each block, the number of its shard and where its values start there.
    offsets: np.ndarray
    all_wanted: bool  # Whether this process is likely to ask for every row in the end.


class _Units(NamedTuple):
    """One entry for each unit of a store."""

    borders: np.ndarray  # In values. It has one entry more.
    blocks: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    seeds: np.ndarray


class _Piece:
    """Some consecutive units, which one thread decodes."""

    def __init__(self, units: np.ndarray) -> None:
        self.units, self.lock, self.is_done = units, threading.Lock(), False


class UnitStore:
    """A `Store` of one column's values in some blocks. It reads the units that hold what is asked.

    A shuffle asks for a block's rows a few at a time. So where all units will be needed in the
    end, the store reads them at once, and keeps them for as long as a window refers to it.
    """

    def __init__(
        self,
        source: UnitSource,
        described: Sequence[Sequence[Any]],
        dtype: np.dtype,
        shape: tuple[int, ...],
        rows: int,
    ) -> None:
        self._source, self._rows, self.dtype, self.shape = source, rows, dtype, shape
        self._described = described  # What each block's record says of the column's values.
        self._kept: np.ndarray | None = None
        self._filling: tuple[np.ndarray, list[_Piece]] | None = None
        self._lock = threading.Lock()

    @property
    def location(self) -> Location:
        return self._source.files.location if self._kept is None else "disk"

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._kept is not None:
            return self._kept, starts
        if not lengths.any():
            return np.empty((0, *self.shape[1:]), self.dtype), lengths
        if are_end_to_end(starts, lengths):
            values, first = self._read_spans(starts[:1], starts[-1:] + lengths[-1])
            return values, starts + (first - starts[0])
        is_in_order = (starts[1:] >= starts[:-1]).all()  # Such a reader will not come back.
        if not is_in_order and (kept := self._keep(lengths.sum())) is not None:
            return kept, starts
        filled = lengths > 0
        starts = np.where(filled, starts, starts[filled.argmax()])
        return self._read_spans(starts, starts + np.maximum(lengths, 1))

    def _keep(self, asked: int) -> np.ndarray | None:
        """All the values, if keeping them is worth it and there is room."""
        count = len(self._units.sizes)
        crowded = self._rows >= _CROWDED_UNIT_ROWS * count
        is_busy = self._source.all_wanted and asked >= _LEAST_SHARE_ASKED * self.shape[0]
        if not (crowded or is_busy):
            return None
        with self._lock:
            if self._filling is None and (crowded or _KEPT_BYTES.grant(self, self._size)):
                # The network's latency is paid once for each piece, so there one piece is best.
                pieces = 1 if self.location == "remote" else -(-self._size // _PIECE_BYTES)
                parts = np.array_split(np.arange(count), min(pieces, count))
                self._filling = new_buffer(self.shape, self.dtype), [_Piece(part) for part in parts]
        if self._filling is None:
            return None
        values, pieces_left = self._filling
        # Threads that need the same store share the work, and then wait for each other's pieces.
        for wait, piece in product((False, True), pieces_left):
            if piece.lock.acquire(wait):
                try:
                    if not piece.is_done:
                        start, stop = self._units.borders[[piece.units[0], piece.units[-1] + 1]]
                        values[start:stop], piece.is_done = self._decoded(piece.units), True
                finally:
                    piece.lock.release()
        self._kept = values
        return values

    @property
    def _size(self) -> int:
        return prod(self.shape) * (_OBJECT_BYTES if self.dtype.hasobject else self.dtype.itemsize)

    def _read_spans(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values of the units that these spans touch, and where each span starts in them."""
        borders = self._units.borders
        firsts, ends = borders.searchsorted(starts, "right") - 1, borders.searchsorted(stops)
        firsts, ends, run = merged_spans(firsts, ends, 0)
        shifts = offsets_of(borders[ends] - borders[firsts])[:-1] - borders[firsts]
        return self._decoded(span_indices(firsts, ends - firsts)), starts + shifts[run]

    @cached_property
    def _units(self) -> _Units:
        *_, offsets, packed = zip(*self._described, strict=True)
        salts, counts, sizes = zip(*map(msgpack.unpackb, packed), strict=True)
        in_block = np.fromiter(map(len, counts), np.int64)
        blocks = np.repeat(np.arange(len(counts), dtype=np.int32), in_block)
        stored = np.fromiter(chain.from_iterable(sizes), np.int64) + _CHECKSUM_BYTES
        ends = offsets_of(stored)
        origins = self._source.offsets + offsets - ends[offsets_of(in_block)[:-1]]
        return _Units(
            offsets_of(np.fromiter(chain.from_iterable(counts), np.int64)) // prod(self.shape[1:]),
            blocks,
            ends[:-1] + origins[blocks],
            stored,
            span_indices(np.array(salts), in_block),
        )

    def _payloads(self, numbers: np.ndarray) -> list[memoryview]:
        """Reads, checks and decompresses these units."""
        source, units = self._source, self._units
        shards, offsets = source.shards[units.blocks[numbers]], units.offsets[numbers]
        pieces = source.files.read(shards, offsets, units.sizes[numbers])
        bodies = [piece[:-_CHECKSUM_BYTES] for piece in pieces]
        found = list(map(xxh3_64_digest, bodies, units.seeds[numbers].tolist()))
        stored = [piece[-_CHECKSUM_BYTES:] for piece in pieces]
        if b"".join(found) != b"".join(stored):
            wrong = next(i for i, checksum in enumerate(found) if stored[i] != checksum)
            raise source.files.damaged(shards[wrong], offsets[wrong])
        return decompress(source.compression, bodies)

    def _decoded(self, numbers: np.ndarray) -> np.ndarray:
        """The values of these units, end to end."""
        encodings = [each[:3] for each in self._described]
        own = map(encodings.__getitem__, self._units.blocks[numbers].tolist())
        runs = groupby(zip(own, self._payloads(numbers), strict=True), itemgetter(0))
        parts = [_values(self.dtype, how, [payload for _, payload in run]) for how, run in runs]
        values = (
            parts[0]
            if len(parts) == 1
            else np.concatenate(parts, dtype=self.dtype, casting="unsafe")
        )
        return values.reshape(-1, *self.shape[1:])


def _values(dtype: np.dtype, encoding: Sequence[Any], payloads: list[memoryview]) -> np.ndarray:
    base, width, in_planes = encoding
    if not is_narrowed(dtype):
        return decode_array(dtype, Vector([], [payloads]))
    return (decode_planes if in_planes else decode_narrow)(dtype, base, width, payloads)
