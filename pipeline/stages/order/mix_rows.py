"""What `mix` does to its inputs' rows: counting their tokens, and marking where they are from.

Packed rows and batches come as plans, or as arrays after a function or a snapshot. In
arrays, the segment ids tell where the examples lie, so both forms give the same result.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS
from pipeline.columns.layout.groups import Batches, Groups, Packed, members_of
from pipeline.columns.layout.members import tokens_of
from pipeline.columns.spans import offsets_of
from pipeline.columns.table import SOURCE, Columns, Table
from pipeline.columns.values import object_column
from pipeline.engine.facts import Level
from pipeline.engine.stage import Stage


def _members_level(groups: Groups) -> Level:
    return "rows" if isinstance(groups, Batches) and not groups.segments else "examples"


def tokens_in(table: Table, level: Level) -> np.ndarray:
    """For each row, the length of its sequences of ids, or of frames if it has no ids."""
    if isinstance(table, Groups):
        return table.totals(tokens_in(table.members, _members_level(table)))
    return tokens_of(table.gather(), level != "examples")


def stems_of_segments(names: Iterable[str], level: Level) -> list[str]:
    """The sequences that have segment ids. Among examples, such a column is data like any other."""
    laid_out = () if level == "examples" else names
    return [name.removesuffix(SEGMENT_IDS) for name in laid_out if name.endswith(SEGMENT_IDS)]


def innermost(table: Table) -> Columns:
    return innermost(table.members) if isinstance(table, Groups) else table.gather()


def common_dtypes(tables: Iterable[Table]) -> dict[str, str]:
    """For each column of numbers, the dtype that joining these tables' examples would give it."""
    found: dict[str, set[np.dtype]] = {}
    for table in filter(len, tables):
        for name, (dtype, _) in innermost(table).spec().items():
            if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
                found.setdefault(name, set()).add(dtype)
    common = {name: np.result_type(*dtypes) for name, dtypes in found.items()}
    # Integers that no integer dtype holds together are left to the join, which looks at values.
    return {n: d.name for n, d in common.items() if d.kind in {each.kind for each in found[n]}}


class Marker:
    """Writes `source` into the keys of its rows, and into `column` for each of their examples."""

    def __init__(self, mix: Stage, source: int, column: str | None) -> None:
        self._source, self._sources, self._column = np.int32(source), len(mix.inputs), column
        # Packed rows will share batches, so stored ones must be laid out like the other inputs'.
        layout = (mix if mix.facts.level == "rows" else mix.inputs[source]).facts.layout
        self._packed, self._slots = layout.packed, layout.max_segments
        self._has_fillers = layout.padded_batches

    def __call__(self, table: Table, level: Level) -> Table:
        if not len(table):
            return table
        if isinstance(table, Groups):
            members = self(table.members, _members_level(table))
            if isinstance(table, Batches) and not (table.segments or isinstance(members, Packed)):
                widths = Batches.padded_to_longest(members, table.counts, table.heights).widths
                return replace(table, members=members, widths={**widths, **table.widths})
            return replace(table, members=members)
        rows, keys = table.gather(), table.keys.copy()
        keys[:, SOURCE] = keys[:, SOURCE] * self._sources + self._source
        if level != "examples":
            held = members_of(rows, laid_out=True)
            records = held.values.copy()
            records[:, SOURCE] = records[:, SOURCE] * self._sources + self._source
            rows = rows.with_members(Ragged(records, held.offsets))
        if not self._column:
            return rows.with_columns({}, keys)
        if level == "examples":
            return rows.with_columns({self._column: np.full(len(rows), self._source)}, keys)
        if level == "rows":
            return rows.with_columns(self._added(self._column, rows.columns, level), keys)
        added = [self._added(self._column, batch, level) for batch in rows.rows()]
        columns = {name: object_column(each[name] for each in added) for name in added[0]}
        return rows.with_columns(columns, keys)

    def _added(self, name: str, columns: Mapping[str, Any], level: Level) -> dict[str, Any]:
        """The new columns of one batch, or of some packed rows."""
        mask = columns[EXAMPLE_MASK] if EXAMPLE_MASK in columns else self._mask(columns, level)
        if isinstance(mask, Ragged):
            return {name: Ragged(mask.values * self._source, mask.offsets), EXAMPLE_MASK: mask}
        if mask is not None:
            return {name: mask * self._source, EXAMPLE_MASK: mask}
        heights = (len(c) for c in columns.values() if isinstance(c, Ragged) or np.ndim(c))
        return {name: np.full(next(heights, ()), self._source)}

    def _mask(self, columns: Mapping[str, Any], level: Level) -> Any:
        """Where the examples lie. None if each row is one, or if no segment ids tell."""
        stems = stems_of_segments(columns, level)
        if not stems or not (self._packed or self._has_fillers):
            return None
        counts = np.max([_greatest(columns[stem + SEGMENT_IDS]) for stem in stems], axis=0)
        if not self._packed:
            return counts > 0
        if level == "rows" and not self._slots:
            return Ragged(np.ones(counts.sum(), bool), offsets_of(counts))
        return np.arange(self._slots or counts.max()) < counts[:, None]


def _greatest(rows: Any) -> np.ndarray:
    if isinstance(rows, Ragged):
        return np.array([row.max(initial=0) for row in rows])
    return np.max(rows, axis=1, initial=0)
