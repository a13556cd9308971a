import gzip
import os

import pytest

import pipeline
from pipeline import DataError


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


def test_a_file_that_is_replaced_or_deleted_while_it_is_open(tmp_path):
    iterator, path, rewrite = started(tmp_path, "a.gz")
    path.unlink()
    with pytest.raises(DataError, match="deleted"):
        list(iterator)
    rewrite()
    with pytest.raises(DataError, match="changed"):
        list(iterator)
