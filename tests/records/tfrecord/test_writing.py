import os

import numpy as np
import pytest
from helpers import column
from hypothesis import given
from hypothesis import strategies as st
from records import reference
from records.reference import as_lists
from records.strategies import DTYPES, contexts, copies

from pipeline import (
    from_arrays,
    read_tfrecord,
    write_tfrecord,
)


def numbers(count, start=0):
    return from_arrays({"n": np.arange(start, start + count)})


def failing():
    yield from ({"n": n} for n in range(5000))
    raise KeyError("stop")


@given(st.lists(contexts, max_size=6), copies)
def test_the_slow_parser_reads_what_is_written(tmp_path, examples, times):
    rows = [{name: values for name, (_, values) in each.items()} for each in examples]
    rows = [row for row in rows for _ in range(times)]
    assert write_tfrecord(iter(rows), tmp_path / "a") == len(rows)
    records, damage = reference.unframe((tmp_path / "a").read_bytes())
    assert damage is None
    empty = {name: [] for name in DTYPES}
    assert [reference.parse_var_len(each, DTYPES) for each in records] == [empty | r for r in rows]


def test_python_values_of_every_form(tmp_path):
    rows = [
        {"a": 1, "b": "é", "c": np.float32(0.5), "d": True},
        {"a": [2, 3], "b": ["x", b"\xff"], "c": None, "d": np.array([1, 0], np.uint8)},
    ] * 10
    write_tfrecord(rows, tmp_path / "a")
    assert as_lists(read_tfrecord(tmp_path / "a")) == 10 * [
        {"a": [1], "b": ["é".encode()], "c": [0.5], "d": [1]},
        {"a": [2, 3], "b": [b"x", b"\xff"], "c": [], "d": [1, 0]},
    ]


def test_a_generator_may_reuse_its_dict_and_its_array(tmp_path):
    def reusing():
        row = {"a": np.zeros(2, int)}
        for row["n"] in range(50):
            row["a"][:] = row["n"]
            yield row

    write_tfrecord(reusing(), tmp_path / "a")
    assert as_lists(read_tfrecord(tmp_path / "a")) == [{"a": [n, n], "n": n} for n in range(50)]


def test_a_generator_may_reuse_the_steps_in_its_lists(tmp_path):
    def reusing():
        steps = [[0, 0], np.zeros(2, int)]
        for n in range(50):
            steps[0][:] = steps[1][:] = n, n
            yield {"a": steps}

    write_tfrecord(reusing(), tmp_path / "a")
    assert as_lists(read_tfrecord(tmp_path / "a")) == [{"a": [n] * 4} for n in range(50)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"a": 1}, {"a": 1.5}], "both float32 and int64"),
        ([{"a": {"nested": 1}}], "holds dict objects"),
        ([{"a": [[1], [2, 3]]}], "holds list objects"),
        ([{"a": 2**63}], "does not fit in int64"),
        ([{"a": [2**70]}], "does not fit in int64"),
        ([{"a": [2**63 + 1, -5]}], "does not fit in int64"),
        ([{"a": 1e300}], "does not fit in float32"),
        ([{"a": 1j}], "complex"),
        ([b"bytes"], "raw=True"),
        ("path", "data first"),
        (numbers(3).repeat(), "endless"),
        (numbers(3).batch(2), "before batch"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        write_tfrecord(rows, tmp_path / "a")
    assert os.listdir(tmp_path) == []


def test_a_misspelt_sequence_feature_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no column 'm'"):
        write_tfrecord(numbers(3), tmp_path / "a", sequence_features=["m"])


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_tfrecord(numbers(3), tmp_path / "a")
    with pytest.raises(KeyError):
        write_tfrecord(failing(), tmp_path / "a")
    assert os.listdir(tmp_path) == ["a"]
    assert column(read_tfrecord(tmp_path / "a"), "n") == [0, 1, 2]
