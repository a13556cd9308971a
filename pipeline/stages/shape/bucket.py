"""Bucketing: batches of examples of similar length."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.columns.table import EMPTY, Columns, Table, join_tables
from pipeline.engine.block import NO_COUNTS, START, Block, Counts, Position, Step, Steps, add_counts
from pipeline.engine.checks import need_sequences, one_of
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.needs import Needs, arrays_among
from pipeline.engine.stage import Request, Stage
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS, WindowReader
from pipeline.plans.buckets import BucketPlan, Sorter, choose_bounds, plan_buckets
from pipeline.stages.shape.batch import Batching
from pipeline.stages.shape.overlong import OVERLONG, fit, truncation_parameters

DEFAULT_BUCKETS = 10
_NO_LIMIT = 2**31 - 1
# Resuming reads again from the oldest waiting example, so a bucket leaves when that is this old.
_MAX_WAIT_ROWS, _MAX_WAIT_BYTES = 4 * WINDOW_ROWS, 16 * WINDOW_BYTES


class _Window(NamedTuple):
    """A window that examples may still be waiting from, and the state before it."""

    start: Position
    sorter: Sorter
    rows: int
    size: int


class _Queues:
    """The examples that wait for their batch, in order of arrival."""

    def __init__(self) -> None:
        self.table: Table = EMPTY
        self.windows: deque[_Window] = deque()
        # For each example: its bucket, that bucket's bound, and its place in `windows`.
        self.buckets = self.bounds = self._origins = np.zeros(0, np.int64)

    def add(self, window: _Window, table: Table, buckets: np.ndarray, bounds: np.ndarray) -> None:
        self.table = join_tables([self.table, table])
        self.buckets = np.concatenate([self.buckets, buckets])
        self.bounds = np.concatenate([self.bounds, bounds])
        self._origins = np.concatenate([self._origins, np.full(len(table), len(self.windows))])
        self.windows.append(window)

    def keep(self, rows: np.ndarray) -> None:
        """Lets the other examples go, and the windows before the oldest one that stays."""
        # Settled, so that a few examples do not keep their whole windows in memory.
        self.table, origins = self.table.take(rows).settled(), self._origins[rows]
        self.buckets, self.bounds = self.buckets[rows], self.bounds[rows]
        oldest = int(origins.min(initial=len(self.windows)))
        self._origins = origins - oldest
        for _ in range(oldest):
            self.windows.popleft()

    def keep_last(self, counts: Sequence[int], on_skip: Callable[[Table], None] | None) -> None:
        """Keeps the last `counts[b]` examples of each bucket b."""
        last = [np.flatnonzero(self.buckets == b)[-n:] for b, n in enumerate(counts) if n]
        kept = np.sort(np.concatenate([self.buckets[:0], *last]))
        if on_skip:
            on_skip(self.table.take(np.delete(np.arange(len(self.table)), kept)))
        self.keep(kept)

    def overdue(self, limits: np.ndarray) -> np.ndarray:
        """Whether each bucket has waited too long, and still cannot fill a batch."""
        overdue = np.zeros(len(limits), bool)
        if (
            sum(window.rows for window in self.windows) > max(_MAX_WAIT_ROWS, 4 * limits.max())
            or sum(window.size for window in self.windows) > _MAX_WAIT_BYTES
        ):
            overdue[self.buckets[self._origins == 0]] = True
        return overdue & (np.bincount(self.buckets, minlength=len(limits)) < limits)


@dataclass(frozen=True, eq=False, repr=False)
class Bucket(Batching):
    name = "bucket"
    upper_bounds: tuple[int, ...] | None = None
    batch_limits: tuple[int, ...] | int | None = None
    max_tokens: int | None = None
    by: tuple[str, ...] | None = None
    overlong: str = "error"
    num_buckets: int | None = None
    pad_to: str = "bound"
    flush_every_n: int = 0
    across_passes: bool = False  # Lingvo's batches run on over the end of a pass.
    adjust_every_n: int = 0  # After so many examples, bounds but the last are chosen to suit them.
    window_bytes: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("overlong", self.overlong, OVERLONG)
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
        if self.upstream.facts.kinds is not None:
            self._key_columns(self.upstream.facts.kinds)

    def describe(self) -> Facts:
        facts = super().describe()
        return facts._replace(layout=facts.layout._replace(bucketed=True))

    def _key_columns(self, kinds: Kinds) -> tuple[str, ...]:
        names = self.by or tuple(name for name, kind in kinds.items() if kind == "sequence")
        if not names:
            raise ValueError("bucket: no column holds sequences; call tokenize() first")
        need_sequences(self.name, names, kinds)
        others = [name for name, kind in kinds.items() if kind == "sequence" and name not in names]
        if others and self.overlong in ("truncate", "split"):
            raise ValueError(
                f"bucket: overlong={self.overlong!r} would cut {list(names)} and not {others},"
                " which would then no longer match; add those to by=, or use overlong='drop'"
            )
        return names

    @property
    def _needs(self) -> Needs:
        return Needs(self, lambda t: arrays_among(t) | dict.fromkeys(self.by or (), "numbers"))

    def parameters(self) -> dict[str, Any]:
        kinds = self.upstream.facts.kinds or {}
        sequences = [name for name, kind in kinds.items() if kind == "sequence"]
        return {**super().parameters(), **truncation_parameters(self.overlong, sequences)}

    def _accept(self, window: Block) -> tuple[Columns, np.ndarray, Counts]:
        """The window's examples that fit a bucket, and their lengths."""
        table = window.table.gather()
        if not len(table):
            return table, np.zeros(0, np.int64), NO_COUNTS
        names = self._key_columns(table.kinds)
        limit = self.upper_bounds[-1] if self.upper_bounds else self.max_tokens or _NO_LIMIT
        table, counts = fit(self, table, dict.fromkeys(names, limit), self.overlong)
        return table, np.maximum.reduce([table.lengths(name) for name in names]), counts

    def refreshed(self) -> Stage:
        return replace(self, upstream=self.upstream.refreshed())  # With nothing `settled`.

    @cached_property
    def settled(self) -> dict[str, Any]:
        """The bounds chosen in the first pass. Later passes keep them, and so their shapes."""
        return {}

    def _choose_bounds(self, request: Request, lengths: np.ndarray) -> list[int]:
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

    def _with_longer_bounds(self, bounds: list[int]) -> list[int]:
        """Later examples may be longer than any that the bounds were chosen for."""
        while bounds[-1] < (limit := self.max_tokens or _NO_LIMIT):
            bounds = [*bounds, min(limit, bounds[-1] * 3 // 2 + 1)]
        return bounds

    def _limits(self, bounds: Sequence[int]) -> np.ndarray:
        if self.max_tokens:
            return np.maximum(self.max_tokens // np.array(bounds), 1)
        return np.broadcast_to(np.array(self.batch_limits), len(bounds))

    def steps(self, request: Request, state: Any) -> Steps:
        # The examples that wait are the last `queued[b]` of bucket b in the `replay` windows.
        position, saved, replay, queued = state or (START, [self.upper_bounds or ()], 0, ())
        sorter, queues = Sorter(*saved), _Queues()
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
                oldest = queues.windows[0] if queues.windows else _Window(window.end, sorter, 0, 0)
                waiting = np.bincount(queues.buckets).tolist()
                yield Step(
                    batches,
                    (oldest.start, tuple(oldest.sorter), len(queues.windows), waiting),
                    add_counts(window.counts, counts, {"filtered/remainder": dropped}),
                    # A pass that gave nothing is reported, lest an endless search go unseen.
                    window.ends_pass and (ends or sorter.arrived == before.arrived),
                )

    def _enqueue(
        self, request: Request, window: Block, sorter: Sorter, queues: _Queues
    ) -> tuple[Sorter, Counts]:
        table, lengths, counts = self._accept(window)
        if len(table) and not sorter.bounds:
            sorter = Sorter(self._with_longer_bounds(self._choose_bounds(request, lengths)))
        buckets, bounds, after = sorter.sort(lengths, self.adjust_every_n)
        seen = _Window(window.start, sorter, len(window.table), int(table.row_bytes().sum()))
        queues.add(seen, table, buckets, bounds)
        return after, counts

    def _dequeue(self, queues: _Queues, sorter: Sorter, ends: bool) -> tuple[Table, int]:
        """The batches that leave after the latest window, and the count of examples dropped."""
        total, every = len(queues.table), self.flush_every_n
        if not total:
            queues.keep(queues.buckets)
            return EMPTY, 0
        limits = self._limits(sorter.bounds)
        # No example waits through a flush, so counting back from the latest finds them all.
        flushes = (
            np.arange(total - sorter.arrived % every, 0, -every)[::-1] if every else limits[:0]
        )
        plan = plan_buckets(queues.buckets, limits, flushes, queues.overdue(limits) | ends)
        batches = self._batches(queues, plan, limits) if len(plan.counts) else (EMPTY, 0)
        queues.keep(plan.waiting)
        return batches

    def _batches(self, queues: _Queues, plan: BucketPlan, limits: np.ndarray) -> tuple[Table, int]:
        fixed_height = (self.drop_remainder or self.pad_remainder) and len(set(limits)) == 1
        members = queues.table.take(plan.order).gather()
        batches, kept, dropped = self.batches(
            members, plan.counts, limits[plan.buckets], fixed_height
        )
        if self.pad_to == "longest":
            return batches, dropped
        names = self._key_columns(members.kinds)
        bounds = np.maximum.reduceat(queues.bounds[plan.order], offsets_of(plan.counts)[:-1])
        # A column that does not decide the bucket gets few shapes too: powers of two.
        widths = {
            name: bounds[kept] if name in names else _power_of_two(longest)
            for name, longest in batches.widths.items()
        }
        fixed = frozenset(names if len(limits) == 1 else ())
        return replace(batches, widths=widths, fixed_widths=fixed), dropped


def _power_of_two(lengths: np.ndarray) -> np.ndarray:
    return 1 << np.frexp(np.maximum(lengths, 1) - 1)[1].astype(np.int64)
