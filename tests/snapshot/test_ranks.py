"""A rank of a sharded job plans with every example's lengths, and reads only its own values."""

import tracemalloc
import zlib
from contextlib import closing

import numpy as np
import pytest
from helpers import everything
from snapshot.looking import shards
from snapshot.plain_reader import read_rows

import pipeline
from pipeline.columns.values import object_column
from pipeline.engine.stage import Request
from pipeline.engine.threads import Workers

RANKS = 32
SHAPES = {
    "dense": lambda d: d.pack({"ids": 2048}, overlong="split").batch(2),
    "concat": lambda d: d.pack({"ids": 2048}, strategy="concat").shuffle().batch(2),
    "bucket": lambda d: d.bucket([1000, 4000], 2),
    "mix": lambda d: pipeline.mix([d, d], source_column="source").take(400).batch(2),
    "examples": lambda d: d,
}
SIDE_COLUMNS = {
    "text": lambda rng: rng.bytes(3000).hex(),
    "bytes": lambda rng: rng.bytes(6000),
    "object": lambda rng: {"page": rng.bytes(6000)},
}


def documents(count=400, **sides):
    """Their blocks differ in the number of bytes that an id needs, and in the least id."""
    rng = np.random.default_rng(0)
    ranges = [(0, 200), (-100, 30_000), (0, 2**20), (-(2**31), 2**31)]
    ids = [
        rng.integers(*ranges[i * 4 // count], rng.integers(4000), np.int32) for i in range(count)
    ]
    return pipeline.from_arrays({"ids": ids, **sides})


@pytest.fixture
def stored(cache, monkeypatch):
    monkeypatch.setattr("pipeline.snapshot.format.cutting._JOB_BYTES", 100_000)
    documents().snapshot(cache).build()
    return pipeline.read_snapshot(cache)


def size_of(path):
    return sum(shard.stat().st_size for shard in shards(path))


def test_units_are_as_specified(cache, stored):
    assert read_rows(cache) == [{"ids": row["ids"].tolist()} for row in documents()]


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_rank_reads_little_more_than_its_share(cache, stored, bytes_read, shape, shuffled):
    examples = stored.shuffle() if shuffled else stored
    own = shape(examples).shard(RANKS, 3)
    # A function between the two sees every value, so this one reads them all.
    assert everything(own) == everything(shape(examples.map_blocks(dict)).shard(RANKS, 3))
    assert 0 < bytes_read(lambda: list(own)) < 4 * size_of(cache) / RANKS


@pytest.mark.parametrize("kind", [*SIDE_COLUMNS, "fixed"])
def test_a_heavy_side_column_is_not_read_whole(cache, bytes_read, kind):
    rng = np.random.default_rng(1)
    if kind == "fixed":
        side = rng.random((400, 30, 25))
    else:
        side = [SIDE_COLUMNS[kind](rng) for _ in range(400)]
    plain = documents(side=object_column(side) if kind == "object" else side)
    plain.snapshot(cache).build()
    stored = pipeline.read_snapshot(cache)
    assert everything(stored.batch(2).shard(RANKS, 3)) == everything(plain.batch(2).shard(RANKS, 3))
    own = SHAPES["dense"](stored.shuffle()).shard(RANKS, 3)
    assert bytes_read(lambda: list(own)) < 4 * size_of(cache) / RANKS
    assert bytes_read(lambda: list(stored.select("ids"))) < size_of(cache) / 1.5


@pytest.mark.parametrize("batched", [False, True])
def test_stored_rows_and_batches_are_read_by_share_too(cache, bytes_read, batched):
    rows = documents().pack({"ids": 2048}, overlong="split")
    plain = rows.batch(2) if batched else rows
    own = plain.snapshot(cache).build().shard(RANKS, 3, drop_remainder=True)
    expected = plain.shard(RANKS, 3, drop_remainder=True)
    assert [row["ids"].tolist() for row in own] == [row["ids"].tolist() for row in expected]
    assert bytes_read(lambda: list(own)) < 4 * size_of(cache) / RANKS


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_plan_reads_only_the_index(cache, stored, bytes_read, shape):
    def plan():
        with Workers() as workers:
            stage = shape(stored.shuffle())._planned(workers)
            with closing(stage.open(Request(workers))) as blocks:
                assert sum(len(block.table.settled().compacted()) for block in blocks) > 100

    assert bytes_read(plan) < size_of(cache) / 100


@pytest.mark.parametrize("length", [20, 300])
def test_a_whole_pass_reads_everything_once(cache, bytes_read, monkeypatch, length):
    monkeypatch.setattr("pipeline.iteration.outputs._GATHER_BYTES", 100_000)
    ids = np.random.default_rng(0).integers(30_000, size=600_000)
    rows = pipeline.Ragged(ids, np.arange(0, len(ids) + 1, length))
    stored = pipeline.from_arrays({"ids": rows}).snapshot(cache).build()
    batches = stored.shuffle().pack({"ids": 128}, overlong="split").batch(8)
    assert bytes_read(lambda: list(batches)) < 1.2 * size_of(cache)


def test_a_shuffles_copy_on_disk_has_only_addresses(cache, stored, bytes_read, monkeypatch):
    monkeypatch.setattr("pipeline.stages.order.copy._HELD_BYTES", 1 << 20)
    own = SHAPES["concat"](stored).shard(RANKS, 3)
    assert everything(own) == everything(SHAPES["concat"](documents()).shard(RANKS, 3))
    assert bytes_read(lambda: list(own)) < 4 * size_of(cache) / RANKS


def peak_bytes(dataset):
    tracemalloc.start()
    try:
        next(iter(dataset.prefetch(threads=0)))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_mixture_holds_no_window_of_values(cache, stored):
    mixture = pipeline.mix([stored.shuffle(seed=seed) for seed in range(60)])
    own = mixture.pack({"ids": 2048}, strategy="concat").batch(2).shard(RANKS, 0)
    assert peak_bytes(own) < 40e6  # The 60 windows have 190 MB of values.


def test_a_window_of_one_ranks_sentences_holds_no_others(cache):
    rows = pipeline.Ragged(np.arange(8_000_000, dtype=np.int32), np.arange(0, 8_000_001, 40))
    pipeline.from_arrays({"ids": rows}).snapshot(cache).build()
    own = pipeline.read_snapshot(cache).shard(RANKS, 0).shuffle().batch(8)
    assert peak_bytes(own) < 20e6  # The snapshot has 32 MB of values.


def test_a_shuffle_has_the_order_that_it_has_in_format_1(cache):
    rows = pipeline.Ragged(np.arange(3_000_000), np.arange(0, 3_000_001, 100))
    pipeline.from_arrays({"ids": rows}).snapshot(cache).build()
    stored = pipeline.read_snapshot(cache)
    orders = [stored.shuffle(seed=3, buffer_size=500), stored.shard(4, 1).shuffle().repeat(2)]
    firsts = [np.concatenate([block["ids"].values[::100] for block in d.blocks()]) for d in orders]
    assert [zlib.crc32(each.astype("<i8").tobytes()) for each in firsts] == [3552879282, 2266487708]
