"""What `mix` and `concatenate` share: several inputs, whose rows become alike."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.columns.layout.groups import with_examples
from pipeline.columns.table import SOURCE, Columns, Table
from pipeline.engine.facts import Kinds
from pipeline.engine.stage import Stage
from pipeline.stages.order.mix_rows import common_dtypes
from pipeline.stages.rowwise.dtypes import DtypeChange, with_settled_dtype


@dataclass(frozen=True, eq=False, repr=False)
class Combining(Stage):
    """A subclass marks each row's key with its source; see `mix_rows.Marker`."""

    sources: tuple[Stage, ...] = field(repr=False)

    def check_sources(self) -> None:
        if len({source.facts.level for source in self.sources}) > 1:
            raise ValueError(
                f"{self.name}: the datasets must all be of examples, of rows or of batches"
            )
        known = [
            dict(source.facts.kinds) for source in self.sources if source.facts.kinds is not None
        ]
        for kinds in known:
            if kinds != known[0]:
                raise ValueError(
                    f"{self.name}: the columns differ, {known[0]} and {kinds}; make them agree with"
                    " select() or rename()"
                )
            self.check_columns(kinds)

    def check_columns(self, kinds: Kinds) -> None:
        """Raises if the stage cannot work with these columns."""

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.sources

    def parameters(self) -> dict[str, Any]:
        return {name: value for name, value in super().parameters().items() if name != "sources"}

    def refreshed(self) -> Stage:
        return replace(self, sources=tuple(source.refreshed() for source in self.sources))

    def source_of(self, key: np.ndarray) -> tuple[int, np.ndarray]:
        """The index of the source that an example came from, and the key that it had there."""
        key = key.copy()
        key[SOURCE], index = divmod(int(key[SOURCE]), len(self.sources))
        return index, key

    def locate(self, key: np.ndarray) -> str:
        index, key = self.source_of(key)
        return self.sources[index].locate(key)

    @cached_property
    def settled(self) -> dict[str, str]:
        """The dtypes that hold the values of all the sources, for steps that lack some of them."""
        return {}

    def with_one_dtype(self, table: Table) -> Table:
        if not (
            odd := [n for n, d in common_dtypes([table]).items() if self.settled.get(n, d) != d]
        ):
            return table

        def cast(rows: Columns) -> Columns:
            try:
                return rows.with_columns(
                    {n: with_settled_dtype(self.settled, n, rows[n]) for n in odd}
                )
            except DtypeChange as change:
                raise self.bad_row(rows, change.row, str(change)) from None

        return with_examples(table, cast)
