"""`take` and `skip`. They count in the source's order, even while a `shuffle` permutes chunks."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeline.columns.table import CHUNK, PLACE
from pipeline.engine.block import START, Step, Steps, further
from pipeline.engine.counting import ordered_chunks, same_rows
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Request, Transform


@dataclass(frozen=True, eq=False, repr=False)
class Cut(Transform):
    """One side of the cut after `count` rows."""

    count: int
    takes: ClassVar[bool]  # Whether it keeps the rows before the cut.

    def describe(self) -> Facts:
        return self.upstream.facts.counted()

    @property
    def splits(self) -> bool:
        """Whether it keeps the same rows in every pass. An endless input has no other side."""
        return not self.upstream.facts.endless

    def steps(self, request: Request, state: Any) -> Steps:
        if self.splits:
            # Were the rows above to change between passes, one split would leak into the other.
            epoch = 0 if self.facts.filters_at_random else request.epoch
            request = request._replace(epoch=epoch)
        chunks = ordered_chunks(self.upstream)
        if chunks is not None and (request.shuffle_seed is not None or request.chunks is not None):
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
        """Chunks come in any order, so a row's side is told by the key of the row at the cut."""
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
        left, whole = self.count, request.in_order()._replace(chunks=None)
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
        return given.counted(endless=False, counts_rounds=counts_rounds)

    @property
    def length(self) -> int | None:
        above = same_rows(self.upstream)
        if above.facts.endless and len(above.inputs) == 1 and above.inputs[0].length:
            return self.count  # It repeats something that is not empty.
        return None if above.length is None else min(above.length, self.count)

    def advanced(self, state: Any, rows: int) -> Any:
        # By key, a row delivered may stand for any number of rows read.
        by_count = state and len(state) == 2 and self.facts.level != "examples"
        return (further(state[0], rows), state[1] + rows) if by_count else None


@dataclass(frozen=True, eq=False, repr=False)
class Skip(Cut):
    name = "skip"
    takes = False

    @property
    def length(self) -> int | None:
        return None if self.upstream.length is None else max(0, self.upstream.length - self.count)
