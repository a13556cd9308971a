"""Stopped writers, rival writers, damaged files and full disks."""

import contextlib
import errno
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import column, everything
from snapshot.looking import leftovers, manifests, shards

import pipeline
from pipeline import DataError

ROOT = Path(__file__).parents[3]

WRITER = """
import os, resource, sys, time, numpy, pipeline
dataset = pipeline.from_arrays({"n": numpy.arange(1_000_000)}).snapshot(sys.argv[1])
"""


def big(cache, **options):
    return pipeline.from_arrays({"n": np.arange(1_000_000)}).snapshot(cache, **options)


def rows_in(dataset):
    return sum(len(block["n"]) for block in dataset.blocks())


@contextlib.contextmanager
def paused_writer(cache, extra=""):
    pause = f"it = iter(dataset.prefetch(1)); next(it); {extra}print(flush=True); input(); list(it)"
    # A process started in the background inherits a deaf ear to Ctrl-C.
    listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command, pipe = [sys.executable, "-c", listen + WRITER + pause, cache], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, cwd=ROOT) as process:
        try:
            assert process.stdout.readline() == b"\n"
            yield process
        finally:
            process.kill()


def test_random_kills_and_races():
    command = [sys.executable, Path(__file__).parents[1] / "crashes.py", "--kills=12", "--races=4"]
    report = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    assert sum(int(line.split()[0]) for line in report.splitlines()) == 16


@pytest.mark.parametrize("threads", [0, 2])
def test_a_write_that_is_left_cleans_up(cache, threads):
    before = threading.active_count()
    for _ in big(cache).prefetch(1, threads=threads):
        assert leftovers(cache)
        break
    assert (list(cache.iterdir()), threading.active_count()) == ([], before)


def test_an_interrupted_writer_cleans_up(cache):
    # Python misses a signal that comes just before it blocks, as in input(), until it wakes.
    naps = "print(flush=True); [time.sleep(0.01) for _ in range(6000)]; "
    with paused_writer(cache, naps) as writer:
        writer.send_signal(signal.SIGINT)
        writer.wait(10)
    assert (manifests(cache), leftovers(cache)) == ([], [])


def test_a_live_writer_is_never_displaced(cache):
    with paused_writer(cache) as writer:
        writer.send_signal(signal.SIGSTOP)
        own = leftovers(cache)
        for name in cache.glob("*/*"):
            os.utime(name, (0, 0))
        assert rows_in(big(cache, pending_snapshot_expiry_seconds=1)) == 1_000_000
        assert (manifests(cache), leftovers(cache)) == ([], own)


def test_a_dead_writer_is_replaced_at_once_though_its_child_lives(cache):
    # The child says when it is ready: until it has run, it still holds its copy of the lock.
    fork = "os.fork() and time.sleep(600); print(flush=True); os._exit(len(sys.stdin.read())); "
    with paused_writer(cache, fork) as writer:
        (cache / "notes.txt").write_text("mine")
        (next(filter(Path.is_dir, cache.iterdir())) / "copy.shard").write_text("mine too")
        writer.kill()
        writer.wait()
        assert rows_in(big(cache)) == len(pipeline.read_snapshot(cache))
    assert sorted(leftovers(cache)) == ["copy.shard", "notes.txt"]


def plant_claim(cache, ids, role):
    """Leaves what a writer on another host would have."""
    ids.snapshot(cache).build()
    (manifest,) = manifests(cache)
    manifest.unlink()
    claim = manifest.with_name(f"{shards(cache)[0].name[:16]}.{role}")
    claim.write_text(json.dumps({"host": "other", "pid": 1, "locked": True, "beat_seconds": 0.1}))
    return claim


def test_another_hosts_claim_holds_until_it_expires(cache, ids):
    claim = plant_claim(cache, ids, "stream")
    theirs, dataset = leftovers(cache), ids.snapshot(cache, pending_snapshot_expiry_seconds=60)
    assert everything(dataset) == everything(ids)
    assert (manifests(cache), leftovers(cache)) == ([], theirs)
    os.utime(claim, (time.time() - 61,) * 2)
    assert everything(dataset) == everything(ids)
    assert (len(manifests(cache)), leftovers(cache)) == (1, [])


