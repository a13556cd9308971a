"""Batches of consecutive examples or packed rows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.columns.layout.groups import Batches, Packed
from pipeline.columns.table import EMPTY, Table
from pipeline.engine.block import Steps
from pipeline.engine.checks import need_columns
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.needs import Needs, arrays_among
from pipeline.engine.stage import Request, Transform, slice_of
from pipeline.engine.windows import WindowReader

# Columns by which a packed row tells its examples, or its padding, in ours or in other libraries.
_LAYOUT_COLUMN = re.compile(r"segment|position|mask|weight|padding|^labels$")


def _are_plain_examples(kinds: Kinds) -> bool:
    """Whether a function made new sequences of packed rows, and kept nothing of their layout."""
    return "sequence" in kinds.values() and not any(map(_LAYOUT_COLUMN.search, kinds))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Batching(Transform):
    """What `batch` and `bucket` share: what to do with a batch that is not full."""

    drop_remainder: bool = False
    pad_remainder: bool = False
    pad_values: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.drop_remainder and self.pad_remainder:
            raise ValueError(f"{self.name}: choose drop_remainder or pad_remainder, not both")
        if self.upstream.facts.level == "batches":
            raise ValueError(f"{self.name}: the dataset is batched already")
        need_columns(self.name, self.pad_values, self.upstream.facts.kinds)

    def describe(self) -> Facts:
        given = self.upstream.facts
        fills = {**given.layout.fills, **self.pad_values}
        layout = given.layout._replace(fills=fills, padded_batches=self.pad_remainder)
        return given.inherited(level="batches", kinds=None, layout=layout)

    def batches(
        self, members: Table, counts: np.ndarray, limits: np.ndarray, fixed_height: bool
    ) -> tuple[Batches, np.ndarray, int]:
        """The batches that are kept, their numbers, and the count of examples dropped."""
        examples = members.members if isinstance(members, Packed) else members.gather()
        need_columns(self.name, self.pad_values, examples.kinds)
        batches = Batches.padded_to_longest(
            members,
            counts,
            limits if self.pad_remainder else counts,
            limits=limits if self.facts.layout.bucketed else None,
            segments=self.upstream.facts.level == "examples"
            or (not isinstance(members, Packed) and _are_plain_examples(examples.kinds)),
            masked=self.pad_remainder,
            fixed_height=fixed_height,
            pad_values=self.facts.layout.fills,
        )
        kept = np.flatnonzero((counts == limits) | (not self.drop_remainder))
        if len(kept) == len(counts):
            return batches, kept, 0
        sizes = batches.example_counts()
        return batches.take(kept), kept, int(sizes.sum() - sizes[kept].sum())


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Batching):
    name = "batch"
    size: int

    @property
    def length(self) -> int | None:
        rows = self.upstream.length
        if rows is None:
            return None
        return rows // self.size if self.drop_remainder else -(-rows // self.size)

    def slice(self, start: int, stop: int) -> Table | None:
        end = min(stop * self.size, self.upstream.length or 0)
        members = slice_of(self.upstream, start * self.size, end)
        if members is None:
            return None
        limits = np.full(stop - start, self.size)
        counts = np.minimum(limits, end - self.size * np.arange(start, stop))
        return self.batches(members, counts, limits, fixed_height=False)[0]

    def steps(self, request: Request, state: Any) -> Steps:
        fixed_height = self.drop_remainder or self.pad_remainder or self.facts.endless
        needs = Needs(self, arrays_among) if self.upstream.facts.level == "examples" else None
        with WindowReader(self.upstream, request, state, across_passes=True, needs=needs) as reader:
            while reader.more():
                block = reader.read_groups(self.size)
                if not (rows := len(block.table)):
                    yield block.step(EMPTY)
                    continue
                limits = np.full(-(-rows // self.size), self.size)
                counts = np.minimum(limits, rows)
                batches, _, dropped = self.batches(block.table, counts, limits, fixed_height)
                yield block.step(batches, {"filtered/remainder": dropped})
