from itertools import islice

import pytest
from helpers import assert_resumes_everywhere, column, write_lines
from hypothesis import given
from hypothesis import strategies as st
from sources import slow_readers as slow
from sources.saving import filtered, rows_and_error, rows_of, saved

from pipeline import DataError, read_text, read_tsv


@pytest.fixture(params=["a.txt", "a.txt.gz"])
def path(request, tmp_path):
    return tmp_path / request.param


@given(
    lines=st.lists(
        st.text("a\r\u2028\x85é\t", max_size=5).map(lambda s: s * 30 + "."), max_size=12
    ),
    ending=st.sampled_from(["\n", "\r\n"]),
    mark=st.sampled_from(["", "\ufeff"]),
    closed=st.booleans(),
)
def test_only_lf_ends_a_line_however_the_file_was_saved(path, lines, ending, mark, closed):
    text = (mark + ending.join(lines) + ending * closed) * bool(lines)
    dataset = read_text([saved(path, text.encode())] * 2)
    assert column(dataset, "text") == lines * 2
    assert sorted(column(dataset.shuffle(), "text")) == sorted(lines * 2)


def test_bad_bytes_are_an_error_after_the_good_lines(path):
    lines = iter(read_text(saved(path, b"ok\n\xff\n")))
    assert next(lines) == {"text": "ok"}
    with pytest.raises(DataError, match=r"a\.txt.*, line 2: .*UTF-8.*encoding="):
        next(lines)


def test_another_encoding(path):
    saved(path, "é\u2028a\rb\r\nz\n".encode("utf-16"))
    with pytest.raises(DataError, match=r"line 1: .*utf-16"):
        list(read_text(path))
    assert column(read_text(path, encoding="utf-16"), "text") == ["é\u2028a\rb", "z"]


def test_a_stray_tab_is_an_error_and_not_shifted_columns(path):
    pairs = iter(read_tsv(saved(path, b"a\tb\n\n\td\ne\tf\tg\nh\n"), columns=["src", "tgt"]))
    assert list(islice(pairs, 2)) == [{"src": "a", "tgt": "b"}, {"src": "", "tgt": "d"}]
    with pytest.raises(DataError, match="line 4: 3 tab-separated fields"):
        next(pairs)


def test_a_line_past_the_limit_is_refused(path):
    saved(path, b"a\n" + b"x" * 3_000_000 + b"\nb")
    assert [len(text) for text in column(read_text(path), "text")] == [1, 3_000_000, 1]
    with pytest.raises(DataError, match=r"line 2: .*max_record_bytes"):
        list(read_text(path, max_record_bytes=10_000))


@pytest.mark.parametrize("length", [9, 3000])
def test_the_limit_is_exact_and_comes_after_the_lines_before(path, small_pieces, length):
    saved(path, "a\n" * 40 + "x" * length + "\r\nb")
    assert len(rows_of(read_text(path, max_record_bytes=length))) == 42
    rows, error = rows_and_error(read_text(path, max_record_bytes=length - 1, bad_records="skip"))
    assert len(rows) == 40 and "line 41: " in error


@given(st.lists(st.sampled_from([b"a", b"b" * 70, b"\n", b"\r\n", b"\xc3", b"\xa9", b"\xc3\xa9"])))
def test_skipping_bad_bytes_matches_the_slow_reader(path, parts):
    expected = slow.lines(b"".join(parts))
    dataset = read_text(saved(path, b"".join(parts)), bad_records="skip")
    assert rows_of(dataset) == [[line] for line in expected if line is not None]
    assert filtered(dataset).get("bad_record", 0) == expected.count(None)


def test_streams_are_interleaved_by_a_shuffle_and_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.sources.text.line_blocks._STREAM_PIECE_BYTES", 4)
    for i in range(9):
        saved(tmp_path / f"{i}.gz", f"{i}\n".encode() * 9)
    shuffled = read_text(tmp_path / "*.gz").shuffle(buffer_size=6)
    assert len(set(column(shuffled, "text")[:27])) >= 8
    assert_resumes_everywhere(shuffled, every=4)
    assert column(read_text(tmp_path / "0.gz").shuffle(buffer_size=6), "text") == ["0"] * 9


def test_small_files_are_shuffled_alike_in_blocks_of_any_size(tmp_path, monkeypatch):
    files = [write_lines(tmp_path / str(i), range(i * 900, i * 900 + 900)) for i in range(3)]
    shuffled = read_text(files).shuffle(buffer_size=500)
    in_one_block = column(shuffled, "text")
    monkeypatch.setattr("pipeline.sources.text.lines.BLOCK_BYTES", 64)
    assert column(shuffled, "text") == in_one_block


def test_each_pass_over_small_files_draws_anew(tmp_path):
    lines = read_text(write_lines(tmp_path / "a", range(900)))
    draws = lines.map(lambda _, rng: {"x": rng.random()}, seed=0).shuffle().repeat(2)
    assert len(set(column(draws, "x"))) == 1800


def test_patterns(tmp_path):
    shards = [write_lines(tmp_path / f"t-0000{i}-of-00003.txt", [i]) for i in range(3)]
    for pattern in ("t@3.txt", "t@*.txt", "t-*"):
        assert column(read_text(tmp_path / pattern), "text") == ["0", "1", "2"]
    assert column(read_text(shards[::-1]), "text") == ["2", "1", "0"]
    assert column(read_text(write_lines(tmp_path / "odd[1]@2", ["x"])), "text") == ["x"]
    shards[1].unlink()
    with pytest.raises(DataError, match=r"t-00001-of-00003\.txt: missing"):
        read_text(tmp_path / "t@3.txt")
    with pytest.raises(FileNotFoundError, match="nothing"):
        read_text(tmp_path / "nothing*")
    with pytest.raises(DataError, match="not a regular file"):
        read_text("/dev/null")


def test_each_iteration_sees_the_file_as_it_is(tmp_path):
    lines = read_text(write_lines(tmp_path / "a", ["old"])).enumerate().shuffle()
    assert column(lines, "text") == ["old"]
    stale = iter(lines)
    write_lines(tmp_path / "a", range(100))
    assert sorted(column(lines, "index")) == list(range(100))
    with pytest.raises(DataError, match="changed from 4"):
        next(stale)
