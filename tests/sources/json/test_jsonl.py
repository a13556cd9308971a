import json

import numpy as np
import pytest
from helpers import assert_resumes_everywhere
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import slow_readers as slow
from sources.saving import filtered, rows_and_error, rows_of, saved

from pipeline import DataError
from pipeline.readers import read_jsonl
from pipeline.sources.json.flat import flat_columns
from pipeline.sources.text.line_blocks import lines_of

TEXTS = st.text(st.sampled_from('"\\/u\n\0é語😀{}:, a') | st.characters(codec="utf-8"), max_size=8)
DTYPES = {"t": str, "n": "float32", "i": "int16"}


@pytest.fixture
def lines(tmp_path):
    return lambda *texts: saved(tmp_path / "a.jsonl", "".join(f"{text}\n" for text in texts))


@given(
    rows=st.lists(st.tuples(TEXTS, st.integers(-999, 999), TEXTS), min_size=1, max_size=8),
    ascii=st.booleans(),
    separators=st.sampled_from([(",", ":"), (", ", ": ")]),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_flat_records_are_parsed_as_arrays(rows, ascii, separators, ending):
    records = [{"a": a, "n": n / 8, "b": b, "i": n} for a, n, b in rows]
    texts = (json.dumps(each, ensure_ascii=ascii, separators=separators) for each in records)
    data = "".join(text + ending for text in texts).encode()
    dtypes = {"b": "str", "i": "int16", "a": "str", "n": "float64"}
    columns = flat_columns(lines_of(np.frombuffer(data, np.uint8)), dtypes, True)
    assert {name: column.tolist() for name, column in columns.items()} == {
        name: [record[name] for record in records] for name in dtypes
    }


@settings(max_examples=150)
@given(
    texts=st.lists(st.text('"\\\né😀a', max_size=4), min_size=1, max_size=4),
    place=st.floats(0, 1, exclude_max=True),
    removed=st.integers(0, 2),
    added=st.text('"\\u0d8-.e,:{} \t\n', max_size=2),
)
def test_a_damaged_file_matches_the_slow_reader(tmp_path, texts, place, removed, added):
    text = "".join(json.dumps({"t": t, "n": 0.5, "i": -10, "x": t}) + "\n" for t in texts)
    at = int(place * len(text))
    data = (text[:at] + added + text[at + removed :]).encode()
    records = [slow.json_record(line, DTYPES) for line in slow.lines(data) if line.strip()]
    path = saved(tmp_path / "a", data)
    dataset = read_jsonl(path, list(DTYPES), dtypes=DTYPES, bad_records="skip")
    assert list(dataset) == list(filter(None, records))
    assert filtered(dataset).get("bad_record", 0) == records.count(None)


@pytest.mark.parametrize("other", [0, [0]], ids=["flat", "nested"])
def test_every_character_escaped(lines, other):
    codes = [*range(0xD800), *range(0xE000, 0x10000), *range(0x10000, 0x110000, 31), 0x10FFFF]
    texts = ["".join(map(chr, codes[at : at + 999])) for at in range(0, len(codes), 999)]
    for padding in (0, 1_500_000):  # Gaps are closed in two ways, by their share.
        some = texts[: 2 if padding else None] + ["a" * padding] * bool(padding)
        path = lines(*(json.dumps({"t": text, "x": other}) for text in some[::-1]))
        assert rows_of(read_jsonl(path, "t")) == [[text] for text in some[::-1]]


@given(
    rows=st.lists(
        st.lists(st.integers(-200, 200), max_size=3) | st.sampled_from([[1.0], [[1]], "]", None]),
        max_size=6,
    ),
    comma=st.sampled_from([",", ", ", " , "]),
)
def test_lists_of_ids_match_the_slow_reader(lines, rows, comma):
    records = [{"ids": row, "t": "a"} for row in [[7], *rows]]
    path = lines(*(json.dumps(record, separators=(comma, ":")) for record in records))
    fitting = [
        [row]
        for row in [[7], *rows]
        if isinstance(row, list) and all(each in range(-128, 128) for each in row)
    ]
    assert rows_of(read_jsonl(path, "ids", dtypes={"ids": "int8"}, bad_records="skip")) == fitting


def test_records_are_not_found_across_line_ends(lines):
    path = lines('{"t": "a", "o": []}', '{"t": "b"}{"t": "c"}', '{"t": "d", "o": [{}', ", {}]}")
    assert rows_of(read_jsonl(path, "t", bad_records="skip")) == [["a"]]
    cut_short = lines('{"t": "a", "o": []}', '{"t": "b"}{"o": {}')
    assert rows_of(read_jsonl(cut_short, "t", bad_records="skip")) == [["a"]]


def test_kinds_follow_the_first_records_and_not_the_blocks(lines, small_pieces):
    first = {"t": "a", "n": 1, "ok": True, "ids": [], "meta": {"k": [1]}, "tags": ["x"], "o": None}
    second = first | {"n": 0.5, "ids": [1, 2], "tags": [], "o": "late", "rare": 2**70}
    dataset = read_jsonl(lines(*map(json.dumps, [first, second, *[first] * 9])))
    assert rows_of(dataset)[:2] == [[*first.values(), None], [*second.values()]]
    assert len({repr([each.dtype for each in b.values()]) for b in dataset.blocks()}) == 1
    assert [spec.dtype for spec in dataset.spec.values()][:4] == [str, float, bool, np.int64]


def test_columns_and_dtypes(lines):
    path = lines('{"ids": [1], "x": 1, "w": 12.0}', "", "  ", '{"w": NaN, "ids": [], "y": 2}')
    dataset = read_jsonl(path, ["w", "ids", "x"], dtypes={"ids": np.int32, "x": object})
    assert repr(rows_of(dataset)) == "[[12.0, [1], 1], [nan, [], None]]"
    assert dataset.spec["ids"] == (np.int32, (None,))
    assert filtered(dataset) == {"blank_line": 2}
    with pytest.raises(ValueError, match="no column 'z'"):
        read_jsonl(path, dtypes={"z": int})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"t": null, "n": 1}', "'t' is null, not text"),
        ('{"n": 1}', "no 't', only"),
        ('{"t": "a", "n": 1, "new": 1}', r"has \['new'\].*columns="),
        ('{"t": "a", "n": 0.5}', "dtypes={'n': float}"),
        ('{"t": "a", "n": true}', "not int64"),
        ('{"t": "a", "n": 01}', "not JSON"),
        ('{"t": "a", "n": 99999999999999999999}', "not int64"),
        (r'{"t": "\ud83d", "n": 1}', "surrogate"),
        ('{"t": "a", "n": 1}{"t": "a", "n": 1}', "Extra data"),
        ('{"t": "a\tb", "n": 1}', "control character"),
        ('[{"t": "a"}]', "one object a line"),
        ('{"t":' * 100_000, "nested too deeply"),
    ],
    ids=range(12),
)
def test_a_bad_record_after_the_sample(lines, line, cause):
    good = '{"t": "a", "n": 1}'
    path = lines(*[good] * 300, line, good)
    assert len(rows_and_error(read_jsonl(path))[0]) == 300
    with pytest.raises(DataError, match=f"line 301: .*{cause}"):
        list(read_jsonl(path))
    assert len(list(read_jsonl(path, bad_records="skip"))) == 301


def test_a_misfit_in_a_record_that_only_msgspec_can_read(lines):
    path = lines('{"t": "a"}', '{"t": 1, "unused": ' + "9" * 5000 + "}")
    assert rows_of(read_jsonl(path, "t", bad_records="skip")) == [["a"]]


def test_chosen_keys_may_have_any_name(lines):
    path = lines(json.dumps({'a "é\\': 1, "meta": {}}), '{"other": []}')
    rows, error = rows_and_error(read_jsonl(path, ['a "é\\']))
    assert rows == [[1]] and "only ['other']" in error


def test_one_json_document_is_refused_even_when_skipping(lines):
    with pytest.raises(DataError, match=r"line 1: .*one object a line"):
        list(read_jsonl(lines(json.dumps([{"t": "a"}], indent=1)), bad_records="skip"))
    assert list(read_jsonl(lines())) == []


def test_resumes(lines, small_pieces):
    path = lines(*(json.dumps({"ids": [i] * (i % 3), "t": str(i)}) for i in range(20)))
    assert_resumes_everywhere(read_jsonl(path).shuffle(buffer_size=5), every=3)
