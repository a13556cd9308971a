import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from helpers import counts_of, everything
from snapshot.looking import leftovers, manifests, shards

import pipeline


def pool():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


def dies_once(row):
    """Kills its worker midway, if the marker file is still there."""
    if row["text"].startswith("line 200 ") and os.path.exists(marker := os.environ["MARKER"]):
        os.remove(marker)
        os.kill(os.getpid(), signal.SIGKILL)
    return row


@pytest.fixture
def fatal(tmp_path, corpus, monkeypatch):
    monkeypatch.setenv("MARKER", str(marker := tmp_path / "marker"))
    marker.touch()
    return pipeline.read_text(corpus).map(dies_once).tokenize(pipeline.ByteTokenizer())


def assert_as_local(recipe, built, local):
    for after in (lambda stored: stored, lambda stored: stored.shuffle(buffer_size=30)):
        ours, theirs = (
            iter(after(recipe.snapshot(path, mode=mode)))
            for path, mode in ((built, "read"), (local, "auto"))
        )
        assert everything(ours) == everything(theirs)
        assert counts_of(ours) == counts_of(theirs)
    assert not leftovers(built)


def doubled(block):
    return {"text": block["text"][np.repeat(np.arange(len(block["text"])), 2)]}


@pytest.mark.parametrize(
    "recipe",
    [
        lambda ids: ids.filter(lambda row, rng: rng.random() < 0.5, seed=0).enumerate(),
        lambda ids: ids.map_blocks(doubled),
        lambda ids: ids.shard(num_shards=2, index=1),
        lambda ids: ids.filter(lambda row: False),
    ],
)
def test_same_as_a_local_build(tmp_path, cache, ids, recipe, small_blocks):
    with ThreadPoolExecutor(3) as executor:
        recipe(ids).snapshot(cache).build(executor)
    assert_as_local(recipe(ids), cache, tmp_path / "local")


def test_what_cannot_be_divided_is_one_task(tmp_path, cache, ids):
    with ThreadPoolExecutor(2) as executor, pytest.warns(UserWarning, match="one task"):
        ids.pack({"text": 64}).snapshot(cache).build(executor)
    assert_as_local(ids.pack({"text": 64}), cache, tmp_path / "local")


def test_a_rerun_keeps_the_finished_shards(tmp_path, cache, fatal):
    with pool() as executor, pytest.raises(BrokenProcessPool):
        fatal.snapshot(cache).build(executor)
    damaged, *kept = shards(cache)
    assert (len(kept) > 10, manifests(cache)) == (True, [])
    damaged.write_bytes(b"")
    with pool() as executor:
        fatal.snapshot(cache).build(executor)
    assert set(kept) < set(shards(cache))
    assert_as_local(fatal, cache, tmp_path / "local")


def test_a_dask_worker_is_killed_midway(tmp_path, cache, fatal):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            host="127.0.0.1", dashboard_address=None, n_workers=2, threads_per_worker=1
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        fatal.snapshot(cache).build(client)
    assert not (tmp_path / "marker").exists()
    assert_as_local(fatal, cache, tmp_path / "local")


def test_there_must_be_something_to_build(ids):
    with pytest.raises(ValueError, match="no snapshot"):
        ids.build()
