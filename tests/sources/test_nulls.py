"""Nulls, missing keys, late keys and values of another type, from the reader to the batch."""

import json

import numpy as np
import pytest
from helpers import assert_resumes_everywhere
from sources.saving import filtered, rows_and_error, saved

import pipeline
from pipeline import ByteTokenizer, DataError

pytestmark = pytest.mark.filterwarnings("ignore:.*only from start to end")

BYTES = ByteTokenizer()
COUNT, ODD = 300, (1, 280, 281)  # One odd record lies among those that settle the types.


def records(**odd):
    """Records of every kind of column, of which a few have these values instead."""
    usual = ({"text": f"t{n}", "ids": [n] * (n % 4), "score": n} for n in range(COUNT))
    return [{**record, **odd} if n in ODD else record for n, record in enumerate(usual)]


def plain(dataset):
    return [{k: v.tolist() if hasattr(v, "tolist") else v for k, v in e.items()} for e in dataset]


@pytest.fixture
def jsonl(tmp_path):
    def read(rows, *arguments, **options):
        path = saved(tmp_path / "a.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        return pipeline.read_jsonl(path, *arguments, **options)

    return read


@pytest.fixture(params=["jsonl", "array", "parquet", "arrow"])
def read(request, tmp_path, jsonl, small_pieces):
    """A reader, with the attribute `first_odd` for how it names the first odd record."""

    def read(rows, **options):
        if request.param == "jsonl":
            return jsonl(rows, **options)
        if request.param == "array":
            return pipeline.read_jsonl(saved(tmp_path / "a.json", json.dumps(rows)), **options)
        table = pytest.importorskip("pyarrow").Table.from_pylist(rows)
        if request.param == "arrow":
            return pipeline.from_arrow(table, **options)
        pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "a", 7)
        return pipeline.read_parquet(tmp_path / "a", **options)

    read.first_odd = {"jsonl": "line 2", "array": "record 2"}.get(request.param, "row 1")
    return read


def test_nulls_are_delivered_and_other_values_keep_their_types(read):
    rows = records(text=None, ids=[1, None], score=None) if "row" in read.first_odd else None
    rows = rows or records(text=None, ids=None, score=None)
    for dataset in (read(rows), read(rows).shuffle(), read(rows).map(dict), read(rows, **SKIP)):
        examples = list(dataset)
        assert sorted(plain(examples), key=repr) == sorted(rows, key=repr)
        assert {type(e["score"]) for e in examples} == {np.int64, type(None)}
    assert read(rows).spec["score"] == (np.int64, ())


SKIP = {"bad_records": "skip"}
NEEDING = {
    "tokenize": ("text", lambda d: d.select("text", "score").tokenize(BYTES)),
    "map, tokenize": ("text", lambda d: d.map(dict).tokenize({"text": BYTES}).select("score")),
    "pack": ("ids", lambda d: d.pack({"ids": 8})),
    "concat": ("ids", lambda d: d.pack({"ids": 8}, strategy="concat")),
    "bucket": ("ids", lambda d: d.bucket([2, 4], 8)),
    "batch": ("score", lambda d: d.rename(text="t").batch(7)),
}


@pytest.mark.parametrize("name", NEEDING)
def test_a_stage_that_needs_the_value_names_its_line_or_skips_it(read, name):
    column, recipe = NEEDING[name]
    rows = records(**{column: None})
    with pytest.raises(DataError, match=f"{read.first_odd}: '{column}' is null"):
        list(recipe(read(rows)))
    skipping = recipe(read(rows, **SKIP))
    assert filtered(skipping)["bad_record"] == len(ODD)
    assert plain(skipping) == plain(recipe(read([row for row in rows if row[column] is not None])))


@pytest.mark.parametrize("name", ["tokenize", "concat", "batch"])
def test_skipping_resumes_exactly(jsonl, small_pieces, name):
    column, recipe = NEEDING[name]
    dataset = jsonl(records(**{column: None}), **SKIP).shuffle(buffer_size=50)
    assert_resumes_everywhere(recipe(dataset), every=17)


def test_the_examples_before_the_error_are_delivered(jsonl):
    rows = [{"text": "a"}] * COUNT + [{"text": 4}]
    examples, error = rows_and_error(jsonl(rows).tokenize(BYTES))
    assert len(examples) == COUNT and "line 301: 'text' is 4" in error


def test_a_filter_or_a_map_can_deal_with_nulls(read):
    dataset = read(records(text=None)).select("text")
    assert len(list(dataset.filter(lambda e: e["text"] is not None).tokenize(BYTES))) == COUNT - 3
    assert len(list(dataset.map(lambda e: {"text": e["text"] or ""}).tokenize(BYTES))) == COUNT