def test_a_build_waits_for_another_and_can_be_closed_meanwhile(cache, ids):
    plant_claim(cache, ids, "build")
    waiting = iter(ids.snapshot(cache).shuffle())
    threading.Timer(0.1, waiting.close).start()
    assert list(waiting) == []
    assert not manifests(cache)
    assert len(ids.snapshot(cache, pending_snapshot_expiry_seconds=1).build(progress=False)) == 300


def test_a_slow_writer_keeps_its_claim_fresh(cache):
    with iter(big(cache, pending_snapshot_expiry_seconds=1).prefetch(1)) as iterator:
        next(iterator)
        (claim,) = cache.glob("*/*.stream")
        os.utime(claim, (0, 0))
        deadline = time.monotonic() + 10
        while claim.stat().st_mtime == 0 and time.monotonic() < deadline:
            time.sleep(0.02)
        assert claim.stat().st_mtime > 0


def test_a_writer_whose_files_were_removed_publishes_nothing(cache):
    blocks = big(cache).prefetch(threads=0).blocks()
    next(blocks)
    shards(cache)[0].unlink()
    with pytest.raises(DataError, match="is missing"):
        list(blocks)
    assert not manifests(cache)


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_every_cut_and_every_altered_byte(cache, compression):
    dataset = pipeline.from_arrays({"ids": [[1, 2, 300], [4]]}).prefetch(threads=0)
    dataset = dataset.snapshot(cache, compression=compression).build()
    for path in (*shards(cache), *manifests(cache)):
        whole = path.read_bytes()
        cuts = [whole[:size] for size in range(len(whole))]
        flips = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
        for damaged in (*cuts, *flips, whole + b"\0"):
            path.write_bytes(damaged)
            with pytest.raises(DataError, match=path.name):
                list(dataset)
        path.write_bytes(whole)
    assert column(dataset, "ids") == [[1, 2, 300], [4]]


@pytest.mark.parametrize("which", [0, -1])
def test_a_missing_shard(cache, ids, which):
    dataset = ids.snapshot(cache, shard_size_bytes=1000).build()
    missing = shards(cache)[which]
    missing.unlink()
    for each in (dataset, dataset.shuffle(), pipeline.read_snapshot(cache)):
        with pytest.raises(DataError, match=f"{missing.name}: this shard is missing"):
            list(each)


def test_a_rewrite_mends_a_damaged_manifest(cache, ids):
    ids.snapshot(cache).build()
    manifests(cache)[0].write_bytes(b"")
    list(ids.snapshot(cache, mode="write"))
    assert everything(pipeline.read_snapshot(cache)) == everything(ids)
    assert not leftovers(cache)


def test_a_full_disk(cache):
    big(cache).build()
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)); "
    script = WRITER.replace("[1])", "[1], mode='write')") + limit + "dataset.build()"
    result = subprocess.run(
        [sys.executable, "-B", "-c", script, cache], capture_output=True, text=True, cwd=ROOT
    )
    assert "no room to write the snapshot" in result.stderr.splitlines()[-1]
    assert (rows_in(pipeline.read_snapshot(cache)), leftovers(cache)) == (1_000_000, [])


def test_a_write_that_the_disk_loses_early_publishes_nothing(cache, monkeypatch):
    fsync, faults = os.fsync, [OSError(errno.EIO, "lost")]

    def synced(descriptor):
        if faults:  # Linux reports it once.
            raise faults.pop()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", synced)
    with pytest.raises(OSError, match="lost"):
        big(cache, compression="none").build()
    assert (manifests(cache), leftovers(cache)) == ([], [])


def test_shards_are_durable_before_the_manifest_appears(cache, ids, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace

    def synced(descriptor):
        events.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def replaced(source, target):
        events.append(os.path.basename(target))
        replace(source, target)

    monkeypatch.setattr(os, "fsync", synced)
    monkeypatch.setattr(os, "replace", replaced)
    ids.snapshot(cache, shard_size_bytes=2000).build()
    (manifest,), commit = manifests(cache), events.index("manifest")
    for path in (*shards(cache), manifest, manifest.parent):
        assert path.stat().st_ino in events[:commit]
    assert {manifest.parent.stat().st_ino, cache.stat().st_ino} <= set(events[commit:])
