"""Which of the snapshots under a path `read_snapshot` opens."""

import shutil
import time

import pytest
from helpers import column, write_lines
from snapshot.looking import as_written_by_0_3_0, manifests

import pipeline


def build(dataset, cache, **options):
    time.sleep(0.02)  # The times of files move in ticks.
    dataset.snapshot(cache, **options).build()
    time.sleep(0.02)


OTHER_RECIPES = {
    "a parameter": lambda text: (text.take(10), text.take(20)),
    "a stage": lambda text: (text.skip(10), text.take(10)),
    "a function": lambda text: (text.filter(bool), text.filter(lambda row: "1" in row["text"])),
    "a tokenizer": lambda text: [
        text.tokenize(each) for each in (pipeline.ByteTokenizer(), pipeline.AsciiTokenizer())
    ],
    "arrays": lambda text: [pipeline.from_arrays({"n": [n]}) for n in (1, 2)],
}


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("change", OTHER_RECIPES)
def test_it_does_not_choose_between_recipes(cache, corpus, change, is_old):
    for dataset in OTHER_RECIPES[change](pipeline.read_text(corpus)):
        build(dataset, cache)
    if is_old:
        as_written_by_0_3_0(cache)
    with pytest.raises(ValueError, match="different datasets or recipes") as error:
        pipeline.read_snapshot(cache)
    for manifest in manifests(cache):
        assert str(manifest.parent) in str(error.value)
        assert len(pipeline.read_snapshot(manifest.parent))


def test_a_name_chooses(cache, ids):
    for count in (10, 20):
        build(ids.take(count), cache, snapshot_name=str(count))
    assert len(pipeline.read_snapshot(cache, snapshot_name="10")) == 10


@pytest.mark.parametrize("both", [False, True])
def test_it_does_not_choose_between_lists_of_files(tmp_path, cache, corpus, both):
    other = write_lines(tmp_path / "other.txt", ["x"])
    build(pipeline.read_text(corpus), cache)
    build(pipeline.read_text([corpus, other] if both else other), cache)
    with pytest.raises(ValueError, match="different datasets"):
        pipeline.read_snapshot(cache)


@pytest.mark.parametrize("is_old", [False, True])
def test_changed_files_are_the_same_dataset(tmp_path, cache, is_old):
    def latest():
        build(pipeline.read_text(tmp_path / "*.txt").filter(lambda row: row["text"]), cache)
        if is_old:
            as_written_by_0_3_0(cache)
        return column(pipeline.read_snapshot(cache), "text")

    for lines in (["one"], ["longer", "two"]):
        write_lines(tmp_path / "a.txt", lines)
        assert latest() == lines
    write_lines(tmp_path / "b.txt", ["new"])
    assert latest() == ["longer", "two", "new"]
    (tmp_path / "b.txt").unlink()
    assert latest() == ["longer", "two"]


def test_storage_options_and_location_make_no_other_recipe(tmp_path, cache, ids):
    for compression in ("zstd", "none"):
        build(ids, cache, compression=compression)
    assert len(pipeline.read_snapshot(shutil.move(cache, tmp_path / "moved"))) == 300
