"""Sharding: dividing the reading, or dealing out the rows or batches of one global plan."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.columns.groups import Batches, Groups
from pipeline.columns.table import EMPTY, Table, join_tables
from pipeline.engine.block import (
    NO_COUNTS,
    START,
    Block,
    Position,
    Step,
    Steps,
    add_counts,
    further,
)
from pipeline.engine.stage import Request, Stage, Transform
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS, WindowReader
from pipeline.sources.base import SequentialSource, Source
from pipeline.stages.order.cut import Skip, Take
from pipeline.stages.order.enumerate import Enumerate
from pipeline.stages.order.repeat import Repeat
from pipeline.stages.order.row_order import is_row_work, ordered_chunks, same_rows
from pipeline.stages.order.shuffle import Reshuffle
from pipeline.stages.shard.rounds import filled, of_one_shape, padded_batch, regrouped, with_fillers

_NUMBER = "<number>"
_EVEN_CHUNKS = 16  # With this many chunks each, parts are about equal.
_REGROUPED_ROUNDS = 16  # Bucketed batches are regrouped among at least this many rounds.


def shard_of(stage: Stage, num_shards: int, index: int, drop_remainder: bool = False) -> Stage:
    if isinstance(stage, Repeat) and stage.level == "examples":  # Each pass is divided alike.
        return replace(stage, upstream=shard_of(stage.upstream, num_shards, index, drop_remainder))
    kind = ShardBatches if stage.level == "batches" else ShardRows
    # The shard goes in front of the functions that follow the batching, so that those run on
    # its own batches or rows alone.
    functions: list[Transform] = []
    orderings: list[Transform] = []
    while isinstance(stage, Transform) and stage.upstream.level == stage.level != "examples":
        if is_row_work(stage):
            functions.append(stage)
        elif isinstance(stage, Repeat | Reshuffle | Skip | Take):
            orderings.append(stage)
        else:
            break
        stage = stage.upstream
    for each in reversed(orderings):
        stage = replace(each, upstream=stage)
    stage = kind(stage, num_shards, index, drop_remainder)
    for each in reversed(functions):
        stage = replace(each, upstream=stage)
    return stage


@dataclass(frozen=True, eq=False, repr=False)
class _Shard(Transform):
    name = "shard"
    num_shards: int
    index: int
    drop_remainder: bool = False

    @property
    def length(self) -> int | None:
        rows = self.upstream.length
        if rows is None:
            return None
        return rows // self.num_shards if self.drop_remainder else -(-rows // self.num_shards)

    def _reader(self, request: Request, position: Position) -> WindowReader:
        # Every rank must see the same stream, whatever seed a later shuffle of its own has.
        request = request.in_order()._replace(sharded=True)
        return WindowReader(
            self.upstream, request, position, across_passes=self.level != "examples"
        )

    def _without_remainder(self, table: Table) -> tuple[Table, dict[str, int]]:
        kept = len(table) - len(table) % self.num_shards
        if not self.drop_remainder or kept == len(table):
            return table, {}
        rest = table.take(slice(kept, None))
        dropped = int(rest.example_counts().sum()) if isinstance(rest, Groups) else len(rest)
        return table.take(slice(0, kept)), {"filtered/shard_remainder": dropped}


@dataclass(frozen=True, eq=False, repr=False)
class ShardRows(_Shard):
    """Divides a source's chunks where that is even, and otherwise deals out rows in turn."""

    @property
    def chunks(self) -> range | None:
        chunks = self.upstream.chunks
        if chunks is None or self.level != "examples" or self.drop_remainder:
            return None
        streams = isinstance(next(self.lineage()), SequentialSource)
        even = len(chunks) >= _EVEN_CHUNKS * self.num_shards or (
            streams and len(chunks) % self.num_shards == 0
        )
        return chunks[self.index :: self.num_shards] if even else None

    @property
    def length(self) -> int | None:
        if (chunks := self.chunks) is not None:
            source = same_rows(self.upstream)
            return source.count_rows(chunks) if isinstance(source, Source) else None
        if self.level == "examples" and any(isinstance(s, Repeat) for s in self.lineage()):
            return None  # The dealing starts again with each pass.
        if self.level != "examples" or self.drop_remainder or self.upstream.length is None:
            return super().length
        return len(range(self.index, self.upstream.length, self.num_shards))

    def state_parameters(self, later: Sequence[Stage]) -> dict[str, Any]:
        return {} if self.chunks is None and all(map(_advances, later)) else self.parameters()

    def advanced(self, state: Any, rows: int) -> Any:
        if state is None or self.chunks is not None:
            return None
        position, shards = state  # A row delivered stands for a round of the shards of that time.
        return shards and (further(position, rows * shards), shards)

    def steps(self, request: Request, state: Any) -> Steps:
        if self.chunks is not None:
            chunks = self.chunks if request.chunks is None else request.chunks
            request = request._replace(chunks=chunks, sharded=True)
            with closing(self.upstream.open(request, state)) as blocks:
                yield from (block.step(block.table) for block in blocks)
            return
        position, _ = state or (START, None)
        if request.shuffle_seed is not None and self.deals_by_number:
            yield from self._by_number(request, position)
            return
        yield Step(EMPTY, (position, self.num_shards))
        with self._reader(request, position) as reader:
            while reader.more():
                block = reader.read_groups(self.num_shards)
                table, dropped = self._without_remainder(block.table)
                if self.level == "rows":
                    table = filled(table, len(table) + -len(table) % self.num_shards, self.fills)
                own = table.take(np.arange(self.index, len(table), self.num_shards))
                if self.level == "examples" or request.shuffle_seed is not None:
                    own = own.compacted()
                yield block.step(own, dropped)._replace(state=(block.end, self.num_shards))

    @property
    def deals_by_number(self) -> bool:
        """Whether it can find its rows in chunks that a later shuffle permutes."""
        in_order = self.level == "examples" and ordered_chunks(self.upstream) is not None
        return in_order and not self.drop_remainder

    @cached_property
    def _numbered(self) -> Stage:
        return Enumerate(self.upstream, _NUMBER)

    def _by_number(self, request: Request, position: Position) -> Steps:
        with closing(self._numbered.open(request._replace(sharded=True), position)) as blocks:
            for block in blocks:
                table = block.table.gather()
                own = np.flatnonzero(np.asarray(table[_NUMBER]) % self.num_shards == self.index)
                table = table.renamed({name: name for name in table.kinds if name != _NUMBER})
                yield block.step(table.take(own).compacted())._replace(state=(block.end, None))


