"""Sharding batches, so that every rank takes the same number of steps with the same shapes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.columns.layout.groups import Batches
from pipeline.columns.table import EMPTY, Table, join_tables
from pipeline.engine.block import NO_COUNTS, START, Block, Step, Steps, add_counts
from pipeline.engine.facts import Facts
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Request
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS
from pipeline.stages.shape.manifests import stand_ins
from pipeline.stages.shard.base import Dealing
from pipeline.stages.shard.rounds import of_one_shape, padded_batch, regrouped, with_fillers

_REGROUPED_ROUNDS = 16  # Bucketed batches are regrouped among at least this many rounds.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DealBatches(Dealing):
    """All ranks share one state: where the window starts, its size, and how many rounds have been
    dealt from it to each number of ranks so far."""

    # Whether a filter has cut the input's steps into pieces whose size the recipe does not fix.
    after_filter: bool = field(default=False, metadata=SETTING)

    def describe(self) -> Facts:
        facts = super().describe()
        return facts._replace(layout=facts.layout._replace(padded_batches=True))

    @property
    def length(self) -> int | None:
        return None if self.facts.layout.bucketed else super().length

    def advanced(self, state: Any, rows: int) -> Any:
        if state is None:
            return None
        position, extent, (*earlier, (ranks, rounds)) = state
        return position, extent, (*earlier, (ranks, rounds + rows))

    def steps(self, request: Request, state: Any) -> Steps:
        position, extent, history = state or (START, None, ())
        with self.reader(request, position) as reader:
            while reader.more():
                if not extent:
                    lead_in = reader.lead_in()
                    yield Step(EMPTY, (lead_in.end, None, ()), lead_in.counts)
                if extent:  # The last window also took the counts that follow its rows.
                    size, last = extent
                    block = reader.take(min(size, reader.fill(size + last)))
                elif (
                    self.facts.layout.bucketed
                    and reader.fill(1)
                    and isinstance(reader.peek(1), Batches)
                ):
                    if self.after_filter:
                        reader.look_ahead(WINDOW_ROWS, WINDOW_BYTES)
                    block = reader.take(reader.fill(_REGROUPED_ROUNDS * self.num_shards))
                else:
                    block = reader.read_groups(self.num_shards)
                dealt = [(ranks, done) for ranks, done in history if done]
                held_bytes = int(block.table.row_bytes().sum()) if self.held else 0
                for step in self._deal(request, block, reader.exhausted, dealt):
                    yield step._replace(table=step.table.trimmed(held_bytes))
                extent, history = None, ()

    def _deal(
        self, request: Request, block: Block, last: bool, history: list[tuple[int, int]]
    ) -> Iterator[Step]:
        ranks, table = self.num_shards, block.table
        counts = NO_COUNTS if history else block.counts
        done = history.pop()[1] if history and history[-1][0] == ranks else 0
        for earlier_ranks, rounds in (*history, (ranks, done)):
            table = _in_rounds(table, earlier_ranks)
            if request.on_skip:
                request.on_skip(table.take(slice(0, earlier_ranks * rounds)))
            table = table.take(slice(earlier_ranks * rounds, None))
        table, dropped = self.without_remainder(table)
        if len(table):
            yield Step(EMPTY, (block.start, (len(block.table), last), (*history, (ranks, done))))
            yield Step(self._own_batches(table, stand_ins(block.table)), None, counts)
            counts = NO_COUNTS
        yield Step(EMPTY, (block.end, None, ()), add_counts(counts, dropped))

    def _own_batches(self, table: Table, texts: dict[str, Any]) -> Table:
        ranks = self.num_shards
        if not isinstance(table, Batches):
            starts = range(0, len(table), ranks)
            rounds = (table.gather().take(slice(start, start + ranks)) for start in starts)
            return join_tables(
                [padded_batch(each, self.index, self.facts.layout.fills) for each in rounds]
            )
        full = (
            table.fixed_height
            and table.limits is None
            and (self.drop_remainder or self.facts.endless)
        )
        whole = of_one_shape(with_fillers(table, len(table) + -len(table) % ranks), ranks)
        own = whole.take(slice(self.index, None, ranks))
        return replace(own, masked=table.masked or not full, pad_values={**texts, **own.pad_values})


def _in_rounds(table: Table, ranks: int) -> Table:
    if isinstance(table, Batches) and table.limits is not None and len(table):
        return regrouped(table, ranks)
    return table
