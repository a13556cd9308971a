import json
from itertools import islice

import pytest
from helpers import assert_resumes_everywhere, everything, write_lines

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
    assert len(json.dumps(state)) < 400
    iterator = iter(dataset)
    iterator.load_state_dict(state)
    calls.clear()
    assert len(list(iterator)) == 1000
    assert len(calls) < 1700
