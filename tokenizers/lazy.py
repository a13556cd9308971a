"""Tables that are built on first use, and the lock that guards shared tables."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

T = TypeVar("T")

# Held by whoever writes a table that threads share. A fork waits for it, so that a child inherits
# neither a half-written table nor a lock that nobody will release.
WRITING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=WRITING.acquire, after_in_parent=WRITING.release, after_in_child=WRITING.release
    )


class lazy(Generic[T]):
    """A cached property that is built once among threads, and that tokenizers do not pickle."""

    def __init__(self, build: Callable[[Any], T]) -> None:
        self._build = build
        self.__doc__ = build.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        name = self._build.__name__
        with WRITING:
            if name not in vars(instance):
                vars(instance)[name] = self._build(instance)
        return vars(instance)[name]

    if TYPE_CHECKING:  # A value may also be assigned, as to any attribute.

        def __set__(self, instance: Any, value: T) -> None: ...
