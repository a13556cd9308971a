"""Sharding examples and packed rows: by dividing the source's chunks, or by dealing in turn."""

from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.columns.table import EMPTY
from pipeline.engine.block import START, Position, Steps, further
from pipeline.engine.facts import Facts
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Request
from pipeline.sources.base import Source
from pipeline.stages.order.counting import Numbering, count_rows, same_rows
from pipeline.stages.shard.base import Dealing, Shard
from pipeline.stages.shard.rounds import filled


@dataclass(frozen=True, eq=False, repr=False)
class DivideChunks(Shard):
    """Each rank reads only every `num_shards`-th chunk of the source."""

    def describe(self) -> Facts:
        given = self.upstream.facts
        return given.inherited(input_order="any", keys_in_order=given.keys_in_order)

    @property
    def chunks(self) -> range:
        return (self.upstream.chunks or range(0))[self.index :: self.num_shards]

    @property
    def length(self) -> int | None:
        source = same_rows(self.upstream)
        return source.count_rows(self.chunks) if isinstance(source, Source) else None

    def steps(self, request: Request, state: Any) -> Steps:
        chunks = self.chunks if request.chunks is None else request.chunks
        request = request._replace(chunks=chunks, sharded=True)
        with closing(self.upstream.open(request, state)) as blocks:
            yield from (block.step(block.table) for block in blocks)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DealRows(Dealing):
    """Its state is the position in the common stream, the number of ranks at that time, and
    whether they have fallen out of step.

    Packed rows are filled up to a whole last round. Examples are not, so some ranks get one fewer.
    """

    # Whether a later `repeat` starts it again, at a different step on the ranks that got one fewer.
    repeated: bool = field(default=False, metadata=SETTING)

    def describe(self) -> Facts:
        facts = super().describe()
        by_number = self.upstream.facts.keys_in_order and not self.drop_remainder
        if facts.level == "examples" and by_number:
            return facts._replace(input_order="counted")
        return facts

    @property
    def length(self) -> int | None:
        if self.facts.level != "examples" or self.drop_remainder:
            return super().length
        rows = self.upstream.length
        if rows is None or (self.facts.repeats and not self.across_passes):
            return None
        return len(range(self.index, rows, self.num_shards))

    def advanced(self, state: Any, rows: int) -> Any:
        if state is None or not (ranks := state[1]):
            return None
        # Each row that this rank delivered means that every rank delivered one.
        return (further(state[0], rows * ranks), *state[1:])

    def steps(self, request: Request, state: Any) -> Steps:
        position, ranks, *uneven = state or (START, None)
        if request.shuffle_seed is not None:
            yield from self._by_number(request, position)
            return
        if ranks not in (None, self.num_shards):
            self._check_ranks_were_in_step(request, ranks, bool(uneven))
        with self.reader(request, position) as reader:
            while reader.more():
                # The state before each round must say how many ranks there were.
                lead_in = reader.lead_in()
                yield lead_in.step(EMPTY)._replace(state=(lead_in.end, self.num_shards, *uneven))
                if not reader.fill(0) or lead_in.ends_pass:
                    continue
                block = reader.read_groups(self.num_shards)
                table, dropped = self.without_remainder(block.table)
                if self.facts.level == "rows":
                    whole_rounds = len(table) + -len(table) % self.num_shards
                    table = filled(table, whole_rounds, self.facts.layout.fills)
                rows = np.arange(self.index, len(table), self.num_shards)
                may_be_held = self.facts.level == "examples" or self.held
                own = table.part(rows) if may_be_held else table.take(rows)
                if len(table) % self.num_shards and self._deals_several_passes:
                    uneven = [True]
                yield block.step(own, dropped)._replace(state=(block.end, self.num_shards, *uneven))

    @property
    def _deals_several_passes(self) -> bool:
        return self.repeated or (self.facts.repeats and not self.across_passes)

    def _check_ranks_were_in_step(self, request: Request, ranks: int, uneven: bool) -> None:
        may_drift = self.repeated and self.facts.level == "examples" and not self.drop_remainder
        if may_drift and request.epoch and not uneven:
            # If each pass draws its own rows, this one does not tell how many the others had.
            facts = (stage.facts for stage in self.upstream.lineage())
            differ = any(f.varies_by_pass and f.by_row and not f.keeps_rows for f in facts)
            uneven = differ or count_rows(self.upstream, request) % ranks > 0
        if uneven:
            raise ValueError(
                f"this state resumes only on {ranks} shards, not {self.num_shards}: the shards got"
                " unequal parts of each pass, so one shard's state does not tell where the others"
                " were. To resume on any number, call shard() last, after shuffle() or batch()"
            )

    @cached_property
    def _numbering(self) -> Numbering:
        return Numbering(self.upstream)

    def _by_number(self, request: Request, position: Position) -> Steps:
        """Finds this rank's rows in chunks that a later shuffle permutes."""
        request = request._replace(sharded=True)
        for block, numbers, after in self._numbering.blocks(request, position[0]):
            own = np.flatnonzero(numbers % self.num_shards == self.index)
            step = block.step(block.table.part(own))
            yield step._replace(state=((after, 0), None))
