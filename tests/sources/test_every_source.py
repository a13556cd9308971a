"""What every source owes the stages after it."""

import json
import pickle
from functools import partial

import pytest
from helpers import column
from sources.saving import saved

import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:.*only from start to end")


def examples_of(texts):
    return ({"text": text} for text in texts)


def arrow_table(texts):
    return pytest.importorskip("pyarrow").table({"text": texts})


def parquet(path, texts):
    pytest.importorskip("pyarrow.parquet").write_table(arrow_table(texts), path, row_group_size=7)
    return pipeline.read_parquet(path)


SOURCES = {
    "text": lambda path, texts: pipeline.read_text(saved(path, "\n".join(texts))),
    "tsv": lambda path, texts: pipeline.read_tsv(saved(path, "\n".join(["text", *texts]))),
    "csv": lambda path, texts: pipeline.read_csv(saved(path, "\n".join(["text", *texts]))),
    "jsonl": lambda path, texts: pipeline.read_jsonl(
        saved(path, "\n".join(map(json.dumps, examples_of(texts))))
    ),
    "parallel": lambda path, texts: pipeline.read_parallel({"text": saved(path, "\n".join(texts))}),
    "parallel.xz": lambda path, texts: SOURCES["parallel"](path.with_suffix(".xz"), texts),
    "parquet": parquet,
    "arrow": lambda _, texts: pipeline.from_arrow(arrow_table(texts)),
    "iterable": lambda _, texts: pipeline.from_iterable(partial(examples_of, texts)),
}
TEXTS = [f"{number:03}" for number in range(300)]


@pytest.fixture(params=SOURCES)
def source(request, tmp_path):
    return partial(SOURCES[request.param], tmp_path / "file")


def test_shards_hold_every_example_once(source):
    dataset = pickle.loads(pickle.dumps(source(TEXTS)))
    shards = [dataset.shard(num_shards=3, index=index).shuffle() for index in range(3)]
    parts = [column(shard, "text") for shard in shards]
    assert all(parts) and sorted(text for part in parts for text in part) == TEXTS


def test_numbers_and_splits_survive_a_shuffle(source):
    rest = source(TEXTS).enumerate().skip(100).shuffle()
    assert sorted((row["index"], row["text"]) for row in rest) == list(enumerate(TEXTS))[100:]


def test_a_snapshot_is_rebuilt_when_the_data_changes(source, tmp_path):
    for texts in (TEXTS, TEXTS[::-1]):
        assert column(source(texts).snapshot(tmp_path / "cache"), "text") == texts


@pytest.mark.parametrize("name", ["tsv", "jsonl", "parallel", "parquet"])
def test_files_at_a_url(tmp_path, name):
    store = pytest.importorskip("fsspec").filesystem("memory")
    SOURCES[name](tmp_path / "file", TEXTS)
    store.pipe(url := f"memory://{tmp_path.name}/file", (tmp_path / "file").read_bytes())
    dataset = getattr(pipeline, f"read_{name}")({"text": url} if name == "parallel" else url)
    assert column(dataset, "text") == TEXTS
    store.rm(url)
