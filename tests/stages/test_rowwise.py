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
    assert counts_of(kept) == {"examples_read": 10, "filtered": {"even": 5, "map_blocks": 2}}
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
    assert repr(PAIRS.map(dict).shuffle(seed=3).batch(2)).split("\n  .") == [
        "from_arrays()",
        "map(dict)",
        "shuffle(seed=3)",
        "batch(size=2)",
    ]
