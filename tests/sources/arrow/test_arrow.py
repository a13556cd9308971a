import datetime
import pickle

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column
from sources.saving import filtered, rows_and_error, rows_of

from pipeline import DataError
from pipeline.readers import from_arrow, read_parquet

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def mixed_table(count=30):
    rows = range(count)
    frames = pa.list_(pa.list_(pa.float32(), 2))
    return pa.table(
        {
            "text": pa.array(["é" * (i % 4) for i in rows], pa.large_string()),
            "label": pa.array([f"c{i % 3}" for i in rows]).dictionary_encode(),
            "blob": [bytes([255, i]) for i in rows],
            "n": pa.array(rows, pa.int16()),
            "ok": [i % 2 == 0 for i in rows],
            "ids": pa.array([[i] * (i % 3) for i in rows], pa.list_(pa.int32())),
            "point": pa.array([[i, -i] for i in rows], pa.list_(pa.float32(), 2)),
            "frames": pa.array([[[i, 1]] * (i % 2) for i in rows], frames),
            "meta": [{"k": i} if i % 2 else None for i in rows],
            "day": [datetime.date(2020, 1, 1 + i) for i in rows],
        }
    )


def values_of(table):
    return [list(row.values()) for row in table.to_pylist()]


@pytest.fixture(params=["table", "small groups", "large group"])
def read(request, tmp_path, monkeypatch):
    def read_file(table, *arguments, **options):
        pq.write_table(table, tmp_path / "a", row_group_size=3 if "small" in request.param else 99)
        return read_parquet(tmp_path / "a", *arguments, **options)

    def read_table(table, *arguments, **options):
        return from_arrow(pa.Table.from_batches(table.to_batches(7)), *arguments, **options)

    monkeypatch.setattr("pipeline.sources.arrow.table.BLOCK_BYTES", 512)
    monkeypatch.setattr("pipeline.sources.base._JOINED_PIECES", 2)
    if request.param == "large group":
        monkeypatch.setattr("pipeline.sources.arrow.parquet._WHOLE_GROUP_BYTES", 0)
        monkeypatch.setattr("pipeline.sources.arrow.parquet._PIECE_BYTES", 512)
    return read_table if request.param == "table" else read_file


@pytest.mark.filterwarnings("ignore:read_parquet can read")
def test_every_kind_of_column(read):
    table = mixed_table().slice(1)
    dataset = read(table)
    assert rows_of(dataset) == values_of(table) and len(dataset) == 29
    assert sorted(rows_of(dataset.shuffle()), key=lambda row: row[3]) == values_of(table)
    assert dataset.spec["frames"] == (np.float32, (None, 2))
    assert rows_of(pickle.loads(pickle.dumps(dataset))) == values_of(table)
    assert_resumes_everywhere(read(table, ["ids", "text"]).shuffle(buffer_size=8), every=4)


def test_nulls_and_values_out_of_range_are_bad_records(read):
    table = pa.table({"t": ["a", None, "c", "d", "e"], "ids": [[1], [2], [3, None], [300], [5]]})
    rows, error = rows_and_error(read(table))
    assert rows == [["a", [1]]] and "row 1: 't' holds a null" in error
    skipping = read(table, dtypes={"ids": "int8"}, bad_records="skip")
    assert rows_of(skipping) == [["a", [1]], ["e", [5]]]
    assert filtered(skipping) == {"bad_record": 3}
    assert rows_of(read(table, dtypes={"t": object, "ids": object})) == values_of(table)
    with pytest.raises(DataError, match=r"'x' among \['t', 'ids'\]"):
        read(table, ["x"])


@pytest.mark.parametrize("bad", [[b"\xff"], [b"\xc3", b"\xa9"]])
def test_a_string_that_is_not_utf8(read, bad):
    rows, error = rows_and_error(read(pa.table({"t": pa.array([b"a", *bad]).view(pa.string())})))
    assert rows == [["a"]] and "row 1: 't' is not valid UTF-8" in error


def test_text_is_not_copied():
    table = pa.table({"text": ["abc", "de"]})
    memory = np.frombuffer(table["text"].chunk(0).buffers()[-1], np.uint8)
    assert np.shares_memory(next(from_arrow(table).blocks())["text"].values, memory)


def test_files_that_differ_or_are_damaged(tmp_path):
    pq.write_table(pa.table({"t": ["a"], "x": [1]}), tmp_path / "1")
    pq.write_table(pa.table({"x": ["1"], "t": pa.array(["b"], pa.large_string())}), tmp_path / "2")
    pq.write_table(pa.table({"t": pa.array([], pa.string())}), tmp_path / "3")
    assert rows_of(read_parquet(tmp_path / "*", "t")) == [["a"], ["b"]]
    assert "2: it has the columns" in rows_and_error(read_parquet(tmp_path / "*"))[1]
    pq.write_table(pa.table({"t": ["a", "abcdef"]}), tmp_path / "4", 1, write_page_checksum=True)
    data = (tmp_path / "4").read_bytes()
    (tmp_path / "4").write_bytes(data.replace(b"abcdef", b"abcxef", 1))
    rows, error = rows_and_error(read_parquet(tmp_path / "4"))
    assert rows == [["a"]] and "4, row group 1: cannot be read" in error
    (tmp_path / "4").write_bytes(data[:-3])
    with pytest.raises(DataError, match="4: cannot be read as Parquet"):
        read_parquet(tmp_path / "4")


def test_a_shard_knows_its_length(read):
    shards = [read(mixed_table(), "n").shard(num_shards=4, index=index) for index in range(4)]
    assert [len(shard) for shard in shards] == [len(column(shard, "n")) for shard in shards]


def test_hugging_face_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = {"text": [str(i) for i in range(3000)], "ids": [[i] * (i % 3) for i in range(3000)]}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path)
    whole = datasets.load_from_disk(tmp_path)
    for dataset in (
        whole,
        whole.shuffle(seed=0).select_columns("ids").with_format("numpy"),
        whole.select(range(900, 1100)),
        whole.filter(lambda row: False),
    ):
        expected = [list(row.values()) for row in dataset.with_format(None)]
        assert rows_of(from_arrow(dataset)) == expected
    with pytest.raises(TypeError, match="one split"):
        from_arrow(datasets.DatasetDict(train=whole))
