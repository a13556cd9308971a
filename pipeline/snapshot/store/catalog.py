"""The snapshots under a path, and which of them the path stands for."""

import posixpath

from pipeline.errors import DataError
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.options import pinned
from pipeline.snapshot.store.folders import folder_at
from pipeline.snapshot.store.store import FINGERPRINT, Store, latest_in
from pipeline.sources.files.finding import PathLike


def stores_at(path: PathLike, reader_prefix: str = "", writer_prefix: str = "") -> list[Store]:
    """Every snapshot under `path`, finished or not; or the one whose own folder it is."""
    parent, name = posixpath.split(pinned(path))
    found = Store(folder_at(path), "", reader_prefix, writer_prefix).siblings()
    if not found and FINGERPRINT.fullmatch(name):
        return [Store(folder_at(parent), name, reader_prefix, writer_prefix)]
    return found


def current(
    path: PathLike, snapshot_name: str | None = None, reader_prefix: str = ""
) -> tuple[Store, Manifest]:
    """The snapshot that a dataset last wrote or read under `path`."""
    stores = stores_at(path, reader_prefix)
    latest = latest_in(stores[0].root) if stores else None
    finished = {}
    for store in stores:
        try:
            manifest = store.load()
        except DataError:
            if store.fingerprint == latest or all(s.fingerprint != latest for s in stores):
                raise
            continue
        if manifest and snapshot_name in (None, manifest.about["name"]):
            finished[store] = manifest
    if not finished:
        named = "" if snapshot_name is None else f" named {snapshot_name!r}"
        cause = ", only one that was never finished" if stores and not named else ""
        raise FileNotFoundError(f"{pinned(path)} holds no finished snapshot{named}{cause}")
    chosen = max(finished, key=lambda s: (s.fingerprint == latest, finished[s].about["created"]))
    inputs = finished[chosen].about["inputs"]
    for store, manifest in finished.items():
        if inputs and (others := manifest.about["inputs"]) and set(inputs).isdisjoint(others):
            raise ValueError(
                f"{pinned(path)} holds snapshots of different datasets; open {chosen.folder.path}"
                f" for that of {inputs[0]}, or {store.folder.path} for that of {others[0]}"
            )
    return chosen, finished[chosen]
