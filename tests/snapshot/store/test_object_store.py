"""Inputs and snapshots on S3, as moto serves it on this machine."""

import os
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import column, everything

import pipeline
from pipeline import DataError
from pipeline.cli.main import main
from pipeline.snapshot.store.folders import RemoteFolder

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto.server")


@pytest.fixture(scope="module")
def store():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
        ) as server:
            try:
                while server.poll() is None and not is_listening(port):
                    time.sleep(0.05)
                s3fs.S3FileSystem.clear_instance_cache()
                yield s3fs.S3FileSystem(use_listings_cache=False)
            finally:
                server.kill()
                s3fs.S3FileSystem.clear_instance_cache()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def bucket(store):
    store.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


def kinds_of_file(store, path):
    return sorted({name.rpartition("/")[2].rpartition(".")[2] for name in store.find(path)})


def test_inputs_and_snapshots(store, bucket):
    for text in ("one", "two"):  # Of one size, and perhaps of one second.
        store.pipe_file(f"{bucket}/text.txt", f"{text}\nend\n".encode())
        dataset = pipeline.read_text(f"{bucket}/*.txt").snapshot(f"{bucket}/cache")
        assert column(dataset, "text") == column(dataset, "text") == [text, "end"]
        assert pipeline.read_snapshot(f"{bucket}/cache")[0] == {"text": text}
    assert len(store.glob(f"{bucket}/cache/*/*.shard")) == 2
    assert kinds_of_file(store, f"{bucket}/cache") == ["latest", "manifest", "shard"]


def test_an_executor_and_the_commands(store, bucket, tmp_path, ids):
    with ThreadPoolExecutor(2) as executor:
        dataset = ids.snapshot(bucket).build(executor)
    assert everything(dataset.shuffle()) == everything(ids.snapshot(tmp_path).shuffle())
    assert main(["snapshot", "verify", bucket]) == 0
    shard = store.glob(f"{bucket}/*/*.shard")[3]
    for damage in (lambda: store.pipe_file(shard, b"cut"), lambda: store.rm_file(shard)):
        damage()
        with pytest.raises(DataError, match=shard):
            list(dataset)
    assert main(["snapshot", "clean", "--all", bucket]) == 0
    assert store.find(bucket) == []


def test_a_rank_fetches_only_its_own_values(store, bucket, tmp_path, monkeypatch):
    ids = np.random.default_rng(0).integers(30_000, size=(300, 2000))
    documents = pipeline.from_arrays({"ids": list(ids)})
    remote, local = (documents.snapshot(path).build() for path in (bucket, tmp_path))
    sizes, read_ranges = [], RemoteFolder.read_ranges

    def counted(*arguments):
        parts = read_ranges(*arguments)
        sizes.extend(map(len, parts))
        return parts

    def rank_of(dataset):
        mixture = pipeline.mix([dataset.shuffle(seed=seed) for seed in (1, 2)])
        return everything(mixture.pack({"ids": 2048}).batch(2).shard(60, 7))

    monkeypatch.setattr(RemoteFolder, "read_ranges", counted)
    assert rank_of(remote) == rank_of(local)
    assert 0 < sum(sizes) < store.du(bucket) / 10


def noise():
    return pipeline.from_arrays({"x": np.random.default_rng(0).random((2000, 1000))})


def test_an_abandoned_write_leaves_nothing(store, bucket):
    for _ in noise().snapshot(bucket, shard_size_bytes=5 << 20).prefetch(threads=0):
        assert "stream" in kinds_of_file(store, bucket)
        break
    assert store.find(bucket) == []


def test_a_killed_writer_is_replaced_at_once(store, bucket):
    script = (
        "import os, sys; from snapshot.store.test_object_store import noise\n"
        "for _ in noise().snapshot(sys.argv[1], shard_size_bytes=1 << 20).prefetch(threads=0):"
        " os.kill(os.getpid(), 9)"
    )
    tests = Path(__file__).parents[2]
    variables = os.environ | {"PYTHONPATH": f"{tests}:{tests.parent}"}
    assert subprocess.run([sys.executable, "-c", script, bucket], env=variables).returncode == -9
    assert kinds_of_file(store, bucket) == ["shard", "stream"]
    left = set(store.find(bucket))
    assert len(list(noise().snapshot(bucket, shard_size_bytes=1 << 20))) == 2000
    assert len(pipeline.read_snapshot(bucket)) == 2000
    assert left.isdisjoint(store.find(bucket))
