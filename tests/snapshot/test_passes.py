"""The pass that writes, the passes that read, and what both must have in common."""

import json
import pickle
import pkgutil
import shutil
import threading
from itertools import islice

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column, counts_of, everything
from snapshot.looking import leftovers, manifests, shards

import pipeline
from pipeline import DataError

pytestmark = pytest.mark.usefixtures("small_blocks", "small_windows")


class Counted:
    """Counts its calls where the fingerprint does not look."""

    def __init__(self):
        self.calls = 0

    def __call__(self, row):
        self.calls += 1
        return row

    def __getstate__(self):
        return None


def numbers(count):
    return pipeline.from_arrays({"n": np.arange(count)})


def noisy(row, rng):
    return {**row, "noise": rng.integers(1000)}


def test_upstream_runs_once(cache, ids):
    counted = Counted()
    dataset = ids.map(counted).snapshot(cache)
    assert everything(dataset.repeat(2)) == 2 * everything(ids)
    assert everything(dataset) == everything(pipeline.read_snapshot(cache)) == everything(ids)
    assert counted.calls == len(dataset) == 300
    assert not leftovers(cache)


RECIPES = {
    "rows": lambda ids: ids.pack({"text": 64}),
    "batches": lambda ids: ids.enumerate().batch(16),
    "packed batches": lambda ids: ids.enumerate().pack({"text": 64}).batch(4),
    "buckets": lambda ids: ids.bucket([12, 30], 8),
    "shuffled": lambda ids: ids.shuffle(seed=1),
    "nothing": lambda ids: ids.filter(lambda row: False),
    "regrouped": lambda ids: ids.map_blocks(lambda block: {"text": block["text"][::1]}),
    "mixed": lambda ids: pipeline.mix([ids, ids.take(20)], [1, 1]),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_anything_can_be_stored(cache, ids, recipe):
    dataset = RECIPES[recipe](ids)
    expected = everything(dataset)
    assert everything(dataset.snapshot(cache)) == everything(dataset.snapshot(cache)) == expected
    stored = pipeline.read_snapshot(cache)
    assert everything(stored) == everything(stored[i] for i in range(len(stored))) == expected
    if recipe == "rows":
        assert everything(stored.batch(4)) == everything(dataset.batch(4))
    if "batches" in recipe:
        with pytest.raises(ValueError, match="batched already"):
            stored.batch(2)


def test_spec_knows_which_sizes_vary(cache, ids):
    for dataset in (ids, ids.pack({"text": 64}).batch(4, drop_remainder=True)):
        assert dataset.snapshot(cache).build().spec == dataset.spec
        assert pipeline.read_snapshot(cache).spec == dataset.spec
        shutil.rmtree(cache)


@pytest.mark.parametrize(
    "after",
    [
        lambda stored: stored.map(noisy, seed=1).repeat(2),
        lambda stored: stored.shuffle(seed=3).repeat(2).map(noisy, seed=1),
        lambda stored: stored.pack({"text": 64}).batch(2).shard(num_shards=2, index=1),
    ],
)
def test_output_depends_on_no_setting_and_not_on_warmth(tmp_path, ids, after, monkeypatch):
    expected = everything(after(ids.snapshot(tmp_path / "first")))
    settings = [
        {"num_writer_threads": 3, "num_reader_threads": 3},
        {"num_writer_threads": 0, "num_reader_threads": 0, "shard_size_bytes": 500},
        {"writer_buffer_size": 1, "reader_buffer_size": 1, "compression": "gzip"},
    ]
    for number, options in enumerate(settings):
        monkeypatch.setattr("pipeline.sources.text.lines.BLOCK_BYTES", 200 << 2 * number)
        dataset = after(ids.snapshot(tmp_path / str(number), **options))
        assert everything(dataset) == everything(dataset) == expected


def test_what_lies_above_runs_as_the_first_pass(cache, ids):
    drawn = ids.shuffle().map(noisy, seed=0)
    for mode in ("passthrough", "auto"):
        assert everything(drawn.snapshot(cache, mode=mode).repeat(2)) == 2 * everything(drawn)


def test_counts_survive(cache, ids):
    filtered = ids.filter(lambda row: len(row["text"]) > 12, reason="short")
    expected = iter(filtered)
    list(expected)
    stored = filtered.snapshot(cache)
    for make in (stored, stored, stored.shuffle(), None):
        iterator = iter(make or pipeline.read_snapshot(cache))
        list(iterator)
        assert counts_of(iterator) == counts_of(expected)


@pytest.mark.parametrize("warm", [False, True])
def test_resumes_everywhere(cache, ids, warm):
    dataset = ids.filter(lambda row: len(row["text"]) > 18).snapshot(cache)
    assert_resumes_everywhere((dataset.build() if warm else dataset).repeat(2), every=5)
    shutil.rmtree(cache)
    assert_resumes_everywhere(dataset.pack({"text": 64}).batch(2), every=3)


def test_resumes_everywhere_in_a_shuffle_and_a_part(cache, ids):
    assert_resumes_everywhere(ids.snapshot(cache).shuffle(buffer_size=50).batch(7), every=3)
    part = pipeline.read_snapshot(cache).shard(num_shards=3, index=1)
    assert_resumes_everywhere(part.shuffle(buffer_size=20), every=7)


@pytest.mark.parametrize("abandoned", [True, False])
def test_state_from_an_unfinished_write(cache, ids, abandoned):
    dataset = ids.snapshot(cache).map(noisy, seed=0).prefetch(threads=0)
    writing = iter(dataset)
    head, state = everything(writing, 40), json.dumps(writing.state_dict())
    assert not manifests(cache)
    if abandoned:
        writing.close()
    restored = iter(dataset)
    restored.load_state_dict(json.loads(state))
    tail = everything(restored)
    assert head + tail == everything(dataset)
    assert everything(writing) == ([] if abandoned else tail)
    assert counts_of(restored)["examples_read"] == 300
    assert (len(shards(cache)), leftovers(cache)) == (1, [])


def test_resuming_seeks(cache):
    dataset = numbers(2000).snapshot(cache, shard_size_bytes=2000).build()
    iterator = iter(dataset)
    everything(iterator, 1900)
    with shards(cache)[1].open("r+b") as early:
        early.write(b"damage to an early block")
    restored = iter(dataset)
    restored.load_state_dict(iterator.state_dict())
    assert column(restored, "n") == list(range(1900, 2000))


def test_a_shuffled_state_is_refused_by_other_content(cache):
    def recipe(least):
        return numbers(500).filter(lambda row: row["n"] >= least).snapshot(cache).shuffle()

    iterator, restored = iter(recipe(0)), iter(recipe(100))
    everything(iterator, 200)
    with pytest.raises(ValueError, match="other data"):
        restored.load_state_dict(iterator.state_dict())


def test_the_last_output_finds_the_snapshot_finished(cache, ids):
    iterator = iter(ids.snapshot(cache).prefetch(threads=0))
    assert len(list(islice(iterator, 300))) == len(pipeline.read_snapshot(cache))


@pytest.mark.parametrize("after", [lambda d: d.shuffle(), lambda d: d.shard(num_shards=2, index=0)])
def test_it_is_built_first_for_a_shuffle_or_a_shard(cache, ids, after):
    next(iter(after(ids.snapshot(cache)).prefetch(threads=0)))
    assert len(pipeline.read_snapshot(cache)) == 300


def test_shuffle_on_read(cache):
    def passes(seed):
        stored = numbers(200).snapshot(cache, shuffle_on_read=True, seed=seed)
        return column(stored.repeat(2), "n")

    first = passes(1)
    assert first == passes(1) != passes(2)
    assert first[:200] != first[200:]
    assert sorted(first[:200]) == sorted(first[200:]) == list(range(200)) != first[:200]


def test_a_shuffle_mixes_one_compressed_file(tmp_path, cache, monkeypatch):
    import gzip

    monkeypatch.undo()
    path = tmp_path / "sorted.txt.gz"
    path.write_bytes(gzip.compress("".join(f"{i}\n" for i in range(10_000)).encode()))
    stored = pipeline.read_text(path).snapshot(cache).shuffle(buffer_size=500)
    values = [int(row["text"]) for row in stored]
    assert sorted(values) == list(range(10_000))
    for some in (values[:1000], values[-1000:]):
        assert np.histogram(some, 10, (0, 10_000))[0].min() > 40


def test_a_stored_snapshot_is_a_source_with_chunks(cache):
    numbers(5000).snapshot(cache).build()
    stored = pipeline.read_snapshot(cache)
    parts = [stored.shard(num_shards=3, index=index) for index in range(3)]
    read = [column(part.shuffle(buffer_size=999), "n") for part in parts]
    assert list(map(len, read)) == list(map(len, parts))
    assert sorted(n for part in read for n in part) == list(range(5000))
    assert all(row["n"] == row["index"] for row in stored.enumerate().shuffle(buffer_size=999))
    assert sorted(column(stored.skip(1234).shuffle(buffer_size=999), "n")) == [*range(1234, 5000)]


def test_indexing(cache, ids):
    expected = everything(ids.batch(32))
    ids.snapshot(cache).build()
    for stored in (pipeline.read_snapshot(cache), ids.snapshot(cache)):
        stored[5]["text"][:] = 0
        assert everything([stored[5], stored[-1]]) == [everything(ids)[i] for i in (5, -1)]
        assert everything(stored.batch(32)[i] for i in range(10)) == expected
        with pytest.raises(IndexError):
            stored[300]


def test_outputs_belong_to_the_caller(cache, ids):
    def spoil(row):
        row["text"][:] = 0
        return True

    expected = everything(ids)
    for _ in range(2):
        assert all(map(spoil, ids.snapshot(cache)))
    assert everything(pipeline.read_snapshot(cache).filter(spoil)) == expected


def test_shards_keep_to_their_size(cache, ids):
    ids.snapshot(cache, shard_size_bytes=1000).build()
    sizes = [shard.stat().st_size for shard in shards(cache)]
    assert len(sizes) > 5
    assert 500 < min(sizes[:-1]) <= max(sizes) <= 1000


@pytest.mark.parametrize(
    ("side", "target"),
    [
        ("writer", "pipeline.snapshot.format.writing.encode_blocks"),
        ("reader", "pipeline.snapshot.format.index.decode_records"),
    ],
)
def test_threads_and_buffers_are_as_asked(cache, monkeypatch, side, target):
    real = pkgutil.resolve_name(target)

    def work_for_one_output(rows, size, least_calls):
        """The calls made, and the threads that made them, with the consumer at its first output."""
        shutil.rmtree(cache, ignore_errors=True)
        options = {f"{side}_buffer_size": rows, f"num_{side}_threads": size}
        dataset = numbers(3000).snapshot(cache, **options).prefetch(threads=0)
        dataset = dataset.build() if side == "reader" else dataset
        threads, called = [], threading.Condition()

        def noted(*arguments):
            with called:
                threads.append(threading.get_ident())
                called.notify_all()
                called.wait_for(lambda: len(set(threads)) >= size, 30)  # No thread takes all.
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(target, noted)
            with iter(dataset) as iterator:
                next(iterator)
                with called:
                    assert called.wait_for(lambda: len(threads) >= least_calls, 30)
        return len(threads), len(set(threads))

    assert work_for_one_output(rows=1, size=1, least_calls=1) <= (2, 1)
    assert work_for_one_output(rows=1000, size=3, least_calls=11)[1] == 3


def test_prefixes(tmp_path, cache, ids):
    ids.snapshot(cache, writer_path_prefix=tmp_path / "written").build()
    assert manifests(cache)
    assert not shards(cache)
    (shard,) = shards(tmp_path / "written")
    assert str(shard).startswith(f"{tmp_path}/written{cache}/")
    (tmp_path / "written").rename(tmp_path / "mounted")
    prefix = {"reader_path_prefix": tmp_path / "mounted"}
    assert everything(ids.snapshot(cache, **prefix)) == everything(ids)
    assert everything(pipeline.read_snapshot(cache, **prefix)) == everything(ids)


def test_modes(cache, ids):
    counted = Counted()

    def calls_in(mode):
        counted.calls = 0
        stored = ids.map(counted).snapshot(cache, mode=mode)
        assert everything(stored.repeat(2)) == 2 * everything(ids)
        return counted.calls

    with pytest.raises(FileNotFoundError, match="no finished snapshot"):
        calls_in("read")
    assert (calls_in("passthrough"), cache.exists()) == (600, False)
    assert [calls_in(mode) for mode in ("write", "write", "read", "auto")] == [300, 300, 0, 0]
    assert (len(shards(cache)), leftovers(cache)) == (1, [])


def test_a_rewrite_does_not_disturb_a_reader(cache, ids):
    ids.snapshot(cache).build()
    stored = pipeline.read_snapshot(cache).prefetch(threads=0)
    reading = iter(stored)
    head = everything(reading, 5)
    ids.snapshot(cache, mode="write").build()
    assert head + everything(reading) == everything(stored) == everything(ids)


def test_snapshots_of_snapshots(tmp_path, ids):
    dataset = ids.snapshot(tmp_path / "ids").pack({"text": 64}).snapshot(tmp_path / "rows")
    assert everything(dataset.build()) == everything(ids.pack({"text": 64}))
    shutil.rmtree(tmp_path / "ids")
    assert everything(dataset) == everything(ids.pack({"text": 64}))
    assert not (tmp_path / "ids").exists()


def test_pickling(cache, ids):
    for dataset in (ids.snapshot(cache).build(), pipeline.read_snapshot(cache)):
        dataset[0]
        assert everything(pickle.loads(pickle.dumps(dataset))) == everything(ids)


def test_an_error_comes_after_the_rows_before_it(cache, corpus):
    corpus.write_bytes(corpus.read_bytes() + b"\xff\n")
    iterator = iter(pipeline.read_text(corpus).snapshot(cache))
    assert len(everything(iterator, 300)) == 300
    with pytest.raises(DataError, match="line 301"):
        next(iterator)
    with pytest.raises(FileNotFoundError, match="no finished snapshot"):
        pipeline.read_snapshot(cache)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lz4"},
        {"mode": "append"},
        {"shard_size_bytes": 0},
        {"num_reader_threads": -2},
        {"writer_buffer_size": 1.5},
        {"pending_snapshot_expiry_seconds": 0},
        {"snapshot_name": 3},
    ],
)
def test_wrong_arguments(cache, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        numbers(1).snapshot(cache, **options)


def test_an_endless_dataset_is_refused(cache):
    with pytest.raises(ValueError, match="endless, because of repeat"):
        numbers(3).repeat().batch(2).snapshot(cache)
    assert column(numbers(3).repeat().take(4).snapshot(cache), "n") == [0, 1, 2, 0]


def test_read_snapshot_pads_with_the_values_that_the_recipe_had(tmp_path):
    texts = pipeline.from_arrays({"text": ["a", "some longer words"]})
    tokenizer = pipeline.ByteTokenizer()
    masked = texts.tokenize(tokenizer).mask_tokens(tokenizer, mask_id=3)
    masked.snapshot(tmp_path).build()
    (batch,) = pipeline.read_snapshot(tmp_path).batch(2)
    assert set(batch["labels"][0, 2:].tolist()) == {-100}
