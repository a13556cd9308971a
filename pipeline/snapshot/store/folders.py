"""A folder of files, on disk or on an object store, with the few operations that snapshots need."""

from __future__ import annotations

import errno
import os
import posixpath
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pipeline.engine.pool import Pool, Task
from pipeline.snapshot.options import pinned
from pipeline.sources.files.finding import PathLike, is_url

T = TypeVar("T")

_SYNC_BYTES, _SYNC_SHARE = 1 << 20, 1 / 8  # A large file is synced ever more rarely.

# The bytes between each start and its stop. It may run on any thread.
ReadRanges = Callable[[list[int], list[int]], list[bytes]]


def folder_at(path: PathLike) -> Folder:
    return RemoteFolder(path) if is_url(path := pinned(path)) else Folder(path)


@contextmanager
def explaining_full_disk(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        cause = (
            f"no room to write the snapshot ({os.strerror(error.errno)}). Free some space or"
            " choose another path; finished snapshots are unharmed"
        )
        raise OSError(error.errno, cause, path) from None


def _retrying_stale(call: Callable[[str], T], path: str) -> T:
    """NFS says ESTALE when another host has replaced a file, and then looks its name up again."""
    for pause in (0, 0.01, 0.1):
        try:
            return call(path)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return call(path)


def _content(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


@dataclass(frozen=True)
class Folder:
    """A folder on a disk."""

    path: str

    def child(self, name: str) -> Folder:
        return type(self)(self.path_of(name))

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def under(self, prefix: str) -> Folder:
        """This folder's whole path, inside `prefix`."""
        inner = self.path.rpartition("://")[2].lstrip("/")
        return folder_at(f"{prefix.removesuffix('/')}/{inner}") if prefix else self

    def names(self) -> list[str]:
        try:
            return sorted(_retrying_stale(os.listdir, self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def size(self, name: str) -> int:
        return _retrying_stale(os.stat, self.path_of(name)).st_size

    def modified(self, name: str) -> float:
        return _retrying_stale(os.stat, self.path_of(name)).st_mtime

    def read(self, name: str) -> bytes:
        return _retrying_stale(_content, self.path_of(name))

    def range_reader(self, name: str) -> ReadRanges:
        """It holds the file open for as long as it lives, so a rewrite cannot disturb it."""
        descriptor = _retrying_stale(partial(os.open, flags=os.O_RDONLY), self.path_of(name))

        def read(starts: list[int], stops: list[int]) -> list[bytes]:
            if len(starts) > 1 and not _is_cached(descriptor, starts[-1]):
                for start, stop in zip(starts, stops, strict=True):  # The disk gets them at once.
                    os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_WILLNEED)
            return [_read_range(descriptor, *span) for span in zip(starts, stops, strict=True)]

        weakref.finalize(read, os.close, descriptor).atexit = False
        return read

    def create(self, name: str) -> NewFile:
        self.make()
        return NewFile(self.path_of(name))

    def put(
        self, name: str, data: bytes, temporary: str, *, durable: bool = True, new: bool = False
    ) -> None:
        """Makes a file appear, or change, all at once. If `new`, it may raise `FileExistsError`."""
        file = self.create(temporary)
        try:
            file.write(data)
            file.finish(durable)
            if new:
                _take_name(file.path, self.path_of(name))
            os.replace(file.path, self.path_of(name))
            if new:  # A rename between two links of one file leaves both.
                self.remove(temporary)
        except BaseException:
            file.discard()
            raise
        if durable:
            self.sync()

    def make(self) -> None:
        with explaining_full_disk(self.path):
            os.makedirs(self.path, exist_ok=True)

    def sync(self) -> None:
        """Makes the names in the folder last through a power cut."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every mount can.
                raise
        finally:
            os.close(descriptor)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(self.path_of(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)


def _take_name(path: str, name: str) -> None:
    """Unlike a look at the name, a link is decided by the server, whatever this host has cached."""
    try:
        os.link(path, name)
    except FileExistsError:
        # NFS also says this when it has sent the request twice.
        if os.stat(path).st_nlink == 1:
            raise
    except OSError:
        pass  # Not every mount has links.


def _is_cached(descriptor: int, offset: int) -> bool:
    """Whether reading there needs no wait. Only Linux can tell, and elsewhere this says yes."""
    if sys.platform != "linux":
        return True
    try:
        os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
    except OSError:  # It would wait, or the file system cannot say, as with NFS.
        return False
    return True


def _read_range(descriptor: int, start: int, stop: int) -> bytes:
    data = b""
    while more := os.pread(descriptor, stop - start - len(data), start + len(data)):
        if len(data := data + more) == stop - start:
            break
    return data


class NewFile:
    """A file being written on a disk."""

    def __init__(self, path: str) -> None:
        self.path, self.size = path, 0
        self._synced, self._syncer = 0, Pool(1)
        self._sync: Task[None] | None = None
        with explaining_full_disk(path):
            # Unbuffered, so that a forked child has nothing to flush into it.
            self._file: Any = open(path, "wb", buffering=0)  # noqa: SIM115

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with explaining_full_disk(self.path):
            while rest:
                rest = rest[self._file.write(rest) :]
            self.size += len(data)
            is_due = self.size - self._synced >= max(_SYNC_BYTES, _SYNC_SHARE * self._synced)
            if is_due and (not self._sync or self._sync.done):
                self._check_sync()
                # A thread waits for the disk meanwhile, which leaves little for `finish`.
                self._sync, self._synced = Task(partial(os.fsync, self._file.fileno())), self.size
                self._syncer.submit(self._sync)

    def _check_sync(self) -> None:
        if self._sync:  # The system reports a failed write to one `fsync` only.
            self._sync.result()

    def _stop_syncing(self) -> None:
        self._syncer.close()
        self._syncer.join()

    def finish(self, durable: bool = True) -> None:
        with explaining_full_disk(self.path), self._file:
            self._stop_syncing()
            self._check_sync()
            if durable:
                os.fsync(self._file.fileno())

    def discard(self) -> None:
        self._stop_syncing()
        with suppress(OSError):
            self._file.close()
            os.remove(self.path)


class RemoteFolder(Folder):
    """A prefix on an object store, where a file appears whole or not at all.

    Every request is retried while the store is failing.
    """

    def path_of(self, name: str) -> str:
        return f"{self.path}/{name}"

    def names(self) -> list[str]:
        try:
            paths = _request("ls", self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def size(self, name: str) -> int:
        return _request("info", self.path_of(name))["size"]

    def modified(self, name: str) -> float:
        return _request("modified", self.path_of(name)).timestamp()

    def read(self, name: str) -> bytes:
        return _request("cat_file", self.path_of(name))

    def range_reader(self, name: str) -> ReadRanges:
        return lambda starts, stops: self.read_ranges([name] * len(starts), starts, stops)

    def read_ranges(self, names: list[str], starts: list[int], stops: list[int]) -> list[bytes]:
        """A range of each named file. The requests overlap."""
        from pipeline.sources.files.remote.stores import request_ranges

        return request_ranges(
            self.path, list(zip(map(self.path_of, names), starts, stops, strict=True))
        )

    def create(self, name: str) -> NewFile:
        return _Upload(self.path_of(name))

    def put(
        self, name: str, data: bytes, temporary: str, *, durable: bool = True, new: bool = False
    ) -> None:
        _request("pipe_file", self.path_of(name), data)

    def make(self) -> None:
        pass

    def sync(self) -> None:
        pass

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            _request("rm_file", self.path_of(name))

    def remove_if_empty(self) -> None:
        pass


def _request(method: str, url: str, *arguments: Any, **options: Any) -> Any:
    from pipeline.sources.files.remote.stores import request

    return request(method, url, *arguments, **options)


class _Upload(NewFile):
    """It is written to a temporary file first, from which a failed upload can be repeated."""

    def __init__(self, path: str) -> None:
        self.path, self.size = path, 0
        self._file = tempfile.NamedTemporaryFile(prefix="pipeline-upload-")  # noqa: SIM115

    def write(self, data: bytes) -> None:
        with explaining_full_disk(self._file.name):
            self._file.write(data)
            self._file.flush()
        self.size += len(data)

    def finish(self, durable: bool = True) -> None:
        with self._file:
            _request("put_file", self.path, before=(self._file.name,))

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
