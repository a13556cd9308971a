"""A record of each example in a table, for `origins`, `stats` and runs that change their recipe.

A plan knows its examples. When it is gathered, it leaves their records in the hidden column
`MEMBERS`, which follows the rows through later stages.
"""

from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS
from pipeline.columns.table import SPAN, Columns

# A record is an example's key, followed by these two numbers.
BEGUN = -2  # How many examples begin in it: 0 for the later pieces of one that was split.
TOKENS = -1  # The total length of its sequences of ids, or of its frames if it has no ids.

_SPAN_BITS = 32


def spans(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The `SPAN` of keys for the tokens in `[start, stop)`. A stop of 0 means "to the end"."""
    return starts | stops << _SPAN_BITS


def starts_and_stops(spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return spans & ((1 << _SPAN_BITS) - 1), spans >> _SPAN_BITS


def own_records(rows: Columns, laid_out: bool) -> Ragged:
    """One record a row. `laid_out` says that they were packed or batched, and then stored."""
    keys = rows.keys
    records = np.empty((len(rows), keys.shape[1] + 2), np.int64)
    records[:, :BEGUN] = keys
    records[:, TOKENS] = tokens_of(rows, laid_out)
    if laid_out and (stems := stems_of_segments(rows)):
        segments = (rows[stem + SEGMENT_IDS] for stem in stems)
        counts = [[np.max(ids, -1, initial=0).sum() for ids in each] for each in segments]
        records[:, BEGUN] = np.max(counts, axis=0)
    elif laid_out and set(rows.kinds.values()) == {"object"}:  # Batches of fixed-shape columns.
        records[:, BEGUN] = list(map(_examples_in, rows.rows()))
    else:
        records[:, BEGUN] = starts_and_stops(keys[:, SPAN])[0] == 0
    return Ragged(records, np.arange(len(rows) + 1))


def _examples_in(batch: dict[str, Any]) -> int:
    if EXAMPLE_MASK in batch:
        return int(np.count_nonzero(batch[EXAMPLE_MASK]))
    return next((len(each) for each in batch.values() if getattr(each, "ndim", 0)), 1)


def tokens_of(rows: Columns, laid_out: bool) -> np.ndarray:
    """For each row, the length of its sequences of ids, or of its frames if it has no ids."""
    if laid_out and (stems := stems_of_segments(rows)):
        first = next(rows.take(slice(0, 1)).rows(), {})
        ids = [stem for stem in stems if np.asarray(first.get(stem, 0)).dtype.kind in "iu"]
        segments = (rows[stem + SEGMENT_IDS] for stem in ids or stems)
        lengths = [np.fromiter(map(np.count_nonzero, each), np.int64) for each in segments]
    else:
        names, spec = [name for name, kind in rows.kinds.items() if kind == "sequence"], rows.spec()
        ids = [name for name in names if np.dtype(spec[name].dtype).kind in "iu"]
        lengths = list(map(rows.lengths, ids or names))
    return sum(lengths, np.zeros(len(rows), np.int64))


def stems_of_segments(rows: Columns) -> list[str]:
    """The sequence columns that have segment ids."""
    return [name.removesuffix(SEGMENT_IDS) for name in rows.kinds if name.endswith(SEGMENT_IDS)]