@dataclass(frozen=True, eq=False, repr=False)
class ShardBatches(_Shard):
    """Deals out batches in rounds. All ranks share one state: where the window starts, its size,
    and how many rounds have been dealt from it to each number of ranks so far."""

    @property
    def _bucketed(self) -> bool:
        return any(stage.name == "bucket" for stage in self.lineage())

    @property
    def length(self) -> int | None:
        return None if self._bucketed else super().length

    def state_parameters(self, later: Sequence[Stage]) -> dict[str, Any]:
        return {} if all(map(_advances, later)) else self.parameters()

    def advanced(self, state: Any, rows: int) -> Any:
        if state is None:
            return None
        position, extent, (*earlier, (ranks, rounds)) = state
        return position, extent, (*earlier, (ranks, rounds + rows))

    def steps(self, request: Request, state: Any) -> Steps:
        position, extent, history = state or (START, None, ())
        with self._reader(request, position) as reader:
            while reader.more():
                if extent:  # The last window also took the counts that follow its rows.
                    size, last = extent
                    block = reader.take(min(size, reader.fill(size + last)))
                elif self._bucketed and reader.fill(1) and isinstance(reader.peek(1), Batches):
                    if any(s.name == "filter" and s.level == "batches" for s in self.lineage()):
                        reader.look_ahead(WINDOW_ROWS, WINDOW_BYTES)  # It cut up the windows.
                    block = reader.take(reader.fill(_REGROUPED_ROUNDS * self.num_shards))
                else:
                    block = reader.read_groups(self.num_shards)
                dealt = [(ranks, done) for ranks, done in history if done]
                for step in self._deal(block, reader.exhausted, dealt):
                    held = request.shuffle_seed is not None  # By a later shuffle.
                    yield step._replace(table=step.table.compacted()) if held else step
                extent, history = None, ()

    def _deal(self, block: Block, last: bool, history: list[tuple[int, int]]) -> Iterator[Step]:
        ranks, table = self.num_shards, block.table
        counts = NO_COUNTS if history else block.counts
        done = history.pop()[1] if history and history[-1][0] == ranks else 0
        for earlier_ranks, rounds in history:
            table = _in_rounds(table, earlier_ranks).take(slice(earlier_ranks * rounds, None))
        table = _in_rounds(table, ranks).take(slice(ranks * done, None))
        table, dropped = self._without_remainder(table)
        if len(table):
            yield Step(EMPTY, (block.start, (len(block.table), last), (*history, (ranks, done))))
            yield Step(self._own_batches(table), None, counts)
            counts = NO_COUNTS
        yield Step(EMPTY, (block.end, None, ()), add_counts(counts, dropped))

    def _own_batches(self, table: Table) -> Table:
        ranks = self.num_shards
        if not isinstance(table, Batches):
            starts = range(0, len(table), ranks)
            rounds = (table.gather().take(slice(start, start + ranks)) for start in starts)
            return join_tables([padded_batch(each, self.index, self.fills) for each in rounds])
        full = table.fixed_height and table.limits is None and (self.drop_remainder or self.endless)
        whole = of_one_shape(with_fillers(table, len(table) + -len(table) % ranks), ranks)
        return replace(whole.take(slice(self.index, None, ranks)), masked=table.masked or not full)


def _in_rounds(table: Table, ranks: int) -> Table:
    if isinstance(table, Batches) and table.limits is not None and len(table):
        return regrouped(table, ranks)
    return table


def _advances(stage: Stage) -> bool:
    """Whether a saved position goes through the stage; see `Stage.advanced`."""
    plain = stage.level != "examples" and (is_row_work(stage) or isinstance(stage, Take))
    return plain or isinstance(stage, Repeat)
