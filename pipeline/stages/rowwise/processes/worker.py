"""What runs inside a worker process."""

import os
import signal
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from pipeline.engine.threads import Workers
from pipeline.snapshot.fingerprint.relaying import RecordRequest, WorkerRecorder
from pipeline.stages.rowwise.processes.sending import (
    Failure,
    call_from,
    failure_of,
    pickled_results,
)
from pipeline.stages.rowwise.results import Outcome

_PARENT_CHECK_SECONDS = 0.25

_pickled_call = b""


def start(pickled_call: bytes, parent: int) -> None:
    global _pickled_call
    _pickled_call = pickled_call
    # Ctrl-C goes to the whole group of processes, and the parent decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    """A parent that is killed cannot end its workers."""
    if os.name == "posix":  # Elsewhere an orphan keeps its parent's id.
        while os.getppid() == parent:
            time.sleep(_PARENT_CHECK_SECONDS)
        os._exit(1)


@cache
def _loaded() -> tuple[Callable[..., Outcome], WorkerRecorder, Workers]:
    """The first task loads the function, so that a failure reaches the user as an exception."""
    call, function = call_from(_pickled_call)
    return call, WorkerRecorder(function), Workers(0)


def run(arguments: Any, request: RecordRequest | None) -> tuple[bytes, Failure | None, Any]:
    """The results, the error that ended them if one did, and what the function read."""
    call, recorder, workers = _loaded()
    (results, error), record = recorder.run(lambda: call(workers, *arguments), request)
    pickled, unsent = pickled_results(results)
    error = unsent or error
    return pickled, None if error is None else failure_of(error), record
