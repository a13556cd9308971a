from itertools import islice

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column, everything, write_lines

from pipeline import DataError, from_arrays, mix, read_snapshot, read_text

NUMBERS = from_arrays({"x": range(100)})


@pytest.fixture
def sorted_lines(tmp_path):
    return read_text(write_lines(tmp_path / "sorted.txt", range(10_000)))


def assert_well_mixed(numbers):
    for part in (numbers[:1000], numbers[-1000:]):
        assert np.histogram(part, 5, (min(numbers), max(numbers)))[0].min() > 50


@pytest.mark.parametrize("files", [1, 100])
def test_a_sorted_source_far_larger_than_the_buffer_mixes_well(tmp_path, files):
    for i, part in enumerate(np.split(np.arange(10_000), files)):
        write_lines(tmp_path / f"{i:03}.txt", part)
    lines = read_text(tmp_path / "*.txt")
    for shuffled in (lines.shuffle(buffer_size=200), lines.repeat().shuffle(buffer_size=200)):
        numbers = [int(example["text"]) for example in islice(shuffled, 10_000)]
        assert sorted(numbers) == list(range(10_000))
        assert_well_mixed(numbers)


def test_batches_from_a_source_sorted_by_length_look_like_random_ones():
    lengths = np.sort(np.random.default_rng(0).integers(1, 200, 1_000_000))
    means = [b["n"].mean() for b in from_arrays({"n": lengths}).shuffle().batch(64, True)]
    assert np.std(means) < 1.2 * lengths.std() / np.sqrt(64)


def test_enumerate_take_and_skip_count_in_file_order_under_a_shuffle(sorted_lines):
    evens = sorted_lines.filter(lambda example: int(example["text"]) % 2 == 0)
    examples = list(evens.enumerate().skip(7).shuffle(buffer_size=200))
    indices = column(examples, "index")
    assert [int(example["text"]) for example in examples] == [2 * index for index in indices]
    assert sorted(indices) == list(range(7, 5000))
    assert_well_mixed(indices)
    taken = [int(example["text"]) for example in sorted_lines.take(6001).shuffle(buffer_size=200)]
    assert sorted(taken) == list(range(6001))
    assert_well_mixed(taken)


def test_counting_after_a_snapshot_does_not_spoil_the_shuffle(sorted_lines, tmp_path):
    stored = sorted_lines.snapshot(tmp_path / "cache").enumerate().skip(7)
    parts = [
        stored.shuffle(buffer_size=200),
        sorted_lines.snapshot(tmp_path / "cache").shard(2, 1).enumerate().shuffle(buffer_size=200),
    ]
    assert all(int(example["text"]) == example["index"] for example in parts[0])
    for part in parts:
        assert_well_mixed(column(part, "index"))
        assert_resumes_everywhere(part.batch(2000))


def test_seeds_and_passes_each_have_their_own_order():
    orders = [column(NUMBERS.shuffle(seed=s).repeat(2).batch(100), "x") for s in (0, 1, 0)]
    assert orders[0] == orders[2]
    assert len({tuple(order) for order in orders[0] + orders[1]}) == 4


def test_a_split_keeps_its_members_while_its_order_changes():
    shuffled = NUMBERS.shuffle(seed=5)
    train = column(shuffled.take(80).repeat(3).batch(80), "x")
    held_out = column(shuffled.skip(80).repeat(3).batch(20), "x")
    assert sorted(train[0] + held_out[0]) == column(NUMBERS, "x")
    assert len({frozenset(each) for each in train + held_out}) == 2
    assert len({tuple(each) for each in train}) == 3


def test_lengths():
    datasets = [NUMBERS.repeat(3).skip(10), NUMBERS.take(200), NUMBERS.repeat().take(150)]
    assert [len(each) for each in datasets] == [len(list(each)) for each in datasets]
    assert [len(each) for each in datasets] == [290, 100, 150]
    with pytest.raises(TypeError, match="endless"):
        len(NUMBERS.repeat())


