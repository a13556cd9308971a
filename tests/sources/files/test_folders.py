import gzip
import pickle
import shutil

import pytest

from pipeline import DataError, read_text
from pipeline.sources.files.finding import Files


def tree(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = f"{name}\n".encode()
        (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return folder


def test_a_folder_gives_its_data_and_nothing_else(tmp_path):
    data = ["_id=1/c.txt", "a.txt", "license_plates.txt", "sub/b.txt.gz"]
    others = ["_SUCCESS", ".a.txt.crc", "_temporary/0/a.txt", ".git/x.txt", "README.txt", "LICENSE"]
    assert [row["text"] for row in read_text(tree(tmp_path, *others, *data))] == data


@pytest.mark.parametrize("log", ["_delta_log/00.json", "table/.hoodie/hoodie.properties"])
def test_a_table_that_keeps_its_deleted_rows_is_refused(tmp_path, log):
    with pytest.raises(DataError, match=r"(Delta Lake|Hudi) table, whose files include deleted"):
        read_text(tree(tmp_path, "a.txt", "table/b.txt", log))


@pytest.mark.parametrize("format", ["tar", "gztar"])
def test_an_archive_of_a_folder_is_not_text(tmp_path, format):
    archive = shutil.make_archive(tmp_path / "corpus", format, tree(tmp_path / "data", "a.txt"))
    with pytest.raises(DataError, match=r"corpus\.tar.*is a tar archive"):
        list(read_text(archive, bad_records="skip"))


def test_shard_numbers_are_not_kinds_of_file(tmp_path):
    assert len(Files.find(tree(tmp_path, "a.rec-00000-of-00002", "a.rec-00001-of-00002"))) == 2


def test_several_kinds_of_file_or_none_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no data files"):
        read_text(tree(tmp_path, "README.md"))
    with pytest.raises(DataError, match=r"a\.jsonl and stats\.json.*\*\*/\*\.jsonl"):
        read_text(tree(tmp_path, "a.jsonl", "stats.json"))


def test_partitions_are_those_below_the_folder(tmp_path):
    folder = tree(tmp_path / "run=1", "a=x%2Fy/b=__HIVE_DEFAULT_PARTITION__/0.txt", "a=z/c/0.txt")
    files = Files.find(folder)
    (folder / "a=z/c/0.txt").write_text("changed")
    for each in (files, files.refreshed(), pickle.loads(pickle.dumps(files))):
        assert each.partitions == ({"a": "x/y", "b": None}, {"a": "z"})
    assert Files.find(folder / "**").partitions == ({}, {})


@pytest.mark.parametrize("size", [1, 60_000, 1_000_000])
def test_a_sample_digest_follows_the_content(tmp_path, size):
    (tmp_path / "a").write_bytes(bytes(size))
    shutil.copy(tmp_path / "a", tmp_path / "b")
    for place in (0, size // 2, size - 1):
        (tmp_path / f"c{place}").write_bytes(bytes(place) + b"x" + bytes(size - place - 1))
    first, copy, *edited = Files.find(tmp_path).sample_digests()
    assert first == copy and first not in edited
