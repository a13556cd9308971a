"""Several datasets, one after another."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from pipeline.columns.table import Table
from pipeline.engine.block import START, Step, Steps
from pipeline.engine.facts import Facts, merged_facts
from pipeline.engine.stage import Request
from pipeline.stages.order.combining import Combining
from pipeline.stages.order.mix_rows import Marker, common_dtypes

_COLUMNS = "\0columns"  # Under this name, `settled` holds those of the first example.


@dataclass(frozen=True, eq=False, repr=False)
class Concatenate(Combining):
    """Its state is the index of the input that is being read, and the position in it."""

    name = "concatenate"

    def __post_init__(self) -> None:
        self.check_sources()
        for index, source in enumerate(self.sources[:-1]):
            if source.facts.endless:
                raise ValueError(
                    f"concatenate: dataset {index} is endless, so the next would never begin. Call"
                    " repeat() on the result, or use mix"
                )

    def describe(self) -> Facts:
        facts = merged_facts([source.facts for source in self.sources])
        # Permuted chunks would leave the inputs apart, so a shuffle must copy a finite pass.
        return facts._replace(input_order="any" if facts.endless else "needed")

    @property
    def length(self) -> int | None:
        lengths = [source.length for source in self.sources]
        return None if None in lengths else sum(filter(None, lengths))

    def steps(self, request: Request, state: Any) -> Steps:
        first, position = state or (0, START)
        for index in range(first, len(self.sources)):
            mark = Marker(self, index, None)
            with closing(self.sources[index].open(request, position)) as blocks:
                for block in blocks:
                    table = self._like_the_first(mark(block.table, self.facts.level))
                    yield Step(table, (index, block.end), block.counts)
            position = START

    def _like_the_first(self, table: Table) -> Table:
        """Later inputs are not opened early, so the first rows decide the columns and dtypes."""
        if not len(table):
            return table
        if self.facts.level == "examples":
            names = str(sorted(table.gather().kinds))
            if names != (first := self.settled.setdefault(_COLUMNS, names)):
                cause = f"concatenate got the columns {names}, after {first}; see select()"
                raise self.bad_row(table, 0, cause)
        for name, dtype in common_dtypes([table]).items():
            self.settled.setdefault(name, dtype)
        return self.with_one_dtype(table)
