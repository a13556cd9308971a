"""Hive partitions: the `key=value` folders above a file become columns of its examples."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from pipeline.columns import Text
from pipeline.columns.misfits import MISFITS, add_misfits, no_misfits, with_blanks
from pipeline.columns.table import CHUNK, Columns
from pipeline.columns.values import Column, object_column
from pipeline.engine.block import NO_COUNTS, Counts
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Stage
from pipeline.errors import DataError
from pipeline.sources.bad_records import BadRows
from pipeline.sources.files.finding import Files
from pipeline.sources.tables.numbers import parse_numbers
from pipeline.stages.rowwise.base import RowWise, Select

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # 007 stays text.


class Partitions:
    """Divides the columns and dtypes that a user asked for between the folders and the files."""

    def __init__(
        self,
        files: Files,
        names: tuple[str, ...] | None = None,
        dtypes: Mapping[str, str] | None = None,
    ) -> None:
        self._files, self._names, self._dtypes = files, names, dtypes or {}
        keys = dict.fromkeys(chain.from_iterable(files.partitions))
        self._keys = [key for key in keys if names is None or key in names]
        self.file_names = tuple(name for name in names or () if name not in self._keys) or None
        self.file_dtypes = {k: dtype for k, dtype in self._dtypes.items() if k not in self._keys}

    def added_to(self, stage: Stage) -> Stage:
        """`stage` reads the files. Where they have a column of the same name, theirs is kept."""
        kinds = stage.facts.kinds or {}
        values = {
            key: [own.get(key) for own in self._files.partitions]
            for key in self._keys
            if key not in kinds or key in self._dtypes
        }
        if values:
            dtypes = {key: self._dtypes.get(key) or _dtype_of(own) for key, own in values.items()}
            stage = PartitionColumns(stage, values, dtypes)
        return Select(stage, self._names) if self._keys and self._names else stage


def _dtype_of(values: Sequence[str | None]) -> str:
    present = [value for value in values if value is not None]
    return "int64" if present and all(map(_INTEGER.fullmatch, present)) else "str"


@dataclass(frozen=True, eq=False, repr=False)
class PartitionColumns(RowWise):
    """The source, at the start of `upstream`, must have `file_of(chunks)`."""

    name = "partitions"
    values: Mapping[str, Sequence[str | None]] = field(repr=False)  # One for each file.
    dtypes: Mapping[str, str]

    def __post_init__(self) -> None:
        _ = self._by_file

    @cached_property
    def _source(self) -> Any:
        return next(self.lineage())

    @cached_property
    def _by_file(self) -> dict[str, tuple[Column, np.ndarray]]:
        """Each column with one row for each file, and which of those are null."""
        columns: dict[str, tuple[Column, np.ndarray]] = {}
        for name, values in self.values.items():
            is_null, dtype = np.array([value is None for value in values]), self.dtypes[name]
            if dtype == "object":
                columns[name] = object_column(values), np.zeros(len(values), bool)
                continue
            text = Text.from_rows(value for value in values if value is not None)
            try:
                column = text if dtype == "str" else parse_numbers(name, text, np.dtype(dtype))
            except BadRows as bad:
                raise DataError(f"in the names of the folders, {bad.cause}") from None
            columns[name] = with_blanks(column, is_null), is_null
        return columns

    def describe(self) -> Facts:
        kinds: Any = {"str": "text", "object": "object"}
        own = {name: kinds.get(dtype, "fixed") for name, dtype in self.dtypes.items()}
        given = self.upstream.facts
        return given.row_wise(kinds=given.kinds and {**given.kinds, **own})

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        files = self._source.file_of(table.keys[:, CHUNK])
        table = table.with_columns({name: own[files] for name, (own, _) in self._by_file.items()})
        for name, (_, is_null) in self._by_file.items():
            if len(rows := np.flatnonzero(is_null[files])):
                misfits = no_misfits(len(table)) if table.misfits is None else table.misfits.copy()
                add_misfits(misfits, rows, [{name: None}] * len(rows))
                table = table.with_columns({MISFITS: misfits})
        return table, NO_COUNTS
