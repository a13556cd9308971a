"""Removes what writers have left behind, and never a shard that a manifest lists.

A host of a network file system may go on for a minute believing that a new manifest is missing, or
seeing the old one. So a shard does not go just because no manifest in sight lists it. It goes when
something that could be read shows that its writer will never publish it, or that it was replaced.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from pipeline.errors import DataError
from pipeline.snapshot.format.directory import shard_sizes
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.store.claims import (
    CACHE_SECONDS,
    Claim,
    Role,
    dead_runs,
    forget_lock,
    is_claim,
    is_locked,
    new_id,
)
from pipeline.snapshot.store.folders import Folder
from pipeline.snapshot.store.store import MANIFEST, Store, run_of

_MOST_LISTED_SHARDS = 1000

Files = list[tuple[Folder, str]]


def leftovers(
    store: Store,
    *,
    ended: Collection[str] = (),
    thorough: bool = False,
    keep_finished: bool = True,
) -> Files:
    """The files that no live writer owns and no manifest needs.

    `ended` are runs of this process, whose manifest it would see if they had written one.
    `thorough` adds the finished parts of failed builds, and shards of which nothing is known.
    """
    if thorough:
        _look_afresh(store.folder)
    # In this order, a writer that finishes meanwhile is seen as alive or as published.
    listed = {folder: folder.names() for folder in (store.shards_written, store.folder)}
    files = [(f, name, run) for f in listed for name in listed[f] if (run := run_of(name))]
    runs = {run for _, _, run in files}
    alive = {*store.writers(), *(run for run in runs if is_locked(store.folder, run))} - {*ended}
    dead = {*ended, *dead_runs(store.folder, max(store.expiry_seconds, CACHE_SECONDS))}
    receipts = store.receipts()
    published: set[str] = set()
    if manifest := store.load() if keep_finished else None:
        published.update(shard_sizes(store.shards_written, manifest))
        dead.update(manifest.about.get("replaces", ()))
    elif keep_finished and MANIFEST in listed[store.folder]:
        return []
    needed = set(published)
    if alive or not (thorough or manifest):
        needed.update(receipts, *(dict(part.shards) for part in receipts.values()))
    # A manifest whose shards have gone has probably been replaced, out of this host's sight.
    is_current = manifest and published <= set(listed[store.shards_written])

    def is_garbage(folder: Folder, name: str, run: str) -> bool:
        if run in alive or name in needed:
            return False
        is_lasting = name.endswith((".shard", ".checked")) or is_claim(name)
        if run in dead or not keep_finished or not is_lasting:
            return True
        return thorough and (bool(is_current) or _is_old(folder, name))

    return [(folder, name) for folder, name, run in files if is_garbage(folder, name, run)]


def _look_afresh(folder: Folder) -> None:
    """Changing a folder makes an NFS client forget what it has cached about it."""
    if folder.names():
        with suppress(OSError):
            name = f"{new_id()}.tmp"
            folder.create(name).discard()


def _is_old(folder: Folder, name: str) -> bool:
    try:
        return time.time() - folder.modified(name) > CACHE_SECONDS
    except FileNotFoundError:
        return False


def remove(store: Store, files: Files) -> None:
    # A claim goes last, since it is the evidence that its run's other files may go.
    for folder, name in sorted(files, key=lambda file: is_claim(file[1])):
        folder.remove(name)
        if is_claim(name):
            forget_lock(store.folder, name.partition(".")[0])
    _remove_if_empty(store)


def _remove_if_empty(store: Store) -> None:
    store.shards_written.remove_if_empty()
    store.folder.remove_if_empty()


def sweep(store: Store, own: Claim | None = None) -> None:
    """Leftovers harm nobody, so failing to remove them stops nothing."""
    with suppress(OSError, DataError):
        files = leftovers(store, ended=[own.run] if own else [])
        remove(store, [file for file in files if not (own and file[1] in own.files)])


def sweep_after_losers(store: Store, manifest: Manifest) -> None:
    """For a reader. Thousands may open one snapshot, so none lists a large folder."""
    if manifest.num_shards <= _MOST_LISTED_SHARDS and any(map(is_claim, store.folder.names())):
        sweep(store)


@contextmanager
def claimed(store: Store, role: Role) -> Iterator[Claim | None]:
    """As `Store.claim`, with a sweep before the work and after it."""
    if (claim := store.claim(role)) is None:
        yield None
        return
    try:
        for each in store.siblings():
            sweep(each)
        yield claim
    finally:
        if claim.is_ours:
            try:
                sweep(store, claim)
            finally:
                claim.release()
                _remove_if_empty(store)
