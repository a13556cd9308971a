"""The worker processes of one stage, which live as long as its iterator runs."""

import multiprocessing
import os
import pickle
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache, partial
from typing import Any
from weakref import WeakSet

from loky import BrokenProcessPool, ProcessPoolExecutor

from pipeline.engine.stage import Stage
from pipeline.engine.threads import Workers
from pipeline.snapshot.fingerprint.relaying import Relay
from pipeline.stages.rowwise.processes import worker
from pipeline.stages.rowwise.processes.sending import error_from, pickled_call
from pipeline.stages.rowwise.results import Outcome

_CHECK_SECONDS = 0.05  # How soon a thread that waits notices that its iterator was closed.


def pool_for(
    stage: Stage, call: Callable[..., Outcome], function: Any, size: int, workers: Workers
) -> "ProcessPool | None":
    """The stage's pool, which serves all passes. None where no process can be started."""
    if multiprocessing.current_process().daemon:
        warnings.warn(
            f"{stage.name}: a daemon process, such as a DataLoader's worker, cannot start"
            " processes, so it calls the function itself. Use processes= or num_workers=",
            stacklevel=1,
        )
        return None
    return workers.kept(stage, partial(ProcessPool, stage.name, call, function, size, workers))


class ProcessPool:
    """Runs `call`, which calls the user's `function`, in `size` processes.

    loky starts fresh interpreters, which is safe beside threads and CUDA, and unlike
    `multiprocessing` it does not run the user's script again in them.
    """

    def __init__(
        self, name: str, call: Callable[..., Outcome], function: Any, size: int, workers: Workers
    ) -> None:
        self._name, self._check, self._pid = name, workers.check, os.getpid()
        self._relay = Relay(function)
        given = pickled_call(name, call, function), self._pid
        self._executor = ProcessPoolExecutor(size, initializer=worker.start, initargs=given)
        self._processes, self._results = self._executor._processes, self._executor._result_queue
        _open_pools.add(self)

    def start(self, *arguments: Any) -> Callable[[], Outcome]:
        """Hands the arguments to a worker, and returns a function that waits for the outcome."""
        try:
            future = self._executor.submit(worker.run, arguments, self._relay.request())
        except BrokenProcessPool as error:
            future = Future()
            future.set_exception(error)
        except RuntimeError:
            self._check()  # Another thread has closed the iterator.
            raise
        _close_all_at_exit()
        return partial(self._outcome, future)

    def _outcome(self, future: "Future[Any]") -> Outcome:
        while not wait([future], _CHECK_SECONDS).done:
            self._check()
            self._end_if_one_died()
        self._check()
        if isinstance(error := future.exception(), BrokenProcessPool):
            return [], self._died(error)
        if isinstance(error, Exception):
            return [], error
        results, failure, record = future.result()
        self._relay.receive(record)
        return pickle.loads(results), failure and error_from(failure)

    def _end_if_one_died(self) -> None:
        """If a worker dies while it sends a result, loky waits for the rest of that for ever.

        It stops only once all the writing ends of its pipe are closed, and has no method for that.
        """
        processes = list(self._processes.values())
        if any(process.exitcode for process in processes):
            for process in processes:
                process.terminate()
            with suppress(OSError):  # loky may be closing it too.
                self._results._writer.close()

    def _died(self, cause: Exception) -> Exception:
        error = RuntimeError(
            f"{self._name}: a worker process died, on this input or one soon after it. The function"
            " may have crashed or called exit, or the system may have run out of memory. To see"
            " which, run it without processes="
        )
        error.__cause__ = cause  # It has the exit codes.
        return error

    def close(self) -> None:
        """Kills the workers, whose results nobody wants any more."""
        if self._pid == os.getpid():
            # The garbage collector may call this on loky's own thread, which cannot join itself.
            with suppress(RuntimeError):
                self._end_if_one_died()
                self._executor.shutdown(kill_workers=True)


_open_pools: WeakSet[ProcessPool] = WeakSet()


@cache
def _close_all_at_exit() -> None:
    """At exit, loky waits for all pending work, before `atexit` could close any iterator.

    It adds its handler with the first task. In that hook, one that is added later runs earlier.
    """
    threading._register_atexit(_close_all)  # type: ignore[attr-defined]


def _close_all() -> None:
    for pool in list(_open_pools):
        pool.close()
