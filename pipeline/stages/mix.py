"""Mixing: several datasets become one stream, in set proportions."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from math import inf, isfinite
from typing import Any

import numpy as np

from pipeline.columns.hashing import uniform
from pipeline.columns.spans import offsets_of
from pipeline.engine.block import BLOCK_BYTES, Counts, Step, Steps, add_counts
from pipeline.engine.checks import one_of
from pipeline.engine.groups import Groups
from pipeline.engine.stage import Kinds, Level, Request, Stage
from pipeline.engine.table import SOURCE, Columns, Table, join_tables
from pipeline.engine.windows import WindowReader

_STEP_ROWS, _STEP_BATCHES = 8192, 128


@dataclass(frozen=True, eq=False, repr=False)
class Mix(Stage):
    """Each source has a clock, which its examples advance by their size over its weight.

    An example leaves at a random moment of its own stretch of time. Merging by those moments is
    one sort, and keeps every prefix of the output close to the weights.
    """

    name = "mix"
    sources: tuple[Stage, ...] = field(repr=False)
    weights: tuple[float, ...]
    seed: int = 0
    by: str = "examples"
    stop: str = "all"
    source_column: str | None = None

    def __post_init__(self) -> None:
        one_of("by", self.by, ("examples", "tokens"))
        one_of("stop", self.stop, ("all", "first"))
        if len(self.weights) != len(self.sources):
            raise ValueError(f"mix: {len(self.weights)} weights for {len(self.sources)} datasets")
        if not all(isfinite(w) and w >= 0 for w in self.weights) or not any(self.weights):
            raise ValueError(f"mix: weights must not be negative, nor all 0: {list(self.weights)}")
        if len({source.level for source in self.sources}) > 1:
            raise ValueError("mix: the datasets must all be of examples, of rows or of batches")
        known = [dict(source.kinds) for source in self.sources if source.kinds is not None]
        for kinds in known:
            if kinds != known[0]:
                raise ValueError(f"mix: the columns differ, {known[0]} and {kinds}; see rename()")
            self._check_columns(kinds)

    def _check_columns(self, kinds: Kinds) -> None:
        if self.by == "tokens" and "sequence" not in kinds.values():
            raise ValueError("mix by tokens needs sequences: call it just after tokenize()")
        if self.source_column in kinds:
            raise ValueError(f"mix: the column {self.source_column!r} exists already")

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.sources

    @property
    def _weighted(self) -> dict[int, Stage]:
        return {i: source for i, source in enumerate(self.sources) if self.weights[i]}

    @property
    def level(self) -> Level:
        return self.sources[0].level

    @property
    def kinds(self) -> Kinds | None:
        added: Kinds = {self.source_column: "fixed"} if self.source_column else {}
        return self.sources[0].kinds and {**self.sources[0].kinds, **added}

    @property
    def length(self) -> int | None:
        lengths = [source.length for source in self._weighted.values()]
        return None if self.stop == "first" or None in lengths else sum(filter(None, lengths))

    @property
    def endless(self) -> bool:
        return (any if self.stop == "all" else all)(s.endless for s in self._weighted.values())

    def parameters(self) -> dict[str, Any]:
        return {name: value for name, value in super().parameters().items() if name != "sources"}

    def __repr__(self) -> str:
        recipes = ", ".join(".".join(source.recipe()) for source in self.sources)
        return super().__repr__().replace("(", f"([{recipes}], ", 1)

    def refreshed(self) -> Stage:
        fresh = tuple(source.refreshed() for source in self.sources)
        return self if fresh == self.sources else replace(self, sources=fresh)

    def locate(self, key: np.ndarray) -> str:
        key = key.copy()
        key[SOURCE], source = divmod(key[SOURCE], len(self.sources))
        return self.sources[source].locate(key)

    def steps(self, request: Request, state: Any) -> Steps:
        # For each source: its position, and the rows and units delivered. Empty once it has ended.
        progress = list([(None, 0, 0)] * len(self.sources) if state is None else state)
        if not progress:
            return
        step_rows = _STEP_BATCHES if self.level == "batches" else _STEP_ROWS
        with ExitStack() as stack:
            readers = {
                i: stack.enter_context(
                    WindowReader(source, request, progress[i][0], across_passes=True)
                )
                for i, source in self._weighted.items()
            }
            while progress and any(reader.more() for reader in readers.values()):
                tables, sizes, times, horizon, end = {}, {}, {}, inf, inf
                for i, reader in readers.items():
                    wanted = 1 + int(step_rows * self.weights[i] / max(self.weights))
                    rows, last = reader.look_ahead(wanted, 4 * BLOCK_BYTES)
                    tables[i] = _on_examples(reader.peek(rows), self._marker(i))
                    tokens = _tokens(tables[i])
                    sizes[i] = np.maximum(tokens, 1) if self.by == "tokens" else np.ones(rows, int)
                    _, delivered, units = progress[i]
                    seed = self.seed_for(self.seed, request.order_epoch, i)
                    within = uniform(delivered + np.arange(rows), seed) * sizes[i]
                    times[i] = (units + offsets_of(sizes[i])[:-1] + within) / self.weights[i]
                    latest = times[i][-1] if rows else -inf
                    if not last:
                        horizon = min(horizon, latest)
                    elif self.stop == "first":
                        end = min(end, latest)

                parts, moments, counts = [], [], []
                for i, reader in readers.items():
                    rows = int(np.searchsorted(times[i], min(horizon, end), "right"))
                    block = reader.consume(rows, tables[i].take(slice(0, rows)))
                    _, delivered, units = progress[i]
                    progress[i] = (block.end, delivered + rows, units + int(sizes[i][:rows].sum()))
                    parts.append(block.table)
                    moments.append(times[i][:rows])
                    counts.append(
                        self._counts(
                            i,
                            block.table,
                            block.counts,
                            0 < rows == len(times[i]) and not reader.more(),
                        )
                    )
                if end <= horizon and end < inf:
                    progress = []
                order = np.argsort(np.concatenate(moments), kind="stable")
                yield Step(join_tables(parts).take(order), tuple(progress), add_counts(*counts))

    def _marker(self, source: int) -> Callable[[Columns], Columns]:
        def mark(examples: Columns) -> Columns:
            self._check_columns(examples.kinds)
            columns, keys = examples.columns, examples.keys.copy()
            keys[:, SOURCE] = keys[:, SOURCE] * len(self.sources) + source
            if self.source_column:
                columns[self.source_column] = np.full(len(keys), source, np.int32)
            return Columns(columns, keys)

        return mark

    def _counts(self, source: int, table: Table, upstream: Counts, ran_out: bool) -> Counts:
        counts = dict(upstream)
        passes = counts.pop("passes", 0)
        if ran_out and all(stage.name != "repeat" for stage in self.sources[source].lineage()):
            passes = 1
        examples = table.example_counts().sum() if isinstance(table, Groups) else len(table)
        own = {"examples": examples, "tokens": _tokens(table).sum(), "passes": passes}
        return add_counts(counts, {f"{name}_by_source/{source}": int(n) for name, n in own.items()})


def _on_examples(table: Table, change: Callable[[Columns], Columns]) -> Table:
    if isinstance(table, Groups):
        return replace(table, members=_on_examples(table.members, change))
    return change(table.gather()) if len(table) else table


def _tokens(table: Table) -> np.ndarray:
    """For each row, the length of its sequences of ids, or of frames if it has no ids."""
    if isinstance(table, Groups):
        return table.totals(_tokens(table.members))
    examples, spec = table.gather(), table.spec()
    names = [name for name, kind in examples.kinds.items() if kind == "sequence"]
    ids = [name for name in names if np.dtype(spec[name].dtype).kind in "iu"]
    return sum(map(examples.lengths, ids or names), np.zeros(len(table), np.int64))
