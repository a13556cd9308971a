"""Tables: rows that can be chosen, reordered and joined without copying their values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.hashing import scramble
from pipeline.engine.values import (
    Column,
    Kind,
    Spec,
    bytes_per_row,
    interleaved,
    join_columns,
    kind_of,
    spec_of,
)
from pipeline.errors import DataError

Index = slice | np.ndarray

# An example's key is four integers. It names the example in errors and seeds its randomness.
CHUNK = 0  # The chunk of the source that holds it.
PLACE = 1  # Rises within a chunk: a byte offset or a row number, as the source likes.
SOURCE = 2  # Which input of a mixture it came from.
SALT = 3  # Tells apart the passes over it, and the pieces cut from it.


def make_keys(chunks: np.ndarray | int, places: np.ndarray) -> np.ndarray:
    keys = np.zeros((len(places), 4), np.int64)
    keys[:, CHUNK], keys[:, PLACE] = chunks, places
    return keys


def salted(keys: np.ndarray, salt: np.ndarray | int) -> np.ndarray:
    """Keys that name the same examples but draw other random numbers."""
    keys = keys.copy()
    keys[:, SALT] = scramble(keys[:, SALT], salt).view(np.int64)
    return keys


class Table(ABC):
    """Examples (`Columns`), or a plan that groups them (`Packed`, `Batches`)."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, index: Index) -> Table:
        """The rows at a slice, or at integer indices."""

    @abstractmethod
    def join(self, others: Sequence[Any]) -> Table:
        """These rows, then those of other tables of this type."""

    @abstractmethod
    def gather(self) -> Columns:
        """Carries out the plan, if there is one."""

    @abstractmethod
    def row_bytes(self) -> np.ndarray:
        """About how large each row is."""

    @abstractmethod
    def spec(self) -> dict[str, Spec]:
        """The dtypes and shapes of one row."""

    @property
    @abstractmethod
    def keys(self) -> np.ndarray:
        """A key for each row, as int64 [rows, 4]."""


class Columns(Table):
    """Named columns of equal length. Once gathered, a batch is a row whose values are arrays."""

    def __init__(
        self, columns: Mapping[str, Column], keys: np.ndarray, index: np.ndarray | None = None
    ) -> None:
        # Successive choices of rows compose in `index`; a column follows it only when asked for.
        self._columns, self._keys, self._index = columns, keys, index

    def __len__(self) -> int:
        return len(self._keys if self._index is None else self._index)

    def __getitem__(self, name: str) -> Column:
        return self._chosen(self._columns[name])

    def _chosen(self, column: Any) -> Any:
        if self._index is None:
            return column
        if isinstance(column, np.ndarray) and column.flags.c_contiguous:
            return column.take(self._index, axis=0)  # Several times quicker than indexing.
        return column[self._index]

    @property
    def keys(self) -> np.ndarray:
        return self._chosen(self._keys)

    @property
    def columns(self) -> dict[str, Column]:
        return {name: self[name] for name in self._columns}

    @property
    def kinds(self) -> dict[str, Kind]:
        return {name: kind_of(column) for name, column in self._columns.items()}

    def lengths(self, name: str) -> np.ndarray:
        """The length of each row of a sequence column, or of an array of [rows, length, ...]."""
        column = self._columns[name]
        if isinstance(column, Ragged):
            return self._chosen(column.lengths)
        if column.ndim < 2:
            raise DataError(f"column {name!r} holds single values, so it has no length")
        return np.full(len(self), column.shape[1])

    def with_columns(self, changes: Mapping[str, Column]) -> Columns:
        return Columns({**self.columns, **changes}, self.keys)

    def renamed(self, names: Mapping[str, str]) -> Columns:
        """Only the columns in `names`, each under the name that it maps to."""
        columns = {new: self._columns[old] for old, new in names.items()}
        return Columns(columns, self._keys, self._index)

    def take(self, index: Index) -> Columns:
        if self._index is not None:
            return Columns(self._columns, self._keys, self._index[index])
        if isinstance(index, slice):
            columns = {name: column[index] for name, column in self._columns.items()}
            return Columns(columns, self._keys[index])
        return Columns(self._columns, self._keys, index)

    def join(self, others: Sequence[Columns]) -> Columns:
        parts = [self, *others]
        for other in others:
            if other._columns.keys() != self._columns.keys():
                raise DataError(
                    f"some examples have the columns {list(self._columns)} and others"
                    f" {list(other._columns)}"
                )
        # Fields of one line lie interleaved in one buffer. Joined as one column, they are a
        # memcpy of each buffer; joined apart, each would be a gather.
        sharing: dict[object, list[str]] = {}
        for name in self._columns:
            held = [part._columns[name] for part in parts]
            buffers = tuple((type(c), id(getattr(c, "buffer", None))) for c in held)
            ragged = all(isinstance(column, Ragged) for column in held)
            sharing.setdefault(buffers if ragged else name, []).append(name)
        columns: dict[str, Column] = {}
        for names in sharing.values():
            joined = join_columns(names[0], [interleaved([p[n] for n in names]) for p in parts])
            columns |= {name: joined[i :: len(names)] for i, name in enumerate(names)}
        keys = np.concatenate([part.keys for part in parts])
        return Columns({name: columns[name] for name in self._columns}, keys)

    def gather(self) -> Columns:
        return self

    def row_bytes(self) -> np.ndarray:
        sizes = np.zeros(len(self), np.int64)
        for column in self._columns.values():
            if isinstance(column, Ragged):
                sizes += self._chosen(column.lengths) * bytes_per_row(column.buffer)
            else:
                size = bytes_per_row(column)
                sizes += size if isinstance(size, int) else self._chosen(size)
        return sizes

    def spec(self) -> dict[str, Spec]:
        return {name: spec_of(column) for name, column in self._columns.items()}

    def owned(self) -> Columns:
        """A copy that a user may keep and change without touching any buffer of ours."""
        columns = {
            name: column if isinstance(column, Bytes) else column.copy()
            for name, column in self.columns.items()
        }
        return Columns(columns, self.keys)

    def rows(self) -> Iterator[dict[str, Any]]:
        """A dict for each row."""
        if not self._columns:
            return ({} for _ in range(len(self)))
        rows = zip(*self.columns.values(), strict=True)
        return map(dict, map(partial(zip, list(self._columns)), rows))


EMPTY = Columns({}, make_keys(0, np.zeros(0)))


def join_tables(tables: Sequence[Table]) -> Table:
    filled = [table for table in tables if len(table)]
    if len(filled) <= 1:
        return filled[0] if filled else EMPTY
    if len(set(map(type, filled))) > 1:
        filled = [table.gather() for table in filled]
    return filled[0].join(filled[1:])
