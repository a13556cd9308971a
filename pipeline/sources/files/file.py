"""An input file. Reading it raises `DataError` if it is no longer as it was when it was found."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from pipeline.errors import DataError
from pipeline.sources.files.paths import is_url
from pipeline.sources.files.version import FileReader, Version

# These two are part of saved state.
_SAMPLE_BYTES, _WHOLE_SAMPLE_BYTES = 4 << 10, 64 << 10
_REMEMBERED_DIGESTS = 1 << 18
_digests: dict[File, str] = {}


class File(Version):
    __slots__ = ()

    @classmethod
    def at(cls, path: str) -> File:
        if is_url(path):
            from pipeline.sources.files.remote.listing import RemotePlaces

            return cls(*RemotePlaces().file(path))
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path}: not a regular file")
        return cls(path, status.st_size, _LocalStamp.of(status))

    def open(self) -> FileReader:
        if is_url(self.path):
            from pipeline.sources.files.remote.reading import RemoteReader

            return RemoteReader(self)
        return LocalReader(self)

    def check(self) -> None:
        """Raises if a local file has changed. It is for callers that read it by its path."""
        self.open().close()

    def sample_digest(self) -> str:
        """A digest of the size and of the first, middle and last bytes, or all of a small file."""
        return sample_digests([self])[0]


class _Status(NamedTuple):
    """What `stat` says of a local file, apart from its size."""

    modified: int
    changed: int  # Any write moves this time, and no tool can put it back.
    inode: int
    attributes: tuple[int, ...]  # A change to one of these moves that time too.

    @classmethod
    def of(cls, status: os.stat_result) -> _Status:
        attributes = status.st_mode, status.st_nlink, status.st_uid, status.st_gid
        return cls(status.st_mtime_ns, status.st_ctime_ns, status.st_ino, attributes)


class _LocalStamp(str):
    """A local file's stamp, with the last status at which its content was still as listed."""

    __slots__ = ("status",)
    status: _Status

    @classmethod
    def of(cls, status: os.stat_result) -> _LocalStamp:
        stamp = cls(f"{status.st_mtime_ns}:{status.st_ctime_ns}")
        stamp.status = _Status.of(status)
        return stamp


class LocalReader(FileReader):
    """Checks the file after each read, so that no byte of another version is ever returned.

    With `check_at_exit`, it checks once, as its `with` block ends. That suits many small reads
    whose bytes are used only after the block.
    """

    def __init__(self, file: File, check_at_exit: bool = False) -> None:
        super().__init__(file)
        self._check_at_exit, self._descriptor = check_at_exit, -1
        try:
            self._descriptor = os.open(file.path, os.O_RDONLY)
            # The first reader of a file notes its digest, while the file is still as listed.
            self.digest = _digests.get(file) or self._read_digest()
            self.check()
            _remember(file, self.digest)
        except BaseException as error:
            self.close()
            if isinstance(error, FileNotFoundError):
                raise file.vanished() from None
            raise

    def fileno(self) -> int:
        return self._descriptor

    def read_range(self, start: int, stop: int) -> bytes:
        data = os.pread(self._descriptor, stop - start, start)
        while len(data) < stop - start:
            if not (
                more := os.pread(self._descriptor, stop - start - len(data), start + len(data))
            ):
                raise self.file.changed(os.fstat(self._descriptor).st_size)
            data += more
        if not self._check_at_exit:
            self.check()
        return data

    def check(self) -> None:
        stamp = cast(_LocalStamp, self.file.stamp)
        known = stamp.status
        try:
            status = os.stat(self.file.path)
        except FileNotFoundError:
            raise self.file.vanished() from None
        if status.st_size != self.file.size or status.st_mtime_ns != known.modified:
            raise self.file.changed(status.st_size)
        if status.st_ctime_ns == known.changed:
            return
        # Only a chmod, a chown or a hard link excuses this. The digest catches most tools that
        # rewrite a file and also set its mode.
        now = _Status.of(status)
        if now.inode != known.inode or self._read_digest() != self.digest:
            raise self.file.changed()
        if now.attributes == known.attributes:
            raise DataError(
                f"{self.file.changed()}. Its status-change time moved, but not its mode, owner or"
                " links, so it may have been rewritten with its time of modification put back"
            )
        stamp.status = now

    def _read_digest(self) -> str:
        ranges = _sample_ranges(self.file)
        parts = [os.pread(self._descriptor, stop - start, start) for start, stop in ranges]
        return _digest_of(self.file, parts)

    def close(self) -> None:
        if self._descriptor >= 0:
            descriptor, self._descriptor = self._descriptor, -1
            os.close(descriptor)
        super().close()

    def __exit__(self, kind: Any, *_: object) -> None:
        try:
            # What looked like damage may have been a change, which is then the error to report.
            if issubclass(kind, DataError) if kind else self._check_at_exit:
                self.check()
        finally:
            self.close()


def sample_digests(files: Sequence[File]) -> list[str]:
    """Each file's `sample_digest`. The requests for remote files overlap."""
    found = {file: _digests.get(file, "") for file in files}
    remote = [file for file, digest in found.items() if not digest and is_url(file.path)]
    for first in range(0, len(remote), 512):  # In groups, so that few samples are held at once.
        from pipeline.sources.files.remote.reading import fetch

        group = remote[first : first + 512]
        parts = iter(fetch([(file, *each) for file in group for each in _sample_ranges(file)]))
        for file in group:
            found[file] = _digest_of(file, [next(parts) for _ in _sample_ranges(file)])
            _remember(file, found[file])
    for file, digest in found.items():
        if not digest:
            with LocalReader(file) as reader:
                found[file] = reader.digest
    return [found[file] for file in files]


def read_starts(files: Sequence[File], size: int) -> list[bytes]:
    """The first `size` bytes of each file. The requests for remote files overlap."""
    found = {}
    if remote := [file for file in files if is_url(file.path)]:
        from pipeline.sources.files.remote.reading import fetch

        starts = fetch([(file, 0, min(size, file.size)) for file in remote])
        found = dict(zip(remote, starts, strict=True))
    for file in set(files) - set(remote):
        with file.open() as reader:
            found[file] = reader.read(size)
    return [found[file] for file in files]


def _remember(file: File, digest: str) -> None:
    if len(_digests) >= _REMEMBERED_DIGESTS:
        _digests.clear()
    _digests[file] = digest


def _sample_ranges(file: Version) -> list[tuple[int, int]]:
    if file.size <= _WHOLE_SAMPLE_BYTES:
        return [(0, file.size)]
    last = file.size - _SAMPLE_BYTES
    return [(start, start + _SAMPLE_BYTES) for start in (0, last // 2, last)]


def _digest_of(file: Version, parts: list[bytes]) -> str:
    from xxhash import xxh3_64_hexdigest

    return xxh3_64_hexdigest(b"".join([b"%d:" % file.size, *parts]))
