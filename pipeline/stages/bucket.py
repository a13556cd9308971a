"""Bucketing: batches of examples of similar length."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline.engine.block import NO_COUNTS, START, Block, Counts, Position, Step, Steps, add_counts
from pipeline.engine.checks import need_sequences, one_of
from pipeline.engine.stage import Kinds, Request
from pipeline.engine.table import EMPTY, Columns, Table, join_tables
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS, WindowReader
from pipeline.plans.buckets import BucketPlan, choose_bounds, plan_buckets
from pipeline.stages.batch import Batching
from pipeline.stages.overlong import OVERLONG, fit

DEFAULT_BUCKETS = 10
_NO_LIMIT = 2**31 - 1
# Resuming reads again from the oldest waiting example, so a bucket leaves when that is this old.
_MAX_WAIT_ROWS, _MAX_WAIT_BYTES = 4 * WINDOW_ROWS, 16 * WINDOW_BYTES


class _Seen(NamedTuple):
    """A window that examples may still be waiting from."""

    start: Position
    rows: int
    size: int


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

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("overlong", self.overlong, OVERLONG)
        one_of("pad_to", self.pad_to, ("bound", "longest"))
        bounds, limits = self.upper_bounds, self.batch_limits
        if self.upstream.level != "examples":
            raise ValueError("bucket: packed rows all have one length; use batch() after pack()")
        if (limits is None) == (self.max_tokens is None):
            raise ValueError("bucket needs either batch_limits or max_tokens")
        if bounds is not None and (not bounds or any(a >= b for a, b in pairwise(bounds))):
            raise ValueError(f"bucket: upper_bounds must rise, and {list(bounds)} do not")
        if bounds is not None and self.num_buckets is not None:
            raise ValueError("bucket: give upper_bounds or num_buckets, not both")
        if isinstance(limits, tuple) and len(limits) != len(bounds or ()):
            raise ValueError("bucket: batch_limits is one number, or one for each of upper_bounds")
        if self.upstream.kinds is not None:
            self._key_columns(self.upstream.kinds)

    def _key_columns(self, kinds: Kinds) -> tuple[str, ...]:
        names = self.by or tuple(name for name, kind in kinds.items() if kind == "sequence")
        if not names:
            raise ValueError("bucket: no column holds sequences; call tokenize() first")
        need_sequences(self.name, names, kinds)
        return names

    def _accept(self, window: Block) -> tuple[Columns, np.ndarray, Counts]:
        """The window's examples that fit a bucket, and their lengths."""
        table = window.table.gather()
        if not len(table):
            return table, np.zeros(0, np.int64), NO_COUNTS
        names = self._key_columns(table.kinds)
        limit = self.upper_bounds[-1] if self.upper_bounds else self.max_tokens or _NO_LIMIT
        table, counts = fit(self, table, dict.fromkeys(names, limit), self.overlong)
        return table, np.maximum.reduce([table.lengths(name) for name in names]), counts

    @cached_property
    def _chosen(self) -> list[int]:
        """Bounds chosen in the first pass. Later passes keep them, and so keep their shapes."""
        return []

    def _choose_bounds(self, request: Request, lengths: np.ndarray) -> list[int]:
        if request.epoch or request.order_epoch:
            if self._chosen:
                return self._chosen
            with WindowReader(self.upstream, Request(request.workers), None) as reader:
                lengths = self._accept(reader.read())[1]
        self._chosen[:] = choose_bounds(lengths, self.num_buckets or DEFAULT_BUCKETS) or [1]
        return list(self._chosen)

    def _bounds_and_limits(self, chosen: list[int] | None) -> tuple[np.ndarray, np.ndarray]:
        bounds = list(self.upper_bounds or chosen or [1])
        if not self.upper_bounds:  # Later examples may be longer than any seen so far.
            while bounds[-1] < (limit := self.max_tokens or _NO_LIMIT):
                bounds.append(min(limit, bounds[-1] * 3 // 2 + 1))
        if self.max_tokens:
            return np.array(bounds), np.maximum(self.max_tokens // np.array(bounds), 1)
        return np.array(bounds), np.broadcast_to(np.array(self.batch_limits), len(bounds))

    def steps(self, request: Request, state: Any) -> Steps:
        # The examples that wait are the last `queued[b]` of bucket b in the `replay` windows.
        position, replay, queued, accepted, chosen = state or (START, 0, (), 0, None)
        seen: deque[_Seen] = deque()
        waiting: Table = EMPTY
        buckets = windows = np.zeros(0, np.int64)  # Of each waiting example; windows index `seen`.
        seen_rows = seen_bytes = 0
        with WindowReader(self.upstream, request.in_order(), position) as reader:
            while reader.more() or len(waiting):
                size, last = reader.measure(WINDOW_ROWS, WINDOW_BYTES)
                window = reader.take(size)
                table, lengths, counts = self._accept(window)
                if chosen is None and len(table) and not self.upper_bounds:
                    chosen = self._choose_bounds(request, lengths)
                bounds, limits = self._bounds_and_limits(chosen)
                seen.append(_Seen(window.start, size, int(table.row_bytes().sum())))
                seen_rows, seen_bytes = seen_rows + size, seen_bytes + seen[-1].size
                carried, table = len(waiting), join_tables([waiting, table]).gather()
                buckets = np.concatenate([buckets, np.searchsorted(bounds, lengths)])
                windows = np.concatenate([windows, np.full(len(lengths), len(seen) - 1)])
                if replay:
                    replay -= 1
                    kept = _last_of_each(buckets, queued)
                    waiting, buckets, windows = table.take(kept), buckets[kept], windows[kept]
                    continue

                ends = last and not (self.across_passes and window.ends_pass)
                flush = np.full(len(bounds), ends)
                if (
                    seen_rows > max(_MAX_WAIT_ROWS, 4 * limits.max())
                    or seen_bytes > _MAX_WAIT_BYTES
                ):
                    short = np.bincount(buckets, minlength=len(bounds)) < limits
                    flush[buckets[windows == 0]] |= short[buckets[windows == 0]]
                every = self.flush_every_n
                flushes = (
                    np.arange(every - accepted, len(lengths) + 1, every) if every else windows[:0]
                )
                accepted = (accepted + len(lengths)) % every if every else 0
                plan = plan_buckets(buckets, limits, carried + flushes, flush)
                batches, dropped = self._batches(table, plan, bounds, limits)

                waiting = table.take(plan.waiting)
                buckets, windows = buckets[plan.waiting], windows[plan.waiting]
                oldest = int(windows.min(initial=len(seen)))
                for _ in range(oldest):
                    _, rows, size = seen.popleft()
                    seen_rows, seen_bytes = seen_rows - rows, seen_bytes - size
                windows -= oldest
                start = seen[0].start if seen else window.end
                state = (start, len(seen), np.bincount(buckets).tolist(), accepted, chosen)
                counts = add_counts(window.counts, counts, {"filtered/remainder": dropped})
                # A pass that gave nothing is reported even so, lest an endless search go unseen.
                yield Step(batches, state, counts, window.ends_pass and (ends or not len(lengths)))

    def _batches(
        self, table: Table, plan: BucketPlan, bounds: np.ndarray, limits: np.ndarray
    ) -> tuple[Table, int]:
        if not len(plan.counts):
            return EMPTY, 0
        fixed_height = (self.drop_remainder or self.pad_remainder) and len(set(limits)) == 1
        members = table.take(plan.order)
        batches, kept, dropped = self.batches(
            members, plan.counts, limits[plan.buckets], fixed_height
        )
        if self.pad_to == "longest":
            return batches, dropped
        names = self._key_columns(table.gather().kinds)
        # A column that does not decide the bucket gets few shapes too: powers of two.
        widths = {
            name: bounds[plan.buckets[kept]] if name in names else _power_of_two(longest)
            for name, longest in batches.widths.items()
        }
        fixed = frozenset(names if len(bounds) == 1 else ())
        return replace(batches, widths=widths, fixed_widths=fixed), dropped


def _power_of_two(lengths: np.ndarray) -> np.ndarray:
    return 1 << np.frexp(np.maximum(lengths, 1) - 1)[1].astype(np.int64)


def _last_of_each(buckets: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    chosen = [np.flatnonzero(buckets == b)[-count:] for b, count in enumerate(counts) if count]
    return np.sort(np.concatenate([buckets[:0], *chosen]))
