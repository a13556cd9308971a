"""A default shuffle mixes a whole pass, and a split after it depends on the seed alone."""

import gzip
import itertools
import resource
import signal
import tempfile

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column, everything, write_lines

import pipeline
from pipeline import from_arrays, from_iterable, mix

COUNT = 3000
NUMBERS = from_arrays({"x": np.arange(COUNT)})


def generated():
    return from_iterable(lambda: ({"x": x} for x in range(COUNT)))


def compressed(folder, files):
    for number, part in enumerate(np.array_split(np.arange(COUNT), files)):
        text = "".join(f"{x}\n" for x in part)
        (folder / f"{number:03}.tsv.gz").write_bytes(gzip.compress(text.encode()))
    return pipeline.read_tsv(folder / "*.gz", ["x"], dtypes={"x": int})


def plain_file(folder):
    return pipeline.read_tsv(write_lines(folder / "a.tsv", range(COUNT)), ["x"], dtypes={"x": int})


def values(dataset):
    return np.concatenate([np.ravel(output["x"]) for output in dataset])


@pytest.fixture(params=["in memory", "on disk"])
def small_copies(request, monkeypatch, small_windows):
    if request.param == "on disk":
        monkeypatch.setattr("pipeline.stages.order.copy.HELD_ROWS", 500)
        monkeypatch.setattr("pipeline.stages.order.copy.CHUNK_ROWS", 8)


IN_ORDER = {
    "a generator": lambda _: generated(),
    "one compressed file": lambda folder: compressed(folder, 1),
    "a few compressed files": lambda folder: compressed(folder, 3).map(dict),
    "batches": lambda _: NUMBERS.batch(3),
    "a mixture": lambda _: mix([NUMBERS.take(300), NUMBERS.skip(300)]),
    "a mixture of unknown length": lambda _: mix([generated().take(300), NUMBERS.skip(300)]),
    "a count after map_blocks": lambda _: NUMBERS.map_blocks(dict).enumerate().select("x"),
    "a local shuffle": lambda _: generated().shuffle(buffer_size=5),
}


@pytest.mark.parametrize("above", IN_ORDER)
def test_a_default_shuffle_mixes_the_whole_pass(above, tmp_path, small_copies):
    shuffled = IN_ORDER[above](tmp_path).shuffle(seed=1).repeat(2)
    first, second = values(shuffled).reshape(2, COUNT)
    assert sorted(first) == sorted(second) == list(range(COUNT))
    assert abs(np.corrcoef(first, np.arange(COUNT))[0, 1]) < 0.15
    assert all(0.02 < (fifth < 300).mean() < 0.25 for fifth in first.reshape(5, -1))
    assert (first != second).mean() > 0.9
    assert_resumes_everywhere(shuffled.prefetch(threads=0), every=2203)


def test_a_copy_is_made_once_and_seeded_functions_still_draw_anew(small_copies):
    calls = []
    source = from_iterable(lambda: calls.append(1) or ({"x": x} for x in range(600)))
    drawn = source.map(lambda _, rng: {"x": rng.random()}, seed=0).shuffle().repeat(3)
    assert (len(set(values(drawn))), len(calls)) == (1800, 1)


def test_many_compressed_files_and_an_explicit_buffer_need_no_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.stages.order.copy.HELD_ROWS", 10)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert len(values(compressed(tmp_path, 120).shuffle())) == COUNT
    endless = from_iterable(lambda: ({"x": x} for x in itertools.count()))
    assert max(values(endless.shuffle(buffer_size=30).take(10))) < 30


def test_a_disk_without_room_for_the_copy_is_a_clear_error(monkeypatch):
    monkeypatch.setattr("pipeline.stages.order.copy.HELD_ROWS", 500)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(OSError, match=r"ran out of room.*TMPDIR.*buffer_size"):
            next(iter(generated().shuffle()))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("buffer_size", [None, 50])
