import datetime
import shutil
import tempfile
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import msgpack
import numpy as np
import pytest
import xxhash
from helpers import everything
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from snapshot.looking import leftovers, manifests, shards
from snapshot.plain_reader import read_rows

import pipeline
from pipeline import DataError, Ragged
from pipeline.columns import Text
from pipeline.columns.values import object_column

NUMBERS = arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | st.just(np.dtype("f4"))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@st.composite
def columns(draw, rows):
    def numbers(shape):
        elements = {"allow_nan": False} if dtype.kind == "f" else None
        return draw(arrays.arrays(dtype, shape, elements=elements))

    dtype, trailing = draw(NUMBERS), draw(st.sampled_from([(), (), (2,), (0,), (1, 3)]))
    lengths = draw(st.lists(st.integers(0, 4), min_size=rows, max_size=rows))
    kind = draw(st.sampled_from(["fixed", "sequence", "text", "arrays", "object"]))
    if kind == "fixed":
        return numbers((rows, *trailing))
    if kind == "sequence":
        return Ragged(numbers((sum(lengths), *trailing)), np.cumsum([0, *lengths]))
    if kind == "text":
        return Text.from_rows([draw(st.text(max_size=length)) for length in lengths])
    if kind == "arrays":
        return object_column([numbers((length, *trailing)) for length in lengths])
    return object_column([{"value": draw(JSON)} for _ in lengths])


@st.composite
def tables(draw):
    rows = draw(st.integers(1, 6))
    return {name: draw(columns(rows)) for name in "abc"[: draw(st.integers(1, 3))]}


def listed(value):
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def as_lists(rows):
    return [{name: listed(value) for name, value in row.items()} for row in rows]


@given(tables(), st.sampled_from(["zstd", "gzip", "snappy", "none"]))
@settings(max_examples=40)
def test_a_reader_written_from_the_specification_agrees(table, compression):
    with tempfile.TemporaryDirectory() as folder:
        dataset = pipeline.from_arrays(table).prefetch(threads=0)
        dataset.snapshot(folder, compression=compression).build()
        expected = as_lists(dataset)
        assert read_rows(Path(folder)) == expected
        assert as_lists(pipeline.read_snapshot(folder)) == expected


@pytest.mark.parametrize(
    "dtype", ["?", "f2", ">f8", "c16", "M8[ns]", "m8[D]", "i4,f8", [("a", "i2", (2,))], "V3"]
)
def test_any_dtype(cache, dtype):
    values = np.frombuffer(bytes([0, 1] * 6 * np.dtype(dtype).itemsize), dtype).reshape(4, 3)
    pipeline.from_arrays({"x": values}).snapshot(cache).build()
    (block,) = pipeline.read_snapshot(cache).blocks()
    assert (block["x"].dtype, block["x"].tobytes()) == (values.dtype, values.tobytes())


def test_python_values_keep_their_types(cache):
    values = [
        *(None, 2**70, -(2**70), 1 + 2j, (1, (2,)), {1: b"x", (2, 3): [4.5]}, {1}, "\ud800"),
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6, ZoneInfo("Europe/Berlin")),
        *(datetime.date(2020, 1, 2), datetime.time(1, 2), datetime.timedelta(1, 2, 3)),
        *(Decimal("1.10"), UUID(int=7), np.float32(1.5), np.str_("a"), np.str_("")),
        *(np.array(["a", "bc"]), np.array([["a", None]], object), np.zeros((0, 2)), np.array(3)),
        Ragged([1, 2, 3], [0, 1, 3]),
    ]
    pipeline.from_arrays({"x": object_column([{"v": v} for v in values])}).snapshot(cache).build()
    assert [repr(row["x"]["v"]) for row in pipeline.read_snapshot(cache)] == list(map(repr, values))


def test_a_value_without_a_stored_form_is_refused(cache):
    dataset = pipeline.from_arrays({"x": [1]}).map(lambda row: {"odd": object()})
    with pytest.raises(DataError, match="column 'odd' holds a value of type object"):
        list(dataset.snapshot(cache))
    assert not leftovers(cache)


def test_sequences_of_strings(cache):
    words = Ragged(object_column(["a", "b", "c"]), [0, 2, 2, 3])
    dataset = pipeline.from_arrays({"words": words})
    for each in (dataset, dataset.batch(2)):
        each.snapshot(cache).build()
        assert everything(pipeline.read_snapshot(cache)) == everything(each)
        shutil.rmtree(cache)


def test_integers_are_narrowed(cache):
    values = np.random.default_rng(0).integers(-100, 100, 200_000)
    pipeline.from_arrays({"x": values}).snapshot(cache, compression=None).build()
    assert shards(cache)[0].stat().st_size < 1.05 * len(values)
    assert np.array_equal(
        np.concatenate([b["x"] for b in pipeline.read_snapshot(cache).blocks()]), values
    )


@pytest.mark.parametrize(
    ("spelling", "start"),
    [("zstd", b"\x28\xb5\x2f\xfd"), ("AUTO", b"\x28\xb5\x2f\xfd"), ("GZIP", b"\x1f\x8b")],
)
def test_compression_is_as_asked(cache, ids, spelling, start):
    ids.snapshot(cache, compression=spelling).build()
    assert shards(cache)[0].read_bytes().startswith(start)


def test_snappy_is_smaller_than_no_compression(tmp_path, ids):
    for spelling in ("SNAPPY", "", None, "NONE"):
        ids.snapshot(tmp_path / f"as-{spelling}", compression=spelling).build()
    sizes = {path.parts[-3]: path.stat().st_size for path in shards(tmp_path)}
    assert sizes["as-SNAPPY"] < sizes["as-"] == sizes["as-None"] == sizes["as-NONE"]


@pytest.mark.parametrize("sample", ["snapshot-v1", "snapshot-v2"])
def test_the_stored_samples(testdata, sample):
    expected = [
        {
            "text": f"Zeile {i} ü",
            "ids": [1000 * i - 5] * (i % 3),
            "frames": [[i / 2, 0.0]],
            "meta": {"tags": [i, None]},
        }
        for i in range(5)
    ]
    stored = pipeline.read_snapshot(testdata / sample)
    assert as_lists(stored) == read_rows(testdata / sample) == expected
    assert stored.spec["ids"] == (np.int32, (None,))


def rewrite_manifest(cache, **changes):
    (path,) = manifests(cache)
    body = b"PIPESNAP" + msgpack.packb(msgpack.unpackb(path.read_bytes()[8:-8]) | changes)
    path.write_bytes(body + xxhash.xxh3_64_digest(body))


def test_a_later_version_is_refused(cache, ids):
    ids.snapshot(cache).build()
    rewrite_manifest(cache, version=3)
    with pytest.raises(DataError, match="format version 3"):
        pipeline.read_snapshot(cache)


def test_a_manifest_names_only_shards_in_its_folder(cache, ids):
    ids.snapshot(cache).build()
    rewrite_manifest(cache, shards=[["../../corpus.txt", 1]])
    with pytest.raises(DataError, match="is not the name of a shard"):
        pipeline.read_snapshot(cache)
