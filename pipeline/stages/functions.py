"""Stages that run the user's functions."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.engine.block import BLOCK_BYTES, Block, Step, Steps, further, split_blocks
from pipeline.engine.stage import SETTING, Kinds, Request, Transform
from pipeline.engine.table import EMPTY, Columns, salted
from pipeline.engine.threads import Workers
from pipeline.engine.values import Column, as_column, object_column
from pipeline.engine.windows import WindowReader

_BUFFERS = (np.ndarray, list)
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

    @property
    def chunks(self) -> range | None:
        return self.upstream.chunks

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
    def collect(self, block: Block, table: Columns, results: list[Any]) -> Step:
        """The step for `block`, whose gathered rows `table` gave `results`."""

    def steps(self, request: Request, state: Any) -> Steps:
        with closing(self.upstream.open(request, state)) as blocks:
            for block in split_blocks(blocks, 4 * BLOCK_BYTES, _CALLS_PER_BLOCK):
                table = block.table.gather()
                results, error = self._call_all(table, request.workers)
                if done := len(results):
                    yield self.collect(block.head(done), table.take(slice(0, done)), results)
                if error is not None:
                    if hasattr(error, "add_note"):
                        error.add_note(f"in {self.name}, at {self.locate(table.keys[done])}")
                    raise error
                if not done:
                    yield block.step(EMPTY)

    def _call_all(self, table: Columns, workers: Workers) -> tuple[list[Any], Exception | None]:
        """The results up to the first error, and that error."""
        rows, function = list(self.upstream.outputs(table.owned())), self.function
        seeds = None if self.seed is None else self.row_seeds(self.seed, table).tolist()

        def call(part: range) -> tuple[list[Any], Exception | None]:
            results, check = [], workers.check
            try:
                for i in part:
                    check()
                    if seeds is None:
                        result = function(rows[i])
                    else:
                        result = function(rows[i], np.random.default_rng(seeds[i]))
                    is_new = type(result) is dict and result is not rows[i]
                    results.append(_detached(result, rows[i]) if is_new else result)
            except Exception as error:
                return results, error
            return results, None

        size = max(1, len(rows) // (4 * self.threads) if self.threads else len(rows))
        parts = (range(at, min(at + size, len(rows))) for at in range(0, len(rows), size))
        results = []
        for some, error in workers.map(call, parts, self.name, threads=self.threads or 0):
            results += some
            if error is not None:
                return results, error
        return results, None


def _detached(result: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Results are collected later, by when the function may have reused its dict or a buffer."""
    return {
        name: value.copy() if type(value) in _BUFFERS and value is not given.get(name) else value
        for name, value in result.items()
    }


@dataclass(frozen=True, eq=False, repr=False)
class Map(_PerRow):
    name = "map"
    keeps_rows = True

    @property
    def kinds(self) -> Kinds | None:
        return None

    @property
    def length(self) -> int | None:
        return self.upstream.length

    def advanced(self, state: Any, rows: int) -> Any:
        return further(state, rows) if self.level != "examples" else None

    def collect(self, block: Block, table: Columns, results: list[Any]) -> Step:
        names = self._named_columns(results[0]).keys()
        for row, result in enumerate(results):
            if (result if type(result) is dict else self._named_columns(result)).keys() != names:
                cause = f"map returned the columns {list(result)}, after {list(names)}"
                raise self.bad_row(table, row, cause)
        # A column of fixed-shape arrays stays one; any other array is a sequence.
        shapes, kinds = table.spec(), table.kinds
        columns: dict[str, Column] = {}
        for name in names:
            values = [result[name] for result in results]
            if self.level == "batches":
                columns[name] = object_column(values)
            elif name in kinds:
                fixed = kinds[name] == "fixed" and shapes[name].shape != ()
                columns[name] = as_column(name, values, fixed=fixed)
            else:
                columns[name] = as_column(name, values)
        return block.step(Columns(columns, table.keys))


@dataclass(frozen=True, eq=False, repr=False)
class Filter(_PerRow):
    name = "filter"
    reason: str = "filter"

    def collect(self, block: Block, table: Columns, results: list[Any]) -> Step:
        kept = np.flatnonzero(np.fromiter(map(bool, results), bool, len(results)))
        return block.step(
            block.table.take(kept), {f"filtered/{self.reason}": len(table) - len(kept)}
        )


@dataclass(frozen=True, eq=False, repr=False)
class MapBlocks(_Calling):
    name = "map_blocks"

    @property
    def kinds(self) -> Kinds | None:
        return None

    @property
    def chunks(self) -> range | None:
        return self.upstream.chunks if self.seed is None else None

    def steps(self, request: Request, state: Any) -> Steps:
        # Windows, not the source's blocks: what the function sees is then part of the recipe.
        def windows(reader: WindowReader) -> Iterator[Block]:
            while reader.more():
                yield reader.read(_MAP_BLOCK_ROWS, BLOCK_BYTES)

        with WindowReader(self.upstream, request, state) as reader:
            yield from request.workers.map(
                self._apply, windows(reader), self.name, threads=self.threads or 0
            )

    def _apply(self, block: Block) -> Step:
        table = block.table.gather()
        if not len(table):
            return block.step(table)
        arguments: list[Any] = [table.owned().columns]
        if self.seed is not None:
            arguments.append(np.random.default_rng(self.row_seeds(self.seed, table)[0]))
        result = self._named_columns(self.function(*arguments))
        columns = {name: as_column(name, values) for name, values in result.items()}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"map_blocks: the columns returned must have one length: {lengths}")
        rows, keys = next(iter(lengths.values())), table.keys
        if rows != len(table):  # Which row came from which is unknown; a near one stands in.
            keys = salted(keys[np.arange(rows) * len(table) // max(rows, 1)], np.arange(rows))
        return block.step(
            Columns(columns, keys), {"filtered/map_blocks": max(0, len(table) - rows)}
        )
