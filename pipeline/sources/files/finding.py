"""Finding input files from paths, folders and patterns, on a disk or on a server."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from pipeline.errors import DataError
from pipeline.sources.files.file import File, sample_digests
from pipeline.sources.files.folders import Partition, data_files, is_skipped_folder, partition_of
from pipeline.sources.files.paths import Url, address_of, is_http, is_url

if TYPE_CHECKING:
    from pipeline.sources.files.remote.listing import RemotePlaces

PathLike = str | os.PathLike[str]
Patterns = PathLike | Iterable[PathLike]

_SHARDED = re.compile(r"(?P<stem>.*)@(?P<count>\d{1,5}|\*)(?P<suffix>[^/@\d][^/@]*|)")


class Files(tuple[File, ...]):
    """Files in reading order, as they were when last looked at."""

    _partitions: tuple[Partition, ...] = ()

    @classmethod
    def find(cls, patterns: Patterns, companions: tuple[str, ...] = ()) -> Files:
        """Expands paths, folders, globs and `name@N`. A list keeps its order; matches are sorted.

        In a folder, files whose names end in one of `companions` may lie beside those of one kind.
        """
        listed = [patterns] if isinstance(patterns, str | os.PathLike) else list(patterns)
        if not listed:
            raise ValueError("the list of files is empty")
        paths = [os.fspath(each) for each in listed]
        places_of = _places_for(paths)
        found = [pair for path in paths for pair in _find(places_of(path), path, companions)]
        files = cls(file for file, _ in found)
        files._partitions = tuple(partition for _, partition in found)
        return files

    @property
    def partitions(self) -> tuple[Partition, ...]:
        """For each file, the values of the `key=value` folders below the folder that was given."""
        return self._partitions or ({},) * len(self)

    def refreshed(self) -> Files:
        """The same paths as they are now. It is this very object if none has changed."""
        paths = [file.path for file in self]
        places_of = _places_for(paths)
        fresh = Files(File(*places_of(path).file(path)) for path in paths)
        fresh._partitions = self._partitions
        return self if fresh == self else fresh

    def sample_digests(self) -> list[str]:
        return sample_digests(self)

    def identity(self) -> list[int]:
        """Saved state outlives a move of the files, but not a change of size."""
        return [file.size for file in self]

    def __repr__(self) -> str:
        more = f" and {len(self) - 1} more" if len(self) > 1 else ""
        return f"<{self[0].path!r}{more}>"


def files_at(paths: list[str]) -> dict[str, File]:
    """The files that exist at these paths, by the paths as they were given."""
    places_of, found = _places_for(paths), {}
    for path in paths:
        places = places_of(path)
        if places.kind(pinned := places.pinned(path)) == "file":
            found[path] = File(*places.file(pinned))
    return found


class _LocalPlaces:
    """Looks at disks. `RemotePlaces` has the same methods for servers."""

    def pinned(self, path: str) -> str:
        """Relative paths are pinned now, so that a later change of directory does not matter."""
        return os.path.abspath(os.path.expanduser(path))

    def kind(self, path: str) -> str | None:
        return "folder" if os.path.isdir(path) else "file" if os.path.exists(path) else None

    def file(self, path: str) -> File:
        return File.at(path)

    def below(self, folder: str) -> dict[str, str]:
        """The path of each file below a folder, by its name in there."""
        return {name: os.path.join(folder, name) for name in self._names_below(folder)}

    def _names_below(self, folder: str) -> Iterator[str]:
        for entry in list(os.scandir(folder)):
            if not entry.is_dir():
                yield entry.name
            elif not is_skipped_folder(entry.name):
                yield from (f"{entry.name}/{name}" for name in self._names_below(entry.path))

    def matches(self, pattern: str) -> list[str]:
        pattern = os.path.expanduser(pattern)
        folder = "" if os.path.isabs(pattern) else os.getcwd()
        found = glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True)
        return sorted(path for path in found if not os.path.isdir(path))

    def look_at(self, paths: Iterable[str]) -> None:
        """A disk gains nothing from being asked about many files at once."""


def _places_for(paths: list[str]) -> Callable[[str], _LocalPlaces | RemotePlaces]:
    """What looks at each of these paths. The URLs among them are looked at now, together."""
    local = _LocalPlaces()
    if not (urls := list(filter(is_url, paths))):
        return lambda path: local
    from pipeline.sources.files.remote.listing import RemotePlaces

    remote = RemotePlaces()
    remote.look_at(urls)
    return lambda path: remote if is_url(path) else local


def _find(
    places: _LocalPlaces | RemotePlaces, pattern: str, companions: tuple[str, ...]
) -> list[tuple[File, Partition]]:
    path = places.pinned(pattern)
    kind = places.kind(path) if pattern else None
    if kind == "file":
        return [(File(*places.file(path)), {})]
    if kind == "folder":
        below = places.below(path)
        found = [(below[name], partition_of(name)) for name in data_files(path, below, companions)]
    else:
        found = [(match, {}) for match in _matches(places, pattern)]
    places.look_at(each for each, _ in found)
    return [(File(*places.file(each)), partition) for each, partition in found]


def _matches(places: _LocalPlaces | RemotePlaces, pattern: str) -> list[str]:
    pattern = address_of(pattern)
    name, *query = pattern.partition("?") if is_http(pattern) else (pattern,)
    if not (sharded := _SHARDED.fullmatch(name)):
        paths = places.matches(pattern)
    elif is_http(name) and sharded["count"] != "*" and not glob.has_magic(name):
        # Few web servers list their folders, and these names need no listing.
        stem, count, suffix = sharded["stem"], int(sharded["count"]), sharded["suffix"]
        paths = [Url(f"{stem}-{n:05}-of-{count:05}{suffix}{''.join(query)}") for n in range(count)]
    else:
        digits = "[0-9]" * 5
        total = digits if sharded["count"] == "*" else sharded["count"].zfill(5)
        wildcard = f"{sharded['stem']}-{digits}-of-{total}{sharded['suffix']}{''.join(query)}"
        paths = places.matches(wildcard)
        check_shards_complete(map(str, paths))
    if not paths:
        raise FileNotFoundError(f"no file matches {Url(pattern) if is_url(pattern) else pattern}")
    return paths


def check_shards_complete(paths: Iterable[str]) -> None:
    """Raises unless every `name-SSSSS-of-NNNNN` comes with the rest of its set."""
    present = set(paths)
    parts = (re.fullmatch(r"(.*)-\d{5}-of-(\d{5})([^/]*)", path) for path in present)
    for stem, count, suffix in sorted({part.groups() for part in parts if part}):
        for shard in range(int(count)):
            if (path := f"{stem}-{shard:05}-of-{count}{suffix}") not in present:
                raise DataError(f"{path}: missing from its set of {int(count)} shards")