def test_an_endless_dataset_with_nothing_in_it_never_spins(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.stages.order.mix._STEP_ROWS", 1)
    assert list(read_text(write_lines(tmp_path / "empty", [])).repeat()) == []
    one = from_arrays({"ids": [[1, 2, 3]]})
    for nothing in (
        one.filter(lambda _: False).repeat(),
        mix([one.repeat()] * 2).filter(lambda _: False),
        one.repeat().pack({"ids": 2}, overlong="drop"),
    ):
        with pytest.raises(DataError, match="filtered out"):
            next(iter(nothing.batch(2)))


@pytest.mark.parametrize(
    "above",
    [
        lambda d: d.pack({"ids": 1}),
        lambda d: d.shuffle().batch(2),
        lambda d: d.filter(lambda _, rng: rng.random() < 0.8, seed=0),
    ],
)
def test_no_split_leaks_into_the_other_in_a_later_pass(above):
    dataset = above(from_arrays({"ids": [[i] for i in range(100)]}))
    train, held_out = (
        {int(i) for output in part.repeat(3) for i in output["ids"].flat}
        for part in (dataset.take(30), dataset.skip(30))
    )
    assert train and held_out and not train & held_out


def test_steps_taken_from_an_endless_dataset_are_new_in_each_pass():
    first, second = column(NUMBERS.shuffle().repeat().batch(10).take(1).repeat(2), "x")
    assert set(first) != set(second)


@pytest.mark.parametrize(
    "counting",
    [
        lambda d: d.skip(100).shard(2, 1),
        lambda d: d.skip(100).map(dict).enumerate().take(9000),
        lambda d: d.take(9000).skip(50).shard(3, 0),
        lambda d: d.repeat(1).shard(2, 0),
    ],
)
def test_chains_of_counting_stages_keep_their_rows_and_still_mix(sorted_lines, counting):
    dataset = counting(sorted_lines)
    shuffled = dataset.shuffle(buffer_size=200)
    assert sorted(shuffled, key=lambda example: int(example["text"])) == list(dataset)
    assert_well_mixed([int(example["text"]) for example in shuffled])
    assert_resumes_everywhere(shuffled.batch(2500))


def test_repeating_an_input_smaller_than_a_batch_raises():
    with pytest.raises(DataError, match="remainder"):
        next(iter(NUMBERS.batch(101, drop_remainder=True).repeat()))


def test_a_shuffle_of_the_first_stored_batches_resumes(tmp_path):
    NUMBERS.batch(2).snapshot(tmp_path).build(progress=False)
    assert_resumes_everywhere(read_snapshot(tmp_path).take(40).shuffle(buffer_size=6), every=3)


@pytest.mark.parametrize("buffer_size", [1, 2, 3, 50, 700])
def test_small_windows_that_share_a_step_are_shuffled_as_one_by_one(buffer_size, monkeypatch):
    shuffled = from_arrays({"x": np.arange(2000)}).shuffle(buffer_size=buffer_size).repeat(2)
    together = everything(shuffled)
    assert_resumes_everywhere(shuffled, every=777)
    monkeypatch.setattr("pipeline.stages.order.shuffle.Shuffle._windows_at_once", lambda *_: 1)
    assert everything(shuffled) == together


def test_map_blocks_draws_the_same_whether_or_not_windows_share_a_step(monkeypatch):
    shuffled = from_arrays({"x": np.arange(4000)}).shuffle(buffer_size=300)
    drawn = shuffled.map_blocks(lambda c, rng: {"x": rng.random(len(c["x"]))}, seed=0)
    together = column(drawn, "x")
    monkeypatch.setattr("pipeline.stages.order.shuffle.Shuffle._windows_at_once", lambda *_: 1)
    assert column(drawn, "x") == together


def test_a_random_filter_after_dropped_rows_keeps_the_sides_of_a_split_apart():
    some = from_arrays({"x": range(9000)}).map_blocks(lambda c: {"x": c["x"][c["x"] % 3 > 0]})
    shuffled = some.filter(lambda _, rng: rng.random() < 0.5, seed=1).shuffle()
    taken, skipped = (
        column(side.repeat(2), "x") for side in (shuffled.take(500), shuffled.skip(500))
    )
    assert (len(taken), len(skipped)) == (2 * len(set(taken)), 2 * len(set(skipped)))
    assert len(taken) == 1000 and set(taken).isdisjoint(skipped)
