"""Keeps apart the snapshots that one recipe gives now and gave in release 0.3.0.

A few stages treat rare data in another way than 0.3.0 did; see `Revised`. Their fingerprints have
stayed the same, so that most of 0.3.0's snapshots are still found. Each of those is checked once.
One that fails stays where it is, because a run that began under 0.3.0 still needs it.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from xxhash import xxh3_128_hexdigest

from pipeline.engine.stage import Evidence, Revised, Stage, tables_from
from pipeline.errors import DataError
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.options import ReadOptions
from pipeline.snapshot.source import Stored
from pipeline.snapshot.store.claims import new_id
from pipeline.snapshot.store.store import Store

_SAME, _OTHER = b"same", b"other"


def store_for(recipe: Stage, store: Store, is_unrevised: bool) -> Store:
    """`store`, or a sibling if that holds rows which the recipe gives only in the other release."""
    try:
        manifest = store.load()
    except DataError:  # The session reports a damaged manifest.
        return store
    if manifest is None or _is_unrevised(manifest) == is_unrevised:
        return store
    if not is_unrevised and _still_holds(recipe, store, manifest):
        return store
    return replace(
        store, fingerprint=xxh3_128_hexdigest(f"{store.fingerprint} {is_unrevised}".encode())
    )


def _is_unrevised(manifest: Manifest) -> bool:
    return manifest.about.get("unrevised", "used" not in manifest.about)


def _still_holds(recipe: Stage, store: Store, manifest: Manifest) -> bool:
    """The check may read the whole snapshot, so its verdict is kept beside the manifest."""
    if not (revised := list(_revised(recipe))):
        return True
    name = f"{manifest.about['run']}.checked"
    with suppress(FileNotFoundError):
        return store.folder.read(name) == _SAME
    stored = partial(tables_from, Stored(store, manifest, ReadOptions()))
    holds = not any(
        stage.has_changed(Evidence(manifest.counts, stored, later)) for stage, later in revised
    )
    with suppress(OSError):  # A reader may have no right to write.
        store.folder.put(name, _SAME if holds else _OTHER, f"{new_id()}.tmp", durable=False)
    return holds


def _revised(
    stage: Stage, later: tuple[Stage, ...] = ()
) -> Iterator[tuple[Revised, tuple[Stage, ...]]]:
    """Each stage that 0.3.0 ran in another way, with the stages between it and the snapshot."""
    for each in stage.inputs:
        yield from _revised(each, (stage, *later))
    if isinstance(stage, Revised) and stage.unrevised() is not stage:
        yield stage, later
