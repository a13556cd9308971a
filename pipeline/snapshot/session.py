"""One iterator's dealings with one snapshot: finding it, writing it, or waiting for it."""

from __future__ import annotations

import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipeline.columns.table import Columns
from pipeline.engine.block import Counts
from pipeline.engine.progress import Progress
from pipeline.engine.stage import Stage
from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.snapshot.distributed import build_parts
from pipeline.snapshot.fingerprint.watched import (
    all_unchanged,
    first_changed,
    settle,
    stamps_of_named,
    unchanged,
)
from pipeline.snapshot.format.cutting import jobs_of
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.format.writing import ShardWriter
from pipeline.snapshot.options import WriteOptions
from pipeline.snapshot.store.claims import CACHE_SECONDS, Claim
from pipeline.snapshot.store.store import Store
from pipeline.snapshot.store.sweeping import claimed, sweep_after_losers
from pipeline.sources.files.finding import File

if TYPE_CHECKING:
    from concurrent.futures import Executor

Rows = tuple[Columns, Counts]

_LONGEST_POLL_SECONDS = 2.0
_MOST_LISTED_INPUTS = 100
_CHANGED = "changed while its snapshot was being written"


@dataclass
class Session:
    upstream: Stage
    store: Store
    options: WriteOptions
    name: str
    files: list[File]
    strings: set[str]  # Any of them may name a file that a function reads.
    rewrite: bool  # Whether the first manifest found is to be replaced.
    manifest: Manifest | None = None

    def __post_init__(self) -> None:
        self._rejected: Manifest | DataError | None = None  # What is to be replaced.
        self._hidden_until = 0.0  # Another writer has published, out of this host's sight.
        self._watched: dict[str, str] = {}
        self._noted = False

    def finished(self) -> Manifest | None:
        """The snapshot's manifest, if there is one that may be used."""
        if self.manifest is None and (found := self._acceptable()):
            self.manifest = found
        return self.manifest

    def _acceptable(self) -> Manifest | None:
        rewrite, self.rewrite = self.rewrite, False
        try:
            found = self.store.load()
        except DataError as error:
            if not rewrite and self._rejected is None:
                raise
            self._rejected = error
            return None
        if not found or (
            isinstance(old := self._rejected, Manifest) and found.checksum == old.checksum
        ):
            return None
        if rewrite or not all_unchanged(found.watched):
            self._rejected = found
            return None
        return found

    def note_use(self) -> None:
        """Makes it the one that `read_snapshot` opens, and clears up after writers that lost."""
        if self.manifest and not self._noted:
            self._noted = True
            self.store.mark_latest()
            sweep_after_losers(self.store, self.manifest)

    def stream(self, workers: Workers) -> Generator[Rows, None, None]:
        """Upstream's rows. They are stored on the way, unless another process is at that."""
        with claimed(self.store, "stream") as claim:
            if claim is None or self.finished():
                with closing(jobs_of(self.upstream, workers)) as jobs:
                    yield from ((job.joined(), job.counts) for job in jobs)
                return
            # The last rows wait for the manifest: a consumer that counts may ask for no more.
            held: list[Rows] = []
            try:
                with (
                    self._writer(claim) as writer,
                    closing(self._write(writer, workers)) as written,
                ):
                    for rows in written:
                        if len(rows[0]):
                            yield from _drained(held)
                        held.append(rows)
                    manifest = writer.finish()
            except Exception:
                yield from held
                raise
            if changed := first_changed(self.files):
                warnings.warn(f"{changed} {_CHANGED}, so the snapshot was not kept", stacklevel=1)
            else:
                self._publish(manifest, claim)
        yield from held

    def build(
        self, workers: Workers, executor: Executor | None = None, show: bool = True
    ) -> Manifest:
        """Writes the snapshot at full speed, or waits for the process that is doing so."""
        started, title = time.monotonic(), f"snapshot {self.store.root.path!r}"
        with Progress(title, self.upstream.length, self.upstream.facts.level, show) as progress:
            while not (manifest := self.finished()):
                claim = None
                if time.monotonic() >= self._hidden_until:
                    with claimed(self.store, "build") as claim:
                        if claim and not self.finished():
                            self._build(claim, workers, executor, progress)
                if claim is None:
                    progress.advance(0, "waiting for the process that is writing it")
                    _pause(min((time.monotonic() - started) / 10, _LONGEST_POLL_SECONDS), workers)
        return manifest

    def _build(
        self, claim: Claim, workers: Workers, executor: Executor | None, progress: Progress
    ) -> None:
        if executor is None:
            with self._writer(claim) as writer, closing(self._write(writer, workers)) as written:
                for table, _ in written:
                    progress.advance(len(table))
                manifest = writer.finish()
        else:
            self._look_at_inputs()
            manifest = build_parts(
                self.upstream,
                self.store,
                self.options,
                claim.run,
                self._watched,
                executor,
                progress,
            )
        if changed := first_changed(self.files):
            for receipt in self.store.receipts():  # Any part may have read the new content.
                self.store.folder.remove(receipt)
            raise DataError(f"{changed} {_CHANGED}; run again")
        self._publish(manifest, claim)

    def _writer(self, claim: Claim) -> ShardWriter:
        return ShardWriter(
            self.store.shards_written, claim.run, self.upstream.facts.level, self.options
        )

    def _write(self, writer: ShardWriter, workers: Workers) -> Generator[Rows, None, None]:
        self._look_at_inputs()
        with closing(jobs_of(self.upstream, workers)) as jobs:
            yield from writer.write(jobs, workers)

    def _look_at_inputs(self) -> None:
        settle(file.path for file in self.files)
        self._watched = stamps_of_named(self.strings)

    def _publish(self, manifest: Manifest, claim: Claim) -> None:
        if self.finished():  # Another writer came first, and its snapshot may have readers.
            return
        about = {
            "run": claim.run,
            "created": time.time(),
            "name": self.name,
            "stages": [stage.name for stage in self.upstream.lineage()],
            "inputs": [file.path for file in self.files[:_MOST_LISTED_INPUTS]],
        }
        # A named file that changed during the pass is the function's output, such as a log.
        manifest = replace(manifest, watched=unchanged(self._watched), about=about)
        try:
            self.manifest = self.store.publish(manifest, claim.run, self._rejected)
        except FileExistsError:
            self._hidden_until = time.monotonic() + CACHE_SECONDS
        self.store.mark_latest()


def _drained(held: list[Rows]) -> Iterator[Rows]:
    while held:
        yield held.pop(0)


def _pause(seconds: float, workers: Workers) -> None:
    for _ in range(1 + int(seconds / 0.02)):
        workers.check()
        time.sleep(0.02)
