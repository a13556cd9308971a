"""Lets code that waits, such as for a server, notice that its iterator was closed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# The function raises `Stopped` once the iterator that this thread works for has been closed.
stop_check: ContextVar[Callable[[], None]] = ContextVar("stop_check", default=lambda: None)


@contextmanager
def stopped_by(check: Callable[[], None]) -> Iterator[None]:
    previous = stop_check.set(check)
    try:
        yield
    finally:
        stop_check.reset(previous)
