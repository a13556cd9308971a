import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from helpers import assert_resumes_everywhere, everything, write_lines
from servers import serving

import pipeline


def recipe(path, length=32, tokenizer=None, function=dict):
    examples = (
        pipeline.read_text(path).map(function).tokenize(tokenizer or pipeline.ByteTokenizer())
    )
    return examples.shuffle(seed=1).repeat(2).pack({"text": length}).batch(4)


@pytest.fixture
def path(tmp_path):
    return write_lines(tmp_path / "lines.txt", range(300))


def state_after(dataset, steps):
    iterator = iter(dataset)
    assert len(list(islice(iterator, steps))) == steps
    return iterator.get_state()


def test_resumes_through_read_ahead(path):
    assert_resumes_everywhere(recipe(path))


def test_moved_files_edited_functions_and_threads_do_not_matter(path):
    state, tail = state_after(recipe(path), 3), everything(recipe(path))[3:]
    moved = path.rename(path.with_name("moved.txt"))
    iterator = iter(recipe(moved, function=lambda example: example).prefetch(2, threads=1))
    iterator.set_state(state)
    assert everything(iterator) == tail


def test_state_of_another_recipe_is_refused(path):
    state = state_after(recipe(path), 1)
    others = {
        "pack had other": recipe(path, length=33),
        "tokenize had other": recipe(path, tokenizer=pipeline.AsciiTokenizer()),
        "other stages": recipe(path).take(9),
        "read_text had other": recipe(write_lines(path.with_name("other"), range(301))),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            iter(other).load_state_dict(state)
    for message, wrong in {"version 99": {**state, "version": 99}, "not an iterator": {}}.items():
        with pytest.raises(ValueError, match=message):
            iter(recipe(path)).load_state_dict(wrong)


def test_a_running_iterator_can_go_back(path):
    iterator = iter(recipe(path))
    next(iterator)
    state, tail = iterator.state_dict(), everything(iterator)
    iterator.load_state_dict(state)
    assert everything(iterator) == tail


def test_restoring_costs_a_buffer_and_not_the_position(tmp_path):
    calls = []
    path = write_lines(tmp_path / "lines.txt", range(10_000))
    dataset = pipeline.read_text(path).map(lambda e: calls.append(1) or e).shuffle(buffer_size=100)
    state = state_after(dataset, 9000)
    assert len(json.dumps(state)) < 600
    iterator = iter(dataset)
    iterator.load_state_dict(state)
    calls.clear()
    assert len(list(iterator)) == 1000
    assert len(calls) < 1700


def refusal(state, dataset):
    with pytest.raises(ValueError, match="does not fit") as caught:
        iterator = iter(dataset)
        iterator.load_state_dict(json.loads(json.dumps(state)))
        next(iterator)
    return str(caught.value)


def test_a_refusal_names_the_parameter_with_its_old_and_new_values(path):
    def mixture(seed):
        lines = pipeline.read_text(path)
        return pipeline.mix({"web": lines, "code": lines.shuffle(seed=seed)})

    state = state_after(recipe(path), 1)
    assert "lengths.text was 32 and is now 33" in refusal(state, recipe(path, length=33))
    message = refusal(state_after(mixture(1), 1), mixture(2))
    assert "source 'code': shuffle had other parameters: seed was 1 and is now 2" in message
    renamed = pipeline.mix(dict.fromkeys(["web", "news"], pipeline.read_text(path)))
    message = refusal(state_after(mixture(1), 1), renamed)
    assert "had source 'web', source 'code'; it now has source 'web', source 'news'" in message


def test_files_that_changed_places_or_content_are_named(tmp_path):
    lines = [f"{number:07}" for number in range(40_000)]
    first, _ = (
        write_lines(tmp_path / "a", lines[:20_000]),
        write_lines(tmp_path / "b", lines[20_000:]),
    )
    state = state_after(pipeline.read_text(tmp_path / "?").shuffle(), 100)
    first.rename(tmp_path / "c")
    message = refusal(state, pipeline.read_text(tmp_path / "?").shuffle())
    assert "file 1 was 'a' (160,000 bytes" in message and "is now 'b'" in message
    (tmp_path / "c").unlink()
    lines[3000], lines[6000] = lines[6000], lines[3000]
    write_lines(first, lines[:20_000])
    assert "file 1 was 'a'" in refusal(state, pipeline.read_text(tmp_path / "?").shuffle())


@pytest.mark.parametrize(
    "source",
    [
        lambda values: pipeline.from_arrays({"x": values}),
        lambda values: pipeline.from_iterable(lambda: ({"x": x} for x in values)),
    ],
)
def test_other_data_in_memory_is_refused(source):
    state = state_after(source(range(2000)).shuffle(), 700)
    assert "had other data" in refusal(state, source(range(1999, -1, -1)).shuffle())


@pytest.mark.parametrize(
    "later",
    [
        lambda d, _: d,
        lambda d, _: d.shuffle(),
        lambda d, _: d.shard(3, 1),
        lambda d, _: d.batch(4).map(dict),
        lambda d, _: d.shuffle().batch(4).map(dict).shard(2, 1),
        lambda d, folder: d.snapshot(folder),
        lambda d, folder: d.snapshot(folder).shuffle(),
    ],
)
def test_an_edited_filter_that_keeps_other_rows_is_refused(later, tmp_path):
    def keeping(parity):
        numbers = pipeline.from_arrays({"x": range(9000)})
        return later(numbers.filter(lambda e: e["x"] % 2 == parity), tmp_path)

    assert refusal(state_after(keeping(0), 5), keeping(1))


def without(dropped, count=600):
    numbers = pipeline.from_arrays({"x": range(count), "ids": [[1, 2]] * count})
    return numbers.filter(lambda e: e["x"] != dropped)


@pytest.mark.parametrize(
    "later",
    [
        lambda d, _: d,
        lambda d, _: d.shuffle(),
        lambda d, _: d.shuffle().batch(4).shard(2, 1),
        lambda d, _: d.pack({"ids": 8}),
        lambda d, _: d.pack({"ids": 7}, strategy="concat").map(dict).batch(2),
        lambda d, folder: d.snapshot(folder),
        lambda d, folder: d.snapshot(folder).shuffle(),
    ],
)
def test_an_edited_filter_that_keeps_as_many_rows_is_refused(later, tmp_path):
    state = state_after(later(without(5), tmp_path), 6)
    assert "digest" in refusal(state, later(without(7), tmp_path))


def test_an_edit_outside_the_window_is_refused_if_it_changes_a_held_out_set():
    def training(dropped):
        return without(dropped, 40_000).shuffle(buffer_size=200).skip(100)

    state = state_after(training(5), 39_000)
    for dropped in (6, None):
        assert "held-out set would leak" in refusal(state, training(dropped))


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_snapshot_is_compared_by_all_its_content(in_parts, tmp_path):
    def stored(lines, **options):
        lines = pipeline.read_text(write_lines(tmp_path / "a.txt", lines))
        with ThreadPoolExecutor(1) as executor:
            lines.snapshot(tmp_path / "cache", **options).build(executor if in_parts else None)
        return pipeline.read_snapshot(tmp_path / "cache")

    lines = [f"{number:07}" for number in range(3000)]
    state = state_after(stored(lines), 50)
    iterator = iter(stored(lines, mode="write"))
    iterator.load_state_dict(state)
    assert next(iterator)["text"] == lines[50]
    lines[20], lines[70] = lines[70], lines[20]
    assert "the digest of its" in refusal(state, stored(lines))


def test_a_generator_that_gives_other_examples_is_refused():
    def skipping(dropped):
        return pipeline.from_iterable(lambda: ({"x": x} for x in range(5000) if x != dropped))

    assert "had other data" in refusal(state_after(skipping(1000), 1005), skipping(1010))


def test_lines_that_moved_within_a_small_remote_file_are_noticed(tmp_path):
    pytest.importorskip("fsspec")
    lines = [f"{number:07}" for number in range(40_000)]
    write_lines(tmp_path / "a.txt", lines)
    with serving(tmp_path) as site:
        state = state_after(pipeline.read_text(f"{site.url}/a.txt"), 4000)
        iter(pipeline.read_text(tmp_path / "a.txt")).load_state_dict(state)
        lines[3000], lines[6000] = lines[6000], lines[3000]
        write_lines(tmp_path / "a.txt", lines)
        assert "file 1 was 'a.txt'" in refusal(state, pipeline.read_text(f"{site.url}/a.txt"))


@pytest.mark.parametrize("seed", range(3))
def test_a_shuffle_notices_lines_that_moved_within_a_large_file(seed, tmp_path, monkeypatch):
    for limit in ("_MOST_HASHED_BYTES", "_MOST_FETCHED_BYTES"):
        monkeypatch.setattr(f"pipeline.iteration.identity.{limit}", 0)
    lines = ["x" * (1 + number % 7) for number in range(40_000)]
    path = write_lines(tmp_path / "a.txt", lines)
    state = state_after(pipeline.read_text(path).shuffle(seed=seed), 4000)
    lines[3000:6000] = sorted(lines[3000:6000])
    assert refusal(state, pipeline.read_text(write_lines(path, lines)).shuffle(seed=seed))


def test_shuffled_passes_resume_on_another_number_of_ranks():
    passes = pipeline.from_arrays({"x": range(44)}).shuffle().repeat(10)
    before = [everything(passes.shard(5, rank), 30) for rank in range(5)]
    rest = iter(passes.shard(1, 0))
    rest.load_state_dict(state_after(passes.shard(5, 3), 30))
    delivered = [row["x"] for rows in (*before, everything(rest)) for row in rows]
    assert sorted(delivered) == sorted([*range(44)] * 10)


def test_ranks_that_fell_out_of_step_do_not_resume_on_another_number():
    passes = pipeline.from_arrays({"x": range(44)}).repeat(10)
    iterator = iter(passes.shard(3, 0))
    iterator.load_state_dict(state_after(passes.shard(5, 3), 30))
    with pytest.raises(ValueError, match="only on 5 shards"):
        next(iterator)


@pytest.mark.parametrize("count", [1000, 30_000])
@pytest.mark.parametrize(
    "later", [lambda d: d, lambda d: d.batch(10), lambda d: d.repeat(1).batch(10).map(dict)]
)
def test_an_edited_filter_is_refused_before_anything_is_delivered(later, count):
    iterator = iter(later(without(0, count).shuffle()))
    iterator.load_state_dict(state_after(later(without(-1, count).shuffle()), 50))
    for _ in range(2):  # Trying again must not get past the check either.
        with pytest.raises(ValueError, match="does not fit"):
            next(iterator)
