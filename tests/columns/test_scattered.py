import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Ragged
from pipeline.columns.joining import collected
from pipeline.columns.scattered import Scattered

# Long rows make a store worth picking from, and short ones worth copying whole.
LENGTHS = st.lists(st.sampled_from([0, 1, 7, 400]), min_size=1, max_size=6)


def numbered(lengths, first, trailing=()):
    values = np.arange(first, first + sum(lengths) * np.prod(trailing, dtype=int), dtype=np.int32)
    return Ragged(values.reshape(-1, *trailing), np.cumsum([0, *lengths]))


@given(st.lists(LENGTHS, min_size=1, max_size=4), st.sampled_from([(), (2,)]), st.data())
def test_joining_choosing_and_cutting_equals_lists(parts, trailing, data):
    columns = [numbered(lengths, 10_000 * i, trailing) for i, lengths in enumerate(parts)]
    scattered = Scattered.concatenate([column.scattered() for column in columns])
    rows = [row for column in columns for row in column.tolist()]
    for _ in range(2):
        index = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1))
        scattered = Scattered.concatenate([scattered[np.array(index)], scattered[:1]])
        rows = [rows[i] for i in index] + rows[:1]
        assert collected(scattered).tolist() == rows
    skipped = np.minimum(scattered.lengths, 2)
    cut = scattered.cut(skipped, np.minimum(scattered.lengths - skipped, 3))
    assert collected(cut).tolist() == [row[2:5] for row in rows]


def test_a_few_rows_keep_neither_other_stores_nor_other_values():
    columns = [numbered([1000] * 10, 0), numbered([1000] * 10, 10_000)]
    few = Scattered.concatenate([column.scattered() for column in columns])[:2]
    unused = weakref.ref(few.stores[1])
    few = Scattered.concatenate([few])
    gc.collect()
    assert unused() is None
    assert len(few.collect()[0]) == 2000


@pytest.mark.parametrize("empty", [np.zeros(0), np.zeros((0, 3), np.int64)])
def test_a_part_without_values_has_no_say_in_the_type(empty):
    parts = [Ragged(np.int8([1]), [0, 1]), Ragged(empty, [0, 0]), Ragged(np.int16([300]), [0, 1])]
    joined = Ragged.concatenate(parts)
    assert (joined.tolist(), joined.dtype) == ([[1], [], [300]], np.int16)
