"""Shuffling: the source permutes its chunks, and this stage the examples in each window."""

import warnings
from contextlib import closing
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from pipeline.columns.hashing import permutation
from pipeline.engine.block import START, Step, Steps
from pipeline.engine.stage import Request, Stage, Transform
from pipeline.engine.threads import Workers
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS, WindowReader
from pipeline.sources.base import SequentialSource
from pipeline.stages.row_order import ordered_chunks

_ENOUGH_STREAMS = 8
_COUNTING = ("enumerate", "take", "skip", "shard")


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Transform):
    name = "shuffle"
    seed: int = 0
    buffer_size: int | None = None

    @property
    def length(self) -> int | None:
        return self.upstream.length

    @property
    def makes_windows(self) -> bool:
        return True

    def _input(self, request: Request) -> Stage:
        if "_stored" not in vars(self):
            vars(self)["_stored"] = _counting_in_chunks(self.upstream, request.workers, False)
        return vars(self)["_stored"]

    def steps(self, request: Request, state: Any) -> Steps:
        position, window = state or (START, 0)
        seed = self.seed_for(self.seed)
        limits = (self.buffer_size, inf) if self.buffer_size else (WINDOW_ROWS, WINDOW_BYTES)
        with WindowReader(
            self._input(request), request._replace(shuffle_seed=seed), position
        ) as reader:
            while reader.more():
                rows, last = reader.look_ahead(*limits)
                if not last:
                    # A third stays behind, so that the last window is never a few chunks alone.
                    rows -= rows // 3
                    first = window == 0 and request.epoch == 0
                    if first and (reason := _why_only_nearby(self._input(request))):
                        warnings.warn(reason, stacklevel=1)
                block = reader.take(rows)
                table = block.table.take(permutation(rows, seed, request.order_epoch, window))
                window += rows > 0
                yield Step(table, (block.end, window), block.counts, block.ends_pass)


@dataclass(frozen=True, eq=False, repr=False)
class Reshuffle(Shuffle):
    """Follows a `take` or `skip` of shuffled rows, which gives the same ones in every pass.

    It leaves the first pass as it is, and gives each later pass a new order.
    """

    name = "reshuffle"

    def recipe(self) -> list[str]:
        return self.upstream.recipe()

    @property
    def makes_windows(self) -> bool:
        return False

    def steps(self, request: Request, state: Any) -> Steps:
        if request.order_epoch:
            yield from super().steps(request, state)
            return
        with closing(self.upstream.open(request, state)) as blocks:
            for block in blocks:
                yield block.step(block.table)


def _counting_in_chunks(stage: Stage, workers: Workers, counted: bool) -> Stage:
    """The recipe with its snapshot built and read as a source, if a stage counts rows after it.

    Such a stage lets a shuffle permute chunks only if it knows them, and a snapshot that may not
    exist yet has none.
    """
    if not isinstance(stage, Transform) or isinstance(stage, Shuffle) or stage.level != "examples":
        return stage
    if stage.name == "snapshot":
        return stage.built(workers) if counted and stage.parameters()["stored"] else stage
    counted |= stage.name in _COUNTING
    above = _counting_in_chunks(stage.upstream, workers, counted)
    return stage if above is stage.upstream else replace(stage, upstream=above)


def _why_only_nearby(stage: Stage) -> str | None:
    """What keeps a shuffle of this stage from drawing on all of the source, if anything does."""
    if isinstance(stage, SequentialSource) and stage.num_chunks < _ENOUGH_STREAMS:
        return (
            f"{stage.name} can read its {stage.num_chunks} input(s) only from start to end, so"
            " shuffle mixes nearby examples only. To mix them all, call snapshot() first."
        )
    if not isinstance(stage, Transform) or stage.name == "snapshot" or isinstance(stage, Shuffle):
        return None
    passes_on = stage.chunks is not None or ordered_chunks(stage) is not None
    counts = stage.name in _COUNTING and not getattr(stage, "deals_by_number", False)
    if counts and not passes_on and not any(isinstance(s, Shuffle) for s in stage.lineage()):
        return (
            f"{stage.name} needs its input in order here, so the shuffle after it mixes nearby"
            f" examples only. To mix them all, call shuffle() before {stage.name}()."
        )
    return _why_only_nearby(stage.upstream)
