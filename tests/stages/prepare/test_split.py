import json
import struct
from pathlib import PurePosixPath

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import pipeline

HALVES = {"a": 0.5, "b": 0.5}
SENTENCES = [f"sentence {i} ü" for i in range(2000)]


def members(dataset, column="src"):
    return [each[column] for each in dataset]


def sides(values, seed=0):
    """The tenth of [0, 1) in which each value lies, as a string of digits."""
    dataset = pipeline.from_arrays({"n": np.arange(len(values)), "v": values})
    parts = dataset.split(dict.fromkeys("0123456789", 0.1), by="v", seed=seed)
    found = {int(n): name for name, part in parts.items() for n in members(part, "n")}
    return "".join(found[n] for n in range(len(values)))


def mixed(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def tenth(data, kind, seed=0):
    row = mixed(mixed(0) ^ xxh3_64_intdigest(data, kind))
    return str(mixed(mixed(row) ^ seed) * 10 >> 64)


def test_the_hash_is_the_one_that_the_manual_describes():
    texts = SENTENCES[:50]
    assert sides(texts, 7) == "".join(tenth(text.encode(), 0, 7) for text in texts)
    ids = [list(range(-1, n)) for n in range(50)]
    assert sides(ids) == "".join(tenth(struct.pack(f"<{len(i)}q", *i), 1) for i in ids)


def test_the_hash_never_changes():
    """Users' held-out sets depend on these. A failure here is never fixed by editing them."""
    numbers = range(16)
    found = {
        "text": sides(SENTENCES[:16]),
        "seed": sides(SENTENCES[:16], seed=-3),
        "integers": sides(np.arange(16) - 8),
        "floats": sides(np.arange(16) / 4),
        "ids": sides([list(range(n)) for n in numbers]),
        "frames": sides([np.full((n, 2), 0.5) for n in numbers]),
        "messages": sides([[{"role": "user", "content": str(n)}, None] for n in numbers]),
    }
    pairs = pipeline.from_arrays({"tgt": SENTENCES[:16], "src": np.arange(16)})
    found["two columns"] = [int(n) for n in members(pairs.split(HALVES)["a"])]
    assert found == {
        "text": "2501889745671071",
        "seed": "6054605236014045",
        "integers": "0738056654655286",
        "floats": "5654499368605872",
        "ids": "3321192848203382",
        "frames": "3473263739409388",
        "messages": "4399978958993569",
        "two columns": [0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 13],
    }


def test_parts_are_disjoint_complete_and_of_their_size():
    dataset = pipeline.from_arrays({"src": SENTENCES * 2})
    parts = dataset.split({"train": 0.8, "dev": 0.15, "test": 0.05, "unused": 0}, by="src")
    found = {name: members(part) for name, part in parts.items()}
    assert list(found) == ["train", "dev", "test", "unused"]
    assert sorted(text for part in found.values() for text in part) == sorted(SENTENCES * 2)
    assert sum(len(set(each)) for each in found.values()) == len(SENTENCES)
    assert [len(each) for each in found.values()] == pytest.approx([3200, 600, 200, 0], rel=0.2)
    list(iterator := iter(parts["dev"]))
    assert iterator.stats["filtered"] == {"split": 4000 - len(found["dev"])}
    assert "split({'train': 0.8" in repr(parts["dev"]) and repr(parts["dev"]).endswith("['dev']")


def test_members_survive_reordering_growth_and_other_readers(tmp_path):
    def dev(dataset, fractions=None, by="src"):
        part = dataset.split(fractions or {"train": 0.9, "dev": 0.1}, by=by)["dev"]
        return {int(n) for n in members(part, "id")}

    rows = [{"id": i, "src": text} for i, text in enumerate(SENTENCES)]
    (tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows[::-1]))
    (tmp_path / "a.tsv").write_text("".join(f"{r['src']}\t{r['id']}\n" for r in rows), "utf-8")
    arrays = pipeline.from_arrays({"id": np.arange(2000, dtype=np.uint16), "src": SENTENCES})
    for other in (
        pipeline.read_jsonl(tmp_path / "a.jsonl"),
        pipeline.read_tsv(tmp_path / "a.tsv", ["src", "id"], header=False),
        arrays.shuffle(seed=3).map(lambda e: {"src": e["src"].encode(), "id": float(e["id"])}),
    ):
        for by in ("src", "id", None, ["src", "id"]):
            assert dev(other, by=by) == dev(arrays, by=by)
    assert dev(arrays.take(1000)) == {n for n in dev(arrays) if n < 1000}
    assert dev(arrays, {"dev": 0.1, "train": 0.9}) == dev(arrays)
    assert dev(arrays, {"train": 0.7, "dev": 0.2, "test": 0.1}) > dev(arrays)


