"""A key that the first records lack stops no run and is not lost, and nor is a null."""

import json

import numpy as np
import pytest

import pipeline

EARLY = 12_000  # More than the readers sample.


def json_lines(folder, late, count=3):
    records = [{"x": x, "ids": [1, 2]} for x in range(EARLY + count)]
    for record in records[EARLY:]:
        record.update(late)
    (path := folder / "data.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return path


@pytest.mark.parametrize(
    "grouped",
    [
        lambda data: data.batch(7),
        lambda data: data.bucket([4], 7),
        lambda data: data.pack({"ids": 6}).batch(3),
        lambda data: data.pack({"ids": 6}).map(dict).batch(3),
        lambda data: data.batch(7).map(lambda batch: {**batch, "y": batch["x"]}),
        lambda data: data.map_blocks(lambda block: {**block, "y": block["x"]}).batch(7),
    ],
)
def test_batches_have_a_late_key_beside_its_example(tmp_path, grouped):
    found = {}
    for batch in grouped(pipeline.read_jsonl(json_lines(tmp_path, {"lang": "en"}))):
        if "lang" in batch:
            found |= dict(zip(batch["x"].flat, batch["lang"].flat, strict=True))
    assert {x for x, lang in found.items() if lang == "en"} == {EARLY, EARLY + 1, EARLY + 2}


@pytest.mark.parametrize("words", [0, 20, 100])  # A shuffle reads small files in another way.
def test_a_shuffle_keeps_late_keys_and_the_types_beside_a_null(tmp_path, words):
    records = [{"x": x, "score": 0.5, "text": "word " * words} for x in range(EARLY + 500)]
    for record in records[EARLY:]:
        record.update(lang="en")
    records[-1]["score"] = None
    (path := tmp_path / "data.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    assert sorted(pipeline.read_jsonl(path).shuffle(), key=lambda record: record["x"]) == records
    batches = pipeline.read_jsonl(path, bad_records="skip").shuffle().batch(1000)
    assert {batch["score"].dtype for batch in batches} == {np.dtype(float)}


def test_labels_that_come_late_are_not_ignored(tmp_path):
    data = pipeline.read_jsonl(json_lines(tmp_path, {"labels": [-100, 2]}))
    with pytest.raises(ValueError, match="only some examples have 'labels'"):
        list(data.pack({"ids": 6}).batch(500).map(pipeline.huggingface_inputs))


@pytest.mark.parametrize("skipped", [0, EARLY])
def test_a_default_for_a_late_key_makes_it_a_column(tmp_path, skipped):
    data = pipeline.read_jsonl(json_lines(tmp_path, {"score": 2}, 40_000))
    if skipped:  # The first blocks then have the key in every row.
        data = pipeline.concatenate([data.skip(skipped), data.take(skipped)])
    batches = data.map(lambda row: {**row, "score": row.get("score", 0)}).batch(1000)
    assert sum(batch["score"].sum() for batch in batches) == 80_000
    if not skipped:
        assert {batch["score"].dtype for batch in batches} == {np.dtype("int64")}


def test_blocks_have_a_late_key(tmp_path):
    blocks = pipeline.read_jsonl(json_lines(tmp_path, {"lang": "en"})).blocks()
    assert [lang for block in blocks for lang in block.get("lang", ()) if lang] == ["en"] * 3


def test_a_late_feature_of_a_tfrecord_is_delivered(tmp_path):
    pipeline.write_tfrecord([{"x": x} for x in range(1500)], tmp_path / "a.tfrecord")
    late = {"x": 1500, "ids": [4, 5], "tag": b"new"}
    pipeline.write_tfrecord([late], tmp_path / "b.tfrecord")
    data = pipeline.read_tfrecord(tmp_path / "*.tfrecord")
    *_, before, last = data
    assert before == {"x": 1499}
    assert (last["ids"].tolist(), last["tag"]) == ([4, 5], [b"new"])
    assert next(iter(data.select("x").batch(2000)))["x"].tolist() == list(range(1501))


def test_write_tokens_names_the_line_of_a_null_or_skips_it(tmp_path):
    path = json_lines(tmp_path, {"ids": None})
    with pytest.raises(pipeline.DataError, match=f"line {EARLY + 1}: 'ids' is null"):
        pipeline.write_tokens(pipeline.read_jsonl(path), tmp_path / "out")
    skipping = pipeline.read_jsonl(path, bad_records="skip")
    assert pipeline.write_tokens(skipping, tmp_path / "out") == EARLY


def test_to_huggingface_keeps_nulls_and_late_keys(tmp_path):
    pytest.importorskip("datasets")
    path = json_lines(tmp_path, {"x": None, "ids": None, "lang": "en"})
    table = pipeline.read_jsonl(path).to_huggingface()
    assert table[0] == {"x": 0, "input_ids": [1, 2], "lang": None}
    assert table[-1] == {"x": None, "input_ids": None, "lang": "en"}
