import json
import os
import sys

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column, everything, write_lines

from pipeline import ByteTokenizer, DataError, from_arrays, read_jsonl, read_tsv


def manifest(durations):
    return from_arrays({"path": [f"{i}.wav" for i in range(len(durations))], "duration": durations})


def paths_in(batches):
    return [path for batch in batches for path in batch["path"]]


def random_manifest(count):
    return manifest(np.random.default_rng(0).uniform(0.05, 12, count).round(2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bounds_are_inclusive_and_the_budget_is_in_their_unit(dtype):
    examples = manifest(np.array([0.1, 0.3, 0.1, 0.0, 0.11, 0.05], dtype)).enumerate()
    batches = examples.bucket([0.1, 0.3], max_tokens=0.3, by="duration")
    assert column(batches, "index") == [[1], [0, 2, 3], [4], [5]]


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 30.5},
        {"max_tokens": 30, "upper_bounds": [1, 2.5, 12]},
        {"batch_limits": 2, "upper_bounds": [1, 2, 12], "adjust_every_n": 9},
        {"batch_limits": 2, "num_buckets": 3},
    ],
)
def test_every_example_comes_once_within_the_budget(small_windows, options):
    batches = random_manifest(30).bucket(by="duration", **options)
    assert sorted(paths_in(batches)) == sorted(f"{i}.wav" for i in range(30))
    assert all(len(each) * max(each) <= 30.5 for each in column(batches, "duration"))
    assert_resumes_everywhere(batches, every=2)


def test_chosen_bounds_tell_apart_durations_below_one():
    batches = manifest([0.2, 0.8] * 4).bucket(max_tokens=1.6, by="duration")
    assert column(batches, "duration") == [[0.8, 0.8], [0.8, 0.8], [0.2] * 4]


def test_whole_numbers_beside_a_transcript(tmp_path):
    lines = [json.dumps({"samples": 16_000 * n, "text": "abc"[:n]}) for n in (1, 3, 1, 2)]
    examples = read_jsonl(write_lines(tmp_path / "a.jsonl", lines)).tokenize(ByteTokenizer())
    batches = examples.bucket([16_000, 48_000], 2, by="samples")
    assert [batch["text"].shape for batch in batches] == [(2, 2), (2, 4)]


def test_durations_written_with_and_without_a_fraction(tmp_path):
    lines = [json.dumps({"duration": each}) for each in (3, 1.5, 2)]
    batches = read_jsonl(write_lines(tmp_path / "a.jsonl", lines)).bucket([3], 3, by="duration")
    assert column(batches, "duration") == [[3, 1.5, 2]]


def test_bad_durations_are_named(tmp_path):
    for bad, cause in {-1.0: "no size", np.nan: "no size", 9.5: "room for 5"}.items():
        with pytest.raises(DataError, match=f"example 1: 'duration' is .*{cause}"):
            list(manifest([1.0, bad]).bucket([5], 2, by="duration"))
    iterator = iter(manifest([1.0, 9.5]).bucket([5], 2, by="duration", overlong="drop"))
    assert column(iterator, "duration") == [[1.0]]
    assert iterator.stats["filtered"] == {"overlong": 1}
    with pytest.raises(ValueError, match="needs sequences to cut"):
        list(manifest([1.0]).bucket([5], 2, by="duration", overlong="truncate"))
    texts = read_tsv(write_lines(tmp_path / "a.tsv", ["a.wav\t1.5"]), ["path", "duration"])
    with pytest.raises(ValueError, match="dtypes="):
        texts.bucket([5], 2, by="duration")
    with pytest.raises(TypeError, match="whole number"):
        from_arrays({"ids": [[1], [1, 2]]}).bucket([2.5], 2)


def decoding(examples, opened, ranks, rank):
    def decode(batch):
        opened.extend(batch["path"])
        return batch

    batches = examples.shuffle().bucket(max_tokens=60, by="duration").shard(ranks, rank)
    return batches.map(decode).prefetch(threads=0)


def test_a_rank_decodes_its_own_batches_as_it_needs_them():
    opened = []
    dataset = decoding(random_manifest(6000), opened, 8, 3)
    iterator = iter(dataset)
    head = [next(iterator) for _ in range(20)]
    assert len(opened) <= sum(len(batch["path"]) for batch in head) + 64
    state, tail = iterator.state_dict(), list(iterator)
    assert opened == paths_in(head + tail)
    assert len(opened) < 1.15 * 6000 / 8

    opened.clear()
    resumed = iter(dataset)
    resumed.load_state_dict(state)
    assert everything(resumed) == everything(tail)
    assert opened == paths_in(tail)


@pytest.mark.parametrize("count", [1, 5, 200])
def test_rows_of_padding_name_a_real_file_and_are_masked(count):
    opened, examples = [], random_manifest(count)
    ranks = [decoding(examples, opened, 4, rank) for rank in range(4)]
    batches = [batch for rank in ranks for batch in iter(rank)]
    paths = column(examples, "path")
    assert len(opened) > count
    assert set(opened) == set(paths)
    assert sorted(p for b in batches for p in b["path"][b["example_mask"]]) == sorted(paths)
    assert_resumes_everywhere(ranks[3])


def test_a_function_that_drops_the_mask_is_stopped():
    batches = random_manifest(1).bucket([12], 2, by="duration").shard(2, 1)
    with pytest.raises(ValueError, match="example_mask"):
        list(batches.map(lambda batch: {"audio": [len(path) for path in batch["path"]]}))


def test_the_ranks_of_a_step_get_one_bucket():
    batches = manifest([1.0, 1.0, 9.0, 9.0] * 4).bucket([1, 9], 2, by="duration")
    first, second = (column(batches.shard(2, rank), "duration") for rank in range(2))
    assert first == second


def test_paths_need_not_be_text(tmp_path):
    examples = from_arrays({"path": [tmp_path], "duration": [1.0]})
    (batch,) = examples.bucket([2], 2, by="duration").shard(2, 1)
    assert (batch["path"].tolist(), batch["example_mask"].tolist()) == ([tmp_path], [False])


@pytest.mark.skipif(sys.version_info < (3, 11), reason="errors have no notes")
def test_an_error_on_the_blank_rows_of_other_batches_says_so():
    batches = manifest([1.0]).batch(2).shard(2, 1)
    with pytest.raises(FileNotFoundError, match=r"rows of padding.*example_mask"):
        list(batches.map(lambda batch: {"size": [os.stat(path) for path in batch["path"]]}))
