import pytest
from helpers import column
from snapshot.store.test_object_store import bucket, store  # noqa: F401

from pipeline import DataError, read_text
from pipeline.sources.files.finding import Files

NAMES = ["a.txt", ".a.txt.crc", "b1.txt", "sub/b2.txt", "sub/.x/c.txt", "sub/deep/b3.txt"]
PATTERNS = ["", "sub", "*", "**", "**/*.txt", "b?.txt", "*/*", "s*/**", ".*", "**.txt", "[!a]*"]


@pytest.fixture(params=["s3", "memory"])
def place(request, tmp_path):
    """A remote folder, and a function that puts a file in it."""
    fsspec = pytest.importorskip("fsspec")
    is_s3 = request.param == "s3"
    url = request.getfixturevalue("bucket") if is_s3 else f"memory://{tmp_path.name}"
    system = request.getfixturevalue("store") if is_s3 else fsspec.filesystem("memory")
    yield url, lambda name, data: system.pipe_file(f"{url}/{name}", data)
    system.rm(url, recursive=True)


@pytest.fixture
def requests(monkeypatch):
    client, made = pytest.importorskip("aiobotocore.client").AioBaseClient, []
    call = client._make_api_call
    monkeypatch.setattr(client, "_make_api_call", lambda *all: made.append(all[1]) or call(*all))
    return made


def test_patterns_and_folders_match_as_on_a_disk(tmp_path, place):
    url, put = place
    for name in NAMES:
        put(name, name.encode())
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    for pattern in PATTERNS:
        expected = column(read_text(tmp_path / pattern), "text")
        assert column(read_text(f"{url}/{pattern}"), "text") == expected, pattern


@pytest.mark.parametrize("new", [b"new\n" * 1000, b"n\n"])
def test_a_replaced_object_is_an_error(place, new):
    url, put = place
    put("a.txt", b"old\n" * 1000)
    iterator = iter(read_text(f"{url}/a.txt"))
    put("a.txt", new)
    with pytest.raises(DataError, match=r"a\.txt: changed"):
        next(iterator)


def test_listing_takes_no_request_for_each_file(store, bucket, requests):  # noqa: F811
    flat = [f"{bucket}/flat/{n}.txt" for n in range(20)]
    nested = [f"{bucket}/hive/n={n}/0.txt" for n in range(20)]
    store.pipe(dict.fromkeys(flat + nested, b"a\n"))
    for patterns in (flat, f"{bucket}/flat/*", f"{bucket}/hive", f"{bucket}/hive/*/*.txt"):
        requests.clear()
        files = Files.find(patterns)
        assert len(files) == 20 and files.refreshed() is files
        assert len(requests) <= 5, requests