def test_ids_count_by_value_whatever_holds_them():
    ids = [[n, n + 1, 7] for n in range(40)]
    expected = sides(ids)
    for dtype in (np.uint16, np.int32, ">i8", np.float32):
        assert sides([np.array(each, dtype) for each in ids]) == expected
        assert sides(np.array(ids, dtype)) == expected
    assert sides([*ids, None])[:-1] == expected
    frames = [np.full((n, 2), 0.5) for n in range(40)]
    assert sides([*frames, None])[:-1] == sides(frames)


def test_mistakes_are_refused():
    dataset = pipeline.from_arrays({"src": ["a", "b"], "odd": [None, {1, 2}]})
    for fractions in ({"train": 0.9, "dev": 0.01}, {"a": 1.5, "b": -0.5}, {}, {"a": np.nan}):
        with pytest.raises(ValueError, match="add up to 1"):
            dataset.split(fractions)
    with pytest.raises(TypeError, match="a fraction for each name"):
        dataset.split([0.5, 0.5])
    with pytest.raises(ValueError, match="no column 'text'"):
        dataset.split(HALVES, by="text")
    with pytest.raises(ValueError, match="before pack, bucket or batch"):
        dataset.batch(2).split(HALVES)
    with pytest.raises(
        pipeline.DataError, match=r"1: split cannot compare the set in column 'odd'"
    ):
        list(dataset.split(HALVES)["a"])


def test_a_part_that_is_split_again_is_divided_in_the_new_fractions():
    def train(dataset):
        return dataset.split({"train": 0.8, "test": 0.2})["train"]

    numbers, others = (pipeline.from_arrays({"x": np.arange(n, n + 5000)}) for n in (0, 5000))
    for part in (
        train(numbers),
        train(train(numbers).map(dict)),
        pipeline.concatenate([train(numbers), train(others)]),
    ):
        sizes = [len(list(each)) for each in part.split({"train": 0.9, "dev": 0.1}).values()]
        assert sum(sizes) == len(list(part))
        assert sizes[1] / sum(sizes) == pytest.approx(0.1, abs=0.02)

    # Adding a part of another corpus leaves the first corpus's held-out set as it was.
    grown = train(pipeline.concatenate([numbers, train(others)]))
    assert [e["x"] for e in grown if e["x"] < 5000] == [e["x"] for e in train(numbers)]


def test_a_path_falls_in_the_part_of_its_text():
    texts = pipeline.from_arrays({"path": [f"clips/{number}.wav" for number in range(40)]})
    paths = texts.map(lambda example: {"path": PurePosixPath(example["path"])})
    found = [[str(e["path"]) for e in d.split({"a": 0.5, "b": 0.5})["a"]] for d in (texts, paths)]
    assert found[0] == found[1]


def test_values_that_change_with_the_pass_decide_no_part():
    numbers, fractions = pipeline.from_arrays({"x": range(200)}), {"train": 0.8, "dev": 0.2}
    noisy = numbers.map(lambda example, rng: {**example, "noise": rng.random()}, seed=0)
    for changing in (noisy, numbers.shuffle().enumerate()):
        with pytest.raises(ValueError, match="examples would change parts"):
            list(changing.split(fractions)["train"])
        parts = changing.split(fractions, by="x")
        dev, train = ({each["x"] for each in parts[name].repeat(3)} for name in ("dev", "train"))
        assert dev.isdisjoint(train) and len(dev | train) == 200
