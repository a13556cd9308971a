"""Records what the user's functions open, list, import and run while a snapshot is written.

Python's audit events report these for the whole process. An event belongs to a recipe if the
recipe's code is on the stack, or if that code started the thread.
"""

from __future__ import annotations

import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import CodeType, FrameType
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakSet

from pipeline.engine.stage import Stage
from pipeline.snapshot.fingerprint.code import UserCode, origin_of
from pipeline.snapshot.fingerprint.dependencies import (
    LARGEST_DIGESTED_BYTES,
    Dependencies,
    Mark,
    Thing,
    loaded_modules,
    module_at,
)
from pipeline.snapshot.fingerprint.watched import settle
from pipeline.sources import iterable

_DIGESTED_BYTES = 4 * LARGEST_DIGESTED_BYTES  # Further files count by their stamps alone.
_NOT_DATA = ("/dev/", "/proc/", "/sys/")
# These read code on Python's behalf, for an import or a traceback.
_MACHINERY = ("importlib._", "importlib.metadata", "_frozen_importlib", "zipimport", "tokenize")

_FILE_EVENTS = ("open", "os.listdir", "os.scandir")

_recorders: list[Recorder] = []
_busy = threading.local()  # A recorder's own reads raise events too.


class Recorder:
    def __init__(self, stage: Stage | None, code: UserCode, snapshots: str) -> None:
        """`code` is that of `stage`. Nothing under `snapshots`, their own path, counts."""
        self.code, self.used, self.snapshots = code, Dependencies(), snapshots
        # What `from_iterable` was given runs under its frames, even if it is a library's generator.
        stages = stage.lineage() if stage else ()
        iterates = any(isinstance(each, iterable.FromIterable) for each in stages)
        self._runner = iterable.__file__ if iterates else None
        self._ignored = (*_NOT_DATA, os.path.join(snapshots, ""))
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._sources: set[str] = set()  # The files of code that ran, beyond the fingerprint's.
        self._bytes_left, self._started = _DIGESTED_BYTES, time.time_ns()
        self._noted_modules = (0, 0)  # The counts of modules and of `_sources` at the last look.

    @contextmanager
    def listening(self) -> Iterator[None]:
        if not self.code:
            yield
            return
        _install_hook()
        _recorders.append(self)
        try:
            yield
        finally:
            _recorders.remove(self)
        self._note_modules()

    def owns(self, frame: FrameType | None) -> bool:
        while frame:
            code = frame.f_code
            if id(code) in self.code.objects or code.co_filename == self._runner:
                return True
            if _is_library_import(frame):  # What that reads is mostly about the host.
                return False
            frame = frame.f_back
        return threading.current_thread() in self._threads

    @contextmanager
    def unheard(self) -> Iterator[None]:
        """A failure to take note must never reach the user's function."""
        _busy.now = True
        try:
            yield
        except Exception:
            self.used.incomplete = True
        finally:
            _busy.now = False

    # Taking note.

    def note(self, thing: Thing, *, guessed: bool = False) -> None:
        if thing.kind != "variable":
            path = os.path.abspath(thing.name)
            if (path + os.sep).startswith(self._ignored) or origin_of(path) in ("ours", "standard"):
                return
            if thing.kind == "file" and origin_of(path) == "installed":  # A package's data.
                thing = Thing("module", path, path.rpartition("-packages" + os.sep)[2])
        if not guessed:
            self.used.guessed.discard(thing)
        if thing not in self.used.marks:
            size = self._look_at(thing.name) if thing.kind == "file" else 0
            self._bytes_left -= size
            self.used.marks[thing] = thing.mark(digested=not size or self._bytes_left >= 0)
            if guessed:
                self.used.guessed.add(thing)

    def _look_at(self, path: str) -> int:
        """The bytes that a digest of the file would read."""
        try:
            status = os.stat(path)
        except OSError:
            return 0
        if status.st_ctime_ns > self._started:  # Perhaps a command has just made it.
            self.used.written.add(os.path.abspath(path))
        elif os.path.abspath(path) not in self.used.written:
            settle([path])
        return status.st_size if status.st_size <= LARGEST_DIGESTED_BYTES else 0

    def note_code(self, code: CodeType) -> None:
        if id(code) not in self.code.objects:
            self._sources.add(code.co_filename)

    def _note_modules(self) -> None:
        """A package counts with all of it that is loaded, since any part may have been called."""
        if self._noted_modules == (counts := (len(sys.modules), len(self._sources))):
            return
        self._noted_modules = counts
        loaded = {path: name for name, path in loaded_modules()}
        ran = {path for path in self._sources.copy() if origin_of(path) in ("own", "installed")}
        packages = self.code.libraries | {
            loaded[path].partition(".")[0]
            for path in ran & loaded.keys()
            if origin_of(path) == "installed"
        }
        if self.code.names("import_module"):  # It may pick any module that is loaded already.
            ran |= {p for p, name in loaded.items() if origin_of(p) == "own" and name[:2] != "__"}
        ran |= {path for path, name in loaded.items() if name.partition(".")[0] in packages}
        for path in sorted(filter(os.path.isfile, ran)):
            self.note(module_at(path, loaded.get(path)))
            # Its file may have changed since it was imported, and it may call compiled code.
            self.used.incomplete = True

    # Audit events.

    def _opened(self, path: Any, mode: Any, flags: int) -> None:
        if isinstance(path, int):
            return
        path, access = os.fsdecode(path), flags & os.O_ACCMODE
        if access != os.O_RDONLY:
            self._changed(path)
        if access != os.O_WRONLY and not flags & (os.O_APPEND | os.O_TRUNC | os.O_EXCL):
            self.note(Thing("file", path))

    def _changed(self, *arguments: Any) -> None:
        paths = (each for each in arguments if isinstance(each, str | bytes | os.PathLike))
        self.used.written.update(os.path.abspath(os.fsdecode(path)) for path in paths)

    def _listed(self, path: Any) -> None:
        if not isinstance(path, int):
            self.note(Thing("folder", os.fsdecode(path or os.curdir)))

    def _connected(self, database: Any) -> None:
        path = os.fsdecode(database)
        path = unquote(urlsplit(path).path) if path.startswith("file:") else path
        self.note(Thing("file", path))
        self.note(Thing("file", f"{path}-wal"))
        self._changed(path, f"{path}-wal")  # SQLite does not say whether it will write.

    def _imported(self, name: str, file: str | None, *_: Any) -> None:
        if file:  # It is given for compiled modules, which raise no "exec" event.
            self._sources.add(file)

    def _executed(self, code: Any) -> None:
        if isinstance(code, CodeType):
            self.note_code(code)

    def _spawned(self, program: Any, command: Any = (), folder: Any = None, *_: Any) -> None:
        self.used.incomplete = True
        folder = folder if isinstance(folder, str | os.PathLike) else ""
        for word in _words([program, *(command if isinstance(command, list) else [command])]):
            if os.path.isfile(path := os.path.join(folder, word)):
                self.note(Thing("file", path), guessed=True)

    def _reached_out(self, *_: Any) -> None:
        self.used.incomplete = True

    def _connected_socket(self, socket: Any, address: Any) -> None:
        self.used.incomplete = True
        if isinstance(address, tuple):  # A path is more often the way to a helper process.
            self.used.marks[Thing("server", ":".join(map(str, address[:2])))] = Mark("")

    def _started_thread(self, function: Any, *_: Any) -> None:
        if isinstance(thread := getattr(function, "__self__", None), threading.Thread):
            self._threads.add(thread)


