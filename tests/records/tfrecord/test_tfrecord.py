import bz2
import gzip
import pickle
import tracemalloc
import zlib

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column
from hypothesis import given
from hypothesis import strategies as st
from records.reference import frame, header, unframe

from pipeline import DataError, from_arrays, read_tfrecord, write_tfrecord
from pipeline.records.tfrecord.checksums import length_checksum

NUMBERED = [str(i).encode() for i in range(300)]


def saved(path, data):
    path.write_bytes(data)
    return path


def payloads(dataset):
    return [example["record"] for example in dataset]


def read_until_error(dataset):
    found = []
    try:
        for example in dataset:
            found.append(example["record"])
    except DataError as error:
        return found, str(error)
    return found, None


@pytest.fixture
def small_blocks(monkeypatch, small_windows):
    for name in ("tfrecord.source", "tfrecord.index", "proto.parsing"):
        monkeypatch.setattr(f"pipeline.records.{name}.READ_BYTES", 700)
    monkeypatch.setattr("pipeline.records.tfrecord.source._STREAM_PIECE_BYTES", 500)


def test_known_bytes(tmp_path):
    known = "0300000000000000 b099490e 616263 6e57f121 0000000000000000 29039807 d8ea82a2"
    assert write_tfrecord([b"abc", b""], tmp_path / "a", raw=True) == 2
    assert (tmp_path / "a").read_bytes() == bytes.fromhex(known)
    assert payloads(read_tfrecord(tmp_path / "a", raw=True)) == [b"abc", b""]


plain = st.binary(max_size=40) | st.integers(0, 3000).map(bytes)
nested = st.recursive(plain, lambda inner: st.lists(inner, max_size=30).map(frame), max_leaves=30)


@given(st.lists(nested | nested.map(lambda data: data[:-7]), max_size=25), st.booleans())
def test_any_payloads_come_back_even_if_they_hold_records(tmp_path, small_blocks, records, zipped):
    path = tmp_path / ("a.gz" if zipped else "a")
    write_tfrecord(records, path, raw=True)
    assert (gzip.decompress if zipped else bytes)(path.read_bytes()) == frame(records)
    assert payloads(read_tfrecord(path, raw=True)) == records
    if not zipped:
        assert sorted(payloads(read_tfrecord(path, raw=True).shuffle())) == sorted(records)


def test_a_whole_file_inside_one_record_stays_one_record(tmp_path):
    records = [*NUMBERED, frame(NUMBERED * 300), *NUMBERED]
    dataset = read_tfrecord(saved(tmp_path / "a", frame(records)), raw=True)
    assert sorted(payloads(dataset.shuffle(seed=3))) == sorted(records)


def test_a_length_whose_checksum_starts_with_zeros(tmp_path):
    length = next(n for n in range(1 << 20) if not length_checksum(n) & 0xFFFF)
    for records in ([*NUMBERED, b"x" * length, b"y"], [*NUMBERED, b"x" * length]):
        assert payloads(read_tfrecord(saved(tmp_path / "a", frame(records)), raw=True)) == records


def test_a_file_cut_at_any_byte(tmp_path):
    data = frame(NUMBERED[:20])
    for size in range(len(data)):
        before, offset = unframe(data[:size])
        path = saved(tmp_path / "cut", data[:size])
        found, error = read_until_error(read_tfrecord(path, raw=True).prefetch(threads=0))
        assert found == before
        assert error is None if offset is None else f"{path}, the record at byte {offset}:" in error


def test_a_bit_flipped_in_any_byte(tmp_path):
    data = frame(NUMBERED[:20])
    for place in range(len(data)):
        damaged = bytearray(data)
        damaged[place] ^= 1 << place % 8
        before, offset = unframe(bytes(damaged))
        path = saved(tmp_path / "flipped", damaged)
        found, error = read_until_error(read_tfrecord(path, raw=True).prefetch(threads=0))
        assert found == before
        assert f"{path}, the record at byte {offset}:" in error
        assert "CRC" in error


def test_the_same_damage_in_two_records_does_not_cancel(tmp_path):
    data = frame([b"same"] * 40).replace(b"same", b"sane", 2)
    with pytest.raises(DataError, match="byte 0: the record fails its CRC"):
        list(read_tfrecord(saved(tmp_path / "a", data), raw=True))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_skipping_counts_damaged_payloads_but_stops_at_a_damaged_length(tmp_path, compress):
    data = frame(NUMBERED).replace(b"123", b"321").replace(b"200", b"002")
    dataset = read_tfrecord(saved(tmp_path / "a", compress(data)), raw=True, bad_records="skip")
    iterator = iter(dataset)
    assert payloads(iterator) == [r for r in NUMBERED if r not in (b"123", b"200")]
    assert iterator.stats["filtered"] == {"bad_record": 2}
    saved(tmp_path / "a", compress(data + b"?" * 40))
    with pytest.raises(DataError, match="length fails its CRC"):
        list(dataset)


