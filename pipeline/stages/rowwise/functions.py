"""Stages that run the user's functions."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipeline.columns.conversion import REUSABLE, as_column, detached
from pipeline.columns.hashing import scramble
from pipeline.columns.misfits import MISFITS, passed_through
from pipeline.columns.table import EMPTY, Columns, salted
from pipeline.columns.values import Column, object_column
from pipeline.engine.block import (
    BLOCK_BYTES,
    Block,
    Step,
    Steps,
    further,
    split_blocks,
    with_starts,
)
from pipeline.engine.dtypes import DtypeChange, batches_with_settled_dtype, with_settled_dtype
from pipeline.engine.facts import Facts
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Request, Stage, Transform, outputs_of
from pipeline.engine.threads import Workers
from pipeline.engine.windows import WindowReader
from pipeline.errors import DataError
from pipeline.stages.rowwise.padding import call_guarded

_Row = dict[str, Any]
_Function = Callable[[_Row], Any]

_CALLS_PER_BLOCK = 512  # Few enough that a slow function's first result comes soon.
_MAP_BLOCK_ROWS = 4096  # With `BLOCK_BYTES`, it decides what a seeded `map_blocks` draws.


@dataclass(frozen=True, eq=False, repr=False)
class _Calling(Transform):
    function: Callable[..., Any]
    seed: int | None = None
    threads: int | None = field(default=None, metadata=SETTING)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"{self.name} needs a function, not {self.function!r}")

    def describe(self) -> Facts:
        given = self.upstream.facts
        return given.row_wise(varies_by_pass=given.varies_by_pass or self.seed is not None)

    def refreshed(self) -> Stage:
        return replace(self, upstream=self.upstream.refreshed())  # With nothing `settled`.

    @cached_property
    def settled(self) -> dict[str, str]:
        """The dtype of each column of numbers that the function returns, as it first did."""
        return {}

    def seeds(self, table: Columns, redraw: int) -> np.ndarray:
        seeds = self.row_seeds(self.seed or 0, table)
        return scramble(seeds, redraw) if redraw else seeds

    def _named_columns(self, result: Any) -> Mapping[str, Any]:
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{self.name}: the function must return a dict of columns,"
                f" not {type(result).__name__}"
            )
        return result


@dataclass(frozen=True, eq=False, repr=False)
class _PerRow(_Calling):
    @abstractmethod
    def results(self, function: _Function, rows: list[_Row], workers: Workers) -> Iterator[Any]:
        """What is kept of `function`'s result for each row. This loop is the cost of a row."""

    @abstractmethod
    def collect(self, block: Block, table: Columns, results: list[Any]) -> Steps:
        """The step for `block`, whose gathered rows `table` gave `results`."""

    def steps(self, request: Request, state: Any) -> Steps:
        with closing(self.upstream.open(request, state)) as blocks:
            sized = split_blocks(blocks, 4 * BLOCK_BYTES, _CALLS_PER_BLOCK)
            for block in sized if self.facts.level == "examples" else with_starts(sized):
                if not len(table := block.table.gather()):
                    yield block.step(EMPTY)
                    continue
                results, error = self._call_all(table, request)
                if done := len(results):
                    yield from self.collect(block.head(done), table.take(slice(0, done)), results)
                if error is not None:
                    _note(error, f"in {self.name}, at {self.locate(table.keys[done])}")
                    raise error

    def callable_for(self, seeds: np.ndarray | None) -> _Function:
        """The function of one row, for the rows that have these seeds, in their order."""
        if seeds is None:
            return self.function
        following = map(np.random.default_rng, seeds.tolist())
        return lambda row: self.function(row, next(following))

    def _call_all(self, table: Columns, request: Request) -> tuple[list[Any], Exception | None]:
        """The results up to the first error, and that error."""
        rows = outputs_of(self.upstream, table.owned())
        workers = request.workers
        # A filter must keep the same rows, so only a stage that keeps them all draws anew.
        redraw = request.redraw if self.facts.keeps_rows else 0
        seeds = None if self.seed is None else self.seeds(table, redraw)

        def call(part: slice) -> tuple[list[Any], Exception | None]:
            function = self.callable_for(None if seeds is None else seeds[part])
            results: list[Any] = []
            try:
                results.extend(self.results(function, rows[part], workers))
            except Exception as error:
                return results, error
            return results, None

        size = max(1, len(rows) // (4 * self.threads) if self.threads else len(rows))
        parts = (slice(at, at + size) for at in range(0, len(rows), size))
        results = []
        for some, error in workers.map(call, parts, self.name, threads=self.threads or 0):
            results += some
            if error is not None:
                return results, error
        return results, None


def _note(error: Exception, note: str) -> None:
    if hasattr(error, "add_note"):  # From Python 3.11.
        error.add_note(note)


@dataclass(frozen=True, eq=False, repr=False)
class Map(_PerRow):
    name = "map"

    def describe(self) -> Facts:
        return super().describe()._replace(kinds=None)

    def callable_for(self, seeds: np.ndarray | None) -> _Function:
        if not self.facts.layout.has_fillers:
            return super().callable_for(seeds)
        if seeds is None:
            return partial(call_guarded, self, self.function)
        following = iter(seeds.tolist())
        return lambda row: call_guarded(self, partial(self._call_seeded, next(following)), row)

    def _call_seeded(self, seed: int, row: _Row) -> Any:
        return self.function(row, np.random.default_rng(seed))

    def advanced(self, state: Any, rows: int) -> Any:
        return further(state, rows) if state and self.facts.level != "examples" else None

    def results(self, function: _Function, rows: list[_Row], workers: Workers) -> Iterator[_Row]:
        check = workers.check
        for row in rows:
            check()
            given = {**row}
            result = function(row)
            # Results are collected later, by when the function may have reused a dict or a buffer.
            result = {**(result if type(result) is dict else self._named_columns(result))}
            for name in result:
                value = result[name]
                if type(value) in REUSABLE and value is not given.get(name):
                    result[name] = detached(value)
            yield result

    def collect(self, block: Block, table: Columns, results: list[_Row]) -> Steps:
        misfits = None if self.facts.level == "batches" else table.misfits
        if misfits is not None:
            misfits = passed_through(table.stored, results, misfits)
        names = results[0].keys()
        if set(map(len, results)) != {len(names)} or set().union(*results) != names:
            odd = next(row for row, result in enumerate(results) if result.keys() != names)
            for result, own in zip(results, () if misfits is None else misfits, strict=False):
                result.update(own or ())
            yield from self.collect(block.head(odd), table.take(slice(0, odd)), results[:odd])
            cause = f"map returned the columns {list(results[odd])}, after {list(names)}"
            raise self.bad_row(table, odd, cause)
        # A column of fixed-shape arrays stays one; any other array is a sequence.
        shapes, kinds = table.spec(), table.kinds
        columns: dict[str, Column] = {}
        try:
            for name in names:
                values = [result[name] for result in results]
                if self.facts.level == "batches":
                    values = batches_with_settled_dtype(self.settled, name, values)
                    columns[name] = object_column(values)
                else:
                    fixed = kinds.get(name) == "fixed" and shapes[name].shape != ()
                    column = as_column(name, values, fixed=fixed)
                    columns[name] = with_settled_dtype(self.settled, name, column)
        except DtypeChange as change:
            if odd := change.row:
                yield from self.collect(block.head(odd), table.take(slice(0, odd)), results[:odd])
            raise self.bad_row(table, odd, f"in map, {change}") from None
        if misfits is not None:
            columns[MISFITS] = misfits
        yield block.step(Columns(columns, table.keys).with_members(table.members))


@dataclass(frozen=True, eq=False, repr=False)
class Filter(_PerRow):
    name = "filter"
    reason: str = "filter"

    def describe(self) -> Facts:
        facts = super().describe()
        at_random = facts.filters_at_random or self.seed is not None
        return facts._replace(keeps_rows=False, counts_rounds=False, filters_at_random=at_random)

    def results(self, function: _Function, rows: list[_Row], workers: Workers) -> Iterator[bool]:
        check = workers.check
        for row in rows:
            check()
            yield bool(function(row))

    def collect(self, block: Block, table: Columns, results: list[bool]) -> Steps:
        kept = block.table.part(np.flatnonzero(results))
        dropped = len(results) - len(kept)
        yield block.step(kept, {f"filtered/{self.reason}": dropped})


@dataclass(frozen=True, eq=False, repr=False)
class MapBlocks(_Calling):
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
            result = self._named_columns(self.function(*arguments))
        except Exception as error:
            _note(error, f"in map_blocks, in {len(table)} rows from {self.locate(table.keys[0])}")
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