def recorders_of(function: Any) -> list[Recorder]:
    """Those that are listening to a recipe with this function."""
    return [each for each in _recorders.copy() if any(r is function for r in each.code.roots)]


def _is_library_import(frame: FrameType) -> bool:
    code, caller = frame.f_code, frame.f_back
    if code.co_name != "<module>" or not caller or origin_of(code.co_filename) == "own":
        return False
    return "importlib" in caller.f_code.co_filename


def _words(arguments: Iterable[Any]) -> Iterator[str]:
    """Whatever in a command line may be a path."""
    for each in arguments:
        if isinstance(each, str | bytes | os.PathLike):
            yield (text := os.fsdecode(each))
            with suppress(ValueError):
                yield from (word.rpartition("=")[2] for word in shlex.split(text[:4096]))


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": Recorder._opened,
    **dict.fromkeys(("os.listdir", "os.scandir"), Recorder._listed),
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rename", "os.rmdir"), Recorder._changed),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn"), Recorder._spawned),
    **dict.fromkeys(("os.fork", "ctypes.dlopen"), Recorder._reached_out),
    "socket.connect": Recorder._connected_socket,
    "sqlite3.connect": Recorder._connected,
    "import": Recorder._imported,
    "exec": Recorder._executed,
    "_thread.start_new_thread": Recorder._started_thread,
    "_thread.start_joinable_thread": Recorder._started_thread,
}


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recorders or event not in _HANDLERS or getattr(_busy, "now", False):
        return
    frame = sys._getframe().f_back
    if frame and event in _FILE_EVENTS and _is_for_python(frame, event, arguments[0]):
        return
    for recorder in _recorders.copy():
        with recorder.unheard():
            if recorder.owns(frame):
                _HANDLERS[event](recorder, *arguments)


def _is_for_python(frame: FrameType, event: str, path: Any) -> bool:
    """Whether Python is looking for code or reading it. Its loaders also read packages' data."""
    if not str(frame.f_globals.get("__name__")).startswith(_MACHINERY):
        return False
    return event != "open" or ".py" in os.path.basename(str(path))


@cache
def _install_hook() -> None:
    """A hook cannot be removed again, so only a process that needs one gets it."""
    sys.addaudithook(_hear)
