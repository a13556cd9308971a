import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Ragged
from pipeline.columns import Text
from pipeline.columns.hashing import permutation, uniform
from pipeline.columns.spans import copy_spans, offsets_of


@pytest.mark.parametrize("trailing", [(), (3,)])
@pytest.mark.parametrize(("spans", "longest"), [(5, 9), (500, 4), (3000, 200), (40, 5000)])
def test_every_way_of_copying_spans_equals_slicing(spans, longest, trailing):
    rng = np.random.default_rng(0)
    source = rng.integers(0, 999, (6000, *trailing), np.int16)
    lengths = rng.integers(0, longest, spans)
    starts = rng.integers(0, len(source) - lengths + 1)
    places = offsets_of(lengths + 1)
    target = np.full((places[-1], *trailing), -1, np.int16)
    expected = target.copy()
    for start, place, length in zip(starts, places, lengths, strict=False):
        expected[place : place + length] = source[start : start + length]
    copy_spans(source, starts, target, places[:-1], lengths)
    np.testing.assert_array_equal(target, expected)


@given(st.lists(st.lists(st.integers(0, 99), max_size=5), min_size=1, max_size=9), st.data())
def test_choosing_and_joining_rows_equals_lists(rows, data):
    column = Ragged.from_rows(rows)
    index = data.draw(st.lists(st.integers(0, len(rows) - 1)))
    chosen = column[np.array(index, int)]
    joined = Ragged.concatenate([chosen, column.copy(), column[1:]])
    expected = [rows[i] for i in index] + rows + rows[1:]
    assert joined.tolist() == expected
    assert Ragged(joined.values, joined.offsets).tolist() == expected
    assert pickle.loads(pickle.dumps(joined)).tolist() == expected


def test_a_copy_shares_nothing():
    column = Ragged([1, 2, 3], [0, 1, 3])
    for view in (column, column[::-1]):
        view.copy().values[:] = 0
        assert sorted(view.values) == [1, 2, 3]


def test_text_reads_as_str():
    text = Text.from_rows(["é", "", "ab"])
    assert (text[0], text[::-1].tolist(), text.lengths.tolist()) == (
        "é",
        ["ab", "", "é"],
        [2, 0, 2],
    )


@pytest.mark.parametrize("offsets", [[], [0, 4], [2, 1], [-1, 2]])
def test_wrong_offsets_are_refused(offsets):
    with pytest.raises(ValueError, match="offsets"):
        Ragged([1, 2, 3], offsets)


def test_keyed_randomness_is_even_and_keeps_salts_apart():
    assert sorted(permutation(1000, 0)) == list(range(1000))
    assert permutation(50, 1, 2).tolist() != permutation(50, 2, 1).tolist()
    assert np.histogram(uniform(np.arange(10_000), 3), 10, (0, 1))[0].min() > 900
