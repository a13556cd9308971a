"""The threads of an iterator: an ordered parallel map, and reading ahead."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Generic, TypeVar

import numpy as np

from pipeline.tokenizers.threads import default_threads

T = TypeVar("T")
U = TypeVar("U")

_JOIN_SECONDS = 2.0  # A user's function cannot be interrupted; its thread is left to end later.
_SLOW_SECONDS = 0.05  # Results do not wait for more items when one takes this long to arrive.
_SHARED = "shared"


class Stopped(BaseException):
    """Unwinds a thread whose iterator was closed. No `except Exception` swallows it."""


class _Task(Generic[U]):
    def __init__(self, call: Callable[[], U]) -> None:
        self.call: Callable[[], U] | None = call
        self._outcome: tuple[Any, BaseException | type[Stopped] | None] = (None, Stopped)
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        call, self.call = self.call, None
        try:
            if call:
                self._outcome = (call(), None)
        except Stopped:
            pass  # Kept, its traceback would keep every block in these frames.
        except BaseException as error:
            self._outcome = (None, error)
        self._running.release()

    @property
    def done(self) -> bool:
        return not self._running.locked()

    def result(self) -> U:
        with self._running:
            value, error = self._outcome
        if error is not None:
            raise error
        return value


class Workers:
    """The threads of one iterator. With `size` 0, everything runs in the caller's thread."""

    def __init__(self, size: int | None = None) -> None:
        self.size = default_threads() if size is None else size
        self.seconds: dict[str, float] = {}  # Time spent, by stage.
        self._stopped = False
        self._changed = threading.Condition()
        self._queues: dict[Hashable, SimpleQueue[_Task[Any] | None]] = {}
        self._threads: list[tuple[threading.Thread, Hashable]] = []
        self._nested = threading.local()
        if self.size == 0:
            _prime_heap()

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
            for _, lane in self._threads:
                if lane in self._queues:
                    self._queues[lane].put(None)
        deadline = perf_counter() + _JOIN_SECONDS
        for thread, _ in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - perf_counter()))

    @contextmanager
    def timed(self, label: str | None) -> Iterator[None]:
        """Books the time inside, less that of timings nested in it. None books it nowhere."""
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

        lane = _SHARED if threads is None else (label, threads)
        source, tasks = iter(items), deque[_Task[U]]()
        shares = deque[float]()
        exhausted, failure = False, None
        # The caller runs an only item, so that a small input costs no thread and no fresh heap.
        keeps_first = threads is None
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
                        if keeps_first and len(tasks) > 1:
                            keeps_first = False
                            self._submit(tasks[0], lane, size)
                        if not keeps_first:
                            self._submit(tasks[-1], lane, size)
                        slow = perf_counter() - asked > _SLOW_SECONDS
                        if slow and (keeps_first or tasks[0].done):
                            break
                if not tasks:
                    break
                if keeps_first:
                    keeps_first = False
                    tasks[0].run()
                shares.popleft()
                with self.timed(None):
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
    ) -> Iterator[U]:
        """As `map`, but a thread draws the items, until their shares of a buffer add up to 1."""
        if self.size == 0:
            with closing(items):
                yield from (function(item) for item in items)
            return
        ready: deque[tuple[_Task[U], float]] = deque()
        held = 0.0
        outcome: list[BaseException | None] = []

        def produce() -> None:
            nonlocal held
            failure = None
            try:
                with closing(items):
                    for number, item in enumerate(items):
                        task, size = self._task(function, item, label), share(item)
                        if number:
                            self._submit(task, _SHARED, self.size)
                        else:
                            task.run()
                        with self._changed:
                            ready.append((task, size))
                            held += size
                            self._changed.notify_all()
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

        with self._changed:
            self._start(produce, None)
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

    def _task(self, function: Callable[[T], U], item: T, label: str) -> _Task[U]:
        def call() -> U:
            self.check()
            with self.timed(label):
                return function(item)

        return _Task(call)

    def _submit(self, task: _Task[Any], lane: Hashable, threads: int) -> None:
        with self._changed:
            self.check()
            queue = self._queues.setdefault(lane, SimpleQueue())
            queue.put(task)
            if sum(own == lane for _, own in self._threads) < threads:
                self._start(partial(_serve, queue), lane)

    def _start(self, target: Callable[[], None], lane: Hashable) -> None:
        def run() -> None:
            _prime_heap()
            target()

        thread = threading.Thread(target=run, name="pipeline", daemon=True)
        thread.start()
        self._threads.append((thread, lane))


def _prime_heap() -> None:
    """Spares this thread a page fault for every 4 KiB of every array: a third of packing's time.

    glibc returns freed memory to the system until it has seen a large block freed. The second
    block then lies in the thread's heap, for which NumPy asks for huge pages. Neither is touched.
    """
    for size in (16 << 20, 15 << 20):
        np.empty(size, np.uint8)


def _serve(queue: SimpleQueue[_Task[Any] | None]) -> None:
    while task := queue.get():
        task.run()
        del task  # Its result would otherwise live until the next task arrives.
