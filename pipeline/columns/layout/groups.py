"""Plans as tables: packed rows and batches whose values have not been copied yet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.layout.gather import EXAMPLE_MASK, cut_into_batches, lay_out
from pipeline.columns.layout.members import own_records
from pipeline.columns.misfits import MISFITS, grouped_misfits
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.columns.table import (
    KEY_COLUMNS,
    MEMBERS,
    Columns,
    Index,
    Table,
    join_tables,
    make_keys,
    salted,
)
from pipeline.columns.values import Column, Spec, element_type, object_column

G = TypeVar("G", bound="Groups")


@dataclass(frozen=True, eq=False)
class Groups(Table):
    """Row i of this table is the next `counts[i]` rows of `members`."""

    members: Table
    counts: np.ndarray
    pad_values: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    def __len__(self) -> int:
        return len(self.counts)

    def take(self: G, index: Index) -> G:
        offsets, counts = offsets_of(self.counts), self.counts[index]
        if isinstance(index, slice) and index.step is None:
            start = int(offsets[index.indices(len(self))[0]])
            chosen: Index = slice(start, start + int(counts.sum()))
        else:
            chosen = span_indices(offsets[:-1][index], counts)
        return replace(self, members=self.members.take(chosen), counts=counts)

    def join(self, others: Sequence[Any]) -> Table:
        parts = [self, *others]
        members = join_tables([part.members for part in parts])
        members = members if len(members) else self.members  # Rows of padding need columns too.
        return replace(self, members=members, counts=np.concatenate([p.counts for p in parts]))

    def settled(self) -> Table:
        return replace(self, members=self.members.settled())

    def compacted(self) -> Table:
        return replace(self, members=self.members.compacted())

    @property
    def keys(self) -> np.ndarray:
        """The key of each group's first member."""
        keys, filled = make_keys(0, np.zeros(len(self))), self.counts > 0
        keys[filled] = self.members.take(offsets_of(self.counts)[:-1][filled]).keys[:, :KEY_COLUMNS]
        return keys

    def totals(self, values: np.ndarray) -> np.ndarray:
        """The sum over each group of a value given for each member."""
        return np.diff(offsets_of(values)[offsets_of(self.counts)])

    def longest(self, lengths: np.ndarray) -> np.ndarray:
        """The greatest in each group of a length given for each member."""
        longest, filled = np.zeros(len(self), np.int64), self.counts > 0
        longest[filled] = np.maximum.reduceat(lengths, offsets_of(self.counts)[:-1][filled])
        return longest

    def example_counts(self) -> np.ndarray:
        inner = self.members
        return self.totals(inner.example_counts()) if isinstance(inner, Groups) else self.counts

    def row_bytes(self) -> np.ndarray:
        return self.totals(self.members.row_bytes())


@dataclass(frozen=True, eq=False)
class Packed(Groups):
    """Rows of examples. Columns without a width have one value an example."""

    members: Columns
    widths: Mapping[str, int]
    max_segments: int | None = None
    aligned: frozenset[str] = frozenset()  # Such as labels, which are no further tokens.

    def join(self, others: Sequence[Packed]) -> Table:
        layout = (self.widths, self.max_segments, self.pad_values)
        if all((other.widths, other.max_segments, other.pad_values) == layout for other in others):
            return super().join(others)
        return join_tables([part.gather() for part in (self, *others)])

    def row_bytes(self) -> np.ndarray:
        return super().row_bytes() + 8 * sum(self.widths.values())

    def gather(self) -> Columns:
        rows = len(self)
        widths = {name: np.full(rows, width) for name, width in self.widths.items()}
        slots = np.full(rows, self.max_segments) if self.max_segments else self.counts
        columns: dict[str, Column] = {}
        for name, flat, sequence in lay_out(
            self.members, self.counts, widths, slots, self.pad_values, segments=True, mask=True
        ):
            width = self.widths[sequence] if sequence else self.max_segments
            if width is None:
                columns[name] = Ragged(flat, offsets_of(slots))
            else:
                columns[name] = flat.reshape(rows, width, *flat.shape[1:])
        return Columns(
            {**grouped_misfits(columns, EXAMPLE_MASK), MEMBERS: members_of(self)}, self.keys
        )

    def spec(self) -> dict[str, Spec]:
        return self.take(slice(0, 1)).gather().spec()


