"""Tables: rows that can be chosen, reordered and joined without copying their values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.conversion import as_column
from pipeline.columns.hashing import scramble
from pipeline.columns.joining import holder_of, interleaved, join_columns
from pipeline.columns.misfits import (
    MISFITS,
    late_columns,
    no_misfits,
    renamed_misfits,
    rows_with,
    with_true_values,
)
from pipeline.columns.scattered import Scattered, is_deferred
from pipeline.columns.values import (
    RAGGED_TYPES,
    Column,
    Kind,
    LazyColumn,
    Spec,
    bytes_per_row,
    bytes_per_value,
    collected,
    kind_of,
    object_column,
    spec_of,
)
from pipeline.errors import DataError

Index = slice | np.ndarray

# An example's key is a few integers. It names the example in errors and seeds its randomness.
CHUNK = 0  # The chunk of the source that holds it.
PLACE = 1  # Rises within a chunk: a byte offset or a row number, as the source likes.
SOURCE = 2  # Which input of a mixture it came from.
SALT = 3  # Tells apart the passes over it, and the pieces cut from it.
SPAN = 4  # For such a piece, which of the tokens it has; see `members.spans`. It seeds nothing.
KEY_COLUMNS = 5

MEMBERS = "\0members"  # A hidden column of packed rows and batches; see `members.py`.


def make_keys(chunks: np.ndarray | int, places: np.ndarray) -> np.ndarray:
    keys = np.zeros((len(places), KEY_COLUMNS), np.int64)
    keys[:, CHUNK], keys[:, PLACE] = chunks, places
    return keys


def salted(keys: np.ndarray, salt: np.ndarray | int) -> np.ndarray:
    """Keys that name the same examples but draw other random numbers."""
    keys = keys.copy()
    keys[:, SALT] = scramble(keys[:, SALT], salt).view(np.int64)
    return keys


_LONG_ROW_BYTES = 2048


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
    def settled(self) -> Table:
        """The same table with the values that lie in several buffers collected into one.

        That is cheaper once than piece by piece. Long rows stay where they are, and values that
        are not in memory are not read.
        """

    @abstractmethod
    def compacted(self) -> Table:
        """A copy that keeps no other rows in memory. Values that are not in memory are not read."""

    def trimmed(self, whole_bytes: int) -> Table:
        """This table, compacted if it is a small part of the `whole_bytes` that it was cut from.

        A window of many such parts would otherwise keep each whole in memory.
        """
        is_small = whole_bytes and len(self) and 3 * self.row_bytes().sum() < whole_bytes
        return self.compacted() if is_small else self

    def part(self, index: Index) -> Table:
        """`take`, for a caller that discards the other rows."""
        taken = self.take(index)
        return taken if len(taken) == len(self) else taken.trimmed(int(self.row_bytes().sum()))

    @abstractmethod
    def row_bytes(self) -> np.ndarray:
        """About how large each row is."""

    @abstractmethod
    def spec(self) -> dict[str, Spec]:
        """The dtypes and shapes of one row."""

    @property
    @abstractmethod
    def keys(self) -> np.ndarray:
        """A key for each row, as int64 [rows, KEY_COLUMNS]."""


class Columns(Table):
    """Named columns of equal length. Once gathered, a batch is a row whose values are arrays.

    One of the columns given may be `MISFITS`, which is hidden; see `misfits.py`.
    """

    def __init__(
        self, columns: Mapping[str, LazyColumn], keys: np.ndarray, index: np.ndarray | None = None
    ) -> None:
        # Successive choices of rows compose in `index`; a column follows it only when asked for.
        self._columns, self._keys, self._index = columns, keys, index
        self._settled: Columns | None = None

    def __len__(self) -> int:
        return len(self._keys if self._index is None else self._index)

    def __getitem__(self, name: str) -> Column:
        column, misfits = self._stored(name), self.misfits
        return column if misfits is None else with_true_values(name, column, misfits)

    def _stored(self, name: str) -> Column:
        return collected(self.settled_column(name))

    def settled_column(self, name: str) -> LazyColumn:
        """The column as it is stored. It is `Scattered` if its rows are long or not in memory."""
        return (self.settled() if _can_settle(self._columns[name]) else self).lazy(name)

    @property
    def stored_names(self) -> list[str]:
        return [name for name in self._columns if name != MEMBERS]

    @property
    def stored(self) -> dict[str, Column]:
        """The columns as `Columns` takes them: with blanks for misfits, and with `MISFITS`."""
        return {name: self._stored(name) for name in self.stored_names}

    @property
    def _visible(self) -> dict[str, LazyColumn]:
        return {
            name: column for name, column in self._columns.items() if name not in (MISFITS, MEMBERS)
        }

    @property
    def misfits(self) -> np.ndarray | None:
        return self.lazy(MISFITS) if MISFITS in self._columns else None

    @property
    def members(self) -> Any:
        """A `Ragged` of the records of each row's examples, if the rows come from a plan."""
        return self._stored(MEMBERS) if MEMBERS in self._columns else None

    def with_members(self, members: Ragged | None) -> Columns:
        columns = {name: self.lazy(name) for name in self.stored_names}
        return Columns(columns if members is None else {**columns, MEMBERS: members}, self.keys)

    def misfit_rows(self, names: Collection[str]) -> np.ndarray:
        """The rows in which any of these columns has a value that its array cannot hold."""
        misfits = self.misfits
        return np.zeros(0, np.int64) if misfits is None else rows_with(misfits, names)

    def lazy(self, name: str) -> Any:
        """A column for `with_columns`, which may be `Scattered`."""
        return self._chosen(self._columns[name])

    def settled(self) -> Columns:
        spread = (each for each in self._columns.values() if isinstance(each, Scattered))
        if self._settled is None and not any(_can_settle(self._chosen(each)) for each in spread):
            return self
        if self._settled is None:
            self._settled = Columns(_merged([self], _settled_column), self.keys)
        return self._settled

    def compacted(self) -> Columns:
        columns = {name: self.settled_column(name).copy() for name in self._columns}
        return Columns(columns, self.keys.copy())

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
        return {name: self[name] for name in self._visible}

    @property
    def late_columns(self) -> dict[str, Column]:
        """The keys that some of these rows have, though the dataset has no such column."""
        return late_columns(self._columns, self.misfits)

    def _with_promoted(self, names: Collection[str]) -> Columns:
        """Makes a column of each of these that every row has as a late key.

        A function that gives such a key a default looks, on these rows, like one that passes it on.
        """
        if (misfits := self.misfits) is None:
            return self
        late = [name for name in names if name not in self._columns]
        whole = [name for name in late if len(self.misfit_rows([name])) == len(self)]
        columns = {name: as_column(name, [entry[name] for entry in misfits]) for name in whole}
        return self.with_columns(columns) if columns else self

    @property
    def kinds(self) -> dict[str, Kind]:
        return {name: kind_of(column) for name, column in self._visible.items()}

    def lengths(self, name: str) -> np.ndarray:
        """The length of each row of a sequence column, or of an array of [rows, length, ...]."""
        column = self._columns[name]
        if not isinstance(column, np.ndarray) and kind_of(column) in RAGGED_TYPES:
            return self._chosen(column.lengths)
        if not (shape := spec_of(column).shape):
            raise DataError(f"column {name!r} holds single values, so it has no length")
        return np.full(len(self), shape[0])

    def with_columns(
        self, changes: Mapping[str, LazyColumn], keys: np.ndarray | None = None
    ) -> Columns:
        """These rows with some columns replaced or added, and with other keys if given."""
        names = {**self._columns, **changes}
        columns = {name: changes[name] if name in changes else self.lazy(name) for name in names}
        if (misfits := self.misfits) is not None and changes and MISFITS not in changes:
            columns[MISFITS] = renamed_misfits(misfits, lambda n: None if n in changes else n)
        return Columns(columns, self.keys if keys is None else keys)

    def renamed(self, names: Mapping[str, str]) -> Columns:
        """Only the columns in `names`, each under the name that it maps to."""
        columns = {new: self._columns[old] for old, new in names.items()}
        columns |= {MEMBERS: self._columns[MEMBERS]} if MEMBERS in self._columns else {}
        table = Columns(columns, self._keys, self._index)
        if (misfits := self.misfits) is None:
            return table
        misfits = renamed_misfits(misfits, names.get)
        return table.with_columns({MISFITS: misfits}) if np.count_nonzero(misfits) else table

    def take(self, index: Index) -> Columns:
        if self._index is not None:
            return Columns(self._columns, self._keys, self._index[index])
        if isinstance(index, slice):
            columns = {name: column[index] for name, column in self._columns.items()}
            return Columns(columns, self._keys[index])
        return Columns(self._columns, self._keys, index)

    def join(self, others: Sequence[Columns]) -> Columns:
        parts = [self, *others]
        if any(MISFITS in part._columns for part in parts):
            names = dict.fromkeys(name for part in parts for name in part._visible)
            parts = [part._with_promoted(names) for part in parts]
            parts = [
                p if MISFITS in p._columns else p.with_columns({MISFITS: no_misfits(len(p))})
                for p in parts
            ]
        if len({MEMBERS in part._columns for part in parts}) > 1:
            parts = [part.with_members(None) for part in parts]
        for other in parts[1:]:
            if other._columns.keys() != parts[0]._columns.keys():
                raise DataError(
                    f"some examples have the columns {list(self._visible)} and others"
                    f" {list(other._visible)}"
                )
        return Columns(_merged(parts, join_columns), np.concatenate([p.keys for p in parts]))

    def gather(self) -> Columns:
        return self

    def row_bytes(self) -> np.ndarray:
        sizes = np.zeros(len(self), np.int64)
        for column in self._visible.values():
            if not isinstance(column, np.ndarray) and kind_of(column) != "object":
                sizes += self._chosen(column.lengths) * bytes_per_value(column)
            else:
                size = bytes_per_row(column)
                sizes += size if isinstance(size, int) else self._chosen(size)
        return sizes

    def spec(self) -> dict[str, Spec]:
        return {name: spec_of(column) for name, column in self._visible.items()}

    def owned(self) -> Columns:
        """A copy that a user may keep and change without touching any buffer of ours."""
        columns = {name: _owned_column(self.settled_column(name)) for name in self._columns}
        return Columns(columns, self.keys)

    def outlines(self) -> Iterator[dict[str, Any]]:
        """As `rows`, but arrays that would have to be read are blank, with only the right shape."""
        blanks = {}
        for name in self._visible:
            if is_deferred(column := self.lazy(name)) and (shapes := column.shapes()) is not None:
                blanks[name] = object_column(np.broadcast_to(0, shape) for shape in shapes)
        return self.with_columns(blanks).rows()

    def rows(self) -> Iterator[dict[str, Any]]:
        """A dict for each row."""
        rows: list[dict[str, Any]] = [{} for _ in range(len(self))]
        for name in self._visible:  # Twice as quick as dict(zip(...)) for each row.
            for row, value in zip(rows, self._stored(name), strict=True):
                row[name] = value
        if (misfits := self.misfits) is not None:
            for row, entry in zip(rows, misfits, strict=True):
                row.update(entry or ())
        return iter(rows)