def test_a_shuffle_does_not_change_where_a_mixture_stops(buffer_size):
    mixed = mix([NUMBERS.take(100), NUMBERS.skip(100)], stop="first")
    assert sorted(values(mixed.shuffle(buffer_size=buffer_size))) == sorted(values(mixed))


def with_text(example):
    return {**example, "text": "a" * (example["x"] % 50)}


STORED_AS = {
    "a file": lambda folder: plain_file(folder).shuffle(seed=3),
    "a buffer": lambda folder: plain_file(folder).shuffle(seed=3, buffer_size=40),
    "compressed files": lambda folder: compressed(folder, 2).shuffle(seed=3),
    "a generator": lambda _: generated().shuffle(seed=3),
    "a snapshot": lambda folder: NUMBERS.map(with_text).snapshot(folder).shuffle(seed=3),
    "a later snapshot": lambda folder: NUMBERS.shuffle(seed=3).map(with_text).snapshot(folder),
    "later stages": lambda _: NUMBERS.shuffle(seed=3).filter(bool).map(with_text).enumerate(),
    "another shuffle": lambda _: NUMBERS.shuffle(seed=9).shuffle(seed=3),
}


@pytest.mark.parametrize("stored", STORED_AS)
def test_the_members_of_a_split_depend_only_on_the_seed(stored, tmp_path):
    held_out = set(values(NUMBERS.shuffle(seed=3).take(200)))
    shuffled = STORED_AS[stored](tmp_path)
    assert set(values(shuffled.take(200))) == held_out
    assert set(values(shuffled.skip(200).repeat(2))) == set(range(COUNT)) - held_out


def test_cuts_of_one_shuffle_nest_and_span_the_source():
    shuffled = NUMBERS.shuffle(seed=3)
    test, dev = set(values(shuffled.take(100))), set(values(shuffled.skip(100).take(50)))
    assert test | dev == set(values(shuffled.take(150))) and len(test | dev) == 150
    assert min(test) < 200 and max(test) > COUNT - 200
    assert len(test & set(values(NUMBERS.shuffle(seed=4).take(100)))) < 15
    assert column(shuffled.enumerate().skip(100).take(3), "index") == [100, 101, 102]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_split_freezes_seeded_filters_and_nothing_else(shuffled):
    def draw(name):
        return lambda example, rng: {**example, name: rng.random()}

    kept = NUMBERS.map(draw("before"), seed=1).filter(lambda _, rng: rng.random() < 0.5, seed=2)
    kept = (kept.shuffle() if shuffled else kept).map(draw("after"), seed=3)
    rows = everything(kept.take(200).map(draw("last"), seed=4).repeat(2))
    counts = {name: len({row[name] for row in rows}) for name in rows[0]}
    assert counts == {"x": 200, "before": 400, "after": 400, "last": 400}


def test_a_filter_of_random_draws_cannot_leak_through_a_split():
    drawn = NUMBERS.map(lambda e, rng: {**e, "draw": rng.random()}, seed=0)
    kept = drawn.filter(lambda example: example["draw"] < 0.5)
    assert not set(values(kept.take(500).repeat(6))) & set(values(kept.skip(500).repeat(6)))
    with pytest.raises(pipeline.DataError, match="would leak"):
        values(kept.shuffle().take(500).repeat(6))


@pytest.mark.parametrize(
    "counted", [lambda d: d.shard(2, 1), lambda d: d.skip(7), lambda d: d.enumerate()]
)
def test_a_seeded_filter_of_a_snapshot_keeps_its_members_when_a_shuffle_follows(counted, tmp_path):
    kept = counted(NUMBERS.snapshot(tmp_path)).filter(lambda _, rng: rng.random() < 0.5, seed=1)
    assert sorted(column(kept.shuffle(), "x")) == column(kept, "x")


def test_a_shuffled_mixture_has_one_order_before_and_after_its_snapshot_is_written(tmp_path):
    stored = pipeline.read_text(write_lines(tmp_path / "a", range(20))).snapshot(tmp_path / "cache")
    mixed = mix([stored, from_arrays({"text": list("abcdef")})]).shuffle()
    assert everything(mixed) == everything(mixed)
