"""The promises that hold for any recipe, checked on generated ones."""

import pickle

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, everything, write_lines
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline


def odd_length(example):
    return len(example["text"]) % 2


def with_noise(example, rng):
    return {**example, "noise": rng.random()}


def with_block_noise(columns, rng):
    return {**columns, "noise": rng.random(len(columns["text"]))}


KEEPING = {
    "shuffle": lambda d: d.shuffle(seed=1),
    "small shuffle": lambda d: d.shuffle(seed=2, buffer_size=4),
    "map": lambda d: d.map(with_noise, seed=3),
    "threaded map": lambda d: d.map(with_noise, seed=3, threads=2),
    "map_blocks": lambda d: d.map_blocks(with_block_noise, seed=4),
}
CHANGING = {
    "filter": lambda d: d.filter(odd_length),
    "repeat": lambda d: d.repeat(2),
    "take": lambda d: d.take(11),
    "skip": lambda d: d.skip(3),
}
SHAPES = {
    "examples": lambda d: d,
    "batch": lambda d: d.batch(3),
    "padded batch": lambda d: d.batch(4, pad_remainder=True).shuffle(),
    "dense": lambda d: d.pack({"text": 16}).batch(2),
    "dense, shuffled": lambda d: d.pack({"text": 20}).shuffle().batch(2, pad_remainder=True),
    "ordered": lambda d: d.pack({"text": 16}, strategy="ordered").batch(3),
    "bucket": lambda d: d.bucket([4, 8, 16], [4, 3, 2]),
    "chosen buckets": lambda d: d.bucket(max_tokens=32, num_buckets=3, flush_every_n=9),
}
LOSSY_SHAPES = {
    "concat": lambda d: d.pack({"text": 5}, strategy="concat").batch(2, drop_remainder=True),
    "split": lambda d: d.pack({"text": 4}, overlong="split"),
    "dropping buckets": lambda d: d.bucket([3, 9], 3, overlong="drop", drop_remainder=True),
    "repeated batches": lambda d: d.bucket(max_tokens=30).repeat(2).map(dict).skip(1),
}
LINES = st.lists(st.text("abé ", max_size=7), max_size=30)


def recipes(middle, shapes):
    return st.tuples(
        st.lists(st.sampled_from(list(middle)), max_size=3), st.sampled_from(list(shapes))
    )


def build(folder, lines, recipe):
    half = len(lines) // 2
    files = [write_lines(folder / "a", lines[:half]), write_lines(folder / "b", lines[half:])]
    dataset = pipeline.read_text(files).enumerate().tokenize(pipeline.ByteTokenizer())
    for name in [*recipe[0], recipe[1]]:
        dataset = (KEEPING | CHANGING | SHAPES | LOSSY_SHAPES)[name](dataset)
    return dataset


@given(lines=LINES, recipe=recipes(KEEPING, SHAPES))
def test_each_example_is_delivered_once_and_unpacks_whole(tmp_path, small_windows, lines, recipe):
    outputs = list(build(tmp_path, lines, recipe))
    if recipe[1] != "examples":
        outputs = [example for batch in outputs for example in pipeline.unpack(batch)]
    outputs.sort(key=lambda example: example["index"])
    assert [example["index"] for example in outputs] == list(range(len(lines)))
    assert [pipeline.ByteTokenizer().decode(e["text"][:-1]) for e in outputs] == lines


@settings(max_examples=60)
@given(lines=LINES, recipe=recipes(KEEPING | CHANGING, SHAPES | LOSSY_SHAPES))
def test_resuming_at_any_step_gives_the_same_tail(tmp_path, small_windows, lines, recipe):
    assert_resumes_everywhere(build(tmp_path, lines, recipe).prefetch(threads=0))


@given(lines=LINES, recipe=recipes(KEEPING | CHANGING, SHAPES | LOSSY_SHAPES))
def test_threads_and_block_sizes_change_nothing(tmp_path, small_windows, lines, recipe):
    dataset = build(tmp_path, lines, recipe)
    expected = everything(dataset.prefetch(threads=0))
    assert everything(dataset.prefetch(1, threads=3)) == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.sources.text.lines.BLOCK_BYTES", 1 << 20)
        patch.setattr("pipeline.stages.rowwise.calling._CALLS_PER_BLOCK", 100)
        patch.setattr("pipeline.stages.rowwise.tokenize.BLOCK_BYTES", 1)
        assert everything(dataset) == expected


@pytest.mark.parametrize("shape", SHAPES)
def test_outputs_belong_to_the_caller_and_match_the_spec(shape):
    sequences = pipeline.Ragged(np.arange(1, 61), np.arange(0, 61, 3))
    dataset = SHAPES[shape](pipeline.from_arrays({"text": sequences, "y": np.ones((20, 2))}))
    expected, spec = everything(dataset), dataset.spec
    for output, wanted in zip(dataset, expected, strict=True):
        assert everything([output]) == [wanted]
        for name, array in output.items():
            assert array.flags.c_contiguous and array.dtype == spec[name].dtype
            assert all(s in (None, n) for s, n in zip(spec[name].shape, array.shape, strict=True))
            array[...] = 0
    assert everything(dataset) == expected


def test_a_dataset_pickles(tmp_path):
    dataset = build(tmp_path, ["ab", "b", "aaa"], (["shuffle", "map"], "dense"))
    expected = everything(dataset)
    assert everything(pickle.loads(pickle.dumps(dataset))) == expected
