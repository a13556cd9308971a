"""How many threads to use, and the few that a tokenizer starts outside a dataset.

A dataset's threads are the engine's. They live as long as an iterator, and call `encode_column`.
Those here end before the call that started them returns.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_THREADS = 3  # More mostly wait for the GIL, and each costs about 50 MB.


def default_threads(most: int = _MOST_THREADS) -> int:
    """`PIPELINE_THREADS`, or the number of CPUs that this process may use, up to `most`."""
    if setting := os.environ.get("PIPELINE_THREADS"):
        if not setting.isdecimal():
            raise ValueError(f"PIPELINE_THREADS must be a whole number, not {setting!r}")
        return int(setting)
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), most)
    return min(os.cpu_count() or 1, most)


def run_all(calls: Sequence[Callable[[], T]], threads: int) -> list[T]:
    """The result of each call, or the first one's error. The caller is one of the `threads`."""
    results: list[Any] = [None] * len(calls)
    errors: dict[int, BaseException] = {}
    waiting = iter(range(len(calls)))

    def work() -> None:
        for index in waiting:
            try:
                results[index] = calls[index]()
            except BaseException as error:
                errors[index] = error
            if errors:
                return

    count = min(threads, len(calls)) - 1
    helpers = [threading.Thread(target=work, name="pipeline") for _ in range(count)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[min(errors)]
    return results
