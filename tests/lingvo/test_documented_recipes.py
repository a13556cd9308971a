"""The code of docs/lingvo.md that needs Lingvo's files."""

import numpy as np

import pipeline
from tests.lingvo.comparing import MLPERF, NMT, documented


def sentences(side, name="ids"):
    """Each segment's values; a row is one segment if the side has no segment ids."""
    segments = side.get("segment_ids", 1 - side["paddings"])
    return [
        values[numbers == number].tolist()
        for values, numbers in zip(side[name], segments, strict=True)
        for number in np.unique(numbers[numbers > 0])
    ]


def triples(batches):
    found = []
    for batch in batches:
        src, tgt = batch["src"], batch["tgt"]
        assert np.array_equal(tgt["weights"], 1 - tgt["paddings"])
        found += zip(sentences(src), sentences(tgt), sentences(tgt, "labels"), strict=True)
    return sorted(found)


def test_the_ported_test(lingvo_data, tmp_path, monkeypatch):
    (tmp_path / "lingvo").symlink_to(lingvo_data.resolve())
    monkeypatch.chdir(tmp_path)
    assert documented("inp.GlobalBatchSize() == 4")["batch"].src.ids.shape == (2, 16)


def test_nmt_input(lingvo_data):
    batches = list(documented("def nmt_input")["nmt_input"](lingvo_data / NMT, [20, 50], [8, 4]))
    stored = [
        tuple(record[name].tolist() for name in ("source_id", "target_id", "target_label"))
        for record in pipeline.read_tfrecord(lingvo_data / NMT)
    ]
    assert triples(batches) == sorted(each for each in stored if max(map(len, each)) <= 50)
    for batch in batches:
        assert batch["bucket_keys"].max() <= 20 or batch["bucket_keys"].min() > 20


def test_mlperf_input_bucketed_and_packed(lingvo_data):
    recipes, path = documented("def nmt_input"), lingvo_data / MLPERF
    stored = [(r["inputs"].tolist(), r["targets"].tolist()) for r in pipeline.read_tfrecord(path)]
    expected = sorted(
        (src, [0, *tgt[:-1]], tgt) for src, tgt in stored if max(len(src), len(tgt)) <= 100
    )
    assert len(expected) > 8800
    assert triples(recipes["mlperf_input"](path, [30, 100], [64, 16])) == expected
    assert triples(recipes["packed_mlperf_input"](path, 100, 16)) == expected


def test_records_packed_beforehand_are_shifted_segment_by_segment(tmp_path):
    side = {"": [5, 1, 6, 7, 1], "_segmentation": [1, 1, 2, 2, 2], "_position": [0, 1, 0, 1, 2]}
    records = [
        {
            name + suffix: values[:n]
            for name in ("inputs", "targets")
            for suffix, values in side.items()
        }
        for n in (5, 2)
    ]
    pipeline.write_tfrecord(records, tmp_path / "packed")
    (batch,) = documented("def nmt_input")["prepacked_mlperf_input"](tmp_path / "packed", 2)
    assert batch["tgt"]["ids"].tolist() == [[0, 5, 0, 6, 7], [0, 5, 0, 0, 0]]
    assert batch["src"]["paddings"].tolist() == [[0] * 5, [0, 0, 1, 1, 1]]
