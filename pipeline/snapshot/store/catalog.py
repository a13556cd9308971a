"""The snapshots under a path, and which of them the path stands for."""

import os
import posixpath
from typing import Any

from pipeline.errors import DataError
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.options import pinned
from pipeline.snapshot.store.folders import folder_at
from pipeline.snapshot.store.store import FINGERPRINT, Store, latest_in
from pipeline.sources.files.finding import PathLike, is_url

MOST_LISTED_INPUTS = 100

About = dict[str, Any]


def stores_at(path: PathLike, reader_prefix: str = "", writer_prefix: str = "") -> list[Store]:
    """Every snapshot under `path`, finished or not; or the one whose own folder it is."""
    parent, name = posixpath.split(pinned(path))
    found = Store(folder_at(path), "", reader_prefix, writer_prefix).siblings()
    if not found and FINGERPRINT.fullmatch(name):
        return [Store(folder_at(parent), name, reader_prefix, writer_prefix)]
    return found


def current(
    path: PathLike,
    snapshot_name: str | None = None,
    reader_prefix: str = "",
    *,
    any_recipe: bool = False,
) -> tuple[Store, Manifest]:
    """The snapshot that a dataset last wrote or read under `path`.

    Raises if the path also holds another dataset. With `any_recipe`, only other files make it one.
    """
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
    for store, manifest in finished.items():
        older, newer = manifest.about, finished[chosen].about
        if store == chosen or (any_recipe and _share_inputs(older, newer)):
            continue
        if any_recipe or not _is_successor(older, newer):
            listed = "".join(f"\n  {s.folder.path}: {_summary(m)}" for s, m in finished.items())
            raise ValueError(
                f"{pinned(path)} holds snapshots of different datasets or recipes. Open one by its"
                " own folder or its snapshot_name, or keep only the last used with `pipeline"
                f" snapshot clean --old`:{listed}"
            )
    return chosen, finished[chosen]


def _summary(manifest: Manifest) -> str:
    about = manifest.about
    named = f", named {about['name']!r}" if about["name"] else ""
    source = f" of {about['inputs'][0]!r}" if about["inputs"] else ""
    return f"{manifest.rows:,} {manifest.level} from {', '.join(about['stages'])}{source}{named}"


def _share_inputs(older: About, newer: About) -> bool:
    first, second = older["inputs"], newer["inputs"]
    return not (first and second and set(first).isdisjoint(second))


def _is_successor(older: About, newer: About) -> bool:
    """Whether the snapshot used later is of the same recipe, on files that had changed."""
    first, second = set(older["inputs"]), set(newer["inputs"])

    def is_newer(path: str) -> bool:
        return os.path.exists(path) and os.stat(path).st_ctime > older["created"]

    if "recipe" in older and "recipe" in newer:
        if older["recipe"] != newer["recipe"]:
            return False
    # Release 0.3.0 recorded only the names of the stages, so the files must show the reason.
    elif (older["name"], older["stages"]) != (newer["name"], newer["stages"]) or not (
        first != second or any(map(is_newer, first))
    ):
        return False
    if not _share_inputs(older, newer):
        return False
    if max(len(first), len(second)) == MOST_LISTED_INPUTS or any(map(is_url, first)):
        return True
    # A pattern may match more files or fewer by now. Any other difference is the user's choice.
    return all(map(is_newer, second - first)) and not any(map(os.path.exists, first - second))
