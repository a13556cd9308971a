import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Ragged
from pipeline.columns.scattered import ArrayStore, Scattered
from pipeline.columns.spans import merged_spans
from pipeline.columns.table import Columns, join_tables, make_keys
from pipeline.columns.values import collected, scattered

# Long rows make a store worth picking from, and short ones worth copying whole.
LENGTHS = st.lists(st.sampled_from([0, 1, 7, 400]), min_size=1, max_size=6)


def numbered(lengths, first, trailing=()):
    values = np.arange(first, first + sum(lengths) * np.prod(trailing, dtype=int), dtype=np.int32)
    return Ragged(values.reshape(-1, *trailing), np.cumsum([0, *lengths]))


@given(st.lists(LENGTHS, min_size=1, max_size=4), st.sampled_from([(), (2,)]), st.data())
def test_joining_choosing_and_cutting_equals_lists(parts, trailing, data):
    columns = [numbered(lengths, 10_000 * i, trailing) for i, lengths in enumerate(parts)]
    column = Scattered.concatenate([scattered(column) for column in columns])
    rows = [row for column in columns for row in column.tolist()]
    for _ in range(2):
        index = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1))
        column = Scattered.concatenate([column[np.array(index)], column[:1]])
        rows = [rows[i] for i in index] + rows[:1]
        assert collected(column).tolist() == rows
    skipped = np.minimum(column.lengths, 2)
    cut = column.cut(skipped, np.minimum(column.lengths - skipped, 3))
    assert collected(cut).tolist() == [row[2:5] for row in rows]


def test_a_few_rows_keep_neither_other_stores_nor_other_values():
    columns = [numbered([1000] * 10, 0), numbered([1000] * 10, 10_000)]
    few = Scattered.concatenate([scattered(column) for column in columns])[:2]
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


class Counting(ArrayStore):
    values_read = 0

    def read(self, starts, lengths):
        self.values_read += lengths.sum()
        return super().read(starts, lengths)


@pytest.mark.parametrize("location", ["disk", "remote"])
def test_deferred_values_are_read_only_when_a_column_is_asked_for(location):
    stores = [Counting(np.arange(9, dtype=dtype), location) for dtype in (np.uint16, np.int8)]
    parts = [Scattered([store], np.array([0, 4]), np.array([4, 5])) for store in stores]
    parts.append(Ragged(np.int32([70_000, 1]), [0, 1, 2]))
    table = join_tables([Columns({"ids": part}, make_keys(0, np.arange(2))) for part in parts])
    few = table.take(np.array([4, 3, 0])).settled().compacted()
    assert few.row_bytes().tolist() == [4, 20, 16]
    assert few.spec() == {"ids": (np.int32, (None,))}
    assert [store.values_read for store in stores] == [0, 0]
    assert few["ids"].tolist() == [[70_000], [4, 5, 6, 7, 8], [0, 1, 2, 3]]
    assert [store.values_read for store in stores] == [4, 5]


def test_near_spans_are_merged():
    merged = merged_spans(np.array([50, 0, 2, 12]), np.array([60, 10, 4, 20]), gap=2)
    assert [each.tolist() for each in merged] == [[0, 50], [20, 60], [1, 0, 0, 0]]
