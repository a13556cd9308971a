"""A few rows of many, once chosen, do not keep the others in memory."""

import tracemalloc

import numpy as np
import pytest

import pipeline

ROWS, LENGTH = 4000, 2000  # 32 MB of ids.
FEW = {
    "filter": lambda ids: ids.filter(lambda example: example["i"] % 50 == 0),
    "dealt examples": lambda ids: ids.shard(50, 0),
    "dealt batches": lambda ids: ids.batch(2).shard(50, 0),
}


def with_ids(columns):
    rows = len(columns["i"])
    ids = pipeline.Ragged(np.ones(rows * LENGTH, np.int32), np.arange(rows + 1) * LENGTH)
    return {"i": columns["i"], "ids": ids}


def peak_of(dataset):
    tracemalloc.start()
    try:
        assert sum(1 for _ in dataset.shuffle().prefetch(threads=0)) > 0
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, unprimed_heap):
    monkeypatch.setattr("pipeline.stages.rowwise.map_blocks._MAP_BLOCK_ROWS", 100)
    monkeypatch.setattr("pipeline.snapshot.source._GROUP_BYTES", 1 << 20)


@pytest.fixture
def ids():
    return pipeline.from_arrays({"i": np.arange(ROWS)}).map_blocks(with_ids)


@pytest.mark.parametrize("few", FEW.values(), ids=FEW)
def test_a_window_holds_only_the_rows_that_were_kept(ids, few):
    assert peak_of(few(ids.repeat(1).enumerate("n"))) < 10e6


def test_a_shard_of_a_snapshot_holds_only_its_own(ids, tmp_path):
    ids.snapshot(tmp_path).build()
    assert peak_of(pipeline.read_snapshot(tmp_path).shard(50, 0)) < 3e6


def test_a_short_column_does_not_hold_the_long_lines_that_it_came_from(tmp_path):
    path = tmp_path / "titles.tsv"
    path.write_text(f"title\t{'x' * 8000}\n" * ROWS)
    assert peak_of(pipeline.read_tsv(path, ["title"], header=False, extra_fields=True)) < 10e6
    assert peak_of(pipeline.read_tsv(path, ["a", "b"]).select("a")) < 10e6


def test_a_short_feature_does_not_hold_the_long_records_that_it_came_from(tmp_path):
    pipeline.write_tfrecord([{"title": b"title", "body": b"x" * 8000}] * ROWS, tmp_path / "a")
    titles = {"title": pipeline.FixedLenFeature((), "bytes")}
    assert peak_of(pipeline.read_tfrecord(tmp_path / "a", titles)) < 20e6
