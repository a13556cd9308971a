"""Bucketing: batches of examples of similar length."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.columns.table import EMPTY, Columns, Table
from pipeline.engine.block import NO_COUNTS, START, Block, Counts, Step, Steps, add_counts
from pipeline.engine.checks import need_sequences, one_of
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.fields import ADDED
from pipeline.engine.needs import Needs, arrays_among
from pipeline.engine.stage import Request, Stage
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS, WindowReader
from pipeline.plans.buckets import BucketPlan, Sorter, choose_bounds, plan_buckets
from pipeline.stages.shape.batch import Batching
from pipeline.stages.shape.manifests import BUCKET_NUMBER, with_sizes
from pipeline.stages.shape.overlong import Fitting, check_overlong, fit
from pipeline.stages.shape.queues import Queues, Window

DEFAULT_BUCKETS = 10
_NO_LIMIT = 2**31 - 1


@dataclass(frozen=True, eq=False, repr=False)
class Bucket(Batching, Fitting):
    """Sorts examples by size: the length of their sequences, or a number in some column."""

    name = "bucket"
    upper_bounds: tuple[float, ...] | None = None
    batch_limits: tuple[int, ...] | int | None = None
    max_tokens: float | None = None
    by: tuple[str, ...] | None = None
    overlong: str = "error"
    num_buckets: int | None = None
    pad_to: str = "bound"
    flush_every_n: int = 0
    across_passes: bool = False  # Whether a batch may hold examples of two passes, as in Lingvo.
    adjust_every_n: int = 0  # After so many examples, bounds but the last are chosen to suit them.
    # Only Lingvo's recipe sets this and `across_passes`. Saved state and fingerprints count both.
    window_bytes: int | None = field(default=None, repr=False)
    keep_eos: bool = field(default=False, metadata=ADDED)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_overlong(self.name, self.overlong, self.keep_eos)
        one_of("pad_to", self.pad_to, ("bound", "longest"))
        bounds, limits = self.upper_bounds, self.batch_limits
        if self.upstream.facts.level != "examples":
            raise ValueError("bucket: packed rows all have one length; use batch() after pack()")
        if (limits is None) == (self.max_tokens is None):
            raise ValueError("bucket needs either batch_limits or max_tokens")
        if bounds is not None and (not bounds or any(a >= b for a, b in pairwise(bounds))):
            raise ValueError(f"bucket: upper_bounds must rise, and {list(bounds)} do not")
        if bounds is not None and self.num_buckets is not None:
            raise ValueError("bucket: give upper_bounds or num_buckets, not both")
        if isinstance(limits, tuple) and len(limits) != len(bounds or ()):
            raise ValueError("bucket: batch_limits is one number, or one for each of upper_bounds")
        if self.adjust_every_n and (bounds is None or limits is None):
            raise ValueError("bucket: adjust_every_n needs upper_bounds and batch_limits")
        kinds = self.upstream.facts.kinds
        names = () if kinds is None else self._key_columns(kinds)
        if not self.by or (kinds and any(kinds[name] == "sequence" for name in names)):
            self._check_counts_tokens()

    def _check_counts_tokens(self) -> None:
        for size in (*(self.upper_bounds or ()), self.max_tokens or 1):
            if not isinstance(size, int):
                raise TypeError(
                    f"bucket: for sequences, each bound and max_tokens must be a whole number, not"
                    f" {size}. To bucket by a column of numbers, name it in by="
                )

    def describe(self) -> Facts:
        facts = super().describe()
        return facts._replace(layout=facts.layout._replace(bucketed=True))

    def _key_columns(self, kinds: Kinds) -> tuple[str, ...]:
        names = self.by or tuple(name for name, kind in kinds.items() if kind == "sequence")
        if not names:
            raise ValueError(
                "bucket: no column holds sequences; call tokenize() first, or name a column of"
                " numbers in by="
            )
        if texts := [name for name in names if kinds.get(name) == "text"]:
            raise ValueError(
                f"bucket: column {texts[0]!r} holds text, not ids; call tokenize() first or, if it"
                f" holds numbers, pass dtypes={{{texts[0]!r}: float}} to the reader"
            )
        need_sequences(self.name, names, kinds)
        others = [name for name, kind in kinds.items() if kind == "sequence" and name not in names]
        if others and self.overlong in ("truncate", "split"):
            raise ValueError(
                f"bucket: overlong={self.overlong!r} would cut {list(names)} and not {others},"
                " which would then no longer match; add those to by=, or use overlong='drop'"
            )
        return names

    def _is_by_number(self, table: Columns) -> bool:
        """Whether `by` names columns of single numbers, which only the data can tell."""
        spec = table.spec()
        are_single = {not spec[name].shape for name in self.by or ()}
        if len(are_single) > 1:
            raise ValueError(f"bucket: by={list(self.by or ())} names both numbers and sequences")
        if are_single == {True} and self.overlong in ("truncate", "split"):
            raise ValueError(
                f"bucket: overlong={self.overlong!r} needs sequences to cut, and by= names a column"
                " of numbers; use overlong='drop'"
            )
        return are_single == {True}

    @property
    def _needs(self) -> Needs:
        return Needs(self, lambda t: arrays_among(t) | dict.fromkeys(self.by or (), "numbers"))

    def _accept(self, window: Block) -> tuple[Columns, np.ndarray, Counts]:
        """The window's examples that fit a bucket, and their sizes."""
        table = window.table.gather()
        if not len(table):
            return table, np.zeros(0, np.int64), NO_COUNTS
        names = self._key_columns(table.kinds)
        limit = self.upper_bounds[-1] if self.upper_bounds else self.max_tokens or _NO_LIMIT
        if self._is_by_number(table):
            return with_sizes(self, table, names, limit, self.overlong)
        self._check_counts_tokens()
        limits = dict.fromkeys(names, int(limit))
        table, counts = fit(self, table, limits, self.overlong, self.keep_eos)
        return table, np.maximum.reduce([table.lengths(name) for name in names]), counts

    def refreshed(self) -> Stage:
        return replace(self, upstream=self.upstream.refreshed())  # With nothing `settled`.

    @cached_property
    def settled(self) -> dict[str, Any]:
        """The bounds chosen in the first pass. Later passes keep them, and so their shapes."""
        return {}

    def _choose_bounds(self, request: Request, lengths: np.ndarray) -> list[float]:
        if request.epoch or request.order_epoch:
            if self.settled:
                return self.settled["bounds"]
            with WindowReader(
                self.upstream, Request(request.workers), None, needs=self._needs
            ) as reader:
                lengths = lengths[:0]
                while not len(lengths) and reader.more():
                    window = reader.read(WINDOW_ROWS, self.window_bytes or WINDOW_BYTES)
                    lengths = self._accept(window)[1]
        self.settled["bounds"] = choose_bounds(lengths, self.num_buckets or DEFAULT_BUCKETS) or [1]
        return self.settled["bounds"]

    def _with_longer_bounds(self, bounds: list[float]) -> list[float]:
        """Later examples may be longer than any that the bounds were chosen for."""
        while bounds[-1] < (limit := self.max_tokens or _NO_LIMIT):
            last = bounds[-1]
            bounds = [
                *bounds,
                min(limit, last * 3 // 2 + 1 if isinstance(last, int) else last * 1.5),
            ]
        return bounds

    def _limits(self, bounds: Sequence[float]) -> np.ndarray:
        if self.max_tokens:
            # The small excess makes three examples of 0.1 fit a budget of 0.3.
            fitting = self.max_tokens / np.array(bounds) * (1 + 1e-14)
            return np.clip(fitting, 1, 2**53).astype(np.int64)
        return np.broadcast_to(np.array(self.batch_limits), len(bounds))

    def steps(self, request: Request, state: Any) -> Steps:
        # The state holds no examples. Resuming reads `replay` windows again from `position`, and
        # the examples that were waiting are then the last `queued[b]` of each bucket b.
        position, saved, replay, queued = state or (START, [self.upper_bounds or ()], 0, ())
        sorter, queues = Sorter(*saved), Queues()
        with WindowReader(self.upstream, request, position, needs=self._needs) as reader:
            while reader.more() or len(queues.table):
                size, last = reader.measure(WINDOW_ROWS, self.window_bytes or WINDOW_BYTES)
                window = reader.take(size)
                before = sorter
                sorter, counts = self._enqueue(request, window, sorter, queues)
                if replay:
                    replay -= 1
                    queues.keep_last(queued, request.on_skip)
                    continue
                ends = last and not (self.across_passes and window.ends_pass)
                batches, dropped = self._dequeue(queues, sorter, ends)
                oldest = queues.windows[0] if queues.windows else Window(window.end, sorter, 0, 0)
                waiting = np.bincount(queues.buckets).tolist()
                yield Step(
                    batches,
                    (oldest.start, tuple(oldest.sorter), len(queues.windows), waiting),
                    add_counts(window.counts, counts, {"filtered/remainder": dropped}),
                    # Even `across_passes`, the end of a pass that brought no example is reported,
                    # so that an endless dataset in which nothing fits raises an error.
                    window.ends_pass and (ends or sorter.arrived == before.arrived),
                )

    def _enqueue(
        self, request: Request, window: Block, sorter: Sorter, queues: Queues
    ) -> tuple[Sorter, Counts]:
        table, lengths, counts = self._accept(window)
        if len(table) and not sorter.bounds:
            sorter = Sorter(self._with_longer_bounds(self._choose_bounds(request, lengths)))
        buckets, bounds, after = sorter.sort(lengths, self.adjust_every_n)
        seen = Window(window.start, sorter, len(window.table), int(table.row_bytes().sum()))
        queues.add(seen, table, buckets, bounds)
        return after, counts

    def _dequeue(self, queues: Queues, sorter: Sorter, ends: bool) -> tuple[Table, int]:
        """The batches that leave after the latest window, and the count of examples dropped."""
        total, every = len(queues.table), self.flush_every_n
        if not total:
            queues.keep(queues.buckets)
            return EMPTY, 0
        limits = self._limits(sorter.bounds)
        # The places in the queue at which a flush is due. A flush empties the queue, so the
        # examples in it arrived one after another, and we can count back from the last of them.
        flushes = (
            np.arange(total - sorter.arrived % every, 0, -every)[::-1] if every else limits[:0]
        )
        plan = plan_buckets(queues.buckets, limits, flushes, queues.overdue(limits) | ends)
        batches = self._batches(queues, plan, limits) if len(plan.counts) else (EMPTY, 0)
        queues.keep(plan.waiting)
        return batches

    def _batches(self, queues: Queues, plan: BucketPlan, limits: np.ndarray) -> tuple[Table, int]:
        fixed_height = (self.drop_remainder or self.pad_remainder) and len(set(limits)) == 1
        members = queues.table.take(plan.order).gather()
        batches, kept, dropped = self.batches(
            members, plan.counts, limits[plan.buckets], fixed_height
        )
        by_number = self._is_by_number(members)
        if by_number:
            batches = replace(batches, widths={**batches.widths, BUCKET_NUMBER: plan.buckets[kept]})
        if self.pad_to == "longest":
            return batches, dropped
        names = () if by_number else self._key_columns(members.kinds)
        bounds = np.maximum.reduceat(queues.bounds[plan.order], offsets_of(plan.counts)[:-1])
        # A column that does not decide the bucket gets few shapes too: powers of two.
        widths = {
            name: bounds[kept] if name in names else _power_of_two(longest)
            for name, longest in batches.widths.items()
            if name != BUCKET_NUMBER
        }
        widths = {**batches.widths, **widths}
        fixed = frozenset(names if len(limits) == 1 else ())
        return replace(batches, widths=widths, fixed_widths=fixed), dropped


def _power_of_two(lengths: np.ndarray) -> np.ndarray:
    return 1 << np.frexp(np.maximum(lengths, 1) - 1)[1].astype(np.int64)
