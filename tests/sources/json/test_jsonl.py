import json
from functools import partial

import numpy as np
import pytest
from helpers import assert_resumes_everywhere
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import slow_readers as slow
from sources.saving import filtered, rows_and_error, rows_of, saved

from pipeline import DataError
from pipeline.readers import read_jsonl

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
def test_reads_what_the_json_module_writes(tmp_path, rows, ascii, separators, ending):
    records = [{"a": a, "n": n / 8, "b": b, "i": n} for a, n, b in rows]
    texts = (json.dumps(each, ensure_ascii=ascii, separators=separators) for each in records)
    path = saved(tmp_path / "a", "".join(text + ending for text in texts))
    assert list(read_jsonl(path)) == records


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


def test_every_character_escaped(lines):
    codes = [*range(0xD800), *range(0xE000, 0x10000), *range(0x10000, 0x110000, 31), 0x10FFFF]
    texts = ["".join(map(chr, codes[at : at + 999])) for at in range(0, len(codes), 999)]
    path = lines(*(json.dumps({"t": text}) for text in texts))
    assert rows_of(read_jsonl(path)) == [[text] for text in texts]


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
        ('{"t": null, "n": 1}', "'t' is null or missing, not text"),
        ('{"n": 1}', "'t' is null or missing"),
        ('{"t": "a", "n": 0.5}', "'n' is 0.5, not int64"),
        ('{"t": "a", "n": true}', "not int64"),
        ('{"t": "a", "n": 01}', "not JSON"),
        ('{"t": "a", "n": 99999999999999999999}', "not int64"),
        (r'{"t": "\ud83d", "n": 1}', "surrogate"),
        ('{"t": "a", "n": 1}{"t": "a", "n": 1}', "Extra data"),
        ('{"t": "a\tb", "n": 1}', "control character"),
        ('[{"t": "a"}]', "not a JSON object"),
        ('{"t":' * 100_000, "nested too deeply"),
    ],
    ids=range(11),
)
def test_a_bad_record_after_the_sample(lines, line, cause):
    good = '{"t": "a", "n": 1}'
    path = lines(*[good] * 300, line, good)
    read = partial(read_jsonl, path, dtypes={"t": str, "n": int})
    assert len(rows_and_error(read())[0]) == 300
    with pytest.raises(DataError, match=f"line 301: .*{cause}"):
        list(read())
    assert len(list(read(bad_records="skip"))) == 301


def test_a_bad_line_does_not_change_how_its_neighbours_are_read(lines):
    path = lines('{"t": "a"}', "{", '{"t": 1, "unused": ' + "9" * 5000 + "}")
    assert rows_of(read_jsonl(path, "t", bad_records="skip")) == [["a"], [1]]


def test_chosen_keys_may_have_any_name(lines):
    path = lines(json.dumps({'a "é\\': 1, "meta": {}}), '{"other": []}')
    assert rows_of(read_jsonl(path, ['a "é\\'])) == [[1], [None]]


@pytest.mark.parametrize("columns", [None, "t"])
def test_text_that_is_not_utf8(tmp_path, columns):
    path = saved(tmp_path / "a", b'{"t": "a"}\n{"t": "caf\xe9"}\n{"t": "\xed\xa0\x80"}\n')
    assert "line 2: the line is not valid UTF-8" in rows_and_error(read_jsonl(path, columns))[1]
    assert rows_of(read_jsonl(path, columns, bad_records="skip")) == [["a"]]


def test_nested_keys(lines):
    records = [{"m": {"en": "a", "n": {"k": 1}}}, {"m": "x"}, {"m.en": "b", "m": {"en": "c"}}]
    dataset = read_jsonl(lines(*map(json.dumps, records)), ["m.en", "m.n.k"])
    assert rows_of(dataset) == [["a", 1], [None, None], ["b", None]]
    assert [spec.dtype for spec in dataset.spec.values()] == [str, np.int64]


def test_a_file_with_no_sound_record_is_refused_even_when_skipping(lines):
    with pytest.raises(DataError, match=r"line 1: .*not JSON"):
        list(read_jsonl(lines("some text"), bad_records="skip"))
    assert list(read_jsonl(lines())) == []


def test_resumes(lines, small_pieces):
    path = lines(*(json.dumps({"ids": [i] * (i % 3), "t": str(i)}) for i in range(20)))
    assert_resumes_everywhere(read_jsonl(path).shuffle(buffer_size=5), every=3)
