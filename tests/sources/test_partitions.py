"""Folders with `key=value` in their names."""

import json

import numpy as np
import pytest
from sources.saving import saved

import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:.*only from start to end")


def parquet(path, text):
    table = pytest.importorskip("pyarrow").table({"text": [text]})
    pytest.importorskip("pyarrow.parquet").write_table(table, path)


WRITERS = {
    "text": saved,
    "tsv": lambda path, text: saved(path, f"text\n{text}"),
    "csv": lambda path, text: saved(path, f"text\n{text}"),
    "jsonl": lambda path, text: saved(path, json.dumps({"text": text})),
    "parallel": saved,
    "parquet": parquet,
    "tfrecord": lambda path, text: pipeline.write_tfrecord([{"text": text}], path),
}
EXAMPLES = [
    {"text": "a", "lang": None, "year": 2020},
    {"text": "b", "lang": "de", "year": 2020},
    {"text": "c", "lang": "en", "year": 2021},
]


def folder_of(root, format):
    for example in EXAMPLES:
        folder = root / f"lang={example['lang'] or '__HIVE_DEFAULT_PARTITION__'}"
        (folder := folder / f"year={example['year']}").mkdir(parents=True)
        WRITERS[format](folder / "part-0", example["text"])
    (root / "_SUCCESS").touch()
    return root


@pytest.mark.parametrize("format", WRITERS)
def test_every_reader_gives_the_partitions_as_columns(tmp_path, format):
    folder = folder_of(tmp_path, format)
    files = {"text": folder} if format == "parallel" else folder
    dataset = getattr(pipeline, f"read_{format}")(files)
    assert list(dataset) == sorted(dataset.shuffle(), key=lambda e: e["text"]) == EXAMPLES
    assert next(iter(dataset.batch(3)))["year"].dtype == np.int64


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_columns_and_dtypes_apply_to_partitions(tmp_path, format):
    folder, read = folder_of(tmp_path, format), getattr(pipeline, f"read_{format}")
    assert list(read(folder, "text"))[-1] == {"text": "c"}
    assert list(read(folder, "lang"))[-1] == {"lang": "en"}
    last = list(read(folder, ["year", "text"], dtypes={"year": str}))[-1]
    assert list(last.items()) == [("year", "2021"), ("text", "c")]
    with pytest.raises(pipeline.DataError, match="folders, 'lang' is 'de'"):
        read(folder, dtypes={"lang": int})


def test_a_value_is_not_changed_by_reading_it_as_a_number(tmp_path):
    (tmp_path / "id=007").mkdir()
    saved(tmp_path / "id=007" / "a", "a")
    assert list(pipeline.read_text(tmp_path)) == [{"text": "a", "id": "007"}]
