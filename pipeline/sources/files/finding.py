"""Finding and opening input files, on disk or, through fsspec, on an object store."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple

from pipeline.errors import DataError
from pipeline.sources.files.folders import Partition, data_files, is_skipped_folder, partition_of

PathLike = str | os.PathLike[str]
Patterns = PathLike | Iterable[PathLike]

# These two are part of saved state.
_SAMPLE_BYTES, _WHOLE_SAMPLE_BYTES = 4 << 10, 64 << 10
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
            raise DataError(f"{path}: not a regular file")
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

    def sample_digest(self) -> str:
        """A digest of the size and of the first, middle and last bytes, or all of a small file."""
        return _sample_digest(self)


@lru_cache(maxsize=1 << 17)
def _sample_digest(file: File) -> str:
    from xxhash import xxh3_64

    digest, last = xxh3_64(b"%d:" % file.size), file.size - _SAMPLE_BYTES
    is_small = file.size <= _WHOLE_SAMPLE_BYTES
    with file.open() as stream:
        for start in [0] if is_small else [0, last // 2, last]:
            stream.seek(start)
            digest.update(stream.read(file.size if is_small else _SAMPLE_BYTES))
    return digest.hexdigest()


class Files(tuple[File, ...]):
    """Files in reading order, as they were when last looked at."""

    _partitions: tuple[Partition, ...] = ()

    @classmethod
    def find(cls, patterns: Patterns, companions: tuple[str, ...] = ()) -> Files:
        """Expands paths, folders, globs and `name@N`. A list keeps its order; matches are sorted.

        In a folder, files whose names end in one of `companions` are left out.
        """
        listed = [patterns] if isinstance(patterns, str | os.PathLike) else list(patterns)
        if not listed:
            raise ValueError("the list of files is empty")
        found = [pair for each in listed for pair in _find(os.fspath(each), companions)]
        files = cls(File.at(path) for path, _ in found)
        files._partitions = tuple(partition for _, partition in found)
        return files

    @property
    def partitions(self) -> tuple[Partition, ...]:
        """For each file, the values of the `key=value` folders below the folder that was given."""
        return self._partitions or ({},) * len(self)

    def refreshed(self) -> Files:
        fresh = Files(File.at(file.path) for file in self)
        fresh._partitions = self._partitions
        return self if fresh == self else fresh

    def sample_digests(self) -> list[str]:
        if not any(is_url(file.path) for file in self):
            return [file.sample_digest() for file in self]
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(32) as threads:
            return list(threads.map(File.sample_digest, self))

    def identity(self) -> list[int]:
        """Saved state outlives a move of the files, but not a change of size."""
        return [file.size for file in self]

    def __repr__(self) -> str:
        more = f" and {len(self) - 1} more" if len(self) > 1 else ""
        return f"<{self[0].path!r}{more}>"


def _find(pattern: str, companions: tuple[str, ...]) -> list[tuple[str, Partition]]:
    if is_url(pattern) and not pattern.startswith("http") and filesystem(pattern).isdir(pattern):
        store, folder = filesystem(pattern), pattern.rstrip("/")
        root = store._strip_protocol(folder)
        names: Iterable[str] = [name[len(root) + 1 :] for name in store.find(folder)]
    elif not is_url(pattern) and os.path.isdir(os.path.expanduser(pattern)):
        folder = os.path.abspath(os.path.expanduser(pattern))
        names = _names_below(folder)
    else:
        return [(path, {}) for path in _expand(pattern)]
    names = data_files(folder, names, companions)
    return [(f"{folder}/{name}", partition_of(name)) for name in names]


def _names_below(folder: str) -> Iterator[str]:
    for entry in list(os.scandir(folder)):
        if not entry.is_dir():
            yield entry.name
        elif not is_skipped_folder(entry.name):
            yield from (f"{entry.name}/{name}" for name in _names_below(entry.path))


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
