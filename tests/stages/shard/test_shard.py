import json
from itertools import islice

import numpy as np
import pytest
from helpers import (
    assert_resumes_everywhere,
    column,
    counts_of,
    everything,
    sequences_of,
    write_lines,
)
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline import from_arrays, read_text, unpack

SHAPES = {
    "batch": lambda d: d.batch(3),
    "pack": lambda d: d.shuffle().pack({"ids": 12}).batch(2),
    "bucket": lambda d: d.shuffle().bucket([2, 4, 12], max_tokens=12),
    "longest": lambda d: d.bucket([3, 12], 2, pad_to="longest").map(dict).repeat(1),
    "gathered": lambda d: d.batch(2).map(dict).filter(len),
}
LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=60)


def of_lengths(lengths):
    return from_arrays({"ids": sequences_of(lengths)}).enumerate().prefetch(threads=0)


def shards(dataset, count, **options):
    return [dataset.shard(num_shards=count, index=index, **options) for index in range(count)]


def indices(batches):
    return [int(example["index"]) for batch in batches for example in unpack(batch)]


@given(lengths=LENGTHS, shape=st.sampled_from(list(SHAPES)), ranks=st.integers(1, 5))
def test_ranks_take_equal_steps_of_one_shape_and_lose_nothing(small_windows, lengths, shape, ranks):
    parts = shards(SHAPES[shape](of_lengths(lengths)), ranks)
    steps = list(zip(*parts, strict=True))
    for step in steps:
        assert len({str({name: a.shape for name, a in batch.items()}) for batch in step}) == 1
        assert shape != "bucket" or step[0]["ids"].size <= 12
    examples = sorted(
        (e for step in steps for b in step for e in unpack(b)), key=lambda e: e["index"]
    )
    assert column(examples, "ids") == sequences_of(lengths)
    assert_resumes_everywhere(parts[-1], every=2)


@given(
    lengths=LENGTHS,
    shape=st.sampled_from(list(SHAPES)),
    runs=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=3),
)
def test_any_ranks_state_resumes_on_any_number_of_ranks(small_windows, lengths, shape, runs):
    dataset, state, seen = SHAPES[shape](of_lengths(lengths)), None, []
    for ranks, steps in [*runs, (3, None)]:
        iterators = [iter(part.map(dict).repeat(1).take(99)) for part in shards(dataset, ranks)]
        for iterator in iterators:
            if state:
                iterator.load_state_dict(state)
            seen += indices(islice(iterator, steps))
        state = json.loads(json.dumps(iterators[-1].state_dict()))
    assert sorted(seen) == list(range(len(lengths)))


def test_the_last_round_is_filled_or_dropped():
    batches = from_arrays({"x": range(1, 8)}).batch(2)
    last = [list(part)[-1] for part in shards(batches, 3)]
    assert column(last, "x") == [[7], [0], [0]]
    assert column(last, "example_mask") == [[True], [False], [False]]
    dropping = iter(batches.shard(3, 2, drop_remainder=True))
    assert column(dropping, "x") == [[5, 6]]
    assert counts_of(dropping)["filtered"] == {"shard_remainder": 1}
    assert [len(batches.shard(3, 2, drop_remainder=drop)) for drop in (False, True)] == [2, 1]


def test_a_rank_runs_functions_on_its_own_batches_only():
    calls = []
    batches = from_arrays({"x": range(64)}).batch(2).map(lambda b: calls.append(1) or b).repeat(2)
    assert len(list(batches.shard(8, 3))) == len(calls) == 8


def test_packed_rows_are_dealt_in_equal_numbers():
    parts = [list(part.batch(2)) for part in shards(of_lengths([4] * 9).pack({"ids": 4}), 4)]
    assert [len(part) for part in parts] == [2] * 4
    assert sorted(index for part in parts for index in indices(part)) == list(range(9))


