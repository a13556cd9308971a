"""What a function returns keeps one dtype, and keeps padding apart from data."""

import numpy as np
import pytest
from helpers import assert_resumes_everywhere

import pipeline
from pipeline import DataError, from_arrays

NUMBERS = from_arrays({"x": np.arange(2000)})


@pytest.mark.parametrize("wrap", [lambda y: y, lambda y: [y, y]])
def test_later_values_take_the_first_dtype_also_after_resuming(wrap):
    dataset = NUMBERS.map(lambda e: {"y": wrap(0.5 if e["x"] == 0 else 1)}).batch(100)
    assert {batch["y"].dtype for batch in dataset} == {np.dtype(float)}
    assert_resumes_everywhere(dataset, every=7)


def test_a_value_that_the_first_dtype_cannot_hold_is_an_error_after_the_rows_before_it():
    rows = []
    with pytest.raises(DataError, match=r"example 1500: .*'y' began as int64.* 0\.5"):
        rows.extend(NUMBERS.map(lambda e: {"y": 0.5 if e["x"] == 1500 else 1}))
    assert len(rows) == 1500


def test_functions_of_blocks_and_of_batches_keep_one_dtype_too():
    def halved_late(columns):
        return {"x": columns["x"] / 2 if columns["x"][0] > 5000 else columns["x"]}

    numbers = from_arrays({"x": np.arange(9000)})
    for dataset in (numbers.map_blocks(halved_late), numbers.batch(2).map(halved_late)):
        with pytest.raises(DataError, match="'x' began as int64"):
            list(dataset)


@pytest.mark.parametrize("value", [np.int32(3), np.ones(3, np.int32)])
def test_a_result_of_none_leaves_the_other_examples_their_dtype(value):
    some = NUMBERS.map(lambda e: {**e, "y": None if e["x"] % 700 == 1 else value})
    assert [e["x"] for e in some if e["y"] is None] == [1, 701, 1401]
    kept = some.filter(lambda e: e["y"] is not None)
    for batches in (kept.batch(50), kept.shuffle().bucket(max_tokens=90, by="y")):
        assert {batch["y"].dtype.name for batch in batches} == {"int32"}
        assert sum(len(batch["y"]) for batch in batches) == 1997
    with pytest.raises(DataError, match=r"example 1: 'y' is null.*filter"):
        list(some.batch(50))


def test_a_mixture_has_one_dtype_after_its_wider_source_has_ended():
    narrow, wide = (from_arrays({"x": np.zeros(n, t)}) for n, t in ((40_000, "i2"), (5, "i8")))
    assert {batch["x"].dtype.name for batch in pipeline.mix([narrow, wide]).batch(500)} == {"int64"}


LABELLED = from_arrays({"input_ids": [[5, 6]] * 9, "labels": [1] * 9}).batch(4)
SEQUENCES = from_arrays({"ids": [[5, 6]] * 9})


@pytest.mark.parametrize(
    "dataset",
    [
        LABELLED.map(lambda b: {"input_ids": b["input_ids"], "labels": b["labels"]}),
        LABELLED.map(lambda b: {k: v for k, v in b.items() if k in ("input_ids", "labels")}),
        LABELLED.map(lambda b, rng: {"labels": b["labels"] + rng.random()}, seed=0),
        LABELLED.map(lambda b: {"labels": b["labels"], "class_weight": 0.5 + b["labels"]}),
        LABELLED.map(
            lambda b: {"labels": b["labels"], "attention_mask": b["input_ids_segment_ids"]}
        ),
        LABELLED.unbatch()
        .batch(4, pad_values={"input_ids": 1})
        .map(lambda b: {k: b[k] for k in ("input_ids", "labels")}),
        SEQUENCES.batch(4).select("ids"),
        SEQUENCES.pack({"ids": 2}).map(lambda row: {"ids": row["ids"]}),
    ],
)
def test_dropping_the_marks_on_padding_is_an_error_with_its_remedy(dataset):
    with pytest.raises(ValueError, match=r"padding.*Keep .*drop_remainder"):
        list(dataset.shard(2, 1))


def test_a_function_may_keep_the_marks_or_apply_them():
    kept = LABELLED.map(lambda b: {name: b[name] for name in ("labels", "example_mask")})
    assert [b["example_mask"].sum() for b in kept.shard(2, 1)] == [4, 0]
    applied = LABELLED.map(lambda b: {"labels": np.where(b["example_mask"], b["labels"], -100)})
    assert [b["labels"].max() for b in applied.shard(2, 1)] == [1, -100]
    filled = LABELLED.unbatch().batch(4, pad_values={"labels": -100})
    labels = filled.map(lambda b: {"labels": b["labels"]})
    assert [b["labels"].max() for b in labels.shard(2, 1)] == [1, -100]
    weighted = LABELLED.map(lambda b: {"labels": b["labels"], "weights": 0.5 * b["labels"]})
    assert [b["weights"].max() for b in weighted.shard(2, 1)] == [0.5, 0]


@pytest.mark.parametrize(
    "shape",
    [
        lambda d: d.pack({"src": 4, "tgt": 4}, overlong="split"),
        lambda d: d.bucket([4], 2, overlong="split"),
    ],
)
def test_splitting_never_parts_a_target_from_its_source(shape):
    pairs = from_arrays({"src": [[5, 6], [5, 6, 1]], "tgt": [[5], [5, 6, 7, 8, 9, 1]]})
    with pytest.raises(DataError, match=r"example 1: .*'src' and 'tgt'"):
        list(shape(pairs))


def test_labels_of_padding_are_caught_whatever_added_it_and_whatever_else_changes(tmp_path):
    examples = pipeline.from_arrays({"ids": [[1, 2]] * 5, "label": [1] * 5, "kilos": [70.0] * 5})
    dealt, rng = examples.batch(4).shard(2, 1), np.random.default_rng(0)
    dealt.snapshot(tmp_path).build()
    for batches, more in [
        (examples.batch(4, pad_remainder=True), lambda batch: {}),
        (examples.bucket([2], 4, pad_remainder=True), lambda batch: {}),
        (pipeline.read_snapshot(tmp_path), lambda batch: {}),
        (dealt, lambda batch: {"noise": rng.random(4)}),
        (dealt, lambda batch: {"body_weight": batch["kilos"]}),
    ]:
        unmarked = batches.map(
            lambda b, more=more: {"ids": b["ids"], "labels": b["label"], **more(b)}
        )
        with pytest.raises(ValueError, match=r"padding.*Keep .*drop_remainder"):
            list(unmarked)
    tokens = examples.batch(4, pad_remainder=True).map(lambda batch: {"ids": batch["ids"]})
    assert [batch["ids"].sum() for batch in tokens] == [12, 3]
