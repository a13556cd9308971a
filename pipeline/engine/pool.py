"""Tasks, and the threads that run them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, Generic, TypeVar

import numpy as np

U = TypeVar("U")

_MOST_THREADS = 3  # More mostly wait for the GIL, and each costs about 50 MB.


class Stopped(BaseException):
    """Unwinds a thread whose iterator was closed. No `except Exception` swallows it."""


class Task(Generic[U]):
    """A call that one thread runs and any may wait for. Setting `call` to None cancels it."""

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
            if isinstance(error, KeyboardInterrupt) and _in_main_thread():
                raise  # Ctrl-C does not wait for this task's turn.
        finally:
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


class Pool:
    """A queue of tasks, and up to `size` threads that are started as tasks arrive.

    It takes no lock, since the garbage collector may `close` it in the midst of any other call.
    """

    def __init__(self, size: int) -> None:
        self._size, self._closed = size, False
        self._queue: SimpleQueue[Task[Any] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    @property
    def has_threads(self) -> bool:
        return bool(self._threads)

    def submit(self, task: Task[Any], *, start_thread: bool = True) -> None:
        """Without `start_thread`, the task may lie there until somebody calls `run_one`."""
        self._queue.put(task)
        if self._closed:
            task.call = None  # Nobody may run it, and it must not keep its block alive.
            raise Stopped
        if start_thread and len(self._threads) < self._size:
            self._threads.append(started_thread(self._serve))

    def run_one(self, *, wait: bool = False) -> bool:
        """Runs the next task in this thread. False if there is none."""
        if task := self._next_task(wait):
            task.run()
        return task is not None

    def _next_task(self, wait: bool) -> Task[Any] | None:
        try:
            task = self._queue.get(wait)
        except Empty:
            return None
        if task is None:
            self._queue.put(None)  # The next thread must see the end too.
        return task

    def close(self) -> None:
        """Lets the threads end once the queue is empty."""
        self._closed = True
        self._queue.put(None)

    def join(self, deadline: float | None = None) -> None:
        """Waits for the threads of a closed pool, and lets go of the tasks that they left."""
        for thread in self._threads:
            join_thread(thread, deadline)
        while task := self._next_task(wait=False):
            task.call = None
            task.run()

    def _serve(self) -> None:
        while self.run_one(wait=True):
            pass


def default_threads(most: int = _MOST_THREADS) -> int:
    """`PIPELINE_THREADS`, or the number of CPUs that this process may use, up to `most`."""
    if setting := os.environ.get("PIPELINE_THREADS"):
        if not setting.isdecimal():
            raise ValueError(f"PIPELINE_THREADS must be a whole number, not {setting!r}")
        return int(setting)
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), most)
    return min(os.cpu_count() or 1, most)


def run_all(calls: Sequence[Callable[[], U]], threads: int) -> list[U]:
    """The result of each call, or the first one's error. The caller is one of the `threads`.

    This serves work outside a dataset, so its threads end before it returns.
    """
    pool, tasks = Pool(min(threads, len(calls)) - 1), [Task(call) for call in calls]
    try:
        for task in tasks:
            pool.submit(task)
        results = []
        for task in tasks:
            while not task.done and pool.run_one():
                pass
            results.append(task.result())
        return results
    finally:
        for task in tasks:
            task.call = None
        pool.close()
        pool.join()


def join_thread(thread: threading.Thread, deadline: float | None) -> None:
    if thread is not threading.current_thread():
        thread.join(None if deadline is None else max(0, deadline - perf_counter()))


def started_thread(target: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        prime_heap()
        target()

    thread = threading.Thread(target=run, name="pipeline", daemon=True)
    thread.start()
    return thread


def prime_heap() -> None:
    """Spares this thread a page fault for every 4 KiB of every array: a third of packing's time.

    glibc returns freed memory to the system until it has seen a large block freed. The second
    block then lies in the thread's heap, for which NumPy asks for huge pages. Neither is touched.
    """
    for size in (16 << 20, 15 << 20):
        np.empty(size, np.uint8)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
