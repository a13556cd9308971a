"""Stages that depend on a row's place in the stream: `enumerate`, `take`, `skip`, `repeat`.

The first three count in the source's own order, even while a later `shuffle` permutes chunks.
"""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.columns.hashing import scramble
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.engine.block import START, Step, Steps, further
from pipeline.engine.stage import Kinds, Request, Stage, Transform, filtered_counts
from pipeline.engine.table import CHUNK, EMPTY, PLACE
from pipeline.engine.values import object_column
from pipeline.stages.functions import Filter, Map, MapBlocks
from pipeline.stages.rowwise import RowWise


def ordered_chunks(stage: Stage) -> range | None:
    """The stage's chunks, if its rows are the source's, in its order and under its keys.

    A row's key then tells its place, in whatever order the chunks are read.
    """
    if not isinstance(stage, Transform):
        return stage.chunks
    above = None if isinstance(stage, MapBlocks) else ordered_chunks(stage.upstream)
    if above is None or isinstance(stage, Cut):
        return above
    if stage.upstream.chunks is None and isinstance(stage, Enumerate | Filter | Map | RowWise):
        return above  # It follows a cut.
    return stage.chunks


def _filters_at_random(stage: Stage) -> bool:
    return any(isinstance(each, Filter) and each.seed is not None for each in stage.lineage())


def same_rows(stage: Stage) -> Stage:
    """The earliest stage with the same rows, which is the cheapest place to count them."""
    while isinstance(stage, Transform) and getattr(stage, "keeps_rows", False):
        stage = stage.upstream
    return stage


@dataclass(frozen=True, eq=False, repr=False)
class Enumerate(Transform):
    name = "enumerate"
    keeps_rows = True
    column: str = "index"

    def __post_init__(self) -> None:
        self._check_free(self.upstream.kinds or {})

    def _check_free(self, kinds: Kinds) -> None:
        if self.column in kinds:
            raise ValueError(f"enumerate: the column {self.column!r} exists; pass another column=")

    @property
    def kinds(self) -> Kinds | None:
        return self.upstream.kinds and {**self.upstream.kinds, self.column: "fixed"}

    @property
    def length(self) -> int | None:
        return self.upstream.length

    @property
    def chunks(self) -> range | None:
        return None if ordered_chunks(self.upstream) is None else self.upstream.chunks

    @cached_property
    def _counted(self) -> dict[int, np.ndarray]:
        return {}

    def _first_rows(self, request: Request, chunks: range) -> np.ndarray:
        """The number of rows before each chunk. It costs one reading of the source."""
        stage = same_rows(self.upstream)
        epoch = request.epoch if _filters_at_random(stage) else 0
        if (counted := self._counted.get(epoch)) is None:
            sizes = np.zeros(chunks.stop, np.int64)
            for block in stage.open(Request(request.workers, epoch)):
                np.add.at(sizes, block.table.keys[:, CHUNK], 1)
            self._counted.clear()
            counted = self._counted[epoch] = offsets_of(sizes)
        return counted

    def steps(self, request: Request, state: Any) -> Steps:
        position, progress = state or (START, ())
        chunks, first_rows = ordered_chunks(self.upstream), None
        if chunks is None:
            request = request.in_order()
        elif request.chunks is not None or (request.shuffle_seed is not None and len(chunks) > 1):
            first_rows = self._first_rows(request, chunks)
        seen = Counter(dict(progress))  # Rows so far in each unfinished chunk, or in all under 0.
        with closing(self.upstream.open(request, position)) as blocks:
            for block in blocks:
                table = block.table.gather()
                self._check_free(table.kinds)
                if first_rows is None:
                    indices = seen[0] + np.arange(len(table))
                    seen[0] += len(table)
                else:
                    indices = _indices_by_chunk(table.keys[:, CHUNK], first_rows, seen)
                if self.level == "batches":
                    indices = object_column(indices)
                table = table.with_columns({self.column: indices})
                yield block.step(table)._replace(state=(block.end, tuple(seen.items())))


def _indices_by_chunk(chunks: np.ndarray, first_rows: np.ndarray, seen: Counter[int]) -> np.ndarray:
    runs = np.flatnonzero(np.diff(chunks, prepend=-1))
    sizes, starts = np.diff(runs, append=len(chunks)), first_rows[chunks[runs]]
    totals = (first_rows[chunks[runs] + 1] - starts).tolist()
    for run, (chunk, size) in enumerate(zip(chunks[runs].tolist(), sizes.tolist(), strict=True)):
        before = seen.pop(chunk, 0)
        if before + size < totals[run]:
            seen[chunk] = before + size
        if before:
            starts[run] += before
    return span_indices(starts, sizes)