@dataclass(frozen=True, eq=False)
class Batches(Groups):
    """Batches of examples or of packed rows, each padded to its `heights` and `widths`."""

    heights: np.ndarray
    widths: Mapping[str, np.ndarray]  # For each sequence column; see `padded_to_longest`.
    segments: bool = True  # False for rows that were packed, and have theirs already.
    masked: bool = False  # Whether rows may be padding, so that `EXAMPLE_MASK` is needed.
    fixed_height: bool = False  # Whether every batch of the dataset has the same, for `spec`.
    fixed_widths: frozenset[str] = frozenset()
    limits: np.ndarray | None = None  # For buckets: the most rows that each batch may have.

    @classmethod
    def padded_to_longest(
        cls, members: Table, counts: np.ndarray, heights: np.ndarray, **options: Any
    ) -> Batches:
        """Batches as wide as their longest sequence. For `Packed` members, the width under
        `EXAMPLE_MASK` is that of all the per-example columns."""
        batches = cls(members, counts, heights, {}, **options)
        if isinstance(members, Packed):
            slots = np.maximum(batches.longest(members.counts), members.max_segments or 0)
            return replace(batches, widths={EXAMPLE_MASK: slots})
        examples = members.gather()
        names = [name for name, kind in examples.kinds.items() if kind == "sequence"]
        return replace(batches, widths={n: batches.longest(examples.lengths(n)) for n in names})

    def take(self, index: Index) -> Batches:
        widths = {name: width[index] for name, width in self.widths.items()}
        limits = None if self.limits is None else self.limits[index]
        taken = super().take(index)
        return replace(taken, heights=self.heights[index], widths=widths, limits=limits)

    def join(self, others: Sequence[Batches]) -> Table:
        parts = [self, *others]
        joined = super().join(others)
        same = all(
            (type(p.members), p.widths.keys(), p.masked, p.pad_values)
            == (type(self.members), self.widths.keys(), self.masked, self.pad_values)
            for p in others
        )
        if not (
            same and isinstance(joined, Batches) and type(joined.members) is type(self.members)
        ):
            return join_tables([part.gather() for part in parts])
        widths = {name: np.concatenate([p.widths[name] for p in parts]) for name in self.widths}
        heights = np.concatenate([p.heights for p in parts])
        limits = [p.heights if p.limits is None else p.limits for p in parts]
        bucketed = any(p.limits is not None for p in parts)
        return replace(
            joined,
            heights=heights,
            widths=widths,
            limits=np.concatenate(limits) if bucketed else None,
        )

    def row_bytes(self) -> np.ndarray:
        return super().row_bytes() + 8 * self.heights * sum(self.widths.values())

    def gather(self) -> Columns:
        columns: dict[str, Column] = {
            name: object_column(arrays) for name, arrays, _ in self._arrays()
        }
        return Columns(
            {**grouped_misfits(columns, EXAMPLE_MASK), MEMBERS: members_of(self)}, self.keys
        )

    def spec(self) -> dict[str, Spec]:
        packed, spec = self.members if isinstance(self.members, Packed) else None, {}
        for name, (array,), sequence in self.take(slice(0, 1))._arrays():
            shape: list[int | None] = list(array.shape)
            if not self.fixed_height:
                shape[0] = None
            if packed is not None:
                varies = not (sequence or packed.max_segments)
            else:
                varies = sequence is not None and sequence not in self.fixed_widths
            if varies:
                shape[1] = None
            spec[name] = Spec(element_type(array), tuple(shape))
        spec.pop(MISFITS, None)
        return spec

    def _arrays(self) -> Iterator[tuple[str, list[np.ndarray], str | None]]:
        """Each output column's name, its array in each batch, and the sequence that shapes it."""
        counts = np.zeros(self.heights.sum(), np.int64)  # Examples in each row.
        filled = span_indices(offsets_of(self.heights)[:-1], self.counts)
        widths, slots, fills = dict(self.widths), None, self.pad_values
        if isinstance(self.members, Packed):
            examples, counts[filled] = self.members.members, self.members.counts
            slots, fills = widths.pop(EXAMPLE_MASK), {**self.members.pad_values, **fills}
            widths = {name: np.full(len(self), w) for name, w in self.members.widths.items()}
        else:
            examples, counts[filled] = self.members.gather(), 1
        for name, flat, sequence in lay_out(
            examples,
            counts,
            {name: np.repeat(width, self.heights) for name, width in widths.items()},
            np.ones_like(counts) if slots is None else np.repeat(slots, self.heights),
            fills,
            segments=self.segments or slots is not None,
            mask=(self.masked and self.segments) or slots is not None,
        ):
            yield (
                name,
                cut_into_batches(flat, self.heights, widths[sequence] if sequence else slots),
                sequence,
            )


def members_of(table: Table, laid_out: bool = False) -> Ragged:
    """The records of the examples in each row; see `members.py`.

    A packed row or a batch from a snapshot, which is `laid_out`, has one record for them all.
    """
    if isinstance(table, Groups):
        held = table.members
        if isinstance(table, Packed) and table.aligned:
            held = table.members.renamed({n: n for n in table.members.kinds.keys() - table.aligned})
        inner = members_of(held, isinstance(table, Batches) and not table.segments)
        return Ragged(inner.values, inner.offsets[offsets_of(table.counts)])
    rows = table.gather()
    return own_records(rows, laid_out) if (members := rows.members) is None else members


def with_examples(table: Table, change: Callable[[Columns], Columns]) -> Table:
    """The same plan, if the table is one, over a changed table of its examples."""
    if isinstance(table, Groups):
        return replace(table, members=with_examples(table.members, change))
    return change(table.gather())


def in_another_pass(table: Table, epoch: int) -> Table:
    """Rows of the first pass, with keys from which seeded functions draw anew."""
    if not epoch or not len(table):
        return table
    return with_examples(table, lambda rows: rows.with_columns({}, salted(rows.keys, epoch)))
