"""The folder of one snapshot: claiming it, publishing in it, and clearing up after the dead."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from pipeline.errors import DataError
from pipeline.snapshot.format.manifest import REMEDY, Manifest
from pipeline.snapshot.options import DEFAULT_EXPIRY_SECONDS
from pipeline.snapshot.store.claims import (
    Claim,
    Role,
    forget_lock,
    is_claim,
    is_locked,
    live_claims,
    new_id,
)
from pipeline.snapshot.store.folders import Folder

MANIFEST, LATEST = "manifest", "latest"
FINGERPRINT = re.compile(r"[0-9a-f]{32}")
# Only files with such names are ever removed.
_RUN_FILE = re.compile(r"(?P<run>[0-9a-f]{16})(-[0-9a-f]+)*\.(shard|part|tmp|lock|stream|build)")


@dataclass(frozen=True)
class Store:
    root: Folder  # The path that the user gave.
    fingerprint: str
    reader_prefix: str = ""
    writer_prefix: str = ""
    expiry_seconds: float = DEFAULT_EXPIRY_SECONDS

    @property
    def folder(self) -> Folder:
        return self.root.child(self.fingerprint)

    @property
    def shards_read(self) -> Folder:
        return self.folder.under(self.reader_prefix)

    @property
    def shards_written(self) -> Folder:
        return self.folder.under(self.writer_prefix)

    def siblings(self) -> list[Store]:
        """The stores of every fingerprint under the root."""
        names = filter(FINGERPRINT.fullmatch, self.root.names())
        return [replace(self, fingerprint=name) for name in names]

    def load(self, name: str = MANIFEST) -> Manifest | None:
        try:
            return Manifest.from_bytes(self.folder.read(name), self.folder.path_of(name))
        except FileNotFoundError:
            return None

    def reload(self, known: Manifest) -> Manifest:
        """`known` itself, unless the snapshot has been written again since."""
        path = self.folder.path_of(MANIFEST)
        try:
            size = self.folder.size(MANIFEST)
            if self.folder.range_reader(MANIFEST)([max(0, size - 8)], [size]) == [known.checksum]:
                return known
        except FileNotFoundError:
            raise FileNotFoundError(f"{path}: the snapshot has been removed") from None
        return Manifest.from_bytes(self.folder.read(MANIFEST), path)

    def receipts(self) -> dict[str, Manifest]:
        """The finished parts of builds on an executor, by the name of the receipt."""
        found = {}
        for name in self.folder.names():
            if name.endswith(".part") and _RUN_FILE.fullmatch(name):
                with suppress(DataError):  # That part is built again.
                    if part := self.load(name):
                        found[name] = part
        return found

    def writers(self) -> dict[str, str]:
        return live_claims(self.folder, self.expiry_seconds)

    @contextmanager
    def claimed(self, role: Role) -> Iterator[Claim | None]:
        """Gives None if a live writer is in the way. A stream is not in the way of a build."""
        claim = self._claim(role)
        if claim is None:
            yield None
            return
        try:
            for store in self.siblings():
                store.sweep_quietly()
            yield claim
        finally:
            if claim.is_ours:
                claim.release()
                self.sweep_quietly()

    def _claim(self, role: Role) -> Claim | None:
        def rivals() -> set[str]:
            return {run for run, own in self.writers().items() if own in (role, "build")}

        # Announce, then look: of two that race, at least one sees the other and steps back.
        # That needs no atomic operation, which an object store may lack.
        failures = 0
        while not rivals():
            try:
                claim = Claim(self.folder, role, self.expiry_seconds)
            except FileNotFoundError:  # Another process swept the folder at that very moment.
                if (failures := failures + 1) == 10:
                    raise
                continue
            try:
                if rivals() <= {claim.run}:
                    return claim
            except BaseException:
                claim.release()
                raise
            claim.release()
            time.sleep(os.urandom(1)[0] / 5000)
        return None

    def publish(self, manifest: Manifest, run: str) -> None:
        """The shards are durable already. Writing the manifest commits them."""
        check_sizes(self.shards_written, manifest)
        if manifest.shards:
            self.shards_written.sync()
        self.folder.put(MANIFEST, manifest.to_bytes(), f"{run}-1.tmp")
        self.root.sync()

    def note_use(self) -> None:
        """Makes it the one that `read_snapshot` opens, and clears up after writers that lost."""
        self.mark_latest()
        if any(map(is_claim, self.folder.names())):
            self.sweep_quietly()

    def mark_latest(self) -> None:
        """Points `read_snapshot` at this snapshot."""
        with suppress(OSError):  # A reader may have no right to write.
            if latest_in(self.root) != self.fingerprint:
                # A sweep may remove the temporary file, and so cost an attempt.
                for _ in range(3):
                    with suppress(FileNotFoundError):
                        temporary = f"{self.fingerprint}/{new_id()}.tmp"
                        self.root.put(LATEST, self.fingerprint.encode(), temporary, durable=False)
                        return

    def leftovers(
        self, *, keep_parts: bool = True, keep_finished: bool = True
    ) -> list[tuple[Folder, str]]:
        """The files that no live writer owns and no manifest needs."""
        # In this order, a writer that finishes meanwhile is seen as alive or as published.
        files = [
            (folder, match)
            for folder in dict.fromkeys([self.shards_written, self.folder])
            for match in filter(None, map(_RUN_FILE.fullmatch, folder.names()))
        ]
        alive = set(self.writers())
        alive |= {run for run in {m["run"] for _, m in files} if is_locked(self.folder, run)}
        receipts = self.receipts()
        needed: set[str] = set()
        if manifest := self.load() if keep_finished else None:
            needed.update(manifest.shard_sizes)
        if alive or (keep_parts and not manifest):
            needed.update(receipts, *(part.shard_sizes for part in receipts.values()))
        return [(f, m[0]) for f, m in files if m["run"] not in alive and m[0] not in needed]

    def sweep(self, *, keep_parts: bool = True) -> None:
        for folder, name in self.leftovers(keep_parts=keep_parts):
            folder.remove(name)
            if is_claim(name):
                forget_lock(self.folder, name.partition(".")[0])
        self.shards_written.remove_if_empty()
        self.folder.remove_if_empty()

    def sweep_quietly(self) -> None:
        """Leftovers harm nobody, so failing to remove them stops nothing."""
        with suppress(OSError, DataError):
            self.sweep()


def latest_in(root: Folder) -> str | None:
    try:
        return root.read(LATEST).decode(errors="replace")
    except FileNotFoundError:
        return None


def check_sizes(folder: Folder, manifest: Manifest) -> None:
    for name, expected in manifest.shard_sizes.items():
        check_size(folder, name, expected)


def check_size(folder: Folder, name: str, expected: int) -> None:
    try:
        size = folder.size(name)
    except FileNotFoundError:
        raise DataError(f"{folder.path_of(name)}: this shard is missing; {REMEDY}") from None
    if size != expected:
        raise DataError(
            f"{folder.path_of(name)}: this shard has {size} bytes, and was written with"
            f" {expected}; {REMEDY}"
        )
