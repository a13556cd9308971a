"""A run: a recipe with all else that decides its stream of outputs, in which a state is a place."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pipeline.engine.block import Position
from pipeline.engine.stage import Request, Settling, Stage
from pipeline.engine.threads import Workers
from pipeline.iteration.delivered import last_mixture
from pipeline.iteration.identity import (
    Entry,
    data_of,
    difference_of_recipes,
    does_not_fit,
    recipe_of,
)
from pipeline.iteration.state import State
from pipeline.planner.continuing import Carried, with_carried
from pipeline.planner.planner import LATEST_ORDER, plan
from pipeline.stages.order.mix import Mix


@dataclass(frozen=True, eq=False)
class Run:
    recipe: Stage
    threads: int | None
    epoch: int = 0  # It gives this pass of `repeat`.
    worker: tuple[int, int] | None = None  # The number of processes that take turns, and its index.
    order: int = LATEST_ORDER
    carried: Carried = field(default_factory=Carried)
    had_other_ranks: bool = False  # Its earlier steps are then not those of its recipe.

    @cached_property
    def planned(self) -> Stage:
        return with_carried(self.plain_plan, self.carried)

    @cached_property
    def plain_plan(self) -> Stage:
        """The plan of the recipe, without anything that an earlier recipe left."""
        with Workers(self.threads) as workers:
            return plan(self.recipe, workers, worker=self.worker, order=self.order)

    def request(self, workers: Workers) -> Request:
        return Request(workers, self.epoch, self.epoch)

    def state_at(self, position: Position, counts: dict[str, int], step: int | None) -> State:
        data = data_of(self.planned, Workers(self.threads))  # Without `saved`, it starts no thread.
        identity = {"recipe": self._entries, "any ranks": self._any_ranks, "data": data}
        identity |= {"other ranks": True} if self.had_other_ranks else {}
        return State(position, counts, step, self.order, self._settled, identity, self.carried)

    def restored(self, state: State) -> Run:
        """The run in which `state` is a place. Raises if that has another recipe or other data."""
        if state.order > LATEST_ORDER:
            raise ValueError("the state was saved by a later release; upgrade input-pipeline")
        run = self.with_history(state.order, state.carried)
        entries = state.identity.get("recipe", self._entries)
        if state.identity.get("other ranks") or _shards(entries) != _shards(self._entries):
            run = replace(run, had_other_ranks=True)
        run._check(state.identity)
        for own, saved in zip(run._settled, state.settled, strict=False):
            own.update(saved)
        return run

    def with_history(self, order: int, carried: Carried) -> Run:
        if order == self.order and not (carried.sources or self.has_changed):
            return self
        return replace(self, order=order, carried=carried, had_other_ranks=False)

    @property
    def has_changed(self) -> bool:
        return bool(self.carried.sources) or self.had_other_ranks

    def _check(self, identity: dict[str, Any]) -> None:
        if "version 1" in identity:
            from pipeline.iteration.version1 import check_digests

            unbuilt = plan(self.recipe, worker=self.worker, order=self.order)
            check_digests(identity["version 1"], unbuilt, self.epoch)
            return
        any_ranks = identity["any ranks"] and self._any_ranks
        if cause := difference_of_recipes(identity["recipe"], self._entries, any_ranks):
            advice = "To go on under a changed recipe, pass the old dataset as saved_by="
            raise does_not_fit(f"{cause}. {advice}")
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
    def _settled(self) -> list[dict[str, Any]]:
        return [each.settled for each in self.planned.lineage() if isinstance(each, Settling)]

    @cached_property
    def mixture(self) -> Mix | None:
        return last_mixture(self.planned)


def _shards(entries: list[Entry]) -> list[str]:
    return [parameters["num_shards"] for _, name, parameters in entries if name == "shard"]
