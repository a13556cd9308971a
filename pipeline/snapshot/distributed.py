"""Builds a snapshot's parts on an executor. Each leaves a receipt, so a rerun builds the rest."""

from __future__ import annotations

import warnings
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pipeline.engine.progress import Progress
from pipeline.engine.stage import Stage
from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.snapshot.about import Tally
from pipeline.snapshot.fingerprint.digest import Fingerprint
from pipeline.snapshot.fingerprint.freshness import dependencies_of
from pipeline.snapshot.fingerprint.recording import Recorder
from pipeline.snapshot.fingerprint.sampling import observed
from pipeline.snapshot.fingerprint.watched import unchanged
from pipeline.snapshot.format.cutting import jobs_of, parts_of
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.format.writing import ShardWriter
from pipeline.snapshot.options import WriteOptions
from pipeline.snapshot.store.claims import new_id
from pipeline.snapshot.store.store import Store, check_sizes

if TYPE_CHECKING:
    from concurrent.futures import Executor


_runs_here: set[str] = set()  # The builds of which this process has run a task.


@dataclass(frozen=True)
class PartBuilder:
    """What an executor's task runs, perhaps on another machine."""

    stage: Stage
    roots: list[Any]  # The user's functions in `stage`.
    store: Store
    options: WriteOptions
    run: str
    named: dict[str, str]  # The stamps of the files that those name.

    def _recorder(self) -> Recorder:
        walk = Fingerprint()
        for root in self.roots:
            walk.add_root(root)
        if self.run not in _runs_here:
            _runs_here.add(self.run)
            walk.code.forget_results()
        return Recorder(self.stage, walk.code, self.store.root.path)

    def __call__(self, number: int) -> bytes:
        # An executor may run a task twice, so each attempt has files of its own.
        stem, folder = f"{self.run}-{number:08x}-{new_id()}", self.store.shards_written
        recorder, tally, chunks = self._recorder(), Tally(), parts_of(self.stage)[number]
        with (
            Workers(0) as workers,
            ShardWriter(folder, stem, self.stage.facts.level, self.options) as writer,
            closing(observed(jobs_of(self.stage, workers, chunks), recorder)) as jobs,
        ):
            for table, _ in writer.write(jobs, workers):
                tally.add(table)
            about = {"used": recorder.used.to_bytes(), **tally.about()}
            part = replace(writer.finish(), watched=unchanged(self.named), about=about)
        if part.shards:
            folder.sync()
        self.store.folder.put(f"{stem}.part", receipt := part.to_bytes(), f"{stem}.tmp")
        return receipt


def build_parts(build: PartBuilder, executor: Executor, progress: Progress) -> list[Manifest]:
    """The receipts of all the parts, in order."""
    from concurrent.futures import as_completed, wait

    if hasattr(executor, "get_executor"):  # A Dask client, whose own futures are of another kind.
        executor = executor.get_executor()
    count, parts = len(parts_of(build.stage)), _finished_parts(build.store)
    if count == 1:
        warnings.warn(
            "this snapshot is built by one task. To be divided, its source must have several"
            " chunks or files, and only stages that work row by row may come before it.",
            stacklevel=1,
        )
    progress.advance(sum(part.rows for part in parts.values()))
    futures = {}
    try:
        for number in sorted(set(range(count)) - parts.keys()):
            futures[executor.submit(build, number)] = number
        for future in as_completed(futures):
            part = parts[futures[future]] = Manifest.from_bytes(future.result(), "a task's receipt")
            progress.advance(part.rows, f"{len(parts)} of {count} parts")
    except BaseException as error:
        running = [future for future in futures if not future.cancel()]
        if isinstance(error, Exception):
            wait(running)  # Their work is kept for the rerun.
        raise
    return [parts[number] for number in range(count)]


def _finished_parts(store: Store) -> dict[int, Manifest]:
    """None are kept if a file has changed, which other parts may have used through a memo."""
    parts = {}
    for name, part in store.receipts().items():
        if "digests" not in part.about:  # A receipt of release 0.3.0 does not say what it used.
            continue
        used = dependencies_of(part).without_outputs()
        if unchanged(part.watched) != part.watched or used.first_change():
            store.forget_parts()
            return {}
        with suppress(DataError):
            check_sizes(store.shards_written, part)
            parts[int(name.split("-")[1], 16)] = part
    return parts