def _can_settle(column: LazyColumn) -> bool:
    if not isinstance(column, Scattered) or is_deferred(column):
        return False
    # Long rows are as quick to gather from many buffers as from one. Collecting them would only
    # help if it freed memory.
    size, held = int(column.lengths.sum()), sum(store.shape[0] for store in column.stores)
    return bool(size * bytes_per_value(column) <= _LONG_ROW_BYTES * len(column)) or 2 * size < held


def _settled_column(name: str, parts: list[LazyColumn]) -> LazyColumn:
    return collected(parts[0]) if _can_settle(parts[0]) else parts[0]


def _owned_column(column: LazyColumn) -> Column:
    if isinstance(column, Scattered):
        return collected(column)
    return column if isinstance(column, Bytes) else column.copy()


def _merged(
    tables: Sequence[Columns], merge: Callable[[str, list[LazyColumn]], LazyColumn]
) -> dict[str, LazyColumn]:
    """For each name, `merge` of the tables' columns, which must keep their rows in order."""
    # Fields of one line lie interleaved in one buffer. Merged as one column, they are a memcpy of
    # each buffer; merged apart, each would be a gather.
    sharing: dict[object, list[str]] = {}
    for name in tables[0]._columns:
        sharing.setdefault(tuple(holder_of(t._columns[name]) for t in tables), []).append(name)
    columns: dict[str, LazyColumn] = {}
    for names in sharing.values():
        merged = merge(names[0], [interleaved([t.lazy(name) for name in names]) for t in tables])
        columns |= {name: merged[i :: len(names)] for i, name in enumerate(names)}
    return {name: columns[name] for name in tables[0]._columns}


EMPTY = Columns({}, make_keys(0, np.zeros(0)))


def join_tables(tables: Sequence[Table]) -> Table:
    filled = [table for table in tables if len(table)]
    if len(filled) <= 1:
        return filled[0] if filled else EMPTY
    if len(set(map(type, filled))) > 1:
        filled = [table.gather() for table in filled]
    return filled[0].join(filled[1:])
