"""A run: a recipe with all else that decides its stream of outputs, in which a state is a place."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pipeline.engine.block import Position
from pipeline.engine.dtypes import SettlesDtypes
from pipeline.engine.stage import Request, Stage
from pipeline.engine.threads import Workers
from pipeline.iteration.identity import Entry, check_recipe, data_of, recipe_of
from pipeline.iteration.state import State
from pipeline.planner.planner import LATEST_ORDER, plan


@dataclass(frozen=True, eq=False)
class Run:
    recipe: Stage
    threads: int | None
    epoch: int = 0  # It gives this pass of `repeat`.
    worker: tuple[int, int] | None = None  # The number of processes that take turns, and its index.
    order: int = LATEST_ORDER

    @cached_property
    def planned(self) -> Stage:
        with Workers(self.threads) as workers:
            return plan(self.recipe, workers, worker=self.worker, order=self.order)

    def request(self, workers: Workers) -> Request:
        return Request(workers, self.epoch, self.epoch)

    def state_at(self, position: Position, counts: dict[str, int], step: int | None) -> State:
        with Workers(0) as workers:
            data = data_of(self.planned, workers)
        identity = {"recipe": self._entries, "any ranks": self._any_ranks, "data": data}
        return State(position, counts, step, self.order, self._dtypes, identity)

    def restored(self, state: State) -> Run:
        """The run in which `state` is a place. Raises if that has another recipe or other data."""
        if state.order > LATEST_ORDER:
            raise ValueError("the state was saved by a later release; upgrade input-pipeline")
        run = self if state.order == self.order else replace(self, order=state.order)
        run._check(state.identity)
        for own, saved in zip(run._dtypes, state.dtypes, strict=False):
            own.update(saved)
        return run

    def _check(self, identity: dict[str, Any]) -> None:
        if "version 1" in identity:
            from pipeline.iteration.version1 import check_digests

            unbuilt = plan(self.recipe, worker=self.worker, order=self.order)
            check_digests(identity["version 1"], unbuilt, self.epoch)
            return
        any_ranks = identity["any ranks"] and self._any_ranks
        check_recipe(identity["recipe"], self._entries, any_ranks=any_ranks)
        with Workers(self.threads) as workers:
            data_of(self.planned, workers, identity["data"])

    @cached_property
    def _any_ranks(self) -> bool:
        return self.planned.facts.counts_rounds

    @cached_property
    def _entries(self) -> list[Entry]:
        entries = recipe_of(self.recipe)
        if self.worker:
            entries.append(("", "worker", {"count and index": str(self.worker)}))
        return entries + ([("", "epoch", {"number": str(self.epoch)})] if self.epoch else [])

    @cached_property
    def _dtypes(self) -> list[dict[str, str]]:
        return [each.dtypes for each in self.planned.lineage() if isinstance(each, SettlesDtypes)]
