"""Calls the user's function on the columns of many rows at once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pipeline.columns.conversion import as_column, detached
from pipeline.columns.misfits import MISFITS, renamed_misfits
from pipeline.columns.table import Columns, salted
from pipeline.columns.values import Column, object_column
from pipeline.engine.block import BLOCK_BYTES, Block, Step, Steps
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Request
from pipeline.engine.windows import WindowReader
from pipeline.errors import DataError
from pipeline.stages.rowwise.calling import Calling, with_note
from pipeline.stages.rowwise.dtypes import DtypeChange, with_settled_dtype
from pipeline.stages.rowwise.results import named_columns

_MAP_BLOCK_ROWS = 4096  # With `BLOCK_BYTES`, it decides what a seeded `map_blocks` draws.


@dataclass(frozen=True, eq=False, repr=False)
class MapBlocks(Calling):
    name = "map_blocks"

    def describe(self) -> Facts:
        # It may return other rows than it was given, whose keys then only say about where they are
        # from. With a seed, its draws depend on which rows share a call.
        facts = super().describe()
        return facts.inherited(kinds=None, input_order="any", by_row=self.seed is None)

    def steps(self, request: Request, state: Any) -> Steps:
        # Windows, not the source's blocks: what the function sees is then part of the recipe.
        def windows(reader: WindowReader) -> Iterator[Block]:
            try:
                while reader.more():
                    yield reader.read(_MAP_BLOCK_ROWS, BLOCK_BYTES)
            except Exception:
                # The rows before an error come out before it, unless their draws depend on the
                # rest of their window. Having no end, it is made again whole on resuming.
                if self.seed is None and (held := reader.fill(0)):
                    yield reader.take(held)._replace(end=None)  # type: ignore[arg-type]
                raise

        with WindowReader(self.upstream, request, state) as reader:
            yield from request.workers.map(
                partial(self._apply, request.redraw),
                windows(reader),
                self.name,
                threads=self.threads or 0,
            )

    def _apply(self, redraw: int, block: Block) -> Step:
        table = block.table.gather()
        if not len(table):
            return block.step(table)
        given = table.owned().columns
        arguments: list[Any] = [{**given}]
        if self.seed is not None:
            arguments.append(np.random.default_rng(self.seeds(table, redraw)[0]))
        try:
            result = named_columns(self, self.function(*arguments))
        except Exception as error:
            with_note(
                error, f"in map_blocks, in {len(table)} rows from {self.locate(table.keys[0])}"
            )
            raise
        columns = {name: _own_column(name, values, given) for name, values in result.items()}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"map_blocks: the columns returned must have one length: {lengths}")
        rows, keys = next(iter(lengths.values())), table.keys
        if rows != len(table):  # Which row came from which is unknown; a near one stands in.
            keys = salted(keys[np.arange(rows) * len(table) // max(rows, 1)], np.arange(rows))
        try:
            columns = {
                name: with_settled_dtype(self.settled, name, c) for name, c in columns.items()
            }
        except DtypeChange as change:
            raise DataError(f"{self.locate(keys[change.row])}: in map_blocks, {change}") from None
        is_extended = columns.keys() >= given.keys() and any(columns[n] is given[n] for n in given)
        if is_extended and table.misfits is not None:
            # The function kept the rows in their order, so their late keys go on with them.
            known = columns.keys()
            columns[MISFITS] = renamed_misfits(table.misfits, lambda n: None if n in known else n)
        members = table.members if rows == len(table) else None
        return block.step(
            Columns(columns, keys).with_members(members),
            {"filtered/map_blocks": max(0, len(table) - rows)},
        )


def _own_column(name: str, values: Any, given: Mapping[str, Column]) -> Column:
    """A column that stays as it is if the function reuses its buffers for the next block."""
    column = as_column(name, values)
    if column is given.get(name):
        return column
    if isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1:
        return object_column(map(detached, column))
    return column.copy()
