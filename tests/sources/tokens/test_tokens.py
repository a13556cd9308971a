import pickle
import struct
import warnings

import numpy as np
import pytest
from helpers import column

import pipeline
from pipeline import DataError, read_tokens, write_tokens


def documents(count=300, most=200, top=50_000):
    """Each ends in its only 0."""
    random = np.random.default_rng(count)
    return [[*random.integers(1, top, n).tolist(), 0] for n in random.integers(0, most, count)]


def written(prefix, rows, **options):
    assert write_tokens(pipeline.from_arrays({"ids": rows}), prefix, **options) == len(rows)
    return prefix


def ids(dataset):
    return column(dataset, "ids")


def flat(rows, dtype="uint16"):
    return np.concatenate(rows).astype(dtype)


@pytest.fixture(scope="module")
def megatron():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("megatron.core.datasets.indexed_dataset")


@pytest.mark.parametrize(("top", "dtype"), [(50_000, np.uint16), (200_000, np.int32)])
def test_the_files_are_megatrons_byte_for_byte(tmp_path, megatron, top, dtype):
    rows = documents(top=top)
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for row in rows:
        builder.add_document(row, [len(row)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    ours = written(tmp_path / "ours", rows)
    for ending in (".bin", ".idx"):
        assert ours.with_suffix(ending).read_bytes() == (tmp_path / f"theirs{ending}").read_bytes()
    loaded = megatron.IndexedDataset(str(ours))
    assert [loaded[n].tolist() for n in range(len(loaded))] == ids(read_tokens(ours)) == rows


@pytest.mark.parametrize("is_marked", [True, False])
def test_megatrons_sentences_are_joined_into_documents(tmp_path, megatron, is_marked):
    torch, rows = pytest.importorskip("torch"), documents(30)
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "a.bin"), np.int64, multimodal=True)
    for number, row in enumerate(rows):
        builder.add_item(torch.tensor(row))
        if is_marked and number % 3 == 2:
            builder.end_document()
    builder.finalize(str(tmp_path / "a.idx"))
    joined = [rows[n] + rows[n + 1] + rows[n + 2] for n in range(0, 30, 3)]
    assert ids(read_tokens(tmp_path / "a")) == (joined if is_marked else rows)


def test_ways_to_name_the_files(tmp_path):
    rows = [*documents(), [], [7, 0]]
    written(tmp_path / "a.v1", rows[:100])
    written(tmp_path / "b.bin", rows[100:], dtype="int32")
    for names in ([""], ["*"], ["*.bin"], ["*.idx"], ["a.v1", "b"], ["a.v1.idx", "b.bin"]):
        dataset = read_tokens([tmp_path / name for name in names], eos_id=0)
        assert ids(dataset) == rows and len(dataset) == len(rows)
    assert dataset[150]["ids"].tolist() == rows[150] and dataset[0]["ids"].dtype == np.int32
    assert sorted(ids(pickle.loads(pickle.dumps(dataset)).shuffle())) == sorted(rows)


def test_a_late_large_id_widens_the_file(tmp_path):
    rows = [np.arange(60_000)] * 200 + [np.array([70_000])]
    loaded = [row["ids"] for row in read_tokens(written(tmp_path / "a", rows))]
    assert all(np.array_equal(*pair) for pair in zip(loaded, rows, strict=True))


def test_a_failed_write_leaves_the_old_files(tmp_path):
    written(tmp_path / "a", [[1]])
    with pytest.raises(DataError, match="example 1 holds 70000"):
        written(tmp_path / "a", [[1], [2, 70_000]], dtype="uint16")
    with pytest.raises(DataError, match="tokenize first"):
        write_tokens(pipeline.from_arrays({"text": ["a"]}), tmp_path / "a")
    assert ids(read_tokens(tmp_path)) == [[1]] and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("most", [2, 200, 30_000])
