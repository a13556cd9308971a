"""What becomes of an example that is longer than its row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeline.columns.joining import join_columns
from pipeline.columns.layout.gather import SEGMENT_IDS
from pipeline.columns.layout.losses import LABELS, LOSS_MASKS, has_loss
from pipeline.columns.layout.members import spans, starts_and_stops
from pipeline.columns.layout.segments import Segments
from pipeline.columns.spans import span_indices
from pipeline.columns.table import SPAN, Columns, make_keys, salted
from pipeline.columns.values import LazyColumn, as_sequences, collected
from pipeline.engine.block import NO_COUNTS, Counts
from pipeline.engine.checks import one_of
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Evidence, Stage, Transform

OVERLONG = ("error", "drop", "truncate", "split")
_LOSS_COLUMNS = frozenset((*LOSS_MASKS, LABELS))


@dataclass(frozen=True, eq=False, repr=False)
class Fitting(Transform):
    """A stage that calls `fit`. It has a field `overlong`."""

    # Release 0.3.0 kept the examples that truncation left with nothing to learn.
    keeps_unlearned: bool = field(default=False, kw_only=True, repr=False, metadata=SETTING)

    def unrevised(self) -> Stage:
        kinds = self.upstream.facts.kinds
        may_drop = kinds is None or not _LOSS_COLUMNS.isdisjoint(kinds)
        truncates = vars(self)["overlong"] == "truncate"
        return replace(self, keeps_unlearned=True) if truncates and may_drop else self

    def has_changed(self, evidence: Evidence) -> bool:
        if not evidence.counts.get("examples_truncated"):
            return False
        # The stored weights tell only if no later stage could have changed or removed them.
        if any(each.functions() or each.facts.by_row for each in evidence.later):
            return True
        is_batched = (self, *evidence.later)[-1].facts.level == "batches"
        return any(
            _holds_unlearned(arrays)
            for table in evidence.stored()
            for arrays in (table.rows() if is_batched else [table.columns])
        )


def _holds_unlearned(arrays: Mapping[str, Any]) -> bool:
    """Whether these packed rows, or this batch, hold an example that has no token to learn."""
    for name in _LOSS_COLUMNS & arrays.keys():
        if (segment_ids := arrays.get(name + SEGMENT_IDS)) is not None:
            examples = Segments.of(segment_ids).cut(arrays[name])
            if not has_loss(Columns({name: examples}, make_keys(0, examples.lengths))).all():
                return True
    return False


def check_overlong(stage: str, overlong: str, keep_eos: bool) -> None:
    one_of("overlong", overlong, OVERLONG)
    if keep_eos and overlong != "truncate":
        raise ValueError(f"{stage}: keep_eos=True needs overlong='truncate'")


def fit(
    stage: Fitting, table: Columns, limits: Mapping[str, int], overlong: str, keep_eos: bool
) -> tuple[Columns, Counts]:
    """The examples with no column over its limit, and the count of what that took."""
    lengths = {name: table.lengths(name) for name in limits}
    over = np.logical_or.reduce([lengths[name] > limit for name, limit in limits.items()])
    count = int(over.sum())
    if not count:
        return table, NO_COUNTS
    if overlong == "error":
        row = int(over.argmax())
        name = next(name for name, limit in limits.items() if lengths[name][row] > limit)
        raise stage.bad_row(
            table,
            row,
            f"{name!r} has length {lengths[name][row]}, and {stage.name} has room for"
            f" {limits[name]}. Allow more, or set overlong to 'drop', 'truncate' or 'split'",
        )
    if overlong == "drop":
        return table.take(np.flatnonzero(~over)), {"filtered/overlong": count}
    if overlong == "truncate":
        return _truncated(table, limits, over, keep_eos, stage.keeps_unlearned)
    _check_aligned(stage, table, limits, int(over.argmax()))
    pieces = np.maximum.reduce([-(-lengths[name] // limit) for name, limit in limits.items()])
    table, number = repeat_examples(table, np.maximum(pieces, 1))
    ranges = {name: (number * limit, (number + 1) * limit) for name, limit in limits.items()}
    return as_pieces(table, ranges), {"examples_split": count}


def _check_aligned(stage: Stage, table: Columns, limits: Mapping[str, int], row: int) -> None:
    """Only columns that match token for token can be cut into pieces that belong together."""
    first, *others = limits
    for name in others:
        if limits[name] != limits[first] or (table.lengths(name) != table.lengths(first)).any():
            raise stage.bad_row(
                table,
                row,
                f"this example is too long for {stage.name}, and overlong='split' would part"
                f" {first!r} and {name!r}, whose lengths differ. Allow more, or set overlong to"
                " 'drop' or 'truncate'",
            )


def _truncated(
    table: Columns, limits: Mapping[str, int], over: np.ndarray, keep_eos: bool, keeps_all: bool
) -> tuple[Columns, Counts]:
    """Cuts the examples that are `over`, and drops those that then have no token to learn."""
    ends = {
        name: limit - keep_eos * (table.lengths(name) > limit) for name, limit in limits.items()
    }
    cut = cut_sequences(table, {name: (0, end) for name, end in ends.items()})
    # This comes before EOS is put back: an EOS after half a prompt is nothing to learn.
    kept = ~over
    kept[over] = keeps_all or has_loss(cut.take(np.flatnonzero(over)))
    if keep_eos:
        cut = cut.with_columns({n: _ending_alike(table, n, limit) for n, limit in limits.items()})
    counts = {"examples_truncated": int((over & kept).sum())}
    for name, limit in limits.items():
        lost = np.maximum(table.lengths(name) - limit, 0)
        counts[f"truncated_tokens/{name}"] = int(lost[kept].sum())
    if kept.all():
        return cut, counts
    counts["filtered/nothing_to_learn"] = int((~kept).sum())
    return cut.take(np.flatnonzero(kept)), counts


def _ending_alike(table: Columns, name: str, limit: int) -> LazyColumn:
    """The column, in which each sequence over the limit is its start and then its last token."""
    column = as_sequences(table.lazy(name))
    if not len(over := np.flatnonzero(column.lengths > limit)):
        return column
    long, rows = column[over], len(over)
    ended = as_sequences(collected(long.cut(np.zeros_like(over), np.full(rows, limit)))).copy()
    ended.buffer[limit - 1 :: limit] = as_sequences(
        collected(long.cut(long.lengths - 1, np.ones_like(over)))
    ).values
    order = np.arange(len(column))
    order[over] = len(column) + np.arange(rows)
    return join_columns(name, [column, ended])[order]


def repeat_examples(table: Columns, times: np.ndarray) -> tuple[Columns, np.ndarray]:
    """Each example so many times, to be cut into pieces; and the number of each piece."""
    number = span_indices(0, times)
    table = table.take(np.repeat(np.arange(len(table)), times))
    return table.with_columns({}, salted(table.keys, number)), number


def as_pieces(
    table: Columns, ranges: Mapping[str, tuple[np.ndarray | int, np.ndarray | int]]
) -> Columns:
    """As `cut_sequences` of matching columns, and notes in the keys which tokens each row has."""
    name, (start, stop) = next(iter(ranges.items()))
    keys = table.keys.copy()
    first, last = starts_and_stops(keys[:, SPAN])  # An example may be a piece already.
    keys[:, SPAN] = spans(first + start, np.where(stop < table.lengths(name), first + stop, last))
    return cut_sequences(table, ranges).with_columns({}, keys)


def cut_sequences(
    table: Columns, ranges: Mapping[str, tuple[np.ndarray | int, np.ndarray | int]]
) -> Columns:
    """Cuts every row of the named columns to `[start:stop]`, copying no values."""
    columns = {}
    for name, (start, stop) in ranges.items():
        column = as_sequences(table.lazy(name))
        first, end = np.minimum(start, column.lengths), np.minimum(stop, column.lengths)
        columns[name] = column.cut(first, end - first)
    return table.with_columns(columns)
