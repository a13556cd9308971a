import gzip
import random
import tracemalloc
import zlib

import pytest
import zstandard
from sources.saving import COMPRESSORS, rows_and_error, rows_of, saved

from pipeline import DataError
from pipeline.readers import read_csv, read_jsonl, read_parallel, read_text, read_tsv
from pipeline.sources.files.finding import File
from pipeline.sources.files.streams import open_bytes

each_compression = pytest.mark.parametrize("ending", COMPRESSORS)
READERS = {
    "text": (read_text, "a\nb\n"),
    "tsv": (read_tsv, "text\na\nb\n"),
    "csv": (read_csv, 'text\n"a"\nb\n'),
    "jsonl": (read_jsonl, '{"text": "a"}\n{"text": "b"}\n'),
    "parallel": (lambda path, **options: read_parallel({"text": path}, **options), "a\nb\n"),
}
each_reader = pytest.mark.parametrize(("read", "text"), READERS.values(), ids=READERS)


@each_reader
@each_compression
def test_every_reader_reads_joined_members(tmp_path, read, text, ending):
    compress, path = COMPRESSORS[ending], tmp_path / f"a{ending.upper()}"
    path.write_bytes(compress(text[:3].encode()) + compress(b"") + compress(text[3:].encode()))
    assert rows_of(read(path)) == [["a"], ["b"]]


@each_reader
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32-be"])
def test_every_reader_takes_a_mark_and_crlf(tmp_path, suffix, read, text, encoding):
    text = "\ufeff" * (encoding != "utf-16") + text.replace("\n", "\r\n").rstrip()
    path = saved(tmp_path / f"a{suffix}", text.encode(encoding))
    assert rows_of(read([path, path], encoding=encoding)) == [["a"], ["b"]] * 2


@each_reader
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.encode("utf-16"), "encoding='utf-16'"),
        (lambda text: gzip.compress(text.encode()), r"ends in \.gz"),
        (lambda text: text.replace("\n", "\r"), "CR alone"),
    ],
)
def test_a_wrong_kind_of_file_is_never_skipped(tmp_path, suffix, read, text, change, cause):
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        list(read(saved(tmp_path / f"a{suffix}", change(text)), bad_records="skip"))


@each_compression
def test_a_cut_at_any_byte_is_an_error(tmp_path, ending):
    first, path = COMPRESSORS[ending](b"one\ntw"), tmp_path / f"a{ending}"
    whole = first + COMPRESSORS[ending](b"o\nthree\n")
    for size in set(range(len(whole))) - {len(first)}:
        path.write_bytes(whole[:size])
        rows, error = rows_and_error(read_text(path, bad_records="skip"))
        assert rows == [["one"], ["two"], ["three"]][: len(rows)]
        assert error.startswith(f"{path}, line {len(rows) + 1}: ") and "cut short" in error
        assert rows or size < len(first)


@each_compression
def test_junk_after_the_data_and_flipped_bits_are_errors(tmp_path, ending):
    data, path = (
        COMPRESSORS[ending](random.Random(0).randbytes(300).hex().encode() + b"\n"),
        tmp_path / f"a{ending}",
    )
    for damaged in (
        data + b"more text, appended\n",
        data[:99] + bytes([data[99] ^ 4]) + data[100:],
    ):
        path.write_bytes(damaged)
        assert "damaged, or not" in rows_and_error(read_text(path))[1]


def test_padding_and_skippable_frames(tmp_path):
    (tmp_path / "a.gz").write_bytes(
        gzip.compress(b"a\n") + bytes(9) + gzip.compress(b"b") + bytes(5)
    )
    skippable = b"\x50\x2a\x4d\x18\x03\0\0\0abc"
    (tmp_path / "b.zst").write_bytes(skippable + zstandard.compress(b"c" * 300_000) + skippable)
    assert rows_of(read_text(tmp_path / "*")) == [["a"], ["b"], ["c" * 300_000]]


@each_reader
@each_compression
def test_a_bomb_is_refused_with_little_memory(tmp_path, read, text, ending):
    compress, path = COMPRESSORS[ending], tmp_path / f"a{ending}"
    path.write_bytes(compress(text.encode()) + compress(b"x" * (1 << 20)) * 4000)
    tracemalloc.start()
    rows, error = rows_and_error(read(path, max_record_bytes=1 << 20, bad_records="skip"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == [["a"], ["b"]] and "max_record_bytes" in error
    assert peak < 24 << 20


def test_zlib_by_name_and_a_huge_read(tmp_path):
    (tmp_path / "a").write_bytes(zlib.compress(b"abc") + zlib.compress(b"def")[:-1])
    with open_bytes(File.at(str(tmp_path / "a")), "zlib") as stream:
        assert (stream.read(2), stream.read(1 << 60)) == (b"ab", b"cdef")
        with pytest.raises(DataError, match="a: the zlib data is cut short"):
            stream.read(1)


def test_bad_bytes_in_another_encoding_name_their_line(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.sources.files.streams._PART_BYTES", 3)
    path = saved(tmp_path / "a", "日本\n語\n".encode("shift_jis") + b"\xff\nend")
    rows, error = rows_and_error(read_text(path, encoding="shift_jis"))
    assert rows == [["日本"], ["語"]] and "line 3: the line is not valid shift_jis" in error
    assert rows_of(read_text(path, encoding="shift_jis", bad_records="skip"))[2:] == [["end"]]
    path = saved(tmp_path / "b", "a\nb".encode("utf-16")[:-1])
    assert "line 2: " in rows_and_error(read_text(path, encoding="utf-16"))[1]
    with pytest.raises(ValueError, match="encoding must be"):
        read_text(path, encoding="hex")
