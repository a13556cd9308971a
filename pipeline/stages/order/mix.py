"""Mixing: several datasets become one stream, in set proportions."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from math import inf, isfinite
from typing import Any

import numpy as np

from pipeline.columns.hashing import uniform
from pipeline.columns.layout.groups import Groups
from pipeline.columns.layout.members import starts_and_stops
from pipeline.columns.spans import offsets_of
from pipeline.columns.table import SPAN, Table, join_tables
from pipeline.engine.block import BLOCK_BYTES, Counts, Step, Steps, add_counts
from pipeline.engine.checks import one_of
from pipeline.engine.facts import Facts, Kinds, merged_facts
from pipeline.engine.fields import ADDED, SETTING
from pipeline.engine.stage import Request, Stage
from pipeline.engine.windows import WindowReader
from pipeline.stages.order.combining import Combining
from pipeline.stages.order.continued import what_is_left
from pipeline.stages.order.mix_rows import (
    Marker,
    common_dtypes,
    innermost,
    stems_of_segments,
    tokens_in,
)

_STEP_ROWS, _STEP_BATCHES = 8192, 128


@dataclass(frozen=True, eq=False, repr=False)
class Mix(Combining):
    """Each source has a clock, which its examples advance by their size over its weight.

    An example leaves at a random moment of its own stretch of time. Merging by those moments is
    one sort, and keeps every prefix of the output close to the weights.
    """

    name = "mix"
    weights: tuple[float, ...]
    seed: int = 0
    by: str = "examples"
    stop: str = "all"
    source_column: str | None = None
    names: tuple[str, ...] | None = field(default=None, metadata=ADDED)
    # In a changed run, a half-delivered example is cut down later, and weighs only what is left.
    weighs_pieces: bool = field(default=False, repr=False, metadata=SETTING)

    def __post_init__(self) -> None:
        one_of("by", self.by, ("examples", "tokens"))
        one_of("stop", self.stop, ("all", "first"))
        if len(self.weights) != len(self.sources):
            raise ValueError(f"mix: {len(self.weights)} weights for {len(self.sources)} datasets")
        if not all(isfinite(w) and w >= 0 for w in self.weights) or not any(self.weights):
            raise ValueError(f"mix: weights must not be negative, nor all 0: {list(self.weights)}")
        self.check_sources()

    def name_of(self, index: int) -> str | int:
        """What `stats`, errors and saved state call a source."""
        return index if self.names is None else self.names[index]

    def check_columns(self, kinds: Kinds) -> None:
        has_tokens = "sequence" in kinds.values() or stems_of_segments(kinds, self.facts.level)
        if self.by == "tokens" and not has_tokens:
            raise ValueError("mix by tokens needs sequences: call it just after tokenize()")
        if self.source_column in kinds:
            raise ValueError(f"mix: the column {self.source_column!r} exists already")

    @property
    def _weighted(self) -> dict[int, Stage]:
        return {i: source for i, source in enumerate(self.sources) if self.weights[i]}

    def describe(self) -> Facts:
        read = [source.facts for source in self._weighted.values()]
        facts = merged_facts([source.facts for source in self.sources])
        added: Kinds = {self.source_column: "fixed"} if self.source_column else {}
        return facts._replace(
            kinds=facts.kinds and {**facts.kinds, **added},
            endless=(any if self.stop == "all" else all)(each.endless for each in read),
            # A source that runs out is missing from the rest of the mixture.
            shuffled=all(each.shuffled and each.endless for each in read),
            varies_by_pass=True,
            input_order="any",
        )

    @property
    def length(self) -> int | None:
        lengths = [source.length for source in self._weighted.values()]
        return None if self.stop == "first" or None in lengths else sum(filter(None, lengths))

    def locate(self, key: np.ndarray) -> str:
        place = super().locate(key)
        if self.names is None:
            return place
        return f"source {self.names[self.source_of(key)[0]]!r}: {place}"

    def steps(self, request: Request, state: Any) -> Steps:
        # For each source: its position, and the rows and units delivered. Empty once it has ended.
        progress = list([(None, 0, 0)] * len(self.sources) if state is None else state)
        if not progress:
            return
        with ExitStack() as stack:
            feeds = [_Feed(self, i, request, *progress[i]) for i in self._weighted]
            for feed in feeds:
                stack.enter_context(feed.reader)
            while progress and any(feed.more() for feed in feeds):
                # Each source has read up to the horizon, so the order until then is known.
                horizon = end = inf
                for feed in feeds:
                    latest, last = feed.look_ahead()
                    if not last:
                        horizon = min(horizon, latest)
                    elif self.stop == "first":
                        end = min(end, latest)
                if not self.settled:
                    self.settled.update(common_dtypes([feed.table for feed in feeds]))
                taken = [feed.take_until(min(horizon, end)) for feed in feeds]
                tables, moments, counts = zip(*taken, strict=True)
                for feed in feeds:
                    progress[feed.index] = (feed.reader.position, feed.rows, feed.units)
                if end <= horizon and end < inf:
                    progress = []
                order = np.argsort(np.concatenate(moments), kind="stable")
                table = self.with_one_dtype(join_tables(tables).take(order))
                yield Step(table, tuple(progress), add_counts(*counts))


class _Feed:
    """One source of a mixture as it is read, with the rows and units that it has delivered."""

    def __init__(
        self, mix: Mix, index: int, request: Request, position: Any, rows: int, units: int
    ) -> None:
        source = mix.sources[index]
        self.index, self.rows, self.units = index, rows, units
        self.reader = WindowReader(source, request, position, across_passes=True)
        self._mix, self._seed = mix, mix.seed_for(mix.seed, request.order_epoch, index)
        step_rows = _STEP_BATCHES if mix.facts.level == "batches" else _STEP_ROWS
        self._wanted = 1 + int(step_rows * mix.weights[index] / max(mix.weights))
        self._repeats = source.facts.repeats
        self._mark = Marker(mix, index, mix.source_column)
        self._error: Exception | None = None  # It is raised after the rows before it.

    def more(self) -> bool:
        try:
            return self._error is not None or self.reader.more()
        except Exception as error:
            self._error = error
            return True

    def look_ahead(self) -> tuple[float, bool]:
        """Gives the next rows their clock times. Returns the latest, and whether no row follows."""
        try:
            rows, last = self.reader.look_ahead(self._wanted, 4 * BLOCK_BYTES)
        except Exception as error:
            self._error, rows = error, self.reader.fill(0)
        if self._error and not rows:
            raise self._error
        self._last, mix = not self._error and last, self._mix
        self.table = self.reader.peek(rows)
        if rows:
            mix.check_columns(innermost(self.table).kinds)
        weighed = what_is_left(self.table.gather(), ()) if mix.weighs_pieces else self.table
        self._tokens = tokens_in(weighed, mix.facts.level)
        sizes = np.maximum(self._tokens, 1) if mix.by == "tokens" else np.ones(rows, int)
        if mix.weighs_pieces and mix.by == "examples":  # An example counts with its first piece.
            sizes *= starts_and_stops(self.table.keys[:, SPAN])[0] == 0
        self._starts = self.units + offsets_of(sizes)
        within = uniform(self.rows + np.arange(rows), self._seed) * sizes
        self._moments = (self._starts[:-1] + within) / mix.weights[self.index]
        return self._moments[-1] if rows else -inf, self._last

    def take_until(self, moment: float) -> tuple[Table, np.ndarray, Counts]:
        """The rows that are due by then, their clock times, and the counts that go with them."""
        rows = int(np.searchsorted(self._moments, moment, "right"))
        table = self._mark(self.table.take(slice(0, rows)), self._mix.facts.level)
        counts = dict(self.reader.consume(rows, table).counts)
        self.rows, self.units = self.rows + rows, int(self._starts[rows])
        passes = counts.pop("passes", 0)
        if self._last and 0 < rows == len(self._moments) and not self._repeats:
            passes = 1
        examples = table.example_counts().sum() if isinstance(table, Groups) else rows
        own = {"examples": examples, "tokens": self._tokens[:rows].sum(), "passes": passes}
        source = self._mix.name_of(self.index)
        by_source = {f"{name}_by_source/{source}": int(count) for name, count in own.items()}
        return table, self._moments[:rows], add_counts(counts, by_source)