def test_every_shard_after_a_damaged_length_raises(tmp_path):
    data = frame(NUMBERED[:3]) + b"?" * 16 + frame(NUMBERED)
    dataset = read_tfrecord(saved(tmp_path / "a", data), raw=True)
    for reader in (dataset.shuffle(), dataset.shard(num_shards=2, index=1)):
        with pytest.raises(DataError, match="byte 51"):
            list(reader)


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_compression_is_recognised_and_all_its_streams_are_read(tmp_path, compress):
    data = compress(frame(NUMBERED[:100])) + compress(frame(NUMBERED[100:]))
    files = [saved(tmp_path / "a", data), saved(tmp_path / "b", frame([b"plain"]))]
    assert payloads(read_tfrecord(files, raw=True)) == [*NUMBERED, b"plain"]
    for lost in (1, 200):
        with pytest.raises(DataError, match="cut short"):
            list(read_tfrecord(saved(tmp_path / "cut", data[:-lost]), raw=True))


def test_other_compression_goes_by_the_name(tmp_path):
    path = saved(tmp_path / "a.bz2", bz2.compress(frame(NUMBERED)))
    assert payloads(read_tfrecord(path, raw=True)) == NUMBERED


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_first_length_that_looks_like_compression(tmp_path, length):
    path = saved(tmp_path / "a", frame([bytes(length)]))
    assert payloads(read_tfrecord(path, raw=True)) == [bytes(length)]


def test_a_text_file_is_named_for_what_it_is_not(testdata):
    with pytest.raises(DataError, match=r"sample\.tsv.*not a TFRecord file"):
        read_tfrecord(testdata / "sample.tsv")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (header(1 << 50), "longer than max_record_bytes"),
        (header(60 << 20), "ends inside a record"),
        (gzip.compress(header(1 << 30)) + gzip.compress(bytes(1 << 20)) * 1024, "longer than"),
    ],
    ids=["huge", "claimed", "bomb"],
)
def test_a_false_length_allocates_little(tmp_path, unprimed_heap, data, cause):
    dataset = read_tfrecord(saved(tmp_path / "a", data), raw=True)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=cause):
            list(dataset)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_the_limit_is_exact_and_adjustable(tmp_path, compress):
    records = [*NUMBERED, b"x" * 101, b"y"]
    path = saved(tmp_path / "a", compress(frame(records)))
    assert payloads(read_tfrecord(path, raw=True, max_record_bytes=101)) == records
    found, error = read_until_error(read_tfrecord(path, raw=True, max_record_bytes=100))
    assert found == NUMBERED
    assert "101 bytes is longer than max_record_bytes (100)" in error


def test_one_sorted_file_shuffles_as_a_whole(tmp_path):
    write_tfrecord(from_arrays({"n": np.arange(10_000)}), tmp_path / "a")
    order = column(read_tfrecord(tmp_path / "a").shuffle(buffer_size=500), "n")
    assert sorted(order) == list(range(10_000))
    for part in (order[:1000], order[-1000:]):
        assert min(part) < 500 and max(part) > 9500


@pytest.mark.filterwarnings("ignore:read_tfrecord can read")
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_resuming_sharding_and_pickling(tmp_path, small_blocks, suffix):
    for name, numbers in (("a", range(40)), ("b", ()), ("c", range(40, 70))):
        write_tfrecord([{"n": n} for n in numbers], tmp_path / (name + suffix))
    dataset = read_tfrecord(tmp_path / "*")
    assert_resumes_everywhere(dataset, every=9)
    assert_resumes_everywhere(dataset.shuffle().batch(8), every=3)
    shards = [column(dataset.shard(num_shards=3, index=i), "n") for i in range(3)]
    assert sorted(n for shard in shards for n in shard) == list(range(70))
    assert column(pickle.loads(pickle.dumps(dataset)), "n") == list(range(70))


def test_many_large_files_are_streamed_and_not_indexed(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.records.tfrecord.source._MAX_INDEXED_BYTES", 100)
    monkeypatch.delattr("pipeline.records.tfrecord.source.ChunkIndex")
    for i in range(20):
        saved(tmp_path / f"{i:02}", frame(NUMBERED[i::20]))
    assert sorted(payloads(read_tfrecord(tmp_path / "*", raw=True).shuffle())) == sorted(NUMBERED)


def test_a_rewritten_file_is_read_afresh(tmp_path):
    dataset = read_tfrecord(saved(tmp_path / "a", frame(NUMBERED)), raw=True)
    assert payloads(dataset) == NUMBERED
    saved(tmp_path / "a", frame(NUMBERED[::-1] * 2))
    assert payloads(dataset) == NUMBERED[::-1] * 2