def test_3003_lines_bucketed_over_8_ranks_come_back_in_order(tmp_path):
    lines = ["w" * length for length in np.random.default_rng(0).integers(0, 200, 3003)]
    tokenizer = pipeline.ByteTokenizer()
    text = read_text(write_lines(tmp_path / "test.txt", lines)).enumerate().tokenize(tokenizer)
    results = {}
    for part in shards(text.bucket(max_tokens=2048), 8):
        for batch in part:
            for example in unpack(batch, {"output": batch["text"].copy()}):
                results[example["index"]] = tokenizer.decode(example["output"][:-1])
    assert [results[index] for index in sorted(results)] == lines


@pytest.mark.parametrize("count", [2, 23, 20_000])
def test_one_file_splits_evenly(tmp_path, count):
    lines = read_text(write_lines(tmp_path / "a", range(count))).enumerate()
    iterators = [iter(part.shuffle(seed=i)) for i, part in enumerate(shards(lines, 4))]
    parts = [list(iterator) for iterator in iterators]
    assert all(int(e["text"]) == e["index"] for part in parts for e in part)
    assert sorted(int(e["text"]) for part in parts for e in part) == list(range(count))
    assert np.ptp([len(part) for part in parts]) <= 1 + count // 200
    if count > 1000:
        assert iterators[0].stats["bytes_read"] < 0.26 * (tmp_path / "a").stat().st_size


def test_an_empty_shard_ends_or_raises(tmp_path):
    lines = read_text(write_lines(tmp_path / "a", "xy"))
    assert list(lines.shard(4, 3).repeat()) == []
    with pytest.raises(pipeline.DataError, match="shard"):
        next(iter(lines.repeat().map(dict).shard(4, 3)))


def test_repeated_examples_have_a_true_length():
    parts = shards(from_arrays({"x": range(3)}).repeat(4), 2)
    assert [len(part) for part in parts] == [len(everything(part)) for part in parts] == [8, 4]


def test_selecting_keeps_the_mark_on_a_filler():
    (filler,) = from_arrays({"x": [1, 2]}).batch(2).select("x").shard(2, 1)
    assert filler["example_mask"].tolist() == [False, False]


def test_dealt_examples_resume_on_other_shards_but_divided_reading_is_refused():
    numbers = from_arrays({"x": range(500)})
    first = iter(numbers.shuffle().shard(2, 0))
    list(islice(first, 10))
    rest = [iter(part) for part in shards(numbers.shuffle(), 3)]
    for iterator in rest:
        iterator.load_state_dict(first.state_dict())
    unread = column(numbers.shuffle(), "x")[20:]
    assert [column(iterator, "x") for iterator in rest] == [unread[i::3] for i in range(3)]
    assert [len(part) for part in shards(numbers, 3)] == [
        len(everything(p)) for p in shards(numbers, 3)
    ]
    with pytest.raises(ValueError, match="shard had other"):
        iter(numbers.shard(3, 0)).load_state_dict(iter(numbers.shard(2, 0)).state_dict())


def test_a_later_shuffle_leaves_each_rank_its_examples():
    shuffled = from_arrays({"x": [1, 2]}).repeat(3).shuffle()
    for rank in range(5):
        own = shuffled.shard(5, rank)
        assert sorted(column(own.shuffle(), "x")) == sorted(column(own, "x")) != []


def test_passes_of_random_sizes_are_never_resumed_wrongly_on_other_ranks():
    sampled = from_arrays({"x": range(12)}).filter(lambda _, rng: rng.random() < 0.5, seed=0)
    passes = sampled.repeat(20)
    iterator, seen = iter(passes.shard(2, 0)), 0
    for _ in iterator:
        if iterator.stats.get("passes"):
            seen += 1
            alone = iter(passes.shard(1, 0))
            with pytest.raises(ValueError, match="only on 2 shards"):
                alone.load_state_dict(iterator.state_dict())
                next(alone)
    assert seen
