import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import apply_packing, pack_sequences, pack_single_sequence
from pipeline.plans.best_fit import best_fit_decreasing
from pipeline.plans.lockstep import spread_first_fit


def slow_spread_first_fit(pairs, widths, spread):
    room, rows = [list(widths) for _ in pairs], []
    for index, (src, tgt) in enumerate(pairs):
        fitting = (r for r, (a, b) in enumerate(room) if src <= a and tgt <= b)
        rows.append(index if index < spread else next(fitting))
        room[rows[-1]][0] -= src
        room[rows[-1]][1] -= tgt
    return rows


@given(
    groups=st.lists(
        st.lists(st.tuples(st.integers(1, 8), st.integers(1, 7)), min_size=1, max_size=50),
        min_size=1,
        max_size=4,
    ),
    spread=st.integers(0, 6),
    scale=st.sampled_from([1, 2047, 2048, 10**6]),
)
def test_groups_side_by_side_are_packed_as_each_alone(groups, spread, scale):
    lengths, sizes = scale * np.concatenate(groups), np.array([len(group) for group in groups])
    expected = [row for group in groups for row in slow_spread_first_fit(group, (8, 7), spread)]
    assert spread_first_fit(lengths, (8 * scale, 7 * scale), sizes, spread).tolist() == expected


@given(st.lists(st.integers(0, 10), max_size=60), st.integers(10, 25))
def test_best_fit_equals_the_obvious_one(lengths, width):
    room, expected = [], [None] * len(lengths)
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        fitting = [(left, row) for row, left in enumerate(room) if left >= lengths[index]]
        if not fitting:
            room.append(width)
        expected[index] = min(fitting)[1] if fitting else len(room) - 1
        room[expected[index]] -= lengths[index]
    assert best_fit_decreasing(np.array(lengths, int), width).tolist() == expected


def test_a_pair_that_does_not_fit_is_dropped_only_on_request():
    arguments = [3, 2, 9, 0, 1, 2], [1, 2, 1, 1, 1, 1], 2, 5, 4
    with pytest.raises(ValueError, match=r"pair 2 has the lengths \[9, 1\].*unfit='drop'"):
        pack_sequences(*arguments)
    plan = pack_sequences(*arguments, unfit="drop")
    assert plan.src_segment_ids.tolist() == [[1, 1, 1, 2, 0], [1, 1, 2, 2, 0]]
    assert plan.src_segment_pos.tolist() == [[0, 1, 2, 0, 0], [0, 1, 0, 1, 0]]
    assert plan.tgt_indices_in_input.tolist() == [[0, 4, 0, 0], [1, 1, 5, 0]]


def test_surplus_rows_follow_as_whole_batches():
    plan = pack_sequences([2, 0, 2, 2], [1, 0, 1, 1], 2, 2, 1)
    assert plan.tgt_segment_ids.tolist() == [[1], [1], [1], [0]]
    assert plan.tgt_indices_in_input.tolist() == [[0], [2], [3], [0]]


def test_nothing_to_pack():
    assert pack_sequences([], [], 0, 3, 2).src_segment_ids.tolist() == [[0, 0, 0]]
    assert pack_sequences([], [], 2, 3, 1).tgt_segment_pos.tolist() == [[0], [0]]
    for in_order in (False, True):
        assert pack_single_sequence([], 3, in_order).segment_ids.shape == (0, 3)
    assert apply_packing(np.zeros((0, 4)), 7, [[0, 0]], [[0, 0]]).tolist() == [[7, 7]]


@pytest.mark.parametrize(
    ("width", "in_order", "rows"),
    [
        (5, False, [{0}, {5}, {1, 4}, {6}, {2, 3}]),
        (10, False, [{0, 5}, {1, 3, 6}, {2, 4}]),
        (5, True, [{0}, {1}, {2, 3}, {4}, {5}, {6}]),
    ],
)
def test_single_sequences(width, in_order, rows):
    plan = pack_single_sequence([5, 4, 3, 2, 1, 5, 4], width, in_order)
    assert [set(row) - {-1} for row in plan.indices_in_input.tolist()] == rows


def test_applying_a_plan():
    plan = np.array([[1, 1, 0, 2], [0, 0, 0, 0]], np.float32), [[2, 2, -1, 0], [-1] * 4]
    ids = np.arange(9).reshape(3, 3)
    assert apply_packing(ids, -1, *plan).tolist() == [[6, 7, -1, 0], [-1] * 4]
    assert apply_packing(ids.T, -1, *plan).tolist() == [[2, 5, -1, 0], [-1] * 4]
    assert apply_packing([1.5, 9, 2], 0, *plan).tolist() == [3.5, 0]
    assert apply_packing(["ä", "b", "c"], "\t", *plan).tolist() == ["c\tä", ""]
    assert apply_packing([b"a", b"b", b"c"], b", ", *plan).tolist() == [b"c, a", b""]
    assert apply_packing([list("ab")] * 3, "pad", *plan)[0].tolist() == ["a", "b", "pad", "a"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_sequences([1], [1, 1], 1, 2, 2), "1 source lengths and 2"),
        (lambda: pack_sequences([1.5], [1], 1, 2, 2), "whole numbers"),
        (lambda: pack_single_sequence([1, 6], 5), "sequence 1 has length 6"),
        (lambda: pack_single_sequence([-1], 5), "length -1"),
        (lambda: apply_packing([[1]], 0, [[1]], [[1]]), "names row 1"),
        (lambda: apply_packing([[1]], 0, [[1, 1]], [[0, 0]]), "2 steps"),
        (lambda: apply_packing([[1]], 0, [[1]], [[0, 0]]), "one shape"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
