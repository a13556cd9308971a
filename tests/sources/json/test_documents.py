"""JSON files whose records are not one a line."""

import json
import tracemalloc

import pytest
from helpers import assert_resumes_everywhere
from hypothesis import given
from hypothesis import strategies as st
from sources.saving import filtered, rows_and_error, rows_of, saved

from pipeline import DataError, read_jsonl

TEXTS = st.text('"\\[]{},:\n é', max_size=6)
RECORDS = st.lists(
    st.fixed_dictionaries({"t": TEXTS, "o": st.dictionaries(TEXTS, st.lists(TEXTS, max_size=2))}),
    max_size=4,
)


@pytest.fixture
def document(tmp_path, suffix):
    return lambda text, name="a": saved(tmp_path / f"{name}.json{suffix}", text)


@given(
    records=RECORDS,
    form=st.sampled_from(["array", "field", "objects"]),
    indent=st.sampled_from([None, 2, "\t"]),
    ending=st.sampled_from(["\n", "\r\n"]),
    mark=st.sampled_from(["", "\ufeff"]),
    piece=st.integers(1, 40),
)
def test_reads_what_json_writes(tmp_path, monkeypatch, records, form, indent, ending, mark, piece):
    monkeypatch.setattr("pipeline.sources.json.documents._PIECE_BYTES", piece)
    wrapped = {"x": [{"data": [1]}, 2], "m": {"data": [{}]}, "data": records, "y": ["data", {}]}
    values = {"array": [records], "field": [wrapped], "objects": records}[form]
    text = mark + "".join(json.dumps(value, indent=indent) + "\n" for value in values)
    path = saved(tmp_path / "a", text.replace("\n", ending))
    assert list(read_jsonl(path, field="data" if form == "field" else None)) == records


def test_arrays_and_lines_may_be_mixed(document):
    files = [document('{"n": 0}\n', "0"), document("[]", "1"), document(' [{"n": 1},\n{"n": 2}]')]
    assert rows_of(read_jsonl(files)) == [[0], [1], [2]]
    assert not any(filtered(read_jsonl(files)).values())


@pytest.mark.parametrize(
    ("text", "good", "cause"),
    [
        ('[\n {"t": "a"},\n\n 7,\n {"t": "b"}]', 1, "line 4, record 2: '7' is not a JSON object"),
        ('[{"t": "a"} {"t": "b"}]', 0, "line 1, record 1: .*Extra data"),
        ('[{"t": "a"}, {"t": "b', 1, "record 2: the JSON is cut short"),
        ('[{"t": "a"}, {"t": "b"}', 1, "record 2: the JSON is cut short"),
        ('[{"t": "a"}]\n[{"t": "b"}]\n', 1, "more text follows"),
        ('{\n "t": "a"\n}\n{\n "t": b\n}\n', 1, "line 4, record 2: .*not JSON"),
        ('{"version": 1, "data": [\n{"t": "a"}\n]}', 0, "line 1: .*field="),
    ],
)
def test_errors_name_the_record(document, text, good, cause):
    assert len(rows_and_error(read_jsonl(document(text)))[0]) == good
    with pytest.raises(DataError, match=cause):
        list(read_jsonl(document(text)))


def test_only_a_record_that_is_sound_json_is_skipped(document):
    skipping = read_jsonl(document('[{"t": "a"}, null, {"t": "b"}]'), bad_records="skip")
    assert rows_of(skipping) == [["a"], ["b"]] and filtered(skipping) == {"bad_record": 1}
    stray = document('[{"t": "a"}, 1, {"t": "b"x"}, {"t": "c"x"}, {"t": "d"}]')
    assert "record 3" in rows_and_error(read_jsonl(stray, bad_records="skip"))[1]


def test_a_field_that_is_not_there_is_an_error(document):
    with pytest.raises(DataError, match="array under 'rows'"):
        list(read_jsonl(document('{"data": [{"rows": [{}]}]}'), field="rows"))


def test_an_array_on_one_line_is_read_in_little_memory(tmp_path):
    path = saved(tmp_path / "a.json", json.dumps([{"t": "word " * 1000}] * 16_000))
    tracemalloc.start()
    blocks = read_jsonl(path, max_record_bytes=10_000).prefetch(threads=0).blocks()
    count, peak = sum(len(block["t"]) for block in blocks), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 16_000 and peak < path.stat().st_size // 2


@pytest.mark.filterwarnings("ignore:.*only from start to end")
def test_resumes(document, small_pieces):
    files = [document(json.dumps([{"n": n}] * 5, indent=1), str(n)) for n in range(4)]
    assert_resumes_everywhere(read_jsonl(files).shuffle(buffer_size=5), every=3)


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_after_many_files_of_lines_is_not_skipped(tmp_path, indent):
    for number in range(20):
        saved(tmp_path / f"{number}.json", '{"t": "a"}\n')
    saved(tmp_path / "last.json", json.dumps([{"t": "b"}] * 3, indent=indent))
    rows, error = rows_and_error(read_jsonl(tmp_path, bad_records="skip"))
    assert rows == [["a"]] * 20 and "last.json, line 1: the file is a JSON array" in error
