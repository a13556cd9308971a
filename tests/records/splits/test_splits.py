import json
import os

import numpy as np
import pytest
from helpers import column, everything
from records import reference
from records.reference import example, frame

from pipeline import (
    DataError,
    FixedLenFeature,
    VarLenFeature,
    describe_splits,
    from_arrays,
    read_split,
    read_tfrecord,
    write_splits,
)


def numbers(count, start=0):
    return from_arrays({"n": np.arange(start, start + count)})


def failing():
    yield from ({"n": n} for n in range(5000))
    raise KeyError("stop")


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
