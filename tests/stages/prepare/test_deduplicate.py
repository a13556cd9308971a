import json
import tracemalloc
from itertools import islice

import numpy as np
import pytest

import pipeline
from pipeline.stages.prepare.seen import SeenHashes

KEYS = np.random.default_rng(0).integers(0, 700, 2000).tolist()
FIRSTS = sorted({key: n for n, key in reversed(list(enumerate(KEYS)))}.values())


@pytest.fixture
def corpus(tmp_path, small_windows):
    path = tmp_path / "a.tsv"
    path.write_text("".join(f"text {key}\t{n}\n" for n, key in enumerate(KEYS)))
    return pipeline.read_tsv(path, ["src", "n"], dtypes={"n": int}, header=False)


def numbers(outputs):
    return [int(each["n"]) for each in outputs]


def test_the_first_is_kept_in_every_pass_and_the_rest_are_counted(corpus):
    iterator = iter(corpus.deduplicate(by="src").repeat(2))
    assert numbers(iterator) == FIRSTS * 2
    assert iterator.stats["filtered"] == {"duplicate": 2 * (len(KEYS) - len(FIRSTS))}
    assert len(numbers(corpus.deduplicate())) == len(KEYS)


def test_a_later_shuffle_or_shard_keeps_the_same_examples(corpus):
    unique = corpus.deduplicate(by="src")
    for buffer_size in (None, 50):
        assert sorted(numbers(unique.shuffle(buffer_size=buffer_size))) == FIRSTS
    assert sorted(n for i in range(2) for n in numbers(unique.shard(2, i).shuffle())) == FIRSTS


@pytest.mark.parametrize("step", [1, 400, len(FIRSTS), 1000])
def test_resuming_remembers_what_was_seen(corpus, step):
    dataset = corpus.deduplicate(by="src").repeat(2)
    list(islice(first := iter(dataset), step))
    (second := iter(dataset)).load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert numbers(second) == (FIRSTS * 2)[step:]
    assert second.stats["filtered"] == {"duplicate": 2 * (len(KEYS) - len(FIRSTS))}


def test_resuming_is_refused_if_earlier_examples_have_changed(corpus):
    list(islice(first := iter(corpus.map(lambda e: e).deduplicate(by="src")), 300))
    second = iter(corpus.map(lambda e: {**e, "src": e["src"][:6]}).deduplicate(by="src"))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="reach deduplicate have changed"):
        next(second)


def test_examples_that_only_look_alike_are_kept(tmp_path):
    rows = [{"a": a, "b": b} for a, b in [("ab", "c"), ("a", "bc"), ("c", "ab"), ("", "x")]]
    rows = [*rows * 5000, {"a": None, "b": "x"}, {"a": "", "b": "x", "late": 1}]
    (tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert len(list(pipeline.read_jsonl(tmp_path / "a.jsonl").deduplicate())) == 6
    ids = pipeline.from_arrays({"ids": [[1], [1, 0], [], [0], [0, 1], [1]]})
    assert len(list(ids.deduplicate())) == 5
    nested = pipeline.from_arrays({"v": [[[1, 2]], [[1], [2]], [1, 2], [[]], [], None]})
    assert len(list(nested.deduplicate())) == 6


def test_an_endless_input_is_refused_and_len_does_not_read_the_values():
    dataset = pipeline.from_arrays({"n": np.arange(3)})
    with pytest.raises(ValueError, match=r"before repeat\(\)"):
        dataset.repeat().deduplicate()
    with pytest.raises(TypeError, match="no known length"):
        len(dataset.deduplicate())


@pytest.mark.parametrize("piece", [100, 5000])
def test_the_set_agrees_with_pythons(monkeypatch, piece):
    monkeypatch.setattr("pipeline.stages.prepare.seen._MOST_IN_A_PIECE", piece)
    monkeypatch.setattr("pipeline.stages.prepare.seen._LEAST_TO_INTERPOLATE", 20)
    rng, seen, expected = np.random.default_rng(1), SeenHashes(), set()
    for _ in range(400):
        hashes = rng.integers(0, 9000, rng.choice([0, 3, 40, 300]), np.uint64)
        hashes = hashes**2 * np.uint64(2**64 // 9000**2)  # Uneven, so that some guesses miss.
        new = [i for i, h in enumerate(hashes.tolist()) if not (h in expected or expected.add(h))]
        assert seen.add(hashes).tolist() == new


def test_the_set_takes_about_eight_bytes_a_member(monkeypatch):
    monkeypatch.setattr("pipeline.stages.prepare.seen._MOST_IN_A_PIECE", 1 << 14)
    rng, seen = np.random.default_rng(2), SeenHashes()
    tracemalloc.start()
    for _ in range(250):
        seen.add(rng.integers(0, 2**64, 2000, np.uint64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 500_000


def test_a_held_out_set_after_it_does_not_depend_on_storage(tmp_path):
    numbers = pipeline.from_arrays({"x": [*range(1000), *range(500)]})
    held_out = numbers.shuffle().deduplicate().take(100)
    train = numbers.snapshot(tmp_path).shuffle().deduplicate().skip(100)
    assert sorted(each["x"] for part in (held_out, train) for each in part) == list(range(1000))
