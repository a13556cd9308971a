"""Bucketing by a column of single numbers, such as the durations in a manifest of audio files."""

from typing import Any

import numpy as np

from pipeline.columns.layout.groups import Batches
from pipeline.columns.table import Columns, Table
from pipeline.engine.block import NO_COUNTS, Counts
from pipeline.engine.stage import Stage

# Such batches have each one's bucket under this name in `Batches.widths`. It stands in for the
# width that they will have once decoded, so `shard` gives all ranks like batches in a step.
BUCKET_NUMBER = "\0bucket"

_SEQUENCES = list, tuple, np.ndarray  # NumPy would not fill an array with one of these as a whole.


def with_sizes(
    stage: Stage, table: Columns, names: tuple[str, ...], limit: float, overlong: str
) -> tuple[Columns, np.ndarray, Counts]:
    """The examples whose numbers are within `limit`, each one's greatest, and the count dropped."""
    columns = [_as_sizes(stage, table, name) for name in names]
    sizes = np.maximum.reduce(columns)
    if not (over := sizes > limit).any():
        return table, sizes, NO_COUNTS
    if overlong == "drop":
        kept = np.flatnonzero(~over)
        return table.take(kept), sizes[kept], {"filtered/overlong": int(over.sum())}
    row = int(over.argmax())
    name = names[int(np.argmax([column[row] for column in columns]))]
    raise stage.bad_row(
        table,
        row,
        f"{name!r} is {sizes[row]:g}, and bucket has room for {limit}. Allow more, or set overlong"
        " to 'drop'",
    )


def _as_sizes(stage: Stage, table: Columns, name: str) -> np.ndarray:
    column = np.asarray(table[name])
    if len(wrong := np.flatnonzero(~(np.isfinite(column) & (column >= 0)))):
        row = int(wrong[0])
        raise stage.bad_row(table, row, f"{name!r} is {column[row]}, which is no size to bucket by")
    if column.dtype == np.float32:
        # As a float64, the float32 nearest to 29.7 would lie above a bound of 29.7.
        return column.astype(str).astype(np.float64)
    return column.astype(np.float64 if column.dtype.kind == "f" else np.int64)


def stand_ins(batches: Table) -> dict[str, Any]:
    """For rows of padding, the `file_columns` of an example from these batches' lowest bucket.

    A function that decodes every row then opens a file that exists, and one that fits its batch.
    """
    if not (isinstance(batches, Batches) and len(batches) and BUCKET_NUMBER in batches.widths):
        return {}
    lowest = np.array([batches.widths[BUCKET_NUMBER].argmin()])
    example = batches.take(lowest).members.take(slice(0, 1)).gather()
    values = {name: example[name][0] for name in file_columns(example)}
    return {name: each for name, each in values.items() if not isinstance(each, _SEQUENCES)}


def file_columns(examples: Columns) -> list[str]:
    """The columns that may name or hold a file: texts, bytes, and objects such as a `Path`."""
    return [name for name, kind in examples.kinds.items() if kind in ("text", "bytes", "object")]
