"""Tasks, and the threads that run them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

U = TypeVar("U")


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
    """A queue of tasks, and up to `size` threads that are started as tasks arrive."""

    def __init__(self, size: int) -> None:
        self._size, self._closed = size, False
        self._queue = deque[Task[Any]]()
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition(threading.Lock())

    @property
    def is_staffed(self) -> bool:
        return bool(self._threads)

    def submit(self, task: Task[Any], *, hire: bool = True) -> None:
        """Without `hire`, the task may lie there until somebody calls `run_one`."""
        with self._changed:
            if self._closed:
                raise Stopped
            self._queue.append(task)
            self._changed.notify()
            if hire and len(self._threads) < self._size:
                self._threads.append(start_thread(self._serve))

    def run_one(self, *, wait: bool = False) -> bool:
        """Runs the next task in this thread. False if there is none."""
        with self._changed:
            while wait and not (self._queue or self._closed):
                self._changed.wait()
            if not self._queue:
                return False
            task = self._queue.popleft()
        task.run()
        return True

    def close(self) -> list[threading.Thread]:
        """The threads, which end once the queue is empty."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            return self._threads

    def _serve(self) -> None:
        while self.run_one(wait=True):
            pass


def start_thread(target: Callable[[], None]) -> threading.Thread:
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
