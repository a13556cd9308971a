import gzip
import os
import threading
import time
import traceback
from itertools import count

import pytest
from helpers import column

import pipeline
from pipeline import DataError, read_text
from pipeline.sources.files.finding import Files

SERVERS = [(True, "ETag"), (False, "Last-Modified"), (True, None)]
each_server = pytest.mark.parametrize(("ranges", "version"), SERVERS)


def write(path, lines=3000, word="old", when=1e9):
    data = "".join(f"{word} {n:07} {'.' * (n % 2000)}\n" for n in range(lines)).encode()
    path.write_bytes(gzip.compress(data, 0) if path.suffix == ".gz" else data)
    os.utime(path, (when, when))
    return path


def texts(dataset):
    return column(dataset, "text")


@each_server
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_the_same_batches_as_from_a_disk(tmp_path, site, ranges, version, name):
    site.ranges, site.version = ranges, version
    path, url = write(tmp_path / name, 7000), f"{site.url}/{name}?token=1"
    assert texts(read_text(url).shuffle()) == texts(read_text(path).shuffle())
    assert len(site.requests) < 30
    assert texts(read_text(url)) == texts(read_text(path))
    assert Files.find(url).sample_digests() == Files.find(path).sample_digests()


def test_a_large_file_is_fetched_once_in_pages(tmp_path, site, monkeypatch):
    monkeypatch.setattr("pipeline.sources.files.chunked._FIRST_WINDOW_BYTES", 0)
    path = write(tmp_path / "a.txt", 30_000)
    assert texts(read_text(f"{site.url}/a.txt").shuffle()) == texts(read_text(path).shuffle())
    assert sum(site.sent) < 1.05 * path.stat().st_size and len(site.requests) < 150
    monkeypatch.setattr("pipeline.sources.files.remote.pages._MOST_PAGES", 9)
    write(path, 6000)
    assert texts(read_text(f"{site.url}/a.txt").shuffle()) == texts(read_text(path).shuffle())


@pytest.mark.parametrize(("ranges", "version"), SERVERS[:2])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_change_between_passes_is_an_error(tmp_path, site, ranges, version, shuffled):
    site.ranges, site.version = ranges, version
    write(tmp_path / "a.txt")
    lines = read_text(f"{site.url}/a.txt")
    iterator = iter((lines.shuffle() if shuffled else lines).repeat(30).prefetch(threads=0))
    next(iterator)
    write(tmp_path / "a.txt", word="new", when=2e9)
    with pytest.raises(DataError, match=r"a\.txt.*changed"):
        for row in iterator:
            assert row["text"].startswith("old")


@pytest.mark.parametrize("version", ["Last-Modified", None])
def test_two_edits_in_one_second_rebuild_a_snapshot(tmp_path, site, version):
    site.version = version
    for text in ("cat", "dog"):
        (tmp_path / "a.txt").write_text(text)
        assert texts(read_text(f"{site.url}/a.txt").snapshot(tmp_path / "cache")) == [text]


def test_secrets_are_sent_but_never_shown(tmp_path, site):
    query = "?signature=" + "hush%2F"
    site.refusal = lambda request: not (request.command == "GET" and query in request.path) and 403
    url = site.url.replace("//", "//me:" + "hush@") + "/a.txt" + query
    write(tmp_path / "a.txt", 3)
    dataset = read_text(url).snapshot(tmp_path / "cache")
    iterator = iter(dataset)
    assert len(list(iterator)) == 3
    shown = [repr(dataset), str(iterator.state_dict())]
    shown += [str(path.read_bytes()) for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    (tmp_path / "bad.txt").write_bytes(b"\xff")
    for other in (url.replace("a.txt", "bad.txt"), url.replace("a.txt", "gone.txt"), url[:-1]):
        with pytest.raises((DataError, OSError), match=r"\.txt") as caught:
            list(read_text(other))
        shown += traceback.format_exception(caught.value)
    assert "hush" not in "".join(shown)


def test_folders_and_patterns(tmp_path, site):
    (tmp_path / "d/k=a b").mkdir(parents=True)
    for name in ("k=a b/x-00000-of-00002.txt", "k=a b/x-00001-of-00002.txt", ".y.txt", "z.txt"):
        (tmp_path / "d" / name).write_text(name)
    for pattern in ("d", "d/", "d/*", "d/**", "d/*/x*", "d/k=a b/x@2.txt"):
        remote, local = Files.find(f"{site.url}/{pattern}?a=1"), Files.find(tmp_path / pattern)
        assert (remote.identity(), remote.partitions) == (local.identity(), local.partitions)
    with pytest.raises(FileNotFoundError, match="nothing"):
        read_text(f"{site.url}/nothing")


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_failures_in_the_middle_are_retried(tmp_path, site, name):
    path, numbers = write(tmp_path / name, 6000), count()
    site.refusal, site.cuts = lambda request: {0: 503, 1: 503, 5: 429}.get(next(numbers)), 2
    assert texts(read_text(f"{site.url}/{name}")) == texts(read_text(path))
    assert not site.cuts


def test_a_lasting_failure_names_the_file(tmp_path, site, monkeypatch):
    monkeypatch.setenv("PIPELINE_RETRY_SECONDS", "0.5")
    write(tmp_path / "a.txt", 3)
    iterator = iter(read_text(f"{site.url}/a.txt"))
    site.refusal = lambda request: 503
    with pytest.raises(OSError, match=r"a\.txt: .*503.*gave up"):
        next(iterator)
    assert 2 < len(site.requests) < 20
    del site.refusal
    assert len(list(iterator)) == 3


@pytest.mark.parametrize("threads", [0, 2])
def test_closing_ends_the_waiting(tmp_path, site, threads):
    write(tmp_path / "a.txt", 3)
    iterator = iter(read_text(f"{site.url}/a.txt").prefetch(threads=threads))
    site.refusal, before = lambda request: 503, len(site.requests)
    waiter = threading.Thread(target=next, args=(iterator, None))
    waiter.start()
    while len(site.requests) == before:
        time.sleep(0.01)
    iterator.close()
    waiter.join(30)
    assert not waiter.is_alive()


def test_other_readers(tmp_path, site):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    lines = texts(read_text(write(tmp_path / "a.txt", 500)))
    parquet.write_table(arrow.table({"text": lines}), tmp_path / "a.parquet", row_group_size=50)
    (tmp_path / "a.tsv").write_text("\n".join(["text", *lines]))
    pipeline.write_tfrecord(read_text(tmp_path / "a.txt"), tmp_path / "a.rec")
    for name, read in {
        "a.rec": pipeline.read_tfrecord,
        "a.parquet": pipeline.read_parquet,
        "a.tsv": lambda path: pipeline.read_tsv(path, header=True),
        "a.txt": lambda path: pipeline.read_parallel({"other": path, "text": path}),
    }.items():
        assert texts(read(f"{site.url}/{name}").shuffle()) == texts(read(tmp_path / name).shuffle())
