"""A rank of a sharded job plans with every example, and decodes only its own."""

import numpy as np
import pytest
from helpers import everything

import pipeline
from pipeline.snapshot.format import arrays

SHAPES = {
    "dense": lambda d: d.pack({"ids": 512}, overlong="split").batch(2),
    "concat": lambda d: d.pack({"ids": 512}, strategy="concat").batch(2),
    "bucket": lambda d: d.bucket([200, 500], 2, overlong="truncate"),
    "mix": lambda d: pipeline.mix([d, d], source_column="source").batch(2),
}


@pytest.fixture
def stored(cache, monkeypatch):
    """Blocks that differ in their number of planes and in their base."""
    monkeypatch.setattr("pipeline.snapshot.format.cutting.STORED_BLOCK_BYTES", 8000)
    monkeypatch.setattr("pipeline.snapshot.format.cutting._JOB_BYTES", 10_000)
    rng = np.random.default_rng(0)
    ranges = [(0, 200), (-100, 30_000), (0, 2**20), (-(2**31), 2**31)]
    rows = [rng.integers(*ranges[i // 100], rng.integers(900), np.int32) for i in range(400)]
    pipeline.from_arrays({"ids": rows}).snapshot(cache).build()
    return pipeline.read_snapshot(cache)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_rank_decodes_little_more_than_its_own_batches(stored, shape, shuffled, monkeypatch):
    decoded, real = [], arrays._whole_numbers

    def counting(planes):
        decoded.append(planes.shape[1])
        return real(planes)

    examples = stored.shuffle() if shuffled else stored
    # A function between the two sees every value, so this one decodes them all.
    expected = everything(shape(examples.map_blocks(dict)).shard(8, 3))
    monkeypatch.setattr(arrays, "_whole_numbers", counting)
    assert everything(shape(examples).shard(8, 3)) == expected
    own = sum(decoded)
    decoded.clear()
    everything(shape(examples))
    assert 0 < own < sum(decoded) / 5
