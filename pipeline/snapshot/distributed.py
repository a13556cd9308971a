"""Builds a snapshot's parts on an executor. Each leaves a receipt, so a rerun builds the rest."""

from __future__ import annotations

import warnings
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipeline.engine.progress import Progress
from pipeline.engine.stage import Stage
from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.snapshot.fingerprint.watched import all_unchanged, unchanged
from pipeline.snapshot.format.cutting import jobs_of, parts_of
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.format.writing import ShardWriter
from pipeline.snapshot.options import WriteOptions
from pipeline.snapshot.store.claims import new_id
from pipeline.snapshot.store.store import Store, check_sizes

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True)
class _PartBuilder:
    stage: Stage
    store: Store
    options: WriteOptions
    run: str
    watched: dict[str, str]

    def __call__(self, number: int) -> bytes:
        # An executor may run a task twice, so each attempt has files of its own.
        stem, folder = f"{self.run}-{number:08x}-{new_id()}", self.store.shards_written
        with (
            Workers(0) as workers,
            ShardWriter(folder, stem, self.stage.facts.level, self.options) as writer,
            closing(jobs_of(self.stage, workers, parts_of(self.stage)[number])) as jobs,
        ):
            for _ in writer.write(jobs, workers):
                pass
            part = replace(writer.finish(), watched=unchanged(self.watched))
        if part.shards:
            folder.sync()
        self.store.folder.put(f"{stem}.part", receipt := part.to_bytes(), f"{stem}.tmp")
        return receipt


def build_parts(
    stage: Stage,
    store: Store,
    options: WriteOptions,
    run: str,
    watched: dict[str, str],
    executor: Executor,
    progress: Progress,
) -> Manifest:
    from concurrent.futures import as_completed, wait

    if hasattr(executor, "get_executor"):  # A Dask client, whose own futures are of another kind.
        executor = executor.get_executor()
    count, parts = len(parts_of(stage)), _finished_parts(store)
    if count == 1:
        warnings.warn(
            "this snapshot is built by one task. To be divided, its source must have several"
            " chunks or files, and only stages that work row by row may come before it.",
            stacklevel=1,
        )
    progress.advance(sum(part.rows for part in parts.values()))
    build = _PartBuilder(stage, store, options, run, watched)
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
    return Manifest.joined([parts[number] for number in range(count)])


def _finished_parts(store: Store) -> dict[int, Manifest]:
    parts = {}
    for name, part in store.receipts().items():
        with suppress(DataError):
            check_sizes(store.shards_written, part)
            if all_unchanged(part.watched):
                parts[int(name.split("-")[1], 16)] = part
    return parts
