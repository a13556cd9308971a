"""How a stage calls the user's function: with which seeds, and on which threads or processes."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns.hashing import scramble
from pipeline.columns.layout.groups import Batches
from pipeline.columns.table import EMPTY, Columns
from pipeline.engine.block import BLOCK_BYTES, Block, Steps, split_blocks, with_starts
from pipeline.engine.facts import Facts
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Request, Stage, Transform, outputs_of
from pipeline.engine.threads import Workers
from pipeline.stages.rowwise.results import Function, Outcome, Row, until_error
from pipeline.stages.shape.manifests import file_columns

_CALLS_PER_BLOCK = 512  # Few enough that a slow function's first result comes soon.
_FILES_PER_BLOCK = 64  # The examples in a block of batches that may name files.
_PARTS_A_THREAD = 4
_PARTS_AHEAD_A_PROCESS = 3  # One that it works on, and enough waiting that it is never idle.


@dataclass(frozen=True, eq=False, repr=False)
class Calling(Transform):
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


def with_note(error: Exception, note: str) -> Exception:
    if hasattr(error, "add_note"):  # From Python 3.11.
        error.add_note(note)
    return error


class _Part(NamedTuple):
    """Some rows of a block, for one thread or process."""

    block: Block
    table: Columns  # All of the block's rows, gathered.
    rows: Columns
    seeds: np.ndarray | None
    is_last: bool


@dataclass(frozen=True, eq=False, repr=False)
class PerRow(Calling):
    """Calls the function once a row.

    Wherever the calls run, each block's results are collected here and together, so that the
    output and its dtypes are the same.
    """

    processes: int | None = field(default=None, metadata=SETTING, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threads and self.processes:
            raise ValueError(f"{self.name}: choose threads= or processes=, not both")

    @abstractmethod
    def results(self, function: Function, rows: list[Row], workers: Workers) -> Iterator[Any]:
        """What is kept of `function`'s result for each row. This loop is the cost of a row."""

    @abstractmethod
    def steps_of(self, block: Block, table: Columns, results: Iterator[Any]) -> Steps:
        """The steps for `block`, whose gathered rows `table` give `results`, which may raise."""

    def callable_for(self, seeds: np.ndarray | None) -> Function:
        """The function of one row, for the rows that have these seeds, in their order."""
        if seeds is None:
            return self.function
        following = map(np.random.default_rng, seeds.tolist())
        return lambda row: self.function(row, next(following))

    def with_place(self, error: Exception, table: Columns, row: int) -> Exception:
        return with_note(error, f"in {self.name}, at {self.locate(table.keys[row])}")

    def steps(self, request: Request, state: Any) -> Steps:
        with closing(self.upstream.open(request, state)) as blocks:
            sized: Iterable[Block] = chain.from_iterable(map(_pieces_of, blocks))
            sized = sized if self.facts.level == "examples" else with_starts(sized)
            for part, results in self._results_by_block(sized, request):
                if len(part.table):
                    yield from self.steps_of(part.block, part.table, results)
                else:
                    yield part.block.step(EMPTY)

    def _results_by_block(
        self, blocks: Iterable[Block], request: Request
    ) -> Iterator[tuple[_Part, Iterator[Any]]]:
        workers = request.workers
        if self.processes and (pool := self._pool(workers)):
            parts = self._parts(blocks, request, self.processes)
            started: Iterator[tuple[_Part, Callable[[], Outcome]]] = (
                (part, pool.start(part.rows, part.seeds) if len(part.rows) else lambda: ([], None))
                for part in parts
            )
            share = 1 / (_PARTS_AHEAD_A_PROCESS * self.processes)
            outcomes = workers.map(
                lambda item: (item[0], item[1]()),
                started,
                self.name,
                threads=1,  # It only waits.
                share=lambda item: share if len(item[0].rows) else share / 16,
            )
            return _by_block(outcomes)
        if self.threads:
            outcomes = workers.map(
                lambda part: (part, self.outcome(workers, part.rows, part.seeds)),
                self._parts(blocks, request, _PARTS_A_THREAD * self.threads),
                self.name,
                threads=self.threads,
            )
            return _by_block(outcomes)
        parts = self._parts(blocks, request, 1)
        return ((part, self._results_of(workers, part.rows, part.seeds)) for part in parts)

    def _pool(self, workers: Workers) -> Any:
        from pipeline.stages.rowwise.processes.pool import pool_for

        # The workers get this stage without the recipe and the data before it.
        alone = replace(self, upstream=_Described(self.upstream.facts))
        return pool_for(self, alone.outcome, self.function, self.processes or 1, workers)

    def _parts(self, blocks: Iterable[Block], request: Request, count: int) -> Iterator[_Part]:
        """Each block in up to `count` parts."""
        # A filter must keep the same rows, so only a stage that keeps them all draws anew.
        redraw = request.redraw if self.facts.keeps_rows else 0
        for block in blocks:
            if not len(table := block.table.gather()):
                yield _Part(block, table, table, None, True)
                continue
            seeds = None if self.seed is None else self.seeds(table, redraw)
            size = -(-len(table) // count)
            for start in range(0, len(table), size):
                own = slice(start, start + size)
                rows, is_last = table.take(own).owned(), own.stop >= len(table)
                yield _Part(block, table, rows, None if seeds is None else seeds[own], is_last)

    def _results_of(self, workers: Workers, rows: Columns, seeds: Any) -> Iterator[Any]:
        return self.results(self.callable_for(seeds), outputs_of(self.upstream, rows), workers)

    def outcome(self, workers: Workers, rows: Columns, seeds: np.ndarray | None) -> Outcome:
        return until_error(self._results_of(workers, rows, seeds))


def _pieces_of(block: Block) -> Iterator[Block]:
    """The block in pieces whose results are computed, held and delivered together."""
    table, calls = block.table, _CALLS_PER_BLOCK
    if isinstance(table, Batches) and isinstance(table.members, Columns) and len(table):
        # The function may decode files, into far more than the size of their names.
        is_costly = bool(file_columns(table.members))
        calls = max(1, _FILES_PER_BLOCK // int(table.heights.max())) if is_costly else calls
    return split_blocks([block], 4 * BLOCK_BYTES, calls)


def _by_block(outcomes: Iterable[tuple[_Part, Outcome]]) -> Iterator[tuple[_Part, Iterator[Any]]]:
    """Joins the results of each block's parts, as far as the first error."""
    results: list[Any] = []
    for part, (some, error) in outcomes:
        results += some
        if part.is_last or error is not None:
            yield part, iter(results) if error is None else _then_raising(results, error)
            results = []


def _then_raising(results: list[Any], error: Exception) -> Iterator[Any]:
    yield from results
    raise error


@dataclass(frozen=True, eq=False, repr=False)
class _Described(Stage):
    """Stands in for a stage of which only the facts are needed."""

    name = "described"
    given: Facts

    def describe(self) -> Facts:
        return self.given

    def steps(self, request: Request, state: Any) -> Steps:
        raise TypeError("a worker process is handed its rows, and reads none")
