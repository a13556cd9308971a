"""The threads of an iterator: an ordered parallel map, and reading ahead."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

from pipeline.engine.pool import (
    Pool,
    Stopped,
    Task,
    default_threads,
    join_thread,
    prime_heap,
    started_thread,
)
from pipeline.engine.stopping import stopped_by

T = TypeVar("T")
U = TypeVar("U")

_MOST_THREADS = 4  # More mostly wait for the GIL, and each costs about 50 MB.
_JOIN_SECONDS = 2.0  # A user's function cannot be interrupted; its thread is left to end later.
_SLOW_SECONDS = 0.05  # Results do not wait for more items when one takes this long to arrive.


class Workers:
    """The threads of one iterator. With `size` 0, everything runs in the caller's thread.

    The thread that draws the items is one of the `size`, and runs tasks where it would otherwise
    wait. More threads than cores would only hand the GIL to and fro.
    """

    def __init__(self, size: int | None = None) -> None:
        self.size = default_threads(_MOST_THREADS) if size is None else size
        self.seconds: dict[str, float] = {}  # Time spent, by stage.
        self._stopped = False
        self._changed = threading.Condition()
        self._shared = Pool(self.size - 1)
        self._own_pools: dict[tuple[str, int], Pool] = {}
        self._producers: list[threading.Thread] = []
        self._kept: dict[object, Any] = {}
        self._nested = threading.local()
        if self.size == 0:
            prime_heap()

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def check(self) -> None:
        """Long loops call this, so that closing the iterator ends them."""
        if self._stopped:
            raise Stopped

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        pools, deadline = [self._shared, *self._own_pools.values()], perf_counter() + _JOIN_SECONDS
        for pool in pools:
            pool.close()
        for resource in list(self._kept.values()):
            resource.close()
        for thread in self._producers:  # First, since they start the pools' threads.
            join_thread(thread, deadline)
        for pool in pools:
            pool.join(deadline)

    def kept(self, key: object, make: Callable[[], T]) -> T:
        """What `make` gave when `key` was first asked for. `stop` calls its `close` method."""
        if key not in self._kept:
            self._kept.setdefault(key, make())
        self.check()  # If `stop` came too early to see it, it must not be used.
        return self._kept[key]

    @contextmanager
    def timed(self, label: str | None) -> Iterator[None]:
        """Adds the time inside, less that of nested timings, to `seconds[label]`, if not None."""
        outer, self._nested.seconds = getattr(self._nested, "seconds", 0.0), 0.0
        start = perf_counter()
        try:
            yield
        finally:
            spent = perf_counter() - start
            if label:
                with self._changed:
                    own = spent - self._nested.seconds
                    self.seconds[label] = self.seconds.get(label, 0) + own
            self._nested.seconds = outer + spent

    def map(
        self,
        function: Callable[[T], U],
        items: Iterable[T],
        label: str,
        *,
        threads: int | None = None,
        share: Callable[[T], float] | None = None,
    ) -> Iterator[U]:
        """`function` of each item, in order, errors included.

        It runs on the shared threads, or on `threads` of its own. Items are blocks of about
        equal size, so capping the number in flight caps the bytes. Given `share`, items are
        drawn until the shares of those in flight add up to 1.
        """
        size = self.size if threads is None else threads
        if size == 0:  # Not the built-in map, which a StopIteration in `function` would end.
            yield from (function(item) for item in items)
            return

        pool = self._shared if threads is None else self._own_pool(label, threads)
        source, tasks = iter(items), deque[Task[U]]()
        shares = deque[float]()
        exhausted, failure = False, None
        try:
            while True:
                while not exhausted and (sum(shares) < 1 if share else len(tasks) < size + 2):
                    asked = perf_counter()
                    try:
                        item = next(source)
                    except StopIteration:
                        exhausted = True
                    except Exception as error:
                        exhausted, failure = True, error
                    else:
                        tasks.append(self._task(function, item, label))
                        shares.append(share(item) if share else 0)
                        # An only item waits for the caller, so a small input costs no thread.
                        pool.submit(tasks[-1], start_thread=threads is not None or len(tasks) > 1)
                        slow = perf_counter() - asked > _SLOW_SECONDS
                        if slow and (tasks[0].done or not pool.has_threads):
                            break
                if not tasks:
                    break
                shares.popleft()
                with self.timed(None):
                    while not tasks[0].done and self._shared.run_one():
                        pass
                    result = tasks.popleft().result()
                yield result
        finally:
            for task in tasks:
                task.call = None
        if failure is not None:
            raise failure

    def map_ahead(
        self,
        function: Callable[[T], U],
        items: Generator[T, None, None],
        label: str,
        share: Callable[[T], float],
        is_quick: Callable[[T], bool] = lambda item: False,
    ) -> Iterator[U]:
        """As `map`, but a thread draws the items, until their shares of a buffer add up to 1.

        That thread handles a quick item itself, since waking another would take longer.
        """
        if self.size == 0:
            with closing(items):
                results = (function(item) for item in items)
                while True:
                    with stopped_by(self.check):  # Not while the caller has the thread back.
                        result = list(islice(results, 1))
                    if not result:
                        return
                    yield result.pop()
        ready: deque[tuple[Task[U], float]] = deque()
        held = 0.0
        outcome: list[BaseException | None] = []

        def produce() -> None:
            nonlocal held
            failure = None
            try:
                with closing(items), stopped_by(self.check):
                    for number, item in enumerate(items):
                        task, size = self._task(function, item, label), share(item)
                        if number and self.size > 1 and not is_quick(item):
                            self._shared.submit(task)
                        else:
                            task.run()
                        with self._changed:
                            ready.append((task, size))
                            held += size
                            self._changed.notify_all()
                        while held >= 1 and self._shared.run_one():
                            pass
                        with self._changed:
                            while held >= 1 and not self._stopped:
                                self._changed.wait()
                        self.check()
            except Stopped:
                pass
            except BaseException as error:
                failure = error
            with self._changed:
                outcome.append(failure)
                self._changed.notify_all()
            while self._shared.run_one():
                pass

        with self._changed:
            self.check()
            self._producers.append(started_thread(produce))
        while True:
            with self._changed:
                self._changed.wait_for(lambda: ready or outcome or self._stopped)
                self.check()
                if not ready:
                    break
                task, size = ready.popleft()
                held -= size
                self._changed.notify_all()
            yield task.result()
        if (failure := outcome.pop()) is not None:
            raise failure

    def _task(self, function: Callable[[T], U], item: T, label: str) -> Task[U]:
        def call() -> U:
            self.check()
            with self.timed(label), stopped_by(self.check):
                return function(item)

        return Task(call)

    def _own_pool(self, label: str, threads: int) -> Pool:
        with self._changed:
            self.check()
            return self._own_pools.setdefault((label, threads), Pool(threads))
