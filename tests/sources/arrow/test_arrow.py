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


def test_values_that_do_not_fit_a_given_dtype_are_bad_records(read):
    table = pa.table({"t": ["a", None, "c", "d", "e"], "ids": [[1], [2], [3, None], [300], [5]]})
    rows, error = rows_and_error(read(table, dtypes={"t": str}))
    assert rows == [["a", [1]]] and "row 1: 't' holds a null" in error
    skipping = read(table, dtypes={"t": str, "ids": "int8"}, bad_records="skip")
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
    assert rows_of(read_parquet(tmp_path / "*")) == [["a", 1], ["b", "1"]]
    pq.write_table(pa.table({"t": ["a", "abcdef"]}), tmp_path / "4", 1, write_page_checksum=True)
    data = (tmp_path / "4").read_bytes()
    (tmp_path / "4").write_bytes(data.replace(b"abcdef", b"abcxef", 1))
    rows, error = rows_and_error(read_parquet(tmp_path / "4"))
    assert rows == [["a"]] and "4, row group 1: cannot be read" in error
    (tmp_path / "4").write_bytes(data[:-3])
    with pytest.raises(DataError, match="4: cannot be read as Parquet"):
        read_parquet(tmp_path / "4")


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (pa.array(["a"]), pa.array(["b"]).dictionary_encode(), str),
        (pa.nulls(1), pa.array(["b"]), str),
        (None, pa.array([0.5]), np.float64),
        (pa.array([1], pa.int8()), pa.array([2**40]), np.int64),
        (pa.array([0.5]), pa.array([1, 2**53 + 1, None]), np.float64),
        (pa.array([True]), pa.array([2]), bool),
        (pa.array(["a"]), pa.array([b"b"]), str),
        (pa.array([[]]), pa.array([[1, 2]], pa.large_list(pa.int16())), np.int16),
    ],
)
def test_a_column_whose_type_differs_between_files(tmp_path, first, second, dtype):
    pq.write_table(pa.table({"n": [0]} | ({"x": first} if first else {})), tmp_path / "1")
    pq.write_table(pa.table({"x": second}), tmp_path / "2")
    values = [*(first.to_pylist() if first else [None]), *second.to_pylist()]
    assert rows_of(read_parquet(tmp_path, "x")) == [[value] for value in values]
    assert [row[1] for row in rows_of(read_parquet(tmp_path))] == values
    assert read_parquet(tmp_path).spec["x"].dtype == dtype


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_tensors_keep_their_shapes(read, axes):
    # NumPy is the oracle, since pyarrow's own conversion repeats values when three axes rotate.
    stored = np.arange(9 * 24, dtype=np.float32)
    type = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=axes)
    tensors = pa.ExtensionArray.from_storage(type, pa.FixedSizeListArray.from_arrays(stored, 24))
    values = np.stack([tensor.transpose(axes) for tensor in stored.reshape(9, 2, 3, 4)])
    dataset = read(pa.table({"x": tensors}).slice(1))
    assert np.array_equal(next(iter(dataset.batch(8)))["x"], values[1:])


def test_nested_keys(read):
    table = pa.table({"m": [{"en": "a", "n": {"k": 1}}, None, {"en": "b", "n": None}]})
    assert rows_of(read(table, ["m.en", "m.n.k"])) == [["a", 1], [None, None], ["b", None]]
    with pytest.raises(DataError, match=r"'m\.de' among"):
        read(table, ["m.de"])


def test_the_json_and_array_features_of_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {
        "answer": datasets.Json(),
        "turns": datasets.List({"content": datasets.Json()}),
        "grid": datasets.Array2D((1, 2), "int32"),
        "frames": datasets.Array2D((None, 2), "float32"),
    }
    rows = [
        {"answer": each, "turns": [{"content": each}], "grid": [[1, 2]], "frames": [[0.5, 1]]}
        for each in ("four", 4, {"k": [1]}, None)
    ]
    table = datasets.Dataset.from_list(rows, datasets.Features(features))
    table.to_parquet(tmp_path / "a")
    for dataset in (from_arrow(table), read_parquet(tmp_path / "a")):
        assert rows_of(dataset) == [list(row.values()) for row in rows]
        assert dataset.spec["grid"] == (np.int32, (1, 2))
        assert dataset.spec["frames"] == (np.float32, (None, 2))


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


def test_a_data_frames_other_columns_may_have_any_values():
    frame = pytest.importorskip("pandas").DataFrame({"text": ["a", "b"], "note": [1, "one"]})
    assert rows_of(from_arrow(frame, ["text"])) == [["a"], ["b"]]
