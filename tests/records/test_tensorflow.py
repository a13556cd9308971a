"""TensorFlow reads what we write, and we read what it writes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from records.reference import as_lists
from records.strategies import DTYPES, LIST_DTYPES, contexts, copies, feature_lists

import pipeline

tf = pytest.importorskip("tensorflow")

TF_DTYPES = {"int64": tf.int64, "float32": tf.float32, "bytes": tf.string}
compressions = st.sampled_from(["", "GZIP", "ZLIB"])
examples = st.lists(st.tuples(contexts, feature_lists), min_size=1, max_size=5)


def tf_feature(kind, values):
    field = {"int64": "int64_list", "float32": "float_list", "bytes": "bytes_list"}[kind]
    return tf.train.Feature(**{field: {"value": values}})


def expected(context, lists):
    row = {name: context.get(name, (None, []))[1] for name in DTYPES}
    for name in LIST_DTYPES:
        steps = lists.get(name, (None, []))[1]
        row[name] = [value for step in steps for value in step]
        row[f"{name}_lengths"] = list(map(len, steps))
    return row


def tf_rows(path, dtypes, compression="", list_dtypes=None):
    def ragged(dtypes):
        return {name: tf.io.RaggedFeature(TF_DTYPES[kind]) for name, kind in dtypes.items()}

    (records,) = tf.data.TFRecordDataset(str(path), compression).batch(100_000)
    if list_dtypes is None:
        context, lists = tf.io.parse_example(records, ragged(dtypes)), {}
    else:
        context, lists, _ = tf.io.parse_sequence_example(
            records, ragged(dtypes), ragged(list_dtypes)
        )
    columns = {name: values.to_list() for name, values in context.items()}
    for name, values in lists.items():
        columns[name] = values.merge_dims(1, 2).to_list()
        columns[f"{name}_lengths"] = values.row_lengths(axis=2).to_list()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@given(examples, copies, compressions, st.booleans())
def test_we_read_what_tensorflow_writes(tmp_path, examples, times, compression, sequences):
    examples = [(context, lists if sequences else {}) for context, lists in examples] * times
    with tf.io.TFRecordWriter(str(tmp_path / "a"), compression) as writer:
        for context, lists in examples:
            features = {"feature": {name: tf_feature(*each) for name, each in context.items()}}
            steps = {
                name: tf.train.FeatureList(feature=[tf_feature(kind, step) for step in steps])
                for name, (kind, steps) in lists.items()
            }
            if sequences:
                message = tf.train.SequenceExample(
                    context=features, feature_lists={"feature_list": steps}
                )
            else:
                message = tf.train.Example(features=features)
            writer.write(message.SerializeToString())
    features, lists = (
        {name: pipeline.VarLenFeature(TF_DTYPES[kind]) for name, kind in dtypes.items()}
        for dtypes in (DTYPES, LIST_DTYPES)
    )
    dataset = pipeline.read_tfrecord(tmp_path / "a", features, sequence_features=lists)
    assert as_lists(dataset) == [expected(*each) for each in examples]


@given(examples, copies, compressions, st.booleans())
def test_tensorflow_reads_what_we_write(tmp_path, examples, times, compression, sequences):
    rows = [expected(*each) for each in examples] * times
    if not sequences:
        rows = [{name: row[name] for name in DTYPES} for row in rows]
    pipeline.write_tfrecord(
        rows,
        tmp_path / "a",
        sequence_features=LIST_DTYPES if sequences else (),
        compression=compression.lower() or "none",
    )
    assert tf_rows(tmp_path / "a", DTYPES, compression, LIST_DTYPES if sequences else None) == rows


def test_fixed_features_parse_as_in_tensorflow(tmp_path):
    rows = [{"a": np.arange(6).reshape(2, 3), "x": np.ones((3, 2))}, {"x": np.ones((3, 2)) / 4}]
    pipeline.write_tfrecord(rows, tmp_path / "a")
    ours, theirs = (
        {
            "a": module.FixedLenFeature([2, 3], tf.int64, [7] * 6),
            "x": module.FixedLenSequenceFeature([2], tf.float32, True),
        }
        for module in (pipeline, tf.io)
    )
    records = tf.data.TFRecordDataset(str(tmp_path / "a"))
    parsed = records.map(lambda record: tf.io.parse_single_example(record, theirs))
    dataset = pipeline.read_tfrecord(tmp_path / "a", ours)
    assert as_lists(dataset) == as_lists(parsed.as_numpy_iterator())


@pytest.mark.parametrize("channels", [1, 3])
def test_tensorflow_decodes_our_frames(tmp_path, channels):
    pytest.importorskip("PIL")
    video = np.random.default_rng(0).integers(0, 256, (3, 8, 6, channels), np.uint8)
    pipeline.write_video_splits([video], tmp_path, "p", {"train": 1})
    rows = tf_rows(tmp_path / "p-train-00000-of-00001", {"image/encoded": "bytes"})
    assert np.array_equal([tf.io.decode_png(row["image/encoded"][0]) for row in rows], video)


@pytest.mark.parametrize(
    "name", ["translate_ende_wmt32k-train-00511-of-00512", "wmt14_ende_wpm_32k_test.tfrecord"]
)
def test_lingvos_wmt_files_have_tensorflows_values(lingvo_data, name):
    path = lingvo_data / "tasks/mt/testdata" / name
    first = tf.train.Example.FromString(
        next(tf.data.TFRecordDataset(str(path)).as_numpy_iterator())
    )
    kinds = {"int64_list": "int64", "float_list": "float32", "bytes_list": "bytes"}
    dtypes = {key: kinds[each.WhichOneof("kind")] for key, each in first.features.feature.items()}
    features = {key: pipeline.VarLenFeature(kind) for key, kind in dtypes.items()}
    assert as_lists(pipeline.read_tfrecord(path, features)) == tf_rows(path, dtypes)
