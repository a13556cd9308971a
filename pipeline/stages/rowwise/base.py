"""Stages that treat each row alone, so that chunks may reach them in any order."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.layout.groups import in_another_pass
from pipeline.columns.table import Columns, Table
from pipeline.engine.block import (
    NO_COUNTS,
    Block,
    Counts,
    Cursor,
    Step,
    Steps,
    further,
    split_blocks,
    with_starts,
)
from pipeline.engine.checks import need_columns
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.fields import ADDED
from pipeline.engine.stage import Request, Transform, slice_of
from pipeline.stages.rowwise.padding import call_guarded


@dataclass(frozen=True, eq=False, repr=False)
class RowWise(Transform):
    """Subclasses write `apply`. The state is the upstream position."""

    @abstractmethod
    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        """A pure function of some rows, of which there is at least one."""

    def describe(self) -> Facts:
        return self.upstream.facts.row_wise()

    @property
    def own_threads(self) -> int | None:
        """None to run on the shared threads, 0 to run serially, or threads of its own."""
        return None

    def slice(self, start: int, stop: int) -> Table | None:
        table = slice_of(self.upstream, start, stop) if self.facts.keeps_rows else None
        return None if table is None else self.apply(table.gather())[0]

    def sized(self, blocks: Cursor) -> Iterable[Block]:
        """The blocks, in the size that suits `apply`."""
        return split_blocks(blocks)

    def advanced(self, state: Any, rows: int) -> Any:
        passes_on = state and self.facts.keeps_rows and self.upstream.facts.level != "examples"
        return further(state, rows) if passes_on else None

    def step_of(self, block: Block) -> Step:
        if not len(block.table):
            return block.step(block.table)
        return self.step_with(block, *self.apply(block.table.gather()))

    def step_with(self, block: Block, table: Columns, counts: Counts) -> Step:
        """The step for what was made of `block`, which must not keep all of that in memory."""
        size = int(block.table.row_bytes().sum()) if self.upstream.facts.level == "examples" else 0
        return block.step(table.trimmed(size), counts)

    def steps(self, request: Request, state: Any) -> Steps:
        with closing(self.upstream.open(request, state)) as blocks:
            sized = self.sized(blocks)
            if self.facts.level != "examples":
                sized = with_starts(sized)
            step_of: Callable[[Block], Step] = self.step_of
            if request.redraw and self.facts.keeps_rows:
                step_of = partial(self._redrawn_step, request.redraw)
            yield from request.workers.map(step_of, sized, self.name, threads=self.own_threads)

    def _redrawn_step(self, redraw: int, block: Block) -> Step:
        """Draws from other keys, but leaves the keys as they are for a later filter."""
        step = self.step_of(block._replace(table=in_another_pass(block.table, redraw)))
        return step._replace(table=step.table.gather().with_columns({}, block.table.keys))


@dataclass(frozen=True, eq=False, repr=False)
class Renaming(RowWise):
    @abstractmethod
    def names(self, kinds: Kinds) -> dict[str, str]:
        """The new name of each column that is kept."""

    def __post_init__(self) -> None:
        if self.upstream.facts.kinds is not None:
            self.names(self.upstream.facts.kinds)

    def describe(self) -> Facts:
        facts = super().describe()
        if not facts.kinds:
            return facts
        kinds = {new: facts.kinds[old] for old, new in self.names(facts.kinds).items()}
        return facts._replace(kinds=kinds)

    @property
    def own_threads(self) -> int | None:
        # Only plans leave any work to do here.
        return 0 if self.upstream.facts.level == "examples" else None

    def sized(self, blocks: Cursor) -> Iterable[Block]:
        return blocks if self.upstream.facts.level == "examples" else split_blocks(blocks)

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        return table.renamed(self.names(table.kinds)), NO_COUNTS


@dataclass(frozen=True, eq=False, repr=False)
class Select(Renaming):
    name = "select"
    columns: tuple[str, ...]
    # The planner sets this where a later stage must find the examples in packed rows.
    keeps_segments: bool = field(default=False, metadata=ADDED, repr=False)

    def names(self, kinds: Kinds) -> dict[str, str]:
        need_columns(self.name, self.columns, kinds)
        marks = [name + end for name in self.columns for end in (SEGMENT_IDS, SEGMENT_POS)]
        marks = [name for name in marks if self.keeps_segments and name in kinds]
        # `shard` may add the mask, and a batch of padding must not pass for examples.
        has_mask = self.upstream.facts.level != "examples" and EXAMPLE_MASK in kinds
        return {name: name for name in (*self.columns, *marks, *[EXAMPLE_MASK] * has_mask)}

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        names = self.names(table.kinds)
        if self.facts.layout.has_fillers:
            for row in table.rows():
                call_guarded(self, lambda given: {name: given[name] for name in names}, row)
        return table.renamed(names), NO_COUNTS


@dataclass(frozen=True, eq=False, repr=False)
class Rename(Renaming):
    name = "rename"
    columns: Mapping[str, str]

    def describe(self) -> Facts:
        facts = super().describe()
        fills = {self.columns.get(name, name): fill for name, fill in facts.layout.fills.items()}
        return facts._replace(layout=facts.layout._replace(fills=fills))

    def names(self, kinds: Kinds) -> dict[str, str]:
        need_columns(self.name, self.columns, kinds)
        suffixes = (SEGMENT_IDS, SEGMENT_POS) if self.upstream.facts.level != "examples" else ()
        companions = {old + s: new + s for old, new in self.columns.items() for s in suffixes}
        names = {name: {**companions, **self.columns}.get(name, name) for name in kinds}
        if len(set(names.values())) < len(names):
            raise ValueError(f"rename: two columns would share a name in {list(names.values())}")
        return names