@dataclass(frozen=True, eq=False, repr=False)
class Cut(Transform):
    """One side of the cut after `count` rows."""

    count: int

    @property
    def splits(self) -> bool:
        """Whether it keeps the same rows in every pass. An endless input has no other side."""
        return not self.upstream.endless

    def steps(self, request: Request, state: Any) -> Steps:
        if self.splits:
            # Were the rows above to change between passes, one split would leak into the other.
            epoch = 0 if _filters_at_random(self) else request.epoch
            request = request._replace(epoch=epoch)
        chunks = ordered_chunks(self.upstream)
        if chunks is not None and (request.shuffle_seed is not None or request.chunks is not None):
            return self._by_key(request, state, chunks)
        request = request._replace(order_epoch=0) if self.splits else request
        return self._by_count(request.in_order(), state)

    def _by_count(self, request: Request, state: Any) -> Steps:
        position, seen = state or (START, 0)
        taking = isinstance(self, Take)
        if taking and seen >= self.count:
            return
        with closing(self.upstream.open(request, position)) as blocks:
            for block in blocks:
                before = min(self.count - seen, len(block.table))
                seen += before
                if taking:
                    block = block.head(before)
                elif before:
                    block = block.tail(before)._replace(counts=block.counts)
                yield Step(block.table, (block.end, seen), block.counts, block.ends_pass)
                if taking and seen >= self.count:
                    return

    def _by_key(self, request: Request, state: Any, chunks: range) -> Steps:
        position, seen, (chunk, place) = state or (START, 0, self._key_at_cut(request, chunks))
        taking, chunks = (
            isinstance(self, Take),
            chunks if request.chunks is None else request.chunks,
        )
        before, through = (len(range(chunks.start, chunk + i, chunks.step)) for i in (0, 1))
        request = request._replace(chunks=chunks[:through] if taking else chunks[before:])
        with closing(self.upstream.open(request, position)) as blocks:
            while not (taking and seen >= self.count) and (block := next(blocks, None)):
                keys = block.table.keys
                early = np.where(
                    keys[:, CHUNK] == chunk, keys[:, PLACE] < place, keys[:, CHUNK] < chunk
                )
                table = block.table.take(np.flatnonzero(early == taking))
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

    @property
    def length(self) -> int | None:
        above = self.upstream
        if isinstance(above, Repeat) and above.endless and above.upstream.length:
            return self.count
        return None if above.length is None else min(above.length, self.count)

    @property
    def endless(self) -> bool:
        return False

    def advanced(self, state: Any, rows: int) -> Any:
        return (further(state[0], rows), state[1] + rows) if self.level != "examples" else None


@dataclass(frozen=True, eq=False, repr=False)
class Skip(Cut):
    name = "skip"

    @property
    def length(self) -> int | None:
        return None if self.upstream.length is None else max(0, self.upstream.length - self.count)


@dataclass(frozen=True, eq=False, repr=False)
class Repeat(Transform):
    name = "repeat"
    count: int | None = None

    @property
    def length(self) -> int | None:
        length = self.upstream.length
        if self.count == 0:
            return 0
        return None if length is None or self.count is None else length * self.count

    @property
    def endless(self) -> bool:
        return self.count is None or (self.count > 0 and self.upstream.endless)

    @property
    def makes_windows(self) -> bool:
        return self.upstream.makes_windows

    def advanced(self, state: Any, rows: int) -> Any:
        done, position = state
        return done, further(position or START, rows)

    def steps(self, request: Request, state: Any) -> Steps:
        done, position = state or (0, None)
        while self.count is None or done < self.count:
            this_pass = request._replace(
                epoch=_nested_pass(request.epoch, done),
                order_epoch=_nested_pass(request.order_epoch, done),
            )
            empty = position is None
            with closing(self.upstream.open(this_pass, position)) as blocks:
                for block in blocks:
                    # A filter may let nothing through in one pass and something in the next.
                    empty = empty and not (len(block.table) or filtered_counts(block.counts))
                    yield Step(block.table, (done, block.end), block.counts, block.ends_pass)
            if empty:
                return
            done, position = done + 1, None
            yield Step(EMPTY, (done, None), {"passes": 1}, ends_pass=True)


def _nested_pass(outer: int, inner: int) -> int:
    return inner if outer == 0 else int(scramble(np.array(outer), inner)[0]) >> 1
