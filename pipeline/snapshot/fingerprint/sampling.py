"""Follows the first calls of the user's functions, for what no audit event reports.

Compiled code opens files without telling Python, but their names pass through Python calls first.
Following every call is slow, so it stops after a stretch of calls that shows no new such file.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from itertools import islice
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, TypeVar

from pipeline.snapshot.fingerprint.code import origin_of
from pipeline.snapshot.fingerprint.dependencies import Thing
from pipeline.snapshot.fingerprint.recording import Recorder

T = TypeVar("T")

_EVENTS_A_STRETCH = 20_000  # Some tens of milliseconds.
_OUR_EVENT = 0.05  # Our own calls count for little, since thousands may precede the user's first.
_MOST_ITEMS, _MOST_FOLDER_FILES, _LONGEST_PATH = 16, 10_000, 1024
_USERS = ("own", "installed")
_ASKS_FOR_EXISTENCE = frozenset({"exists", "lexists", "isfile", "isdir", "is_file", "is_dir"})
_READS_VARIABLE = type(os.environ).__getitem__.__code__
_LISTS_VARIABLES = type(os.environ).__iter__.__code__


def observed(items: Generator[T, None, None], recorder: Recorder) -> Generator[T, None, None]:
    """The items, with a record of what the user's code used to make them."""
    with recorder.listening(), closing(items):
        yield from Sampler(recorder).following(items)


class Sampler:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._used = recorder, recorder.used
        is_needed = recorder.code and not recorder.code.is_self_contained
        self._left: float = _EVENTS_A_STRETCH if is_needed else 0
        self._guesses = 0
        self._tried: set[str] = set()
        self._followed: set[object] = set()
        self._copies_variables = False

    def following(self, items: Iterator[T]) -> Iterator[T]:
        """The items. Calls are followed while one is made, and not while it is consumed."""
        try:
            while self._left > 0:
                outer, for_threads = sys.getprofile(), threading.getprofile() is None
                # An outer snapshot may wait, but a profiler cannot be put back.
                if outer and not isinstance(getattr(outer, "__self__", None), Sampler):
                    self._used.incomplete = True
                    break
                try:
                    if for_threads:
                        threading.setprofile(self._see)
                    sys.setprofile(self._see)
                    made = list(islice(items, 1))
                finally:
                    sys.setprofile(outer)
                    if for_threads:
                        threading.setprofile(None)
                if not made:
                    return
                yield made.pop()
            yield from items
        finally:
            self._left = 0

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._left <= 0:
            sys.setprofile(None)
            return
        origin, caller = origin_of(frame.f_code.co_filename), frame.f_back
        called_by = origin_of(caller.f_code.co_filename) if caller else "standard"
        is_users = origin in _USERS or called_by in _USERS
        if is_users or frame.f_code in (_READS_VARIABLE, _LISTS_VARIABLES):
            with self._recorder.unheard():
                self._look(frame, event, argument, origin, called_by)
        self._left -= 1 if is_users else _OUR_EVENT
        if self._left <= 0 and len(self._used.guessed) > self._guesses:
            self._left, self._guesses, self._tried = (
                _EVENTS_A_STRETCH,
                len(self._used.guessed),
                set(),
            )

    def _look(
        self, frame: FrameType, event: str, argument: Any, origin: str, called_by: str
    ) -> None:
        code = frame.f_code
        if event == "call":
            if origin in _USERS and code not in self._followed and self._recorder.owns(frame):
                self._followed.add(code)
                self._recorder.note_code(code)
            if code in (_READS_VARIABLE, _LISTS_VARIABLES):
                self._see_variable(frame)
            elif code.co_name in _ASKS_FOR_EXISTENCE and called_by == "own" != origin:
                for path in _paths_in(_locals_of(frame)):
                    if self._recorder.owns(frame):
                        self._recorder.note(Thing("path", path))
            else:
                into_library = (called_by, origin) == ("own", "installed")
                self._guess(frame, _locals_of(frame), folders=into_library)
        elif event == "return":
            self._guess(frame, [argument, *(_locals_of(frame) if origin in _USERS else ())])
        elif origin == "own" and any(argument is f for f in (os.stat, os.lstat, os.access)):
            self._used.incomplete |= self._recorder.owns(frame)

    def _guess(self, frame: FrameType, values: Iterable[Any], *, folders: bool = False) -> None:
        for path in _paths_in(values, depth=int(_may_read(frame.f_code))):
            if folders and os.sep in path.strip("./") and os.path.isdir(path):
                key = os.path.join(path, "")
            else:
                key = path
            if key in self._tried:
                continue
            if (key != path or os.path.isfile(path)) and not self._recorder.owns(frame):
                continue
            self._tried.add(key)
            if key != path:
                self._guess_folder(path)
            elif os.path.isfile(path) and not path.endswith((".py", ".pyc")):
                self._recorder.note(Thing("file", path), guessed=True)

    def _guess_folder(self, path: str) -> None:
        """A library that is given a folder, such as a Parquet dataset, may read all of it."""
        things = (
            thing
            for folder, _, names in os.walk(path)
            for thing in (Thing("folder", folder), *(Thing("file", f"{folder}/{n}") for n in names))
        )
        for thing in islice(things, _MOST_FOLDER_FILES):
            self._recorder.note(thing, guessed=True)

    def _see_variable(self, frame: FrameType) -> None:
        """Only the user's own code counts. What libraries read differs from rank to rank."""
        asker = frame.f_back
        while asker and asker.f_globals.get("__name__") in ("os", "collections.abc", "posixpath"):
            asker = asker.f_back
        if asker and origin_of(asker.f_code.co_filename) == "own" and self._recorder.owns(frame):
            if frame.f_code is _LISTS_VARIABLES:
                self._copies_variables = self._used.incomplete = True
            elif not self._copies_variables:
                self._recorder.note(Thing("variable", frame.f_locals["key"]))


@lru_cache(1024)
def _may_read(code: CodeType) -> bool:
    """Whether to look inside containers. A row may hold a path that is only passed along."""
    names = " ".join([code.co_name, *code.co_names]).lower()
    return any(word in names for word in ("open", "read", "load", "file", "map", "model"))


def _locals_of(frame: FrameType) -> list[Any]:
    code = frame.f_code
    # Python writes the values back afterwards, which could undo another thread's `nonlocal` change.
    if code.co_freevars or code.co_cellvars or code.co_name == "<module>":
        return []
    return list(frame.f_locals.values())


def _paths_in(values: Iterable[Any], depth: int = 1) -> Iterator[str]:
    for value in values:
        kind = type(value)
        if kind is str:
            if 0 < len(value) <= _LONGEST_PATH and "\n" not in value:
                yield value
        elif issubclass(kind, PurePath):
            yield os.path.join(os.curdir, value)
        elif depth and kind in (list, tuple, dict):
            items = value.values() if kind is dict else value
            yield from _paths_in(list(islice(items, _MOST_ITEMS)), depth - 1)
