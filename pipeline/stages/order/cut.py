"""`take` and `skip`. They count in the source's order, even while a `shuffle` permutes chunks."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from pipeline.columns.layout.groups import in_another_pass
from pipeline.columns.table import CHUNK, PLACE
from pipeline.engine.block import START, Step, Steps, further
from pipeline.engine.facts import Facts
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Request, Stage, Transform
from pipeline.stages.order.counting import ordered_chunks, same_rows
from pipeline.stages.order.repeat import nested_pass


def with_first_filters(stage: Stage, request: Request) -> Request:
    """Asks seeded filters for the rows of the first pass, and other functions for new draws.

    If the rows changed between passes, one side of a split would leak into the other.
    """
    if not stage.facts.filters_at_random:
        return request
    return request._replace(epoch=0, redraw=nested_pass(request.redraw, request.epoch))


@dataclass(frozen=True, eq=False, repr=False)
class Cut(Transform):
    """One side of the cut after `count` rows."""

    count: int
    takes: ClassVar[bool]  # Whether it keeps the rows before the cut.
    # False for a run that began under 0.3.0, where a seeded filter made every pass draw alike.
    redraws: bool = field(default=True, metadata=SETTING, repr=False)

    def describe(self) -> Facts:
        return self.upstream.facts.counted()

    @property
    def splits(self) -> bool:
        """Whether it keeps the same rows in every pass. A cut of an endless input does not."""
        return not self.upstream.facts.endless

    def steps(self, request: Request, state: Any) -> Steps:
        above = with_first_filters(self, request) if self.splits else request
        if not self.redraws:
            return self._side(above._replace(redraw=0), state)
        steps = self._side(above, state)
        if above.epoch == request.epoch:
            return steps
        return (step._replace(table=in_another_pass(step.table, request.epoch)) for step in steps)

    def _side(self, request: Request, state: Any) -> Steps:
        chunks = ordered_chunks(self.upstream)
        # A filter that looks at what a seeded map drew moves the n-th row from pass to pass.
        may_move = (request.epoch or request.redraw) and same_rows(
            self.upstream
        ).facts.varies_by_pass
        by_key = request.shuffle_seed is not None or request.chunks is not None or may_move
        if chunks is not None and (by_key if state is None else len(state) == 3):
            return self._by_key(request, state, chunks)
        request = request._replace(order_epoch=0) if self.splits else request
        return self._by_count(request.in_order(), state)

    def _by_count(self, request: Request, state: Any) -> Steps:
        position, seen = state or (START, 0)
        if self.takes and seen >= self.count:
            return
        with closing(self.upstream.open(request, position)) as blocks:
            for block in blocks:
                before = min(self.count - seen, len(block.table))
                seen += before
                if self.takes:
                    block = block.head(before)
                elif before:
                    block = block.tail(before)._replace(counts=block.counts)
                yield Step(block.table, (block.end, seen), block.counts, block.ends_pass)
                if self.takes and seen >= self.count:
                    return

    def _by_key(self, request: Request, state: Any, chunks: range) -> Steps:
        """Chunks come in any order, so each row's key is compared with the key at the cut."""
        position, seen, (chunk, place) = state or (START, 0, self._key_at_cut(request, chunks))
        chunks = chunks if request.chunks is None else request.chunks
        before, through = (len(range(chunks.start, chunk + i, chunks.step)) for i in (0, 1))
        request = request._replace(chunks=chunks[:through] if self.takes else chunks[before:])
        with closing(self.upstream.open(request, position)) as blocks:
            while not (self.takes and seen >= self.count) and (block := next(blocks, None)):
                keys = block.table.keys
                early = np.where(
                    keys[:, CHUNK] == chunk, keys[:, PLACE] < place, keys[:, CHUNK] < chunk
                )
                table = block.table.take(np.flatnonzero(early == self.takes))
                seen += len(table)
                yield Step(table, (block.end, seen, (chunk, place)), block.counts)

    def _key_at_cut(self, request: Request, chunks: range) -> tuple[int, int]:
        left, whole = self.count, Request(request.workers, sharded=True)
        with closing(same_rows(self.upstream).open(whole)) as blocks:
            for block in blocks:
                if left < len(block.table):
                    key = block.table.keys[left]
                    return int(key[CHUNK]), int(key[PLACE])
                left -= len(block.table)
        return chunks.stop, 0


@dataclass(frozen=True, eq=False, repr=False)
class Take(Cut):
    name = "take"
    takes = True

    def describe(self) -> Facts:
        given = self.upstream.facts
        counts_rounds = given.counts_rounds and given.level != "examples"
        return given.counted(endless=False, may_be_endless=False, counts_rounds=counts_rounds)

    @property
    def length(self) -> int | None:
        above = same_rows(self.upstream)
        if above.facts.endless and len(above.inputs) == 1 and above.inputs[0].length:
            return self.count  # It repeats something that is not empty.
        return None if above.length is None else min(above.length, self.count)

    def advanced(self, state: Any, rows: int) -> Any:
        passes_on = state and self.facts.counts_rounds
        return (further(state[0], rows), state[1] + rows) if passes_on else None


@dataclass(frozen=True, eq=False, repr=False)
class Skip(Cut):
    name = "skip"
    takes = False

    @property
    def length(self) -> int | None:
        return None if self.upstream.length is None else max(0, self.upstream.length - self.count)
