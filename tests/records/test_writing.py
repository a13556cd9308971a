import json
import os

import numpy as np
import pytest
from helpers import column, everything
from hypothesis import given
from hypothesis import strategies as st
from records import reference
from records.reference import as_lists, example, frame
from records.strategies import DTYPES, contexts, copies

from pipeline import (
    DataError,
    FixedLenFeature,
    VarLenFeature,
    describe_splits,
    from_arrays,
    read_split,
    read_tfrecord,
    write_splits,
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


def test_one_stream_is_dealt_over_all_the_shards(tmp_path):
    rows = ({"n": n} for n in range(1201))
    described = write_splits(
        rows, tmp_path, "p", modalities={"n": "symbol"}, vocab_sizes={"n": np.int64(1201)}
    )
    train = [f"p-train-{shard:05}-of-00010" for shard in range(10)]
    shards = [*train, "p-dev-00000-of-00001", "p-test-00000-of-00001"]
    assert sorted(os.listdir(tmp_path)) == sorted([*shards, "p.splits.json"])
    for i, shard in enumerate(shards):
        assert column(read_tfrecord(tmp_path / shard), "n") == list(range(i, 1201, 12))
    assert described == describe_splits(tmp_path)
    assert described.counts == {"train": 1001, "eval": 100, "test": 100}
    assert described.features == {"n": FixedLenFeature((), "int64")}
    assert (described.modalities, described.vocab_sizes) == ({"n": "symbol"}, {"n": 1201})
    for split in ("eval", "dev"):
        assert column(read_split(tmp_path, split), "n") == list(range(10, 1201, 12))


def test_a_stream_for_each_split(tmp_path):
    folder = tmp_path / "new [folder]"
    write_splits({"train": numbers(3), "eval": []}, folder, "p", {"train": 5, "eval": 1})
    assert column(read_split(folder, "train"), "n") == [0, 1, 2]
    assert list(read_split(folder, "eval")) == []
    with pytest.raises(ValueError, match=r"no split 'test'; it has \['train', 'eval'\]"):
        read_split(folder, "test")
    with pytest.raises(ValueError, match="pass splits="):
        write_splits({"train": numbers(3)}, folder, "q")


@pytest.mark.parametrize("lists", [(), ("frames", "ids")])
def test_the_description_brings_back_dtypes_and_shapes(tmp_path, lists):
    dataset = from_arrays(
        {
            "text": ["a", "\0"],
            "blob": [b"a", b""],
            "ids": [np.int32([]), np.int32([1, 2])],
            "ids_lengths": [[0], [1, 0, 1]],
            "flag": np.array([True, False]),
            "grid": np.arange(12, dtype=np.uint8).reshape(2, 2, 3),
            "frames": [np.ones((3, 4), np.float32), np.ones((0, 4), np.float32)],
        }
    )
    write_splits(dataset, tmp_path, "p", {"train": 1}, sequence_features=lists)
    assert everything(read_split(tmp_path, "train")) == everything(dataset)


def test_the_description_covers_every_example(tmp_path):
    rows = [{"a": [], "b": 1}, {"a": ["x"], "b": 2, "c": 0.5}]
    assert write_splits(rows, tmp_path, "p", {"train": 1}).features == {
        "a": VarLenFeature(str),
        "b": FixedLenFeature((), int),
        "c": VarLenFeature(float),
    }


def test_an_incomplete_set_is_refused(tmp_path):
    write_splits(numbers(100), tmp_path, "p")
    shard = tmp_path / "p-train-00003-of-00010"
    shard.write_bytes(frame(reference.unframe(shard.read_bytes())[0][:-1]))
    with pytest.raises(DataError, match=r"00003-of-00010: has \d+ bytes, but \d+ were written"):
        read_split(tmp_path, "train")
    shard.unlink()
    with pytest.raises(DataError, match="00003-of-00010: missing"):
        read_split(tmp_path, "train")


def test_overwriting_is_asked_for_and_atomic(tmp_path):
    write_splits(numbers(100), tmp_path, "p")
    write_splits(numbers(1), tmp_path, "p-other", {"train": 1})
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_splits(numbers(5), tmp_path, "p")
    with pytest.raises(KeyError):
        write_splits(failing(), tmp_path, "p", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == before
    write_splits(read_split(tmp_path, "test", "p"), tmp_path, "p", {"train": 1}, overwrite=True)
    assert column(read_split(tmp_path, "train", "p"), "n") == list(range(11, 100, 12))
    assert len(os.listdir(tmp_path)) == 4
    with pytest.raises(ValueError, match="choose one with name="):
        read_split(tmp_path, "train")


def test_a_write_stopped_while_renaming_never_reads_as_a_mixture(tmp_path, monkeypatch):
    write_splits(numbers(100), tmp_path, "p")
    replace = os.replace

    def interrupted(source, target):
        if "00004" in str(target):
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_splits(numbers(100, 1), tmp_path, "p", overwrite=True)
    for split in ("train", "eval"):
        with pytest.raises(DataError, match="missing"):
            read_split(tmp_path, split)


def test_a_newer_or_damaged_description_is_refused(tmp_path):
    write_splits(numbers(12), tmp_path, "p")
    path = tmp_path / "p.splits.json"
    fields = json.loads(path.read_text())
    for text, message in [
        (json.dumps(fields | {"version": 2}), "format version 2"),
        (json.dumps(fields | {"features": [1]}), "damaged"),
        ("{", "damaged"),
    ]:
        path.write_text(text)
        with pytest.raises(DataError, match=message):
            read_split(tmp_path, "train")


def test_a_folder_that_tensor2tensor_wrote(tmp_path):
    for name, value in [
        ("ende-train-00000-of-00002", 0),
        ("ende-train-00001-of-00002", 1),
        ("ende-dev-00000-of-00001", 2),
        ("ende-train-00000-of-00002.incomplete", 9),
        ("ende-unshuffled-train-00000-of-00002", 9),
        ("vocab.ende.32768.subwords", 9),
    ]:
        (tmp_path / name).write_bytes(frame([example({"inputs": ("int64", [value, 1])})]))
    assert column(read_split(tmp_path, "train"), "inputs") == [[0, 1], [1, 1]]
    assert column(read_split(tmp_path, "eval"), "inputs") == [[2, 1]]
    (tmp_path / "ende-dev-00000-of-00002").touch()
    with pytest.raises(DataError, match=r"sets of \[1, 2\] shards"):
        read_split(tmp_path, "eval")
    (tmp_path / "ende-train-00001-of-00002").unlink()
    with pytest.raises(DataError, match="00001-of-00002: missing"):
        read_split(tmp_path, "train")
