"""What a recipe's functions used while its snapshot was written, and whether it has changed."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from typing import Literal, NamedTuple

import msgpack
import zstandard
from xxhash import xxh3_64_hexdigest

from pipeline.snapshot.fingerprint.code import origin_of
from pipeline.sources.files.finding import File

LARGEST_DIGESTED_BYTES = 16 << 20


class Mark(NamedTuple):
    """A thing is unchanged if it has the same stamp or, failing that, the same digest."""

    stamp: str  # Empty if it does not exist.
    digest: str = ""


class Thing(NamedTuple):
    """A file, the names in a folder, the existence of a path, a variable, or a server."""

    kind: Literal["file", "module", "folder", "path", "variable", "server"]
    name: str
    inner: str = ""  # A module's path below `sys.path`, since each host may keep it elsewhere.

    @property
    def is_sqlite_log(self) -> bool:
        """Changes to a database may lie in its log alone, while some connection is open."""
        return self.name.endswith("-wal")

    def stamp(self) -> str:
        if self.kind == "variable":  # Its value may be a secret, so only a digest is stored.
            return _digest_of(os.environ.get(self.name))
        if self.kind == "server":  # `snapshot_name` stands in for its data.
            return ""
        if self.kind == "path":
            return "exists" if os.path.exists(self.name) else ""
        try:
            if self.kind == "folder":
                return _digest_of(sorted(set(os.listdir(self.name)) - {"__pycache__"}))
            file = File.at(self.path())
        except (OSError, ValueError):
            return ""
        # SQLite makes an empty log for as long as anyone reads the database.
        return "" if self.is_sqlite_log and not file.size else f"{file.size}:{file.stamp}"

    def mark(self, *, digested: bool = True) -> Mark:
        stamp = self.stamp()
        return Mark(stamp, _content_digest(self, stamp) if stamp and digested else "")

    def is_as(self, mark: Mark) -> bool:
        if (stamp := self.stamp()) == mark.stamp:
            return True
        return bool(stamp and mark.digest) and _content_digest(self, stamp) == mark.digest

    def path(self) -> str:
        """Where an import would find the module now."""
        top = self.inner.partition(os.sep)[0].partition(".")[0]
        with suppress(ImportError, ValueError):
            if top.isidentifier() and (spec := find_spec(top)):
                roots = spec.submodule_search_locations or [spec.origin or ""]
                paths = [os.path.join(os.path.dirname(root), self.inner) for root in roots]
                return next(filter(os.path.exists, paths), paths[0])
        return self.name

    def __str__(self) -> str:
        return f"the {'environment ' * (self.kind == 'variable')}{self.kind} {self.name!r}"


def module_at(path: str, name: str | None = None) -> Thing:
    """The module with this file, which was imported as `name`."""
    parts = path.split(os.sep)
    depth = name.count(".") + 1 + parts[-1].startswith("__init__.") if name else 0
    thing = Thing("module", path, os.sep.join(parts[len(parts) - depth :]))
    return thing if thing.path() == path else Thing("module", path)


def loaded_modules() -> Iterable[tuple[str, str]]:
    """The name and the file of each imported module, without waking those that load lazily."""
    for name, module in list(sys.modules.items()):
        with suppress(AttributeError):
            if isinstance(path := object.__getattribute__(module, "__dict__").get("__file__"), str):
                yield name, path


def _digest_of(value: object) -> str:
    return xxh3_64_hexdigest(ascii(value).encode())


@lru_cache(8192)
def _content_digest(thing: Thing, stamp: str) -> str:
    """Spares a rebuild where each host has its own copy of a file. Empty if there is none."""
    if thing.kind not in ("file", "module"):
        return ""
    with suppress(OSError, ValueError, SyntaxError, RecursionError):
        file = File.at(thing.path())
        if file.size > LARGEST_DIGESTED_BYTES:
            # Reading all of it would be slow. A library that is built again has other headers, and
            # an edit moves the time of modification, which a copy can keep.
            modified = "" if thing.kind == "module" else os.stat(file.path).st_mtime_ns
            return f"{file.sample_digest()}{modified}"
        with open(file.path, "rb") as stream:
            content = stream.read()
        if thing.kind == "module" and file.path.endswith(".py") and origin_of(file.path) == "own":
            return _digest_of(ast.dump(ast.parse(content)))  # Comments and lines do not count.
        return xxh3_64_hexdigest(content)
    return ""


@dataclass
class Dependencies:
    marks: dict[Thing, Mark] = field(default_factory=dict)  # As each thing was at its first use.
    # Files whose names the code handled, but which it was not seen to open.
    guessed: set[Thing] = field(default_factory=set)
    written: set[str] = field(default_factory=set)  # The absolute paths of the code's own outputs.
    # Whether the code may have read more, through a library, another process or the network.
    incomplete: bool = False

    def update(self, *others: Dependencies) -> None:
        certain = self.marks.keys() - self.guessed
        for other in others:
            certain |= other.marks.keys() - other.guessed
            for thing, mark in other.marks.items():
                self.marks.setdefault(thing, mark)
            self.written |= other.written
            self.incomplete |= other.incomplete
        self.guessed = self.marks.keys() - certain

    def first_change(self) -> Thing | None:
        return next((thing for thing, mark in self.marks.items() if not thing.is_as(mark)), None)

    def _own(self) -> set[Thing]:
        folders = set(map(os.path.dirname, self.written))
        return {
            thing
            for thing in (self.marks if self.written else ())
            if thing.kind != "variable"
            and (
                (path := os.path.abspath(thing.name)) in self.written
                or (thing.kind == "folder" and path in folders)
            )
        }

    def reads_own_output(self) -> bool:
        """Whether the code keeps state in a file, so that it must not run more than it has to."""
        read = (thing for thing in self._own() - self.guessed if thing.kind == "file")
        return any(thing.stamp() not in ("", self.marks[thing].stamp) for thing in read)

    def without_outputs(self) -> Dependencies:
        """What later runs must find unchanged. The code's own changes are not held against it."""
        marks, own = {}, self._own()
        for thing, mark in self.marks.items():
            if thing in self.guessed:  # If it has changed, it is an output such as a log.
                if thing not in own and thing.stamp() == mark.stamp:
                    marks[thing] = mark
            elif thing not in own or thing.stamp() == mark.stamp != "":
                marks[thing] = mark
            elif thing.kind != "path":
                now = thing.mark(digested=False)
                if now.stamp or thing.is_sqlite_log:  # Otherwise it was a temporary file.
                    marks[thing] = now
        return Dependencies(marks, incomplete=self.incomplete)

    def to_bytes(self) -> bytes:
        rows = [(*thing, *mark, thing in self.guessed) for thing, mark in self.marks.items()]
        content = [rows, sorted(self.written), self.incomplete]
        return zstandard.compress(msgpack.packb(content, unicode_errors="surrogateescape"))

    @classmethod
    def from_bytes(cls, data: bytes) -> Dependencies:
        content = zstandard.decompress(data)
        rows, written, incomplete = msgpack.unpackb(content, unicode_errors="surrogateescape")
        marks = {Thing(*row[:3]): Mark(*row[3:5]) for row in rows}
        return cls(marks, {Thing(*row[:3]) for row in rows if row[5]}, set(written), incomplete)
