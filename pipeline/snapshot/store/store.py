"""The folder of one snapshot: reading its manifest, claiming it, and publishing in it."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from pipeline.errors import DataError
from pipeline.snapshot.format.directory import shard_sizes, with_directory
from pipeline.snapshot.format.manifest import FORMAT_VERSION, Manifest
from pipeline.snapshot.format.shards import check_size
from pipeline.snapshot.options import DEFAULT_EXPIRY_SECONDS
from pipeline.snapshot.store.claims import Claim, Role, dead_runs, live_claims, new_id
from pipeline.snapshot.store.folders import Folder
from pipeline.sources.files.version import OutageError

MANIFEST, LATEST = "manifest", "latest"
FINGERPRINT = re.compile(r"[0-9a-f]{32}")
_RUN_FILE = re.compile(
    r"(?P<run>[0-9a-f]{16})(-[0-9a-f]+)*\.(shard|part|tmp|lock|stream|build|checked)"
)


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
                    if (part := self.load(name)) and part.version == FORMAT_VERSION:
                        found[name] = part
        return found

    def forget_parts(self) -> None:
        """Makes the next build on an executor start from nothing."""
        for receipt in self.receipts():
            self.folder.remove(receipt)

    def writers(self) -> dict[str, str]:
        return live_claims(self.folder, self.expiry_seconds)

    def claim(self, role: Role) -> Claim | None:
        """None if a live writer is in the way. A stream is not in the way of a build."""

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

    def publish(self, manifest: Manifest, run: str, old: Manifest | DataError | None) -> Manifest:
        """Commits the shards, which are durable already, in place of `old`.

        `old` is an error if the manifest there is damaged. If it is None, this may raise
        `FileExistsError`, because another writer came first.
        """
        check_sizes(self.shards_written, manifest)
        manifest = with_directory(manifest, self.shards_written, run)
        if manifest.num_shards:
            self.shards_written.sync()
        names = [*self.receipts()]
        if isinstance(old, Manifest) and not old.directory:
            names += dict(old.shards)
        elif old:  # Its list of shards is damaged, or is in a file that may be.
            names += self.shards_written.names()
        runs = {*filter(None, map(run_of, names)), *dead_runs(self.folder, self.expiry_seconds)}
        replaced = sorted(runs)
        manifest = replace(manifest, about={**manifest.about, "replaces": replaced})
        self.folder.put(MANIFEST, manifest.to_bytes(), f"{run}-1.tmp", new=old is None)
        self.root.sync()
        return manifest

    def mark_latest(self, *, has_written: bool) -> None:
        """Points `read_snapshot` at this snapshot."""
        try:
            if latest_in(self.root) != self.fingerprint:
                # A sweep may remove the temporary file, and so cost an attempt.
                for _ in range(3):
                    with suppress(FileNotFoundError):
                        temporary = f"{self.fingerprint}/{new_id()}.tmp"
                        self.root.put(LATEST, self.fingerprint.encode(), temporary, durable=False)
                        return
        except OSError as error:
            # A reader may have no right or no room to write. Any other failure is reported, since
            # `read_snapshot` would go on opening an older snapshot.
            may_pass = isinstance(error, PermissionError) or not has_written
            if isinstance(error, OutageError) or not may_pass:
                raise


def run_of(name: str) -> str | None:
    """The writer that made this file. None if it is not a writer's, and so is never removed."""
    return match["run"] if (match := _RUN_FILE.fullmatch(name)) else None


def latest_in(root: Folder) -> str | None:
    try:
        return root.read(LATEST).decode(errors="replace")
    except FileNotFoundError:
        return None


def check_sizes(folder: Folder, manifest: Manifest) -> None:
    for name, expected in shard_sizes(folder, manifest).items():
        check_size(folder, name, expected)
