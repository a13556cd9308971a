"""What local and remote files have in common: one version of a file, and a stream of its bytes."""

import io
import os
from collections.abc import Generator
from functools import partial
from typing import Any, NamedTuple

from pipeline.errors import DataError


class StoreError(OSError):
    """A server refused a request, or went on failing. The data may well be sound."""


class OutageError(StoreError):
    """A server went on failing for as long as it was retried, so asking it more is futile."""


class Version(NamedTuple):
    path: str
    size: int
    stamp: str  # Changes with the content: the times of change, or an object's ETag.

    def changed(self, size: int | None = None) -> DataError:
        """The error for finding another version of the file, which has `size` bytes."""
        how = "" if size in (None, self.size) else f" from {self.size} to {size} bytes"
        return DataError(f"{self.path}: changed{how} while being read")

    def vanished(self) -> DataError:
        return DataError(f"{self.path}: was deleted or moved while being read")


class FileReader(io.RawIOBase):
    """A seekable stream of a file's bytes. `read` returns fewer than asked only at the end."""

    def __init__(self, file: Version) -> None:
        self.file, self._position = file, 0

    def read_range(self, start: int, stop: int) -> bytes:
        """The bytes of a range that lies inside the file."""
        raise NotImplementedError

    def read(self, size: int | None = -1) -> bytes:
        start, stop = self._position, self.file.size
        if size is not None and size >= 0:
            stop = min(stop, start + size)
        data = self.read_range(start, stop) if start < stop else b""
        self._position += len(data)
        return data

    def parts(self, size: int) -> Generator[bytes, None, None]:
        """The rest of the file in parts of about `size` bytes."""
        yield from iter(partial(self.read, size), b"")

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.file.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
