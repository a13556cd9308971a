"""The `snapshot` stage: writes its input once, and reads it from then on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.columns.table import EMPTY, SALT, Columns, Table, make_keys
from pipeline.columns.values import Spec
from pipeline.engine.block import START, Counts, Step, Steps, add_counts
from pipeline.engine.checks import one_of
from pipeline.engine.facts import Facts
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Evidence, Request, Revised, Stage, Storing, Transform, slice_of
from pipeline.engine.threads import Workers
from pipeline.snapshot.fingerprint.digest import Fingerprint
from pipeline.snapshot.fingerprint.recipe import Recipe
from pipeline.snapshot.format.compression import compression_named
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.options import (
    DEFAULT_EXPIRY_SECONDS,
    DEFAULT_SHARD_BYTES,
    ReadOptions,
    WriteOptions,
    pinned,
    pinned_prefix,
    read_options,
    setting,
)
from pipeline.snapshot.place import Place, place_in
from pipeline.snapshot.revisions import store_for
from pipeline.snapshot.session import Session
from pipeline.snapshot.source import Stored
from pipeline.snapshot.store.folders import folder_at
from pipeline.snapshot.store.store import Store
from pipeline.sources.files.finding import PathLike

if TYPE_CHECKING:
    from concurrent.futures import Executor

MODES = ("auto", "read", "write", "passthrough")


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot(Transform, Storing):
    """Its rows are keyed by their number, which is known on every pass."""

    name = "snapshot"
    path: str = field(metadata=SETTING)
    snapshot_name: str = ""
    mode: str = field(default="auto", metadata=SETTING)
    writing: WriteOptions = field(default=WriteOptions(), metadata=SETTING, repr=False)
    reading: ReadOptions = field(default=ReadOptions(), metadata=SETTING, repr=False)
    prefixes: tuple[str, str] = field(default=("", ""), metadata=SETTING, repr=False)
    expiry_seconds: float = field(default=DEFAULT_EXPIRY_SECONDS, metadata=SETTING, repr=False)
    # False while the recipe is being written, when its functions may be unfinished.
    is_fresh: bool = field(default=False, metadata=SETTING, repr=False)
    # Set by the planner where later stages need to know the chunks.
    source: Stored | None = field(default=None, metadata=SETTING, repr=False)
    # Set by the planner for a run that began under release 0.3.0, if a stage above has changed.
    is_unrevised: bool = field(default=False, metadata=SETTING, repr=False)

    def describe(self) -> Facts:
        # Whatever lies above a snapshot runs as the first pass.
        return self.upstream.facts.inherited(
            varies_by_pass=False,
            filters_at_random=False,
            unseeded=self.upstream.facts.unseeded and self.mode == "passthrough",
            streams=False,
            stored=True,
            input_order="any",
            keys_in_order=self.source is not None,
        )

    @property
    def chunks(self) -> range | None:
        return None if self.source is None else self.source.chunks

    @property
    def length(self) -> int | None:
        if self.source is not None:
            return self.source.length
        if (length := self.upstream.length) is not None or self.mode == "passthrough":
            return length
        manifest = self._session.finished() if self.is_fresh else None
        return manifest.rows if manifest else None

    def parameters(self) -> dict[str, Any]:
        return {"name": self.snapshot_name, "stored": self.mode != "passthrough"}

    def refreshed(self) -> Snapshot:
        return replace(self, upstream=self.upstream.refreshed(), is_fresh=True)

    def unrevised(self) -> Stage:
        above = (stage for stage in self.upstream.lineage() if isinstance(stage, Revised))
        differs = any(stage.unrevised() is not stage for stage in above)
        return replace(self, is_unrevised=True) if differs else self

    def has_changed(self, evidence: Evidence) -> bool:
        return False  # The stages above it answer for themselves.

    def spec(self) -> dict[str, Spec]:
        # A function that remembers its rows would give others if it were run on them again.
        stores = self.is_fresh and self.mode != "passthrough"
        if stores and self._session.recipe.parts.code and (manifest := self._session.finished()):
            return Stored(self._session.store, manifest, self.reading).spec()
        return self.upstream.spec()

    def locate(self, key: np.ndarray) -> str:
        return place_in(self.path, self.facts.level, key)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_session", "facts")
        }

    # Finding the snapshot.

    def _checked(self, fingerprint: Fingerprint) -> Fingerprint:
        if fingerprint.opaque and not self.snapshot_name:
            raise ValueError(
                f"snapshot: cannot tell when {fingerprint.opaque[0]} changes. Pass snapshot_name="
                " to stand in for it, and change that name whenever it would change the data"
            )
        return fingerprint

    def check_functions(self) -> None:
        fingerprint = Fingerprint()
        for stage in self.upstream.lineage():
            for function in stage.functions():
                fingerprint.add(function, stage.name)
        self._checked(fingerprint)

    @cached_property
    def _session(self) -> Session:
        # The 1 is fixed, so that a new storage format does not orphan older snapshots.
        storage = (1, self.writing.compression, self.writing.shard_size_bytes)
        recipe = Recipe(self.upstream, self.snapshot_name, storage)
        self._checked(recipe.parts)

        def session(fingerprint: str) -> Session:
            store = Store(folder_at(self.path), fingerprint, *self.prefixes, self.expiry_seconds)
            inner = partial(_finished_among, recipe.parts.stages)
            if not (rewrite := self.mode == "write"):
                store = store_for(self.upstream, store, self.is_unrevised)
            return Session(recipe, store, self.writing, inner, rewrite, self.is_unrevised)

        earlier = None if self.mode == "write" else recipe.fingerprint_before_effects()
        if earlier and (found := session(earlier)).finished():
            return found
        return session(recipe.fingerprint)

    def _finished(self) -> Manifest | None:
        manifest = self._session.finished()
        if manifest is None and self.mode == "read":
            cause = f", because {cause}" if (cause := self._session.outdated_by) else ""
            raise FileNotFoundError(
                f"{self.path} holds no finished snapshot of this recipe and these files{cause};"
                ' write one with mode="auto"'
            )
        return manifest

    def built(
        self, workers: Workers, executor: Executor | None = None, show: bool = True
    ) -> Stored:
        session = self._session
        manifest = self._finished() or session.build(workers, executor, show)
        session.note_use()
        return Stored(session.store, manifest, self.reading)

    @property
    def stores(self) -> bool:
        return self.mode != "passthrough"

    @property
    def written_so_far(self) -> dict[int, str]:
        return self._session.streamed

    def reading_as_source(self, workers: Workers) -> Stage:
        return replace(self, source=self.built(workers))

    def as_source(self, workers: Workers | None) -> Stage | None:
        if self.source is not None:
            return self.source
        if not self.stores or (workers is None and not self._session.finished()):
            return None
        return self.built(workers or Workers(0))

    # Reading.

    def slice(self, start: int, stop: int) -> Table | None:
        if self.mode == "passthrough":
            return slice_of(self.upstream, start, stop)
        with Workers() as workers:
            return self.built(workers).rows_between(start, stop, as_source=False)

    def advanced(self, state: Any, rows: int) -> Place | None:
        return None if self.mode == "passthrough" else Place(*state or ()).after(rows)

    def steps(self, request: Request, state: Any) -> Steps:
        if self.mode == "passthrough":
            return self._pass_through(request, state)
        if self.source is not None:
            return self.source.steps(request, state)
        place = Place(*state or ())
        if place == Place() and request.shuffle_seed is None and not request.sharded:
            return self._read_or_write(request)
        return self._read(request, place)

    def _read(self, request: Request, place: Place) -> Steps:
        yield from self.built(request.workers).read_from(request, place, as_source=False)

    def _read_or_write(self, request: Request) -> Steps:
        place = Place()
        if self._finished():
            yield from self._read(request, place)
            return
        totals: Counts = {}
        with closing(self._session.stream(request.workers)) as stream:
            for table, counts in stream:
                table, totals = _numbered(table, place.row, request), add_counts(totals, counts)
                place = place.after(len(table))
                yield Step(table, place)
        # Counts wait for the end, the one place where every pass has a step. A later stage that
        # resumes by reading its window again then misses none, and sees none twice.
        yield Step(EMPTY, place._replace(ended=True), totals)

    def _pass_through(self, request: Request, state: Any) -> Steps:
        position, row = state or (START, 0)
        shuffled = request.shuffle_seed is not None
        above = request._replace(epoch=0, order_epoch=request.order_epoch if shuffled else 0)
        with closing(self.upstream.open(above, position)) as blocks:
            for block in blocks:
                table = _numbered(block.table.gather(), row, request)
                row += len(table)
                yield Step(table, (block.end, row), block.counts)


def _finished_among(stages: list[Stage]) -> Iterator[Manifest]:
    for stage in stages:
        if isinstance(stage, Snapshot) and stage.mode != "passthrough":
            # One that is not fresh belongs to a dataset which a function reads.
            fresh = stage if stage.is_fresh else stage.refreshed()
            yield from filter(None, [fresh._session.finished()])


def _numbered(table: Columns, first: int, request: Request) -> Columns:
    keys = make_keys(0, np.arange(first, first + len(table)))
    keys[:, SALT] = request.epoch
    return table.with_columns({}, keys)


def add_snapshot(
    upstream: Stage,
    path: PathLike,
    *,
    compression: str | None,
    shard_size_bytes: int | None,
    pending_snapshot_expiry_seconds: float | None,
    num_reader_threads: int | None,
    reader_buffer_size: int | None,
    num_writer_threads: int | None,
    writer_buffer_size: int | None,
    reader_path_prefix: PathLike,
    writer_path_prefix: PathLike,
    mode: str,
    snapshot_name: str,
) -> Snapshot:
    """Checks the arguments of `Dataset.snapshot`."""
    one_of("mode", mode, MODES)
    if not isinstance(snapshot_name, str):
        raise TypeError(f"snapshot_name must be a string, not {snapshot_name!r}")
    if upstream.facts.endless:
        cause = next(stage for stage in upstream.lineage() if stage.facts.endless)
        raise ValueError(
            f"snapshot: the dataset is endless, because of {cause.name}, so it could never be"
            " finished; call snapshot() before repeat(), or take() a number of outputs first"
        )
    stage = Snapshot(
        upstream,
        pinned(path),
        snapshot_name,
        mode,
        WriteOptions(
            compression_named(compression),
            setting("shard_size_bytes", shard_size_bytes) or DEFAULT_SHARD_BYTES,
            setting("num_writer_threads", num_writer_threads, 0),
            setting("writer_buffer_size", writer_buffer_size),
        ),
        read_options(num_reader_threads, reader_buffer_size),
        (pinned_prefix(reader_path_prefix), pinned_prefix(writer_path_prefix)),
        _expiry(pending_snapshot_expiry_seconds),
    )
    if mode != "passthrough":
        stage.check_functions()
    return stage


def _expiry(seconds: Any) -> float:
    if seconds is None or seconds == -1:
        return DEFAULT_EXPIRY_SECONDS
    if not isinstance(seconds, Real) or not float(seconds) >= 1:
        raise ValueError(f"pending_snapshot_expiry_seconds must be at least 1, not {seconds!r}")
    return float(seconds)


def build_snapshots(
    stage: Stage, workers: Workers, executor: Executor | None, progress: bool
) -> list[Stored]:
    """Writes what is missing of the snapshots that `stage` reads, and returns those."""
    if not (snapshots := _nearest_snapshots(stage)):
        raise ValueError("there is nothing to build: the dataset has no snapshot() that stores")
    for snapshot in snapshots:
        if _nearest_snapshots(snapshot.upstream) and not snapshot._finished():
            build_snapshots(snapshot.upstream, workers, executor, progress)
    return [snapshot.built(workers, executor, progress) for snapshot in snapshots]


def _nearest_snapshots(stage: Stage) -> list[Snapshot]:
    if isinstance(stage, Snapshot) and stage.mode != "passthrough":
        return [stage]
    return [snapshot for each in stage.inputs for snapshot in _nearest_snapshots(each)]
