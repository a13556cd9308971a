"""Claims: how writers tell each other that they are at work, and how a dead one is recognised.

Every writer has files of its own, so a claim saves repeated work and protects those files from
removal. No snapshot's correctness depends on one.
"""

from __future__ import annotations

import errno
import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from pipeline.snapshot.store.folders import Folder, RemoteFolder, explaining_full_disk

# A "stream" goes at the pace of its consumer, which may be days, so nobody waits for one.
Role = Literal["stream", "build"]

# Twice the time for which NFS caches what it knows of a folder, by default.
CACHE_SECONDS = 120.0
_LONGEST_BEAT_SECONDS = 10.0
_CLAIM_NAME = re.compile(r"(?P<run>[0-9a-f]{16})\.(?P<role>stream|build)")

_held_locks: set[int] = set()


def _drop_inherited_locks() -> None:
    """A forked child would otherwise keep its dead parent's claims alive."""
    while _held_locks:
        os.close(_held_locks.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_locks)


def new_id() -> str:
    return os.urandom(8).hex()


def _lock_path(folder: Folder, run: str) -> str:
    if isinstance(folder, RemoteFolder):
        import tempfile

        return os.path.join(tempfile.gettempdir(), f"pipeline-{run}.lock")
    return folder.path_of(f"{run}.lock")


def _lock(descriptor: int, *, shared: bool) -> None:
    """Raises `BlockingIOError` if it is held, and another `OSError` where there are no locks."""
    import fcntl

    fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def is_locked(folder: Folder, run: str) -> bool | None:
    """Whether a process holds the run's lock. None if that cannot be told from here."""
    try:
        with open(_lock_path(folder, run), "rb") as file:
            _lock(file.fileno(), shared=True)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


class Claim:
    """This process's claim. The kernel drops its lock at death; other hosts watch its heartbeat."""

    def __init__(self, folder: Folder, role: Role, expiry_seconds: float) -> None:
        self.run, self._folder, self._pid = new_id(), folder, os.getpid()
        self._name, self._released = f"{self.run}.{role}", threading.Event()
        self._beat_seconds = min(expiry_seconds / 4, _LONGEST_BEAT_SECONDS)
        self._heart = threading.Thread(target=self._beat, name="pipeline", daemon=True)
        self._lock: int | None = None
        self._locked = False
        try:
            folder.make()
            path = _lock_path(folder, self.run)
            with explaining_full_disk(path):
                self._lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            _held_locks.add(self._lock)
            with suppress(OSError):
                _lock(self._lock, shared=False)
                self._locked = True
            self._announce()
            self._heart.start()
        except BaseException:
            self.release()
            raise

    def _announce(self) -> None:
        holder = {
            "host": socket.gethostname(),
            "pid": self._pid,
            "locked": self._locked,
            "beat_seconds": self._beat_seconds,
        }
        content = json.dumps(holder).encode()
        self._folder.put(self._name, content, self.files[2], durable=False)

    def _beat(self) -> None:
        while not self._released.wait(self._beat_seconds):
            with suppress(OSError):  # The next beat may get through.
                self._announce()

    @property
    def files(self) -> tuple[str, ...]:
        """The names of the files that `release` removes, and of the heartbeat's temporary one."""
        return self._name, f"{self.run}.lock", f"{self.run}-0.tmp"

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which must leave its parent's files alone."""
        return self._pid == os.getpid()

    def release(self) -> None:
        if not self.is_ours:
            return
        self._released.set()
        if self._heart.is_alive() and self._heart is not threading.current_thread():
            self._heart.join()
        try:
            self._folder.remove(self._name)
        finally:
            if self._lock is not None:
                forget_lock(self._folder, self.run)
                _held_locks.discard(self._lock)
                os.close(self._lock)
                self._lock = None


def forget_lock(folder: Folder, run: str) -> None:
    with suppress(OSError):
        os.remove(_lock_path(folder, run))


def is_claim(name: str) -> bool:
    return _CLAIM_NAME.fullmatch(name) is not None


def live_claims(folder: Folder, expiry_seconds: float) -> dict[str, str]:
    """The role of each writer that is at work in the folder, by its run."""
    return {c["run"]: c["role"] for c in _claims(folder) if _is_alive(folder, c, expiry_seconds)}


def dead_runs(folder: Folder, expiry_seconds: float) -> set[str]:
    """The runs that are known to have died with their claim in place."""
    return {c["run"] for c in _claims(folder) if _is_alive(folder, c, expiry_seconds) is False}


def _claims(folder: Folder) -> Iterator[re.Match[str]]:
    return filter(None, map(_CLAIM_NAME.fullmatch, folder.names()))


def _is_alive(folder: Folder, claim: re.Match[str], expiry_seconds: float) -> bool | None:
    """None if the claim has been released since it was listed."""
    try:
        content, silence = folder.read(claim[0]), time.time() - folder.modified(claim[0])
        holder = json.loads(content)
    except FileNotFoundError:
        return None
    except ValueError:  # Only a power cut leaves a claim half written.
        return False
    except OSError as error:
        if error.errno == errno.ESTALE:  # A heartbeat has just replaced the file.
            return True
        raise
    here = holder["locked"] and holder["host"] == socket.gethostname()
    if here and (locked := is_locked(folder, claim["run"])) is not None:
        return locked
    return silence <= max(expiry_seconds, 4 * holder["beat_seconds"])
