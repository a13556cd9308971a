"""A large snapshot, whose index no reader loads whole. The limits are lowered to make one."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column, everything
from snapshot.looking import manifests, shards
from snapshot.plain_reader import read_rows

import pipeline
from pipeline import DataError
from pipeline.cli.main import main

ROWS = 1500


@pytest.fixture(autouse=True)
def low_limits(small_blocks, monkeypatch):
    monkeypatch.setattr("pipeline.snapshot.format.directory.MOST_SMALL_BLOCKS", 20)
    monkeypatch.setattr("pipeline.snapshot.format.pages.PAGE_BLOCKS", 4)
    monkeypatch.setattr("pipeline.snapshot.sections.SECTION_PAGES", 8)


def numbers(count=ROWS):
    return pipeline.from_arrays({"n": np.arange(count), "ids": [[n] * 3 for n in range(count)]})


@pytest.fixture
def stored(cache):
    numbers().snapshot(cache, shard_size_bytes=3000).build()
    return pipeline.read_snapshot(cache)


def test_it_reads_in_order_and_by_index(cache, stored):
    assert read_rows(cache) == [{"n": n, "ids": [n] * 3} for n in range(ROWS)]
    assert everything(pickle.loads(pickle.dumps(stored))) == everything(numbers())
    assert [stored[n]["ids"][0] for n in (0, 777, 3, -1)] == [0, 777, 3, ROWS - 1]
    assert stored.batch(400)[1]["n"].tolist() == list(range(400, 800))


def test_a_shuffle_gives_every_row_once_and_starts_all_over_the_snapshot(stored):
    order = column(stored.shuffle(buffer_size=20).repeat(2), "n")
    assert sorted(order[:ROWS]) == sorted(order[ROWS:]) == list(range(ROWS))
    assert order[:ROWS] != order[ROWS:]
    assert np.ptp(order[:100]) > ROWS / 2


def test_parts_of_it(stored):
    parts = [stored.shard(3, rank) for rank in range(3)]
    assert list(map(len, parts)) == [len(list(part)) for part in parts]
    assert sorted(n for part in parts for n in column(part.shuffle(), "n")) == list(range(ROWS))
    assert sorted(column(stored.skip(700).take(99).shuffle(), "n")) == list(range(700, 799))
    assert all(row["index"] == row["n"] for row in stored.enumerate().shuffle())


@pytest.mark.parametrize(
    "recipe",
    [lambda d: d, lambda d: d.shuffle(buffer_size=30), lambda d: d.shard(3, 1)],
    ids=["in order", "shuffled", "sharded"],
)
def test_resuming(stored, recipe):
    assert_resumes_everywhere(recipe(stored).batch(50), every=7)


@pytest.mark.parametrize("shuffled", [False, True])
def test_starting_and_resuming_read_no_more_of_a_larger_one(tmp_path, bytes_read, shuffled):
    def costs(count):
        numbers(count).snapshot(path := tmp_path / str(count)).build()

        def go_on(state):
            stored = pipeline.read_snapshot(path)
            dataset = (stored.shuffle(buffer_size=30) if shuffled else stored).prefetch(threads=0)
            iterator = iter(dataset)
            if state:
                iterator.load_state_dict(json.loads(json.dumps(state)))
            next(iterator)
            return iterator

        everything(iterator := go_on(None), count * 3 // 4)
        starts = [bytes_read(lambda s=s: go_on(s)) for s in (None, iterator.state_dict())]
        return np.array([*starts, manifests(path)[0].stat().st_size])

    small, large = costs(ROWS), costs(8 * ROWS)
    assert large[:2].max() < 2 * small[:2].max()
    assert large[2] < 1.1 * small[2]


def test_an_executor_builds_the_same_order(tmp_path, stored):
    with ThreadPoolExecutor(2) as executor:
        numbers().snapshot(tmp_path / "parts").build(executor)
    built = pipeline.read_snapshot(tmp_path / "parts")
    assert column(built.shuffle(buffer_size=9), "n") == column(stored.shuffle(buffer_size=9), "n")


def test_cleaning_keeps_it_and_verifying_finds_damage(cache, stored):
    assert main(["snapshot", "clean", str(cache)]) == main(["snapshot", "verify", str(cache)]) == 0
    directory = shards(cache)[-1]
    whole = directory.read_bytes()
    for at in (0, 300, len(whole) - 1):
        directory.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert main(["snapshot", "verify", str(cache)]) == 1
    directory.write_bytes(whole[128:256] + whole[:128] + whole[256:])
    with pytest.raises(DataError, match=directory.name):
        list(stored)
    numbers().snapshot(cache, shard_size_bytes=3000, mode="write").build()
    assert not directory.exists()
    assert column(stored, "n") == list(range(ROWS))
