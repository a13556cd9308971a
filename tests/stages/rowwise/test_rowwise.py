import numpy as np
import pytest
from helpers import column, counts_of

import pipeline
from pipeline import from_arrays

PAIRS = from_arrays({"src": ["Ab", "c"], "tgt": ["d", ""], "n": [1, 2]})


def test_examples_keep_their_python_types():
    values = {"text": "é", "raw": b"\xff", "nested": {"a": [1, None]}, "words": ["a"], "none": None}
    assert list(PAIRS.map(lambda _: values)) == [values, values]


def test_a_function_cannot_change_the_source():
    def spoil(example):
        example["ids"][:] = 0
        return example

    ids = from_arrays({"ids": np.ones((2, 2), int)})
    assert column(ids.map(spoil), "ids") == column(ids.map_blocks(spoil), "ids") == [[0, 0]] * 2
    assert column(ids, "ids") == [[1, 1]] * 2


def test_seeded_functions_draw_by_example_and_pass_not_by_order():
    noisy = from_arrays({"x": range(50)}).map(lambda e, rng: {**e, "r": rng.random()}, seed=1)
    draws = column(noisy, "r")
    assert [draws[e["x"]] for e in noisy.shuffle()] == column(noisy.shuffle(), "r")
    assert len(set(column(noisy.repeat(2), "r"))) == 100


def test_filters_are_counted_by_reason():
    numbers = from_arrays({"x": range(10)}).filter(lambda e: e["x"] % 2, reason="even")
    kept = iter(numbers.map_blocks(lambda c: {"x": c["x"][c["x"] > 3]}))
    assert column(kept, "x") == [5, 7, 9]
    assert counts_of(kept) == {
        "examples_read": 10,
        "filtered": {"even": 5, "map_blocks": 2},
        "delivered": {"examples": 3, "tokens": 0},
    }
    assert {"filter", "map_blocks"} <= kept.stats["seconds"].keys()


def test_select_rename_and_blocks():
    (block,) = PAIRS.rename({"src": "tgt", "tgt": "src"}).select("n", "tgt").blocks()
    assert {name: values.tolist() for name, values in block.items()} == {
        "n": [1, 2],
        "tgt": ["Ab", "c"],
    }
    with pytest.raises(ValueError, match="share a name"):
        PAIRS.rename(src="n")
    with pytest.raises(ValueError, match="no column 'x'"):
        list(PAIRS.map(dict).select("x"))


def test_tokenize_chooses_columns_and_special_ids():
    ascii = pipeline.AsciiTokenizer()
    both = iter(PAIRS.tokenize(ascii))
    assert [(e["src"].tolist(), e["tgt"].tolist()) for e in both] == [
        ([5, 6, 2], [8, 2]),
        ([7, 2], [2]),
    ]
    assert both.stats["tokens"] == {"src": 5, "tgt": 3}
    one = PAIRS.tokenize({"tgt": ascii}, bos=True, eos=False)
    assert (column(one, "src"), column(one, "tgt")) == (["Ab", "c"], [[1, 8], [1]])
    assert one.spec == {"src": (str, ()), "tgt": (np.int32, (None,)), "n": (np.int64, ())}
    with pytest.raises(ValueError, match="no column holds text"):
        PAIRS.tokenize(ascii).tokenize(ascii)


def test_a_function_that_returns_the_wrong_thing():
    with pytest.raises(TypeError, match="must return a dict"):
        list(PAIRS.map(lambda e: None))
    with pytest.raises(pipeline.DataError, match="example 1: map returned the columns"):
        list(PAIRS.map(lambda e: {e["src"]: 1}))


def test_repr_shows_the_recipe():
    calls = repr(PAIRS.map(dict).shuffle(seed=3).batch(2)).split("\n  .")
    assert calls[0].startswith("from_arrays({")
    assert calls[1:] == ["map(dict)", "shuffle(seed=3)", "batch(2)"]


def test_a_stop_iteration_in_a_function_is_an_error_and_not_the_end():
    def spent(_):
        return next(iter(()))

    for dataset in (PAIRS.map(spent), PAIRS.map_blocks(spent), PAIRS.tokenize(spent, eos=False)):
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(dataset)