def test_flat_files_split_after_eos(tmp_path, most):
    rows = [*documents(8, most), [5, 6]]
    flat(rows).tofile(tmp_path / "bare.bin")
    np.save(tmp_path / "array.npy", flat(rows, ">i8"))
    for name, magic, dtype in (("gpt2", (20240520, 1), "<u2"), ("llama", (20240801, 7), "<u4")):
        header = struct.pack("<iii", *magic, len(flat(rows))).ljust(1024, b"\0")
        (tmp_path / f"{name}.bin").write_bytes(header + flat(rows, dtype).tobytes())
    assert ids(read_tokens(tmp_path / "bare.bin", dtype=np.uint16, eos_id=0)) == rows
    dataset = read_tokens([tmp_path / "array.npy", tmp_path / "[gl]*"], eos_id=0)
    assert ids(dataset) == rows * 3 and len(dataset) == 27
    assert [dataset[n]["ids"].tolist() for n in (0, 13, -1)] == [rows[0], rows[4], rows[-1]]
    assert sorted(ids(dataset.shuffle())) == sorted(rows * 3)


def test_without_eos_the_examples_are_pieces_or_rows(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(20_000))
    np.save(tmp_path / "b.npy", np.arange(6, dtype=np.uint8).reshape(2, 3))
    expected = [list(range(16_384)), list(range(16_384, 20_000)), [0, 1, 2], [3, 4, 5]]
    assert ids(read_tokens(tmp_path)) == expected


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "b.npy"])
def test_a_cut_at_any_byte_is_an_error(tmp_path, name):
    written(tmp_path / "a", [[1, 2], [3]])
    np.save(tmp_path / "b.npy", np.arange(3))
    data = (tmp_path / name).read_bytes()
    for other in [data[:size] for size in range(len(data))] + [data + bytes(8)]:
        (tmp_path / name).write_bytes(other)
        with pytest.raises(DataError, match=name):
            read_tokens(tmp_path / name)


def test_files_that_do_not_fit_each_other_or_the_options(tmp_path):
    prefix = written(tmp_path / "a", [[1, 2], [3], [4]])
    for options, cause in (({"dtype": "int32"}, "holds uint16"), ({"eos_id": 9}, "ends in 4")):
        with pytest.raises(DataError, match=cause):
            read_tokens(prefix, **options)
    index = bytearray((tmp_path / "a.idx").read_bytes())
    index[34] = 1
    (tmp_path / "a.idx").write_bytes(index)
    with pytest.raises(DataError, match=r"a\.idx, document 0: .*damaged"):
        list(read_tokens(prefix))
    (tmp_path / "a.idx").rename(tmp_path / "b.idx")
    with pytest.raises(DataError, match="dtype is unknown"):
        read_tokens(prefix)
    with pytest.raises(DataError, match=r"b\.bin, are missing"):
        read_tokens(tmp_path, dtype="uint16")
    with pytest.raises(DataError, match="no token id"):
        list(read_tokens(prefix, dtype="int64"))


def test_a_file_cut_during_a_pass_is_an_error(tmp_path):
    iterator = iter(read_tokens(written(tmp_path / "a", documents())))
    (tmp_path / "a.bin").write_bytes(b"")
    with pytest.raises(DataError, match=r"a\.bin: changed"):
        next(iterator)


def test_a_remote_rank_reads_only_its_share(tmp_path, site):
    def batches(prefix):
        rows = read_tokens(prefix).shuffle().pack({"ids": 4096}, strategy="concat").batch(1)
        return ids(rows.shard(32, 5))

    prefix = written(tmp_path / "a", documents(2000, 2000))
    assert batches(f"{site.url}/a?key=1") == batches(prefix)
    assert sum(site.sent) < 3 * (tmp_path / "a.bin").stat().st_size / 32


def test_remote_flat_files(tmp_path, site):
    np.save(tmp_path / "a.npy", flat(documents(3000)))
    remote, local = (read_tokens(f"{place}/a.npy", eos_id=0) for place in (site.url, tmp_path))
    assert ids(remote.shuffle()) == ids(local.shuffle()) and len(site.requests) < 20
