"""Examples that are already in memory."""

from abc import abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.columns.spans import span_indices
from pipeline.columns.table import PLACE, Columns, make_keys
from pipeline.columns.values import Column, bytes_per_row, kind_of, spec_of
from pipeline.engine.block import BLOCK_BYTES
from pipeline.engine.facts import Kinds
from pipeline.engine.threads import Workers
from pipeline.sources.base import Piece, SeekableSource, chunk_size
from pipeline.sources.samples import Sample, Sampled, digest_of_parts, digest_of_rows

_SAMPLED_CHUNKS = 4096  # That is all of an input up to some hundred thousand rows.


class ChunkedRows(SeekableSource, Sampled):
    """A chunk is a range of rows. A row's `PLACE` is its number."""

    @property
    @abstractmethod
    def num_rows(self) -> int: ...

    @abstractmethod
    def rows_in(self, size: int) -> int:
        """How many rows make about `size` bytes."""

    @cached_property
    def chunk_rows(self) -> int:
        return chunk_size(self.num_rows, 1, max(1, min(128, self.rows_in(32 << 10))))

    @property
    def num_chunks(self) -> int:
        return -(-self.num_rows // self.chunk_rows)

    def count_rows(self, chunks: range) -> int | None:
        missing = -self.num_rows % self.chunk_rows if self.num_chunks - 1 in chunks else 0
        return len(chunks) * self.chunk_rows - missing

    def sample(self, workers: Workers, like: Sample | None) -> Sample:
        return self._sample

    @cached_property
    def _sample(self) -> Sample:
        step = -(-self.num_chunks // _SAMPLED_CHUNKS)
        if not step:
            return {}
        chunks = np.arange(0, self.num_chunks, step)
        groups = np.array_split(chunks, -(-len(chunks) // self.chunks_per_block))
        digests = (digest_of_rows(self.read(group).table).encode() for group in groups)
        return {"the digest of its values": digest_of_parts(digests)}

    def rows_and_keys(self, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = chunks * self.chunk_rows
        sizes = np.minimum(self.chunk_rows, self.num_rows - starts)
        rows = span_indices(starts, sizes)
        return rows, make_keys(np.repeat(chunks, sizes), rows)


@dataclass(frozen=True, eq=False, repr=False)
class Arrays(ChunkedRows):
    name = "from_arrays"
    columns: Mapping[str, Column] = field(repr=False)

    def __post_init__(self) -> None:
        lengths = {name: len(column) for name, column in self.columns.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"from_arrays needs columns of one length, and was given {lengths}")

    @property
    def num_rows(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def length(self) -> int:
        return self.num_rows

    @property
    def kinds(self) -> Kinds:
        return {name: kind_of(column) for name, column in self.columns.items()}

    @cached_property
    def _bytes(self) -> int:
        sizes = map(bytes_per_row, self.columns.values())
        return sum(int(np.broadcast_to(size, self.length).sum()) for size in sizes)

    def rows_in(self, size: int) -> int:
        return size * self.length // max(1, self._bytes)

    @property
    def chunks_per_block(self) -> int:
        # Sequences are read as spans and not copied, so blocks can afford to be large.
        return max(1, 4 * BLOCK_BYTES * self.num_chunks // max(1, self._bytes + 32 * self.length))

    def parameters(self) -> dict[str, Any]:
        specs = {name: repr(tuple(spec_of(column))) for name, column in self.columns.items()}
        return {"columns": specs, "length": self.length, "bytes": self._bytes}

    def read(self, chunks: np.ndarray) -> Piece:
        rows, keys = self.rows_and_keys(chunks)
        index = slice(rows[0], rows[-1] + 1) if (np.diff(chunks) == 1).all() else rows
        return Piece(Columns(self._columns_at(index), keys))

    def _columns_at(self, index: Any) -> dict[str, Column]:
        # A function that changes a nested object in place must not change later passes.
        chosen = {name: column[index] for name, column in self.columns.items()}
        return {name: deepcopy(c) if kind_of(c) == "object" else c for name, c in chosen.items()}

    def slice(self, start: int, stop: int) -> Columns:
        rows = np.arange(start, stop)
        columns = self._columns_at(np.s_[start:stop])
        return Columns(columns, make_keys(rows // self.chunk_rows, rows))

    def locate(self, key: np.ndarray) -> str:
        return f"from_arrays, example {key[PLACE]}"
