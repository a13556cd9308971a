import gzip
import os
import pickle
import time

import pytest

import pipeline
from pipeline import DataError
from pipeline.sources.files.file import File


def save_parquet(path, words):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(
        arrow.table({"text": words}), path, use_dictionary=False, compression="none"
    )


def save_lines(path, words, change=lambda data: data):
    path.write_bytes(change("\n".join(words).encode()))


KINDS = {
    "a.txt": (save_lines, pipeline.read_text),
    "a.gz": (lambda *both: save_lines(*both, lambda d: gzip.compress(d, 0)), pipeline.read_text),
    "a.en": (save_lines, lambda path: pipeline.read_parallel({"text": path})),
    "a.parquet": (save_parquet, pipeline.read_parquet),
}


def started(tmp_path, name):
    """An iterator that has begun to read a file, the file, and what rewrites it at its size."""
    (save, read), path = KINDS[name], tmp_path / name
    save(path, ["old" * 300] * 25_000)
    iterator = iter(read(path).prefetch(threads=0))
    next(iterator)
    return iterator, path, lambda: save(path, ["new" * 300] * 25_000)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_rewrite_in_place_is_an_error(tmp_path, name, keeps_time):
    iterator, path, rewrite = started(tmp_path, name)
    before = path.stat()
    rewrite()
    if keeps_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataError, match=f"{name}.*changed"):
        for row in iterator:
            assert row["text"].startswith("old")


@pytest.mark.parametrize("name", KINDS)
def test_a_chmod_or_a_hard_link_is_no_change(tmp_path, name):
    iterator, path, _ = started(tmp_path, name)
    path.chmod(0o400)
    os.link(path, tmp_path / "link")
    assert len(list(iterator)) == 24_999


def edit_unseen(path):
    """Changes one letter away from the start, middle and end, and puts the file's times back."""
    time.sleep(0.02)  # The file system's clock moves in ticks.
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(b"old", before.st_size * 3 // 4))
        file.write(b"O")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", KINDS)
def test_a_small_edit_that_keeps_the_time_is_an_error(tmp_path, name):
    iterator, path, _ = started(tmp_path, name)
    edit_unseen(path)
    with pytest.raises(DataError, match=f"{name}.*changed"):
        for row in iterator:
            assert row["text"].islower()


def test_a_chmod_excuses_no_later_edit(tmp_path):
    save_lines(path := tmp_path / "a.txt", ["old"] * 100_000)
    file = pickle.loads(pickle.dumps(File.at(str(path))))  # As a worker process gets it.
    for mode in (0o600, 0o644):
        time.sleep(0.02)
        path.chmod(mode)
        file.check()
    edit_unseen(path)
    with pytest.raises(DataError, match="status-change time"):
        file.check()


def test_a_file_that_is_replaced_or_deleted_while_it_is_open(tmp_path):
    iterator, path, rewrite = started(tmp_path, "a.gz")
    path.unlink()
    with pytest.raises(DataError, match="deleted"):
        list(iterator)
    rewrite()
    with pytest.raises(DataError, match="changed"):
        list(iterator)
