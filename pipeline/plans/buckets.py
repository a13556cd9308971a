"""Bucketing: choosing bounds, and which examples leave together, and when."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.columns.spans import offsets_of, span_indices

_MAX_CANDIDATES = 512


def choose_bounds(lengths: np.ndarray, count: int, last: float | None = None) -> list[float]:
    """At most `count` inclusive bounds, up to `last` if given, that pad these lengths least.

    Exact for up to 512 distinct lengths; beyond that, bounds are chosen among 512 of them.
    """
    least = lengths[lengths > 0].min(initial=1)  # No bound may be 0, and a float may be below 1.
    distinct, times = np.unique(np.maximum(lengths, least), return_counts=True)
    bounds = distinct if last is None or last in distinct else np.sort(np.append(distinct, last))
    if len(bounds) > _MAX_CANDIDATES:
        bounds = bounds[np.linspace(0, len(bounds) - 1, _MAX_CANDIDATES).round().astype(int)]
    below = offsets_of(times)[np.searchsorted(distinct, bounds, "right")].astype(float)
    # span[j, i]: the slots used by a bucket with bound j that follows one with bound i.
    span = np.where(bounds[:, None] > bounds, (below[:, None] - below) * bounds[:, None], np.inf)
    cost, previous = below * bounds, []
    for _ in range(min(count, len(bounds)) - 1):
        totals = span + cost
        previous.append(totals.argmin(axis=1))
        cost = totals[np.arange(len(bounds)), previous[-1]]
    chosen = [len(bounds) - 1] if len(bounds) else []
    for choice in reversed(previous):
        chosen.append(choice[chosen[-1]])
    return bounds[chosen[::-1]].tolist()


class Sorter(NamedTuple):
    """Puts arriving examples in buckets. Its fields are JSON, and part of saved state."""

    bounds: Sequence[float] = ()
    arrived: int = 0
    # The lengths that arrived since the bounds were last adjusted, and how often each did.
    lengths: Sequence[float] = ()
    times: Sequence[int] = ()

    def sort(
        self, lengths: np.ndarray, adjust_every_n: int
    ) -> tuple[np.ndarray, np.ndarray, Sorter]:
        """Each example's bucket, that bucket's bound as the example arrived, and what follows."""
        bounds, every = np.array(self.bounds or lengths[:0]), adjust_every_n
        if not every:
            buckets = _buckets_of(lengths, bounds)
            return buckets, bounds[buckets], self._replace(arrived=self.arrived + len(lengths))
        recent = np.repeat(np.array(self.lengths or lengths[:0]), np.array(self.times, np.int64))
        buckets = np.empty(len(lengths), np.int64)
        own_bounds = np.empty(len(lengths), np.result_type(lengths, bounds))
        done = 0
        while done < len(lengths):
            part = slice(done, done + every - len(recent))
            buckets[part] = _buckets_of(lengths[part], bounds)
            own_bounds[part] = bounds[buckets[part]]
            recent, done = np.concatenate([recent, lengths[part]]), part.stop
            if len(recent) == every:
                bounds, recent = _adjusted(bounds, recent), recent[:0]
        histogram = (each.tolist() for each in np.unique(recent, return_counts=True))
        return buckets, own_bounds, Sorter(bounds.tolist(), self.arrived + len(lengths), *histogram)


def _buckets_of(lengths: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    longest = int(lengths.max(initial=0))
    if longest > len(lengths) or lengths.dtype.kind == "f":
        return np.searchsorted(bounds, lengths)
    return np.searchsorted(bounds, np.arange(longest + 1)).take(lengths)  # One search a length.


def _adjusted(bounds: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The best bounds for these lengths with the same last one. Buckets left over stay unused."""
    *lower, last = choose_bounds(lengths, len(bounds), bounds[-1].item())
    unused = [lower[-1] if lower else -1] * (len(bounds) - 1 - len(lower))
    return np.array([*lower, *unused, last])


class BucketPlan(NamedTuple):
    order: np.ndarray  # The examples that leave, batch after batch.
    counts: np.ndarray  # The size of each batch.
    buckets: np.ndarray  # The bucket of each batch.
    waiting: np.ndarray  # The examples that stay, in order of arrival.


def plan_buckets(
    buckets: np.ndarray, limits: np.ndarray, flushes: np.ndarray, flush_at_end: np.ndarray
) -> BucketPlan:
    """Lingvo's batcher on examples that arrive in `buckets`: a bucket leaves when it is full.

    All buckets also leave, in their order, once the number of arrivals is one of `flushes`; and
    those marked in `flush_at_end` leave after the last arrival.
    """
    total = len(buckets)
    queues = buckets  # A queue is a bucket in one period between flushes.
    if len(flushes):
        periods = np.diff(flushes, prepend=0, append=total)
        queues = buckets + np.repeat(np.arange(len(periods)) * len(limits), periods)
    small = queues.astype(np.min_scalar_type(queues.max(initial=0)))  # Sorts by radix.
    arrivals = np.argsort(small, kind="stable")
    small = small.take(arrivals)
    queue_starts = np.flatnonzero(np.append(total > 0, small[1:] != small[:-1]))
    sizes = np.diff(queue_starts, append=total)
    period, bucket = np.divmod(queues[arrivals[queue_starts]], len(limits))

    batches = -(-sizes // limits[bucket])
    period, bucket = np.repeat(period, batches), np.repeat(bucket, batches)
    starts = np.repeat(queue_starts, batches) + span_indices(0, batches) * limits[bucket]
    counts = np.diff(starts, append=total)
    full = counts == limits[bucket]
    leaves = full | (period < len(flushes)) | flush_at_end[bucket]
    time = np.where(full, arrivals[starts + counts - 1] + 1, np.append(flushes, total)[period])
    order = np.lexsort((bucket, ~full, time))
    order = order[leaves[order]]
    waiting = np.sort(arrivals[span_indices(starts[~leaves], counts[~leaves])])
    members = arrivals.take(span_indices(starts[order], counts[order]))
    return BucketPlan(members, counts[order], bucket[order], waiting)
