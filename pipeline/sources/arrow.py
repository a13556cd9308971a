"""Parquet files, Arrow tables and Hugging Face datasets."""

import re
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of, span_indices
from pipeline.engine.block import BLOCK_BYTES, Steps
from pipeline.engine.stage import SETTING, Kinds, Request
from pipeline.engine.table import CHUNK, EMPTY, PLACE, make_keys
from pipeline.errors import DataError
from pipeline.sources.arrow_columns import column_kinds, import_arrow, piece_of
from pipeline.sources.base import Piece, SeekableSource, SequentialSource, chunk_size
from pipeline.sources.files import File, Files, is_url

# Part of the order of a shuffle, and so of saved state.
_PIECE_BYTES, _PIECE_ROWS = 1 << 20, 16_384
_WHOLE_GROUP_BYTES = 4 << 20
_PIECES_DECODED = 4  # At a time: Arrow's threads gain nothing on less.


@contextmanager
def open_parquet(file: File, metadata: Any = None, place: str = "") -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`, whose complaints become `DataError`s."""
    pa = import_arrow()
    from pyarrow import parquet

    with file.open() as stream:
        try:
            # Given a path, Arrow reads without the GIL. The buffer keeps it from loading a whole
            # row group at once.
            with parquet.ParquetFile(
                stream if is_url(file.path) else file.path,
                metadata=metadata,
                buffer_size=BLOCK_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as reader:
                yield reader
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = str(error).strip()
            raise DataError(f"{file.path}{place}: cannot be read as Parquet: {cause!r}") from None


@dataclass(frozen=True, eq=False, repr=False)
class Parquet(SequentialSource):
    """A chunk is a row group. A row's `PLACE` is its number in the file, from 0."""

    name = "read_parquet"
    files: Files
    names: tuple[str, ...] | None = None
    dtypes: Mapping[str, str] = field(default_factory=dict)
    skip_bad: bool = False
    arrow_threads: bool = field(default=False, metadata=SETTING, repr=False)

    def __post_init__(self) -> None:
        _ = self.kinds

    @cached_property
    def _schema(self) -> Any:
        with open_parquet(self.files[0]) as reader:
            return reader.schema_arrow

    @cached_property
    def kinds(self) -> Kinds:
        names = chosen_names(self.files[0].path, self._schema.names, self.names, self.dtypes)
        return column_kinds(self._schema, names, self.dtypes)

    @cached_property
    def _footers(self) -> list[Any]:
        footers = []
        for file in self.files:
            with open_parquet(file) as reader:
                self._check_schema(file, reader.schema_arrow)
                footers.append(reader.metadata)
        return footers

    def _check_schema(self, file: File, schema: Any) -> None:
        def described(schema: Any) -> dict[str, str]:
            # Writers differ in the width of offsets and in the name that they give to list items.
            fields = (each for each in schema if self.names is None or each.name in self.names)
            return {
                each.name: re.sub(r"large_|(?<=list<)\w+: ", "", str(each.type)) for each in fields
            }

        if described(schema) != described(self._schema):
            raise DataError(
                f"{file.path}: it has the columns {described(schema)}, but {self.files[0].path}"
                f" has {described(self._schema)}; pass columns= to read those that agree"
            )

    @cached_property
    def _groups(self) -> list[tuple[int, int, int]]:
        """For each row group: its file, its number there, and the number of its first row."""
        groups = []
        for number, footer in enumerate(self._footers):
            rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
            firsts = offsets_of(np.array(rows, np.int64)).tolist()
            groups += [(number, group, firsts[group]) for group in range(len(rows)) if rows[group]]
        return groups

    @property
    def num_chunks(self) -> int:
        return len(self._groups)

    @property
    def length(self) -> int | None:
        return self.count_rows(self.chunks)

    def count_rows(self, chunks: range) -> int | None:
        groups = (self._groups[chunk] for chunk in chunks)
        sizes = (self._footers[number].row_group(group).num_rows for number, group, _ in groups)
        return None if self.skip_bad else sum(sizes)

    def steps(self, request: Request, state: Any) -> Steps:
        # A large row group is decoded as one stream, so Arrow's threads share out its columns.
        _ = self._groups
        source = copy(self)  # Unlike `replace`, it keeps the footers.
        object.__setattr__(source, "arrow_threads", request.workers.size > 1)
        return SequentialSource.steps(source, request, state)

    def stream(self, chunk: int) -> Generator[Callable[[], Piece], None, None]:
        number, group, row = self._groups[chunk]
        sizes = self._footers[number].row_group(group)
        # Encoded, a column of few distinct values is far smaller than in memory.
        size = max(1, sizes.total_byte_size, sizes.num_rows * _PIECE_BYTES // _PIECE_ROWS)
        if size <= _WHOLE_GROUP_BYTES:  # Then any thread can decode it, and resuming need not.
            yield partial(self._whole_group, chunk, row)
            return
        rows = max(1, _PIECE_BYTES * sizes.num_rows // size)
        for batch in self._batches(chunk, _PIECES_DECODED * rows):
            for start in range(0, len(batch), rows):
                yield partial(self._piece, batch.slice(start, rows), chunk, row + start)
            row += len(batch)

    def _batches(self, chunk: int, rows: int) -> Generator[Any, None, None]:
        number, group, _ = self._groups[chunk]
        names = list(self.kinds)
        with open_parquet(
            self.files[number], self._footers[number], f", row group {group}"
        ) as file:
            for batch in file.iter_batches(rows, [group], names, use_threads=self.arrow_threads):
                yield batch.select(names)

    def _whole_group(self, chunk: int, row: int) -> Piece:
        batches = list(self._batches(chunk, 1 << 20))
        return self._piece(_joined(batches), chunk, row) if batches else Piece(EMPTY)

    def _piece(self, batch: Any, chunk: int, row: int) -> Piece:
        keys = make_keys(chunk, row + np.arange(len(batch)))
        return piece_of(batch, self.dtypes, keys, self.locate, self.skip_bad)

    def locate(self, key: np.ndarray) -> str:
        return f"{self.files[self._groups[key[CHUNK]][0]].path}, row {key[PLACE]}"


@dataclass(frozen=True, eq=False, repr=False)
class ArrowTable(SeekableSource):
    """A table in memory or mapped from disk, of which only the rows being read are touched."""

    name = "from_arrow"
    columns: Mapping[str, Any] = field(repr=False)  # Each a `pyarrow.ChunkedArray`.
    dtypes: Mapping[str, str] = field(default_factory=dict)
    skip_bad: bool = False
    # The rows to read, in order, as a Hugging Face dataset keeps them after select or shuffle.
    rows: np.ndarray | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        _ = self.kinds

    @cached_property
    def _table(self) -> Any:
        return import_arrow().table(dict(self.columns))

    @cached_property
    def _batches(self) -> tuple[list[Any], np.ndarray]:
        batches = [batch for batch in self._table.to_batches() if len(batch)]
        return batches, offsets_of(np.array([len(batch) for batch in batches], np.int64))

    @property
    def kinds(self) -> Kinds:
        return column_kinds(self._table.schema, tuple(self.columns), self.dtypes)

    @property
    def _num_rows(self) -> int:
        return len(self._table if self.rows is None else self.rows)

    @property
    def length(self) -> int | None:
        return self.count_rows(self.chunks)

    def count_rows(self, chunks: range) -> int | None:
        short = -self._num_rows % self._chunk_rows if self.num_chunks - 1 in chunks else 0
        return None if self.skip_bad else len(chunks) * self._chunk_rows - short

    @cached_property
    def _row_bytes(self) -> int:
        return self._table.nbytes // max(1, len(self._table)) + 1

    @cached_property
    def _chunk_rows(self) -> int:
        return chunk_size(self._num_rows, 1, max(1, min(128, (32 << 10) // self._row_bytes)))

    @property
    def num_chunks(self) -> int:
        return -(-self._num_rows // self._chunk_rows)

    @property
    def chunks_per_block(self) -> int:
        return max(1, 2 * BLOCK_BYTES // (self._chunk_rows * (self._row_bytes + 32)))

    def parameters(self) -> dict[str, Any]:
        return {
            "columns": {name: str(column.type) for name, column in self.columns.items()},
            "dtypes": dict(self.dtypes),
            "skip_bad": self.skip_bad,
            "shape": [self._num_rows, self._chunk_rows],
            "rows": None if self.rows is None else sha256(self.rows.tobytes()).hexdigest(),
        }

    def read(self, chunks: np.ndarray) -> Piece:
        starts = chunks * self._chunk_rows
        sizes = np.minimum(self._chunk_rows, self._num_rows - starts)
        rows = span_indices(starts, sizes)
        keys = make_keys(np.repeat(chunks, sizes), rows)
        batch = self._take(rows if self.rows is None else self.rows[rows])
        return piece_of(batch, self.dtypes, keys, self.locate, self.skip_bad)

    def _take(self, rows: np.ndarray) -> Any:
        """`Table.take` would first join all of the table's batches."""
        batches, borders = self._batches
        owners = np.searchsorted(borders, rows, "right") - 1
        firsts = np.flatnonzero(np.r_[True, (np.diff(rows) != 1) | (np.diff(owners) != 0)])
        if len(firsts) <= max(64, len(rows) // 8):
            runs = (
                owners[firsts],
                (rows - borders[owners])[firsts],
                np.diff(firsts, append=len(rows)),
            )
            return _joined([batches[b].slice(at, n) for b, at, n in np.transpose(runs).tolist()])
        order = np.argsort(owners, kind="stable")
        used, starts = np.unique(owners[order], return_index=True)
        groups = np.split((rows - borders[owners])[order], starts[1:])
        parts = [batches[b].take(group) for b, group in zip(used.tolist(), groups, strict=True)]
        return _joined(parts).take(np.argsort(order))

    def locate(self, key: np.ndarray) -> str:
        return f"from_arrow, row {key[PLACE]}"


def _joined(batches: list[Any]) -> Any:
    return batches[0] if len(batches) == 1 else import_arrow().concat_batches(batches)


def chosen_names(
    place: str, present: list[str], names: tuple[str, ...] | None, dtypes: Mapping[str, str]
) -> tuple[str, ...]:
    chosen = names or tuple(present)
    for name in (*chosen, *dtypes):
        if present.count(name) != 1 or name not in chosen:
            choices = present if name in chosen else list(chosen)
            raise DataError(f"{place}: there is not one column {name!r} among {choices}")
    return chosen


def table_and_rows(data: Any) -> tuple[Any, np.ndarray | None]:
    """An Arrow table on the same memory as `data`, and which of its rows `data` has, if not all."""
    pa = import_arrow()
    if hasattr(data, "_indices") and hasattr(data, "data"):
        # Hugging Face's public ways to apply a selection go row by row.
        indices = data._indices
        rows = None if indices is None else indices.column(0).to_numpy().astype(np.int64)
        return data.data.table, rows
    if not hasattr(data, "__arrow_c_stream__"):
        raise TypeError(
            f"from_arrow needs an Arrow table or a Hugging Face Dataset, not {type(data).__name__}."
            " Of a DatasetDict, pass one split; for a streaming dataset, use from_iterable"
        )
    return pa.table(data), None
