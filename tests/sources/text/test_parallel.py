import pytest
from helpers import assert_resumes_everywhere, column
from hypothesis import given
from hypothesis import strategies as st
from sources.saving import filtered, rows_and_error, rows_of, saved

from pipeline import DataError
from pipeline.readers import read_parallel

LINES = st.text("a\t\u2028é", max_size=4).map(lambda text: text * 9)


@pytest.fixture
def sides(tmp_path, suffix):
    def save(src, tgt, part=0):
        saved(tmp_path / f"{part}.en", src), saved(tmp_path / f"{part}.de{suffix}", tgt)
        return {"src": tmp_path / "*.en", "tgt": tmp_path / "*.de*"}

    return save


@given(parts=st.lists(st.lists(st.tuples(LINES, LINES), max_size=9), min_size=2, max_size=2))
def test_pairs_stay_aligned(sides, small_pieces, parts):
    for number, pairs in enumerate(parts):
        src = "\ufeff" + "".join(f"{a}\r\n" for a, _ in pairs)
        files = sides(src, "\n".join(f"{b}." for _, b in pairs), number)
    expected = [[a, f"{b}."] for pairs in parts for a, b in pairs]
    assert rows_of(read_parallel(files)) == expected
    assert sorted(rows_of(read_parallel(files).shuffle())) == sorted(expected)


def test_unequal_files_are_both_named(sides):
    with pytest.raises(DataError, match=r"0\.en has 3, .*0\.de.* has 2"):
        list(read_parallel(sides("a\nb\nc\n", "x\ny\n"), bad_records="skip"))


def test_a_bad_line_takes_its_whole_pair(sides):
    files = sides("a\nb\nc\n", b"x\n\xff\nz\n")
    rows, error = rows_and_error(read_parallel(files))
    assert rows == [["a", "x"]] and "line 2: in 'tgt', " in error
    skipping = read_parallel(files, bad_records="skip")
    assert rows_of(skipping) == [["a", "x"], ["c", "z"]]
    assert filtered(skipping) == {"bad_record": 1}


def test_a_shuffle_spans_a_pair_of_plain_files(tmp_path):
    path = saved(tmp_path / "a", "".join(f"{i}\n" for i in range(10_000)))
    first = column(read_parallel({"a": path, "b": path}).shuffle(buffer_size=1000).take(1000), "b")
    assert {int(text) // 1000 for text in first} == set(range(10))


def test_resumes(sides, small_pieces):
    files = sides("".join(f"{i}\n" for i in range(20)), "a longer line\n" * 20)
    assert_resumes_everywhere(read_parallel(files).repeat(2), every=3)
