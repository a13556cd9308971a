"""Finding and opening input files, on disk or, through fsspec, on an object store."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

from pipeline.errors import DataError

PathLike = str | os.PathLike[str]
Patterns = PathLike | Iterable[PathLike]

_SHARDED = re.compile(r"(?P<stem>.*)@(?P<count>\d{1,5}|\*)(?P<suffix>[^/@\d][^/@]*|)")


def is_url(path: str) -> bool:
    return "://" in path


def filesystem(url: str) -> Any:
    try:
        import fsspec
    except ImportError:
        raise ImportError(f"{url} needs fsspec: install the `remote` extra") from None
    return fsspec.core.url_to_fs(url)[0]


class File(NamedTuple):
    path: str
    size: int
    stamp: str  # Changes with the content: the times of change, or an object's ETag.

    @classmethod
    def at(cls, path: str) -> File:
        if is_url(path):
            store = filesystem(path)
            store.invalidate_cache()
            info = store.info(path)
            stamp = info.get("ETag") or info.get("etag") or store.ukey(path)
            is_file, file = info["type"] == "file", cls(path, info["size"], str(stamp))
        else:
            status = os.stat(path)
            is_file = stat.S_ISREG(status.st_mode)
            file = cls(path, status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}")
        if not is_file:
            raise DataError(f"{path}: not a regular file; for a folder's files, pass '{path}/*'")
        return file

    def open(self) -> IO[bytes]:
        if is_url(self.path):
            return filesystem(self.path).open(self.path, "rb", cache_type="none")
        stream = open(self.path, "rb", buffering=0)  # noqa: SIM115
        if (size := os.fstat(stream.fileno()).st_size) != self.size:
            stream.close()
            raise DataError(
                f"{self.path}: changed from {self.size} to {size} bytes while being read"
            )
        return stream


class Files(tuple[File, ...]):
    """Files in reading order, as they were when last looked at."""

    @classmethod
    def find(cls, patterns: Patterns) -> Files:
        """Expands paths, globs and `name@N`. A list keeps its order; matches are sorted."""
        listed = [patterns] if isinstance(patterns, str | os.PathLike) else list(patterns)
        if not listed:
            raise ValueError("the list of files is empty")
        return cls(File.at(path) for each in listed for path in _expand(os.fspath(each)))

    def refreshed(self) -> Files:
        fresh = Files(File.at(file.path) for file in self)
        return self if fresh == self else fresh

    def identity(self) -> list[int]:
        """Saved state outlives a move of the files, but not a change of size."""
        return [file.size for file in self]

    def __repr__(self) -> str:
        more = f" and {len(self) - 1} more" if len(self) > 1 else ""
        return f"<{self[0].path!r}{more}>"


def _expand(pattern: str) -> list[str]:
    if is_url(pattern):
        store = filesystem(pattern)
        store.invalidate_cache()
        exists = store.exists

        def matches(wildcard: str) -> list[str]:
            return sorted(map(store.unstrip_protocol, store.glob(wildcard)))
    else:
        pattern, exists = os.path.expanduser(pattern), os.path.exists
        # Relative paths are pinned now, so that a later change of directory does not matter.
        folder = "" if os.path.isabs(pattern) else os.getcwd()

        def matches(wildcard: str) -> list[str]:
            found = glob.glob(os.path.join(glob.escape(folder), wildcard), recursive=True)
            return sorted(path for path in found if not os.path.isdir(path))

    if exists(pattern):
        return [pattern if is_url(pattern) else os.path.abspath(pattern)]
    if sharded := _SHARDED.fullmatch(pattern):
        count = "[0-9]" * 5 if sharded["count"] == "*" else sharded["count"].zfill(5)
        paths = matches(f"{sharded['stem']}-{'[0-9]' * 5}-of-{count}{sharded['suffix']}")
        check_shards_complete(paths)
    else:
        paths = matches(pattern)
    if not paths:
        raise FileNotFoundError(f"no file matches {pattern}")
    return paths


def check_shards_complete(paths: Iterable[str]) -> None:
    """Raises unless every `name-SSSSS-of-NNNNN` comes with the rest of its set."""
    present = set(paths)
    parts = (re.fullmatch(r"(.*)-\d{5}-of-(\d{5})([^/]*)", path) for path in present)
    for stem, count, suffix in sorted({part.groups() for part in parts if part}):
        for shard in range(int(count)):
            if (path := f"{stem}-{shard:05}-of-{count}{suffix}") not in present:
                raise DataError(f"{path}: missing from its set of {int(count)} shards")