@pytest.mark.parametrize(
    "then", [lambda d: d, lambda d: d.batch(3), lambda d: d.map(dict).batch(3)]
)
def test_only_the_packed_rows_that_hold_a_null_have_objects(read, then):
    rows = records(text=None, score=None)
    scores, texts = [], []
    for output in then(read(rows).pack({"ids": 8}, strategy="ordered")):
        held = output["score"][output["example_mask"]].tolist()
        assert output["score"].dtype == (object if None in held else np.int64)
        scores, texts = scores + held, texts + output["text"][output["example_mask"]].tolist()
    assert scores == [row["score"] for row in rows] and texts == [row["text"] for row in rows]


def test_a_batch_of_text_holds_none(read):
    assert next(iter(read(records(text=None)).batch(2)))["text"].tolist() == ["t0", None]


def test_a_snapshot_keeps_nulls(read, tmp_path):
    rows = records(text=None, score=None)
    dataset = read(rows).snapshot(tmp_path / "cache")
    assert plain(dataset) == plain(dataset) == rows
    with pytest.raises(DataError, match="'text' is null"):
        list(dataset.tokenize(BYTES))


@pytest.mark.parametrize(
    ("first", "late"),
    [
        (1, 0.5),
        (1, True),
        (1, 2**70),
        (0.5, 2**53 + 1),
        (True, 1),
        ("a", 4),
        ("a", ["b"]),
        ("a", "\ud83d"),
        ([1], [1.5]),
        ([1], "1"),
        ([0.5], [[0.5]]),
    ],
    ids=ascii,
)
def test_a_value_of_another_type_is_not_changed(jsonl, first, late):
    dataset = jsonl([{"x": first}] * COUNT + [{"x": late}])
    assert ascii(list(dataset)[-1]) == ascii({"x": late})
    with pytest.raises(DataError, match="line 301: 'x' is"):
        list(dataset.tokenize(BYTES) if first == "a" else dataset.batch(2))


def test_a_key_near_the_start_is_a_column(jsonl):
    rows = [{"text": "a"}] * COUNT + [{"text": "b", "lang": "en"}]
    for dataset in (jsonl(rows), jsonl(rows, ["text", "lang"])):
        assert next(iter(dataset.batch(999)))["lang"].tolist() == [None] * COUNT + ["en"]


def test_a_key_that_comes_late_is_in_its_own_examples(jsonl):
    rows = [{"text": "a"}] * 11_000 + [{"text": "b", "lang": "en"}] * 2000 + [{"text": "c"}]
    dataset = jsonl(rows)
    assert list(dataset) == list(dataset.map(dict)) == rows
    assert len(list(dataset.filter(lambda e: e.get("lang") == "en"))) == 2000
    batches = dataset.map(dict).batch(400)
    langs = [lang for batch in batches for lang in batch.get("lang", [None] * len(batch["text"]))]
    assert langs == [row.get("lang") for row in rows]
    named = jsonl(rows, ["text", "lang"], dtypes={"lang": object})
    assert [e["lang"] for e in named] == [row.get("lang") for row in rows]


@pytest.mark.parametrize("nulls", [1, 5, COUNT])
def test_nulls_at_the_start_hide_neither_text_nor_ids(jsonl, nulls):
    rows = [{"text": None, "ids": None, "url": "u"}] * nulls + [
        {"text": "a", "ids": [1], "url": ""}
    ]
    for recipe in (lambda d: d.tokenize(BYTES), lambda d: d.pack({"ids": 2})):
        with pytest.raises(DataError, match=r"line 1: .* is null"):
            list(recipe(jsonl(rows)))
    assert plain(jsonl(rows, **SKIP).tokenize(BYTES))[0]["text"] == [
        *BYTES.encode("a"),
        BYTES.eos_id,
    ]
    assert plain(jsonl(rows, **SKIP).pack({"ids": 2}))[0]["ids"] == [1, 0]


def test_a_key_that_most_records_lack_is_tokenized_only_by_name(jsonl):
    rows = [{"text": "a"}, {"text": "b"}, {"text": "c", "note": "d"}]
    assert [e["note"] for e in jsonl(rows).tokenize(BYTES)] == [None, None, "d"]
    assert len(list(jsonl(rows, **SKIP).tokenize({"note": BYTES}))) == 1


def test_a_misspelt_column_is_not_read_as_nulls(jsonl):
    with pytest.raises(DataError, match=r"no 'txet', only \['text', 'ids', 'score'\]"):
        jsonl(records(), ["txet", "ids"])
    assert {e["txet"] for e in jsonl(records(), ["txet"], dtypes={"txet": object})} == {None}
    with pytest.warns(UserWarning, match="no 'txet'"):
        jsonl([{"text": "a"}] * 11_000, ["text", "txet"])


def test_a_given_dtype_does_not_share_a_snapshot_with_an_inferred_one(jsonl, tmp_path):
    loose = jsonl([{"t": "a"}] * COUNT + [{"t": None}], **SKIP)
    strict = pipeline.read_jsonl(tmp_path / "a.jsonl", dtypes={"t": str}, **SKIP)
    assert [len(list(d.snapshot(tmp_path / "s"))) for d in (loose, strict)] == [COUNT + 1, COUNT]
