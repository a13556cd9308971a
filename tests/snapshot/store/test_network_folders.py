"""A host that sees the folder as NFS may show it: late, or with stale handles."""

import builtins
import errno
import json
import os
import threading
import time

import pytest
from helpers import everything
from snapshot.looking import leftovers, manifests, shards

import pipeline
from pipeline.cli.main import main


class Mount:
    """Answers from a cache that nothing refreshes, which is worse than any real client."""

    def __init__(self, monkeypatch):
        self.missing, self.listings, self.redirected, self.stale = set(), {}, {}, {}
        listdir = os.listdir
        monkeypatch.setattr(os, "listdir", lambda p: self.listings.get(str(p)) or listdir(p))
        for module, name in ((builtins, "open"), (os, "open"), (os, "stat")):
            monkeypatch.setattr(module, name, self._cached(getattr(module, name)))

    def _cached(self, real):
        def call(path, *arguments, **options):
            if self.stale.get(str(path)):
                self.stale[str(path)] -= 1
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)
            if str(path) in self.missing:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            return real(self.redirected.get(str(path), path), *arguments, **options)

        return call

    def hide(self, path, *more_names):
        self.missing.add(str(path))
        names = [name for name in os.listdir(path.parent) if name != path.name]
        self.listings[str(path.parent)] = [*names, *more_names]

    def catch_up(self):
        for cache in vars(self).values():
            cache.clear()


@pytest.fixture
def mount(monkeypatch):
    return Mount(monkeypatch)


@pytest.fixture
def published(cache, ids):
    ids.snapshot(cache, shard_size_bytes=2000).build()
    return manifests(cache)[0], shards(cache)


SWEEPERS = {
    "another recipe": lambda ids, cache: ids.take(3).snapshot(cache).build(),
    "the same recipe": lambda ids, cache: list(ids.snapshot(cache, shard_size_bytes=2000)),
    "clean": lambda ids, cache: main(["snapshot", "clean", str(cache)]),
}


@pytest.mark.parametrize("sweeper", SWEEPERS)
@pytest.mark.parametrize("view", ["unlisted", "listed", "claim listed", "claim dead", "stale"])
def test_a_manifest_out_of_sight_keeps_its_shards(cache, ids, published, mount, sweeper, view):
    manifest, files = published
    claim, content = manifest.with_name(f"{files[0].name[:16]}.build"), manifest.read_bytes()
    if view == "claim dead":  # Its writer was killed a moment after it published.
        claim.write_text(json.dumps({"host": "other", "locked": True, "beat_seconds": 0.1}))
        os.utime(claim, (time.time() - 30,) * 2)
    if view == "listed":
        mount.missing.add(str(manifest))
    elif view == "stale":
        mount.stale[str(manifest)] = 3
    else:
        mount.hide(manifest, *[claim.name] * (view == "claim listed"))
    SWEEPERS[sweeper](ids, cache)
    mount.catch_up()
    assert manifest.read_bytes() == content
    assert everything(pipeline.read_snapshot(manifest.parent)) == everything(ids)


@pytest.mark.parametrize("sweeper", ["another recipe", "clean"])
def test_an_old_manifest_in_sight_keeps_the_new_shards(
    tmp_path, cache, ids, published, mount, sweeper
):
    manifest, _ = published
    (tmp_path / "old").write_bytes(manifest.read_bytes())
    ids.snapshot(cache, shard_size_bytes=2000, mode="write").build()
    mount.redirected[str(manifest)] = tmp_path / "old"
    SWEEPERS[sweeper](ids, cache)
    mount.catch_up()
    assert everything(pipeline.read_snapshot(manifest.parent)) == everything(ids)


def test_a_build_that_comes_second_waits_to_see_the_first(cache, ids, published, mount):
    manifest, files = published
    mount.missing.add(str(manifest))
    threading.Timer(0.3, mount.catch_up).start()
    assert len(ids.snapshot(cache, shard_size_bytes=2000).build(progress=False)) == 300
    assert set(files) <= set(shards(cache))
    main(["snapshot", "clean", str(cache)])
    assert (shards(cache), leftovers(cache)) == (files, [])


def test_a_claim_with_a_stale_handle_is_alive(cache, ids, published, mount):
    manifest, files = published
    manifest.unlink()
    claim = manifest.with_name(f"{files[0].name[:16]}.stream")
    claim.write_text("{}")
    mount.stale[str(claim)] = 1000
    assert everything(ids.snapshot(cache, shard_size_bytes=2000)) == everything(ids)
    assert (shards(cache), manifests(cache)) == (files, [])


def test_a_reader_retries_stale_handles(cache, ids, published, mount):
    mount.stale.update({str(path): 2 for path in (published[0], *published[1])})
    assert everything(pipeline.read_snapshot(cache)) == everything(ids)


def test_a_mount_without_links(cache, ids, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    assert (len(ids.snapshot(cache).build()), leftovers(cache)) == (300, [])