def test_functions_may_reuse_a_buffer_or_change_an_object_in_place():
    reused = {"ids": np.zeros(1, int)}

    def refill(example):
        example["meta"]["n"] += 1
        reused["ids"][0] = example["meta"]["n"]
        return reused

    nested = from_arrays({"meta": [{"n": 0}, {"n": 5}]})
    assert column(nested.map(refill).repeat(2), "ids") == [[1], [6]] * 2

    def refill_in_place(example):
        example.update(refill(example))
        return example

    assert column(nested.map(refill_in_place), "ids") == [[1], [6]]


def test_integers_stay_integers_in_every_block():
    numbers = from_arrays({"x": range(513)})
    mapped = numbers.map(
        lambda e: {"ids": [1] * int(e["x"] < 512), "hash": 2**63 + 1 if e["x"] == 3 else 5}
    )
    assert {batch["ids"].dtype.name for batch in mapped.batch(4)} == {"int64"}
    assert column(mapped.batch(513), "hash")[0][3] == 2**63 + 1


def test_renaming_a_packed_column_renames_its_segment_columns():
    batches = from_arrays({"ids": [[1], [2, 3]]}).pack({"ids": 4}, strategy="ordered").batch(1)
    assert column(pipeline.unpack(next(iter(batches.rename(ids="x")))), "x") == [[1], [2, 3]]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda d: d.map(lambda e: e if e["x"] < 2 else None),
        lambda d: d.map(lambda e: e if e["x"] < 2 else {"y": 0}),
        lambda d: d.filter(lambda e: e["x"] < 2 or np.ones(2)),
        lambda d: d.map(lambda e: e if e["x"] < 2 else None).map_blocks(dict),
    ],
)
def test_the_rows_before_a_wrong_result_come_out_before_its_error(wrong):
    delivered = []
    with pytest.raises((TypeError, ValueError, pipeline.DataError)):
        delivered.extend(example["x"] for example in wrong(from_arrays({"x": range(5)})))
    assert delivered == [0, 1]


def test_map_blocks_goes_on_unchanged_after_a_passing_error():
    failures = [OSError()]

    def flaky(example):
        if example["x"] == 6 and failures:
            raise failures.pop()
        return example

    doubled = from_arrays({"x": range(9)}).map(flaky).map_blocks(lambda c: {"x": c["x"].repeat(2)})
    noisy = doubled.map(lambda e, rng: {**e, "r": rng.random()}, seed=0)
    iterator, delivered = iter(noisy), []
    with pytest.raises(OSError):
        delivered.extend(example["x"] for example in iterator)
    assert len(delivered) == 12
    assert list(iterator) == list(noisy)[12:]


def test_a_reused_buffer_may_be_a_whole_column_or_lie_deep_in_an_object():
    buffer = np.zeros(4096, int)
    numbers = from_arrays({"x": np.arange(10_000)})
    doubled = numbers.map_blocks(lambda c: {"x": np.multiply(c["x"], 2, buffer[: len(c["x"])])})
    assert column(doubled.batch(10_000), "x") == [list(range(0, 20_000, 2))]

    def nested(example):
        buffer[0] = example["x"]
        return {"n": {"y": [buffer[:1]]}}

    for each in (
        numbers.take(3).map(nested),
        pipeline.from_iterable(lambda: (nested({"x": x}) for x in range(3))),
    ):
        assert [example["n"]["y"][0][0] for example in each] == [0, 1, 2]


@pytest.mark.parametrize("small", [5, -5])
def test_sequences_of_hashes_are_not_rounded(small):
    rows = [[2**63 + 1, 7], [2**62 + 1, small]]
    apart = [
        from_arrays({"a": [np.array(row, kind)]}) for row, kind in zip(rows, "Ll", strict=True)
    ]
    for dataset in (
        from_arrays({"a": rows}),
        from_arrays({"i": [0, 1]}).map(lambda e: {"a": rows[e["i"]]}),
        pipeline.mix(apart),
    ):
        assert sorted(column(dataset, "a")) == sorted(rows)
