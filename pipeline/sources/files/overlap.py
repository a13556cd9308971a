"""Calls that each wait for a server, made at the same time."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from pipeline.engine.pool import Stopped
from pipeline.engine.stopping import stop_check, stopped_by

T = TypeVar("T")
U = TypeVar("U")

OVERLAPPED_CALLS = 16


def map_overlapped(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """`function` of each item, on several threads. The error of the first item to fail is raised.

    It suits code that reads through `File.open`, and so cannot say in advance which bytes it needs.
    """
    from concurrent.futures import ThreadPoolExecutor

    is_over, check_caller = threading.Event(), stop_check.get()

    def check() -> None:
        check_caller()
        if is_over.is_set():
            raise Stopped

    def call(item: T) -> U:
        with stopped_by(check):
            return function(item)

    with ThreadPoolExecutor(OVERLAPPED_CALLS, "pipeline") as pool:
        try:
            return list(pool.map(call, items))
        finally:
            is_over.set()  # After an error or Ctrl-C, the other calls must not go on retrying.
