"""One iterator's dealings with one snapshot: finding it, writing it, or waiting for it."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeline.columns.table import Columns
from pipeline.engine.block import Counts
from pipeline.engine.progress import Progress
from pipeline.engine.stage import Stage
from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.snapshot.about import Tally, about_parts, about_recipe
from pipeline.snapshot.distributed import PartBuilder, build_parts
from pipeline.snapshot.fingerprint.effects import Effects
from pipeline.snapshot.fingerprint.freshness import (
    Watch,
    dependencies_of,
    failed_trial,
    first_change,
)
from pipeline.snapshot.fingerprint.recipe import Recipe
from pipeline.snapshot.fingerprint.sampling import observed
from pipeline.snapshot.fingerprint.trial import ROWS
from pipeline.snapshot.fingerprint.watched import first_changed
from pipeline.snapshot.format.cutting import jobs_of
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.format.objects import pack_objects
from pipeline.snapshot.format.writing import ShardWriter
from pipeline.snapshot.options import ReadOptions, WriteOptions
from pipeline.snapshot.source import Stored
from pipeline.snapshot.store.claims import CACHE_SECONDS, Claim
from pipeline.snapshot.store.store import Store
from pipeline.snapshot.store.sweeping import claimed, sweep_after_losers

if TYPE_CHECKING:
    from concurrent.futures import Executor

Rows = tuple[Columns, Counts]

_LONGEST_POLL_SECONDS = 2.0
_CHANGED = "changed while its snapshot was being written"


@dataclass
class Session:
    recipe: Recipe
    store: Store
    options: WriteOptions
    inner: Callable[[], Iterable[Manifest]]  # Of the finished snapshots that the recipe reads.
    rewrite: bool  # Whether the first manifest found is to be replaced.
    is_unrevised: bool = False  # Whether the stages run as in release 0.3.0; see revisions.py.
    manifest: Manifest | None = None
    outdated_by: str | None = None  # Why the snapshot that was found cannot be used.

    def __post_init__(self) -> None:
        self._rejected: Manifest | DataError | None = None  # What is to be replaced.
        self._hidden_until = 0.0  # Another writer has published, out of this host's sight.
        self._has_looked = self._noted = False
        self.streamed: dict[int, str] = {}  # A digest of the rows so far, under their number.

    @property
    def upstream(self) -> Stage:
        return self.recipe.stage

    def finished(self) -> Manifest | None:
        """The snapshot's manifest, if there is one that may be used."""
        if self.manifest is None:
            found = self._acceptable(is_first_look=not self._has_looked)
            self.manifest, self._has_looked = self.manifest or found, True
        return self.manifest

    def _acceptable(self, is_first_look: bool) -> Manifest | None:
        rewrite = self.rewrite and is_first_look
        try:
            found = self.store.load()
        except DataError as error:
            if not rewrite and self._rejected is None:
                raise
            self._rejected = error
            return None
        old = self._rejected
        if not found or (isinstance(old, Manifest) and found.checksum == old.checksum):
            return None
        if not rewrite:
            self.outdated_by = first_change(found)
            # One that appeared while this process waited was made by the same functions just now.
            if is_first_look and not self.outdated_by:
                path = self.store.root.path
                self.outdated_by = failed_trial(self.recipe, found, self._first_outputs, path)
        if rewrite or self.outdated_by:
            self._rejected = found
            return None
        return found

    def _first_outputs(self, manifest: Manifest) -> list[bytes]:
        store = self.store
        if "created" not in manifest.about:  # This process has just written the shards.
            store = replace(store, reader_prefix=store.writer_prefix)
        table = Stored(store, manifest, ReadOptions()).slice(0, min(ROWS, manifest.rows))
        return [pack_objects(row) for row in table.gather().rows()]

    def note_use(self) -> None:
        """Makes it the one that `read_snapshot` opens, and clears up after writers that lost."""
        if self.manifest and not self._noted:
            self.store.mark_latest(has_written=False)
            self._noted = True
            sweep_after_losers(self.store, self.manifest)

    def stream(self, workers: Workers) -> Generator[Rows, None, None]:
        """Upstream's rows. They are stored on the way, unless another process is at that."""
        tally = Tally()
        with claimed(self.store, "stream") as claim:
            if claim is None or self.finished():
                effects = Effects(self.recipe.parts.code.roots)
                with closing(jobs_of(self.upstream, workers)) as jobs:
                    for job in jobs:
                        yield self._noting(job.joined(), tally), job.counts
                effects.note()
                self.recipe.remember_fingerprint()
                return
            # The last rows wait for the manifest: a consumer that counts may ask for no more.
            held: list[Rows] = []
            watch = self._start()
            try:
                with (
                    self._writer(claim) as writer,
                    closing(self._write(writer, workers, watch, tally)) as written,
                ):
                    for rows in written:
                        if len(rows[0]):
                            yield from _drained(held)
                        held.append(rows)
                    manifest = writer.finish()
            except Exception:
                yield from held
                raise
            if changed := first_changed(self.recipe.parts.files):
                warnings.warn(f"{changed} {_CHANGED}, so the snapshot was not kept", stacklevel=1)
            else:
                self._publish(manifest, claim, watch, tally.about())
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
        watch, tally = self._start(), Tally()
        if executor is None:
            with (
                self._writer(claim) as writer,
                closing(self._write(writer, workers, watch, tally)) as written,
            ):
                for table, _ in written:
                    progress.advance(len(table))
                manifest, tallied = writer.finish(), tally.about()
        else:
            roots = self.recipe.parts.code.roots
            builder = PartBuilder(
                self.upstream, roots, self.store, self.options, claim.run, watch.named
            )
            manifest = Manifest.joined(parts := build_parts(builder, executor, progress))
            watch.recorder.used.update(*map(dependencies_of, parts))
            tallied = about_parts(parts)
        if changed := first_changed(self.recipe.parts.files):
            self.store.forget_parts()  # Any of them may have read the new content.
            raise DataError(f"{changed} {_CHANGED}; run again")
        self._publish(manifest, claim, watch, tallied)

    def _writer(self, claim: Claim) -> ShardWriter:
        return ShardWriter(
            self.store.shards_written, claim.run, self.upstream.facts.level, self.options
        )

    def _start(self) -> Watch:
        if self.outdated_by:
            message = "the snapshot in %r is written again, because %s"
            logging.getLogger("pipeline").warning(message, self.store.folder.path, self.outdated_by)
        return Watch(self.recipe, self.store.root.path)

    def _write(
        self, writer: ShardWriter, workers: Workers, watch: Watch, tally: Tally
    ) -> Generator[Rows, None, None]:
        with closing(observed(jobs_of(self.upstream, workers), watch.recorder)) as jobs:
            for table, counts in writer.write(jobs, workers):
                watch.check_servers()
                yield self._noting(table, tally), counts

    def _noting(self, table: Columns, tally: Tally) -> Columns:
        tally.add(table)
        self.streamed = {tally.digest.rows: tally.digest.text}
        return table

    def _publish(
        self, manifest: Manifest, claim: Claim, watch: Watch, tallied: dict[str, Any]
    ) -> None:
        manifest = watch.finish(manifest, self._first_outputs, self.inner())
        if self.finished():  # Another writer came first, and its snapshot may have readers.
            return
        about = {**about_recipe(self.recipe, claim.run), **tallied, **manifest.about}
        about |= {"unrevised": True} if self.is_unrevised else {}
        manifest = replace(manifest, about=about)
        try:
            self.manifest = self.store.publish(manifest, claim.run, self._rejected)
        except FileExistsError:
            self._hidden_until = time.monotonic() + CACHE_SECONDS
        self.store.mark_latest(has_written=True)


def _drained(held: list[Rows]) -> Iterator[Rows]:
    while held:
        yield held.pop(0)


def _pause(seconds: float, workers: Workers) -> None:
    for _ in range(1 + int(seconds / 0.02)):
        workers.check()
        time.sleep(0.02)
