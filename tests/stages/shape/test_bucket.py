from itertools import combinations

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column, counts_of, sequences_of
from hypothesis import given
from hypothesis import strategies as st

from pipeline import DataError, Dataset, from_arrays, unpack
from pipeline.plans.buckets import choose_bounds
from pipeline.stages.shape.bucket import Bucket


def of_lengths(*lengths):
    return from_arrays({"ids": sequences_of(lengths)}).enumerate()


def slow_batcher(lengths, bounds, limits, flush_every_n, adjust_every_n=0):
    queues, batches = [[] for _ in bounds], []

    def emit(buckets):
        for bucket in buckets:
            if queues[bucket]:
                batches.append(queues[bucket])
                queues[bucket] = []

    for index, length in enumerate(lengths):
        bucket = next(b for b, bound in enumerate(bounds) if length <= bound)
        queues[bucket].append(index)
        if len(queues[bucket]) == limits[bucket]:
            emit([bucket])
        if flush_every_n and (index + 1) % flush_every_n == 0:
            emit(range(len(bounds)))
        if adjust_every_n and (index + 1) % adjust_every_n == 0:
            recent = np.array(lengths[index + 1 - adjust_every_n : index + 1])
            *lower, last = choose_bounds(recent, len(bounds), bounds[-1])
            bounds = [*lower, *[-1] * (len(bounds) - 1 - len(lower)), last]
    emit(range(len(bounds)))
    return batches


@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=60),
    limits=st.lists(st.integers(1, 5), min_size=3, max_size=3),
    flush_every_n=st.integers(0, 12),
)
def test_equals_the_obvious_batcher_across_windows(monkeypatch, lengths, limits, flush_every_n):
    monkeypatch.setattr("pipeline.stages.shape.bucket.WINDOW_ROWS", 7)
    batches = of_lengths(*lengths).bucket([2, 5, 9], limits, flush_every_n=flush_every_n)
    assert column(batches, "index") == slow_batcher(lengths, [2, 5, 9], limits, flush_every_n)


@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=60),
    limits=st.tuples(*[st.integers(1, 5)] * 3),
    flush_every_n=st.integers(0, 12),
    every=st.integers(1, 20),
)
def test_adjusts_as_the_obvious_batcher_does(monkeypatch, lengths, limits, flush_every_n, every):
    monkeypatch.setattr("pipeline.stages.shape.bucket.WINDOW_ROWS", 7)
    batches = of_lengths(*lengths).bucket(
        (2, 5, 9), limits, adjust_every_n=every, flush_every_n=flush_every_n
    )
    expected = slow_batcher(lengths, [2, 5, 9], limits, flush_every_n, every)
    assert column(batches, "index") == expected
    examples = [example for batch in batches for example in unpack(batch)]
    assert column(examples, "ids") == [sequences_of(lengths)[e["index"]] for e in examples]


def test_adjusted_bounds_follow_the_lengths(small_windows):
    batches = of_lengths(*[3, 6] * 6, *[2, 7, 9] * 9).bucket((1, 2, 9), 3, adjust_every_n=6)
    widths = [batch["ids"].shape[1] for batch in batches]
    assert widths[:4] == [9, 9, 3, 6]
    assert set(widths[-4:]) == {2, 7, 9}
    assert_resumes_everywhere(batches)


def test_batches_may_run_across_passes(small_windows):
    batches = Dataset(Bucket(of_lengths(1, 4, 1).repeat(3)._stage, (2, 4), 4, across_passes=True))
    assert column(batches, "index") == [[0, 2, 0, 2], [0, 2], [1, 1, 1]]
    assert_resumes_everywhere(batches)


def test_a_rare_length_does_not_wait_forever(small_windows):
    batches = of_lengths(9, *[1] * 99).bucket([1, 9], 4)
    assert [0] in column(batches, "index")[:10]
    assert_resumes_everywhere(batches)


def test_a_token_budget():
    examples = of_lengths(4, 5, 8, 9)
    batches = iter(examples.bucket([4, 8], max_tokens=8, overlong="drop"))
    assert [(b["index"].tolist(), b["ids"].shape) for b in batches] == [
        ([1], (1, 8)),
        ([2], (1, 8)),
        ([0], (1, 4)),
    ]
    assert counts_of(batches)["filtered"] == {"overlong": 1}
    with pytest.raises(DataError, match="example 3"):
        list(examples.bucket([4, 8], max_tokens=8))
    assert len(list(examples.bucket([9], max_tokens=8))) == 4


def test_padding_and_remainders():
    examples = of_lengths(1, 2, 3, 6)

    def shapes(**options):
        return [batch["ids"].shape for batch in examples.bucket([4, 8], 2, **options)]

    assert shapes() == [(2, 4), (1, 4), (1, 8)]
    assert shapes(pad_to="longest") == [(2, 2), (1, 3), (1, 6)]
    assert shapes(pad_remainder=True) == [(2, 4), (2, 4), (2, 8)]
    assert shapes(drop_remainder=True) == [(2, 4)]


@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=30),
    count=st.integers(1, 4),
    last=st.none() | st.integers(12, 20),
)
def test_chosen_bounds_pad_as_little_as_any(lengths, count, last):
    def slots(bounds):
        return sum(min(b for b in bounds if b >= length) for length in lengths)

    options = (c for n in range(count) for c in combinations(set(lengths), n))
    bounds = choose_bounds(np.array(lengths), count, last)
    assert bounds[-1] == (last or max(lengths))
    assert len(bounds) <= count
    assert slots(bounds) == min(slots([*option, bounds[-1]]) for option in options)


def test_chosen_bounds_hold_for_longer_examples_and_later_passes(small_windows):
    examples = of_lengths(*range(1, 41))
    batches = list(examples.bucket(batch_limits=3, num_buckets=2))
    assert sorted(sum(column(batches, "index"), [])) == list(range(40))  # noqa: RUF017
    passes = examples.shuffle().bucket(batch_limits=3, num_buckets=2)
    widths = [{batch["ids"].shape[1] for batch in passes.repeat(count)} for count in (1, 4)]
    assert widths[0] == widths[1]


def test_speech_is_bucketed_by_frames():
    rng = np.random.default_rng(0)
    frames = [rng.random((length, 80), np.float32) for length in (30, 90, 25, 100)]
    words = sequences_of([3, 200, 5, 1])
    batches = list(
        from_arrays({"frames": frames, "words": words}).bucket([40, 100], 2, by="frames")
    )
    assert [b["frames"].shape for b in batches] == [(2, 40, 80), (2, 100, 80)]
    assert [b["words"].shape for b in batches] == [(2, 8), (2, 256)]
    examples = [example for batch in batches for example in unpack(batch)]
    assert column(examples, "frames") == [frames[i].tolist() for i in (0, 2, 1, 3)]
    assert column(examples, "words") == [words[i] for i in (0, 2, 1, 3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "batch_limits or max_tokens"),
        ({"upper_bounds": [4, 4], "batch_limits": 1}, "must rise"),
        ({"upper_bounds": [4, 8], "batch_limits": [1]}, "one for each"),
        ({"max_tokens": 8, "adjust_every_n": 5}, "needs upper_bounds and batch_limits"),
        ({"max_tokens": 8, "by": "index", "overlong": "split"}, "no longer match"),
        ({"max_tokens": 8, "by": "other"}, "no column 'other'"),
        ({"max_tokens": 8, "drop_remainder": True, "pad_remainder": True}, "not both"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        of_lengths(1).bucket(**options)
