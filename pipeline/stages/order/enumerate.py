"""Adds a column that numbers the rows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipeline.columns.values import object_column
from pipeline.engine.block import Steps
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.fields import ADDED
from pipeline.engine.stage import Request, Transform
from pipeline.stages.order.counting import Numbering


@dataclass(frozen=True, eq=False, repr=False)
class Enumerate(Transform):
    name = "enumerate"
    column: str = "index"
    start: int = field(default=0, metadata=ADDED)  # The planner sets it when it moves a `skip`.

    def __post_init__(self) -> None:
        self._check_free(self.upstream.facts.kinds or {})

    def _check_free(self, kinds: Kinds) -> None:
        if self.column in kinds:
            raise ValueError(f"enumerate: the column {self.column!r} exists; pass another column=")

    def describe(self) -> Facts:
        given = self.upstream.facts
        return given.counted(
            kinds=given.kinds and {**given.kinds, self.column: "fixed"}, keeps_rows=True
        )

    @property
    def chunks(self) -> range | None:
        return self.upstream.chunks if self.facts.keys_in_order else None

    @cached_property
    def _numbering(self) -> Numbering:
        return Numbering(self.upstream)

    def steps(self, request: Request, state: Any) -> Steps:
        for block, numbers, after in self._numbering.blocks(request, state):
            table = block.table.gather()
            self._check_free(table.kinds)
            numbers = numbers + self.start
            if self.facts.level == "batches":
                numbers = object_column(numbers)
            yield block.step(table.with_columns({self.column: numbers}))._replace(state=after)
