"""The functions that start a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.dataset import Dataset
from pipeline.engine.checks import whole
from pipeline.engine.values import as_column
from pipeline.sources.arrays import Arrays
from pipeline.sources.files import Files, Patterns
from pipeline.sources.lines import MAX_RECORD_BYTES, read_lines
from pipeline.sources.text import PlainText, TabSeparated


def read_text(
    files: Patterns, *, encoding: str = "utf-8", max_record_bytes: int = MAX_RECORD_BYTES
) -> Dataset:
    """One example a line, in the column `text`. `files` is a path, a glob, `name@N` or a list."""
    limit = whole("max_record_bytes", max_record_bytes)
    return Dataset(read_lines(Files.find(files), PlainText(), encoding, limit))


def read_tsv(
    files: Patterns,
    columns: Sequence[str],
    *,
    dtypes: Mapping[str, Any] | None = None,
    header: bool | None = None,
    extra_fields: bool = False,
    encoding: str = "utf-8",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Dataset:
    """One example a line, split at tabs into the text `columns`."""
    limit = whole("max_record_bytes", max_record_bytes)
    types = {name: np.dtype(dtype).name for name, dtype in (dtypes or {}).items()}
    format = TabSeparated(tuple(columns), types, extra_fields, header)
    return Dataset(read_lines(Files.find(files), format, encoding, limit))


def from_arrays(columns: Mapping[str, Any]) -> Dataset:
    """Examples from arrays, `Ragged`s, or lists of strings, numbers or sequences."""
    return Dataset(Arrays({name: as_column(name, values) for name, values in columns.items()}))
