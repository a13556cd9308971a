"""Arrow tables and Hugging Face datasets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.columns.table import PLACE
from pipeline.engine.block import BLOCK_BYTES
from pipeline.engine.facts import Facts, Kinds
from pipeline.sources.arrays import ChunkedRows
from pipeline.sources.arrow.columns import joined_batches, piece_of
from pipeline.sources.arrow.types import column_kinds, import_arrow, is_decoded, plain_type
from pipeline.sources.base import Piece


@dataclass(frozen=True, eq=False, repr=False)
class ArrowTable(ChunkedRows):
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

    @cached_property
    def _types(self) -> dict[str, Any]:
        return {field.name: plain_type(field) for field in self._table.schema}

    @property
    def kinds(self) -> Kinds:
        return column_kinds(self._types, self.dtypes)

    @property
    def num_rows(self) -> int:
        return len(self._table if self.rows is None else self.rows)

    @property
    def length(self) -> int | None:
        return self.count_rows(self.chunks)

    def count_rows(self, chunks: range) -> int | None:
        return None if self.skip_bad else super().count_rows(chunks)

    @cached_property
    def _row_bytes(self) -> int:
        return self._table.nbytes // max(1, len(self._table)) + 1

    def rows_in(self, size: int) -> int:
        return size // self._row_bytes

    @property
    def chunks_per_block(self) -> int:
        return max(1, 2 * BLOCK_BYTES // (self.chunk_rows * (self._row_bytes + 32)))

    def describe(self) -> Facts:
        return super().describe()._replace(from_arrow=True)

    def parameters(self) -> dict[str, Any]:
        # The key is there only for tables that earlier releases read in another way.
        decoded = [field.name for field in self._table.schema if is_decoded(field)]
        return ({"decoded": decoded} if decoded else {}) | {
            "columns": {name: str(column.type) for name, column in self.columns.items()},
            "dtypes": dict(self.dtypes),
            "skip_bad": self.skip_bad,
            "shape": [self.num_rows, self.chunk_rows],
            "rows": None if self.rows is None else sha256(self.rows.tobytes()).hexdigest(),
        }

    def read(self, chunks: np.ndarray) -> Piece:
        rows, keys = self.rows_and_keys(chunks)
        batch = self._take(rows if self.rows is None else self.rows[rows])
        return piece_of(batch, self._types, self.dtypes, keys, self.locate, self.skip_bad)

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
            return joined_batches(
                [batches[b].slice(at, n) for b, at, n in np.transpose(runs).tolist()]
            )
        order = np.argsort(owners, kind="stable")
        used, starts = np.unique(owners[order], return_index=True)
        groups = np.split((rows - borders[owners])[order], starts[1:])
        parts = [batches[b].take(group) for b, group in zip(used.tolist(), groups, strict=True)]
        return joined_batches(parts).take(np.argsort(order))

    def locate(self, key: np.ndarray) -> str:
        return f"from_arrow, row {key[PLACE]}"


def table_and_rows(data: Any, names: Sequence[str] | None) -> tuple[Any, np.ndarray | None]:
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
    if names and hasattr(data, "iloc"):  # Arrow may have no type for a pandas column left out.
        wanted = {*names, *(name.partition(".")[0] for name in names)}
        if all({name, name.partition(".")[0]} & {*data.columns} for name in names):
            data = data[[name for name in data.columns if name in wanted]]
    return pa.table(data), None
