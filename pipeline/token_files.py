"""The functions that read and write files of token ids."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.table import Columns
from pipeline.dataset import Dataset
from pipeline.engine.block import NO_COUNTS, Block, Counts, Cursor
from pipeline.engine.checks import whole
from pipeline.engine.facts import Facts
from pipeline.engine.needs import Need, Needs
from pipeline.errors import DataError
from pipeline.printing import printed_as_called
from pipeline.records.tfrecord.writer import check_data, local_path, staging
from pipeline.sources.files.finding import PathLike, Patterns
from pipeline.sources.tokens.finding import find_token_files
from pipeline.sources.tokens.source import token_source
from pipeline.sources.tokens.writing import CODES, write_pair
from pipeline.stages.rowwise.base import RowWise


@printed_as_called
def read_tokens(files: Patterns, *, dtype: Any = None, eos_id: int | None = None) -> Dataset:
    """One example a document, with its int32 token ids in the column `ids`.

    Args:
        files: Megatron's `.bin` and `.idx` files or their common prefix, flat `.bin` files with or
            without llm.c's header, or `.npy` files. Folders, patterns and URLs work too.
        dtype: that of a flat file without a header, such as "uint16" for nanoGPT's.
        eos_id: the id that ends each document of a flat file. Without it, the examples are the
            rows of a two-dimensional array, or else pieces of 16,384 tokens.
    """
    name = None if dtype is None else _integer_dtype(dtype).str
    eos_id = None if eos_id is None else whole("eos_id", eos_id, 0)
    return Dataset(token_source(find_token_files(files), name, eos_id))


def write_tokens(
    dataset: Dataset, prefix: PathLike, *, column: str | None = None, dtype: Any = None
) -> int:
    """Writes each example as a document of Megatron's `prefix.bin` and `prefix.idx`.

    It returns the number of documents. The files appear only once they are complete.

    Args:
        column: the one that holds the ids. By default it is `ids`, or the only column of sequences.
        dtype: by default uint16 if every id fits, and otherwise int32.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"write_tokens takes a Dataset first, not {type(dataset).__name__}")
    check_data("write_tokens", dataset)
    if dataset._stage.facts.level != "examples":
        raise ValueError("write_tokens writes whole documents; call it before pack")
    stored = None if dtype is None else _integer_dtype(dtype)
    if stored is not None and stored not in CODES:
        raise ValueError(f"Megatron's files cannot hold {stored}; use uint16 or int32")
    target = local_path(prefix)
    if os.fspath(prefix).endswith("/"):
        raise ValueError(f"prefix must start the files' names, as in '{prefix}corpus'")
    stem = target.stem if target.suffix in (".bin", ".idx") else target.name
    data, index = f"{stem}.bin", f"{stem}.idx"
    blocks: Any = dataset._then(_Documents(dataset._stage, column)).blocks()
    with staging(target.parent) as stage, closing(blocks):
        count = write_pair(_documents(blocks, column), stage / data, stage / index, stored)
        # A crash between the renames must not leave the new ids with the old index.
        target.with_name(index).unlink(missing_ok=True)
        for name in (data, index):
            os.replace(stage / name, target.with_name(name))
    return count


@dataclass(frozen=True, eq=False, repr=False)
class _Documents(RowWise):
    """Insists on the ids as numbers, so that a null is an error with its line, or is skipped."""

    name = "write_tokens"
    column: str | None

    def describe(self) -> Facts:
        return self.upstream.facts.row_wise(keeps_rows=False)

    def _needed(self, table: Columns) -> dict[str, Need]:
        sequences = [name for name, kind in table.kinds.items() if kind == "sequence"]
        names = [self.column or "ids"] if self.column or "ids" in table.kinds else sequences
        return dict.fromkeys(names, "numbers")

    def sized(self, blocks: Cursor) -> Iterable[Block]:
        return Needs(self, self._needed).blocks(blocks, whole=True)

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        return table, NO_COUNTS


def _integer_dtype(dtype: Any) -> np.dtype:
    try:
        if (found := np.dtype(dtype)).kind in "iu":
            return found
    except TypeError:
        pass
    raise ValueError(f"dtype must be an integer type such as 'uint16', not {dtype!r}")


def _documents(blocks: Any, column: str | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids of each block end to end, and the lengths of its examples."""
    for block in blocks:
        sequences = [name for name, values in block.items() if _holds_ids(values)]
        column = column or (sequences[0] if len(sequences) == 1 and "ids" not in block else "ids")
        if column not in sequences:
            raise DataError(
                f"write_tokens needs a sequence of integers in {column!r} of every example. The"
                f" columns are {list(block)}; tokenize first, or choose one with column="
            )
        ids = block[column]
        if isinstance(ids, Ragged):
            yield ids.values, ids.lengths
        else:
            yield ids.ravel(), np.full(len(ids), ids.shape[1])


def _holds_ids(values: Any) -> bool:
    if type(values) is Ragged:
        return values.values.ndim == 1 and (
            values.values.dtype.kind in "iu" or not values.values.size
        )
    return isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype.kind in "iu"
