"""S3 as moto serves it, behind a proxy that fails on request."""

import http.client
import http.server
import os
import re
import threading
from collections import Counter
from itertools import product

import pytest
from helpers import column
from snapshot.store.test_object_store import bucket, s3fs, store  # noqa: F401

import pipeline
from pipeline import read_text

ERRORS = {"SlowDown": 503, "InternalError": 500, "RequestTimeout": 400}
FAULTS = [*ERRORS, "hang up", "cut"]


class Forwarding(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault, self.close_connection = self.server.fault(f"{self.command} {self.path}"), True
        if fault == "hang up" or (fault == "cut" and self.command != "GET"):
            return
        if fault in ERRORS:
            data = f"<Error><Code>{fault}</Code><Message>{fault}</Message></Error>".encode()
            status = 503 if self.command == "HEAD" else ERRORS[fault]  # It has no body to explain.
            headers = [("Content-Length", len(data))]
        else:
            moto = http.client.HTTPConnection(self.server.moto)
            moto.request(self.command, self.path, body, dict(self.headers))
            answer = moto.getresponse()
            status, headers, data = answer.status, answer.getheaders(), answer.read()
            moto.close()
        self.send_response_only(status)
        for name, value in {**dict(headers), "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


@pytest.fixture(scope="module")
def running_proxy(store):  # noqa: F811
    store.ls("")  # It connects now, and so goes on talking to moto itself.
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forwarding) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.moto = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        # The libraries' own few retries would hide a short failure from the code under test.
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        patch.setattr(s3fs.S3FileSystem, "retries", 1)
        patch.setattr("pipeline.sources.files.remote.requests._FIRST_PAUSE_SECONDS", 0.005)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def proxy(running_proxy, store, bucket):  # noqa: F811
    running_proxy.fault = lambda request: None
    store.pipe({f"{bucket}/in/{name}.txt": name.encode() for name in ("a1", "a2", "sub/b")})
    return running_proxy


def fail(proxy, fault, pattern="", times=None):
    """Fails each request that matches, so many `times` or for good. Returns their counts."""
    attempts = Counter()

    def choose(request):
        if re.search(pattern, request):
            attempts[request] += 1
            return fault if times is None or attempts[request] <= times else None

    proxy.fault = choose
    return attempts


def texts(dataset):
    return column(dataset, "text")


@pytest.mark.parametrize("fault", FAULTS)
def test_inputs_and_their_listing_are_retried(proxy, bucket, fault):  # noqa: F811
    attempts = fail(proxy, fault, times=1)
    assert texts(read_text(f"{bucket}/in/*.txt")) == ["a1", "a2"]
    assert min(attempts.values()) > 1


@pytest.mark.parametrize("pattern", ["", "/*.txt", "/a*.txt", "/a1.txt"])
def test_a_failed_listing_is_no_empty_folder(proxy, bucket, monkeypatch, pattern):  # noqa: F811
    expected = texts(read_text(f"{bucket}/in{pattern}"))
    listing = "HEAD" if pattern == "/a1.txt" else r"list-type(?!.*max-keys=1\b)"
    fail(proxy, "InternalError", listing, times=3)
    assert texts(read_text(f"{bucket}/in{pattern}")) == expected
    monkeypatch.setenv("PIPELINE_RETRY_SECONDS", "0.1")
    fail(proxy, "InternalError", listing)
    with pytest.raises(OSError, match=f"{bucket}/in.*gave up"):
        read_text(f"{bucket}/in{pattern}")


def test_a_snapshot_is_written_and_read_through_failures(proxy, bucket):  # noqa: F811
    dataset = read_text(f"{bucket}/in").snapshot(f"{bucket}/cache")
    for reader in (lambda: dataset, lambda: pipeline.read_snapshot(f"{bucket}/cache")):
        attempts = fail(proxy, "InternalError", times=1)
        assert texts(reader()) == ["a1", "a2", "sub/b"]
        assert all(any(kind in each for each in attempts) for kind in ("/manifest", ".shard"))


@pytest.mark.parametrize(
    ("method", "ending"),
    [("GET", "a2.txt"), *product(["PUT", "(GET|HEAD)"], ["/manifest", ".shard"])],
)
def test_a_lasting_failure_names_the_file(proxy, bucket, monkeypatch, method, ending):  # noqa: F811
    dataset = read_text(f"{bucket}/in").snapshot(f"{bucket}/cache")
    if "HEAD" in method:
        dataset.build()
    monkeypatch.setenv("PIPELINE_RETRY_SECONDS", "0.2")
    attempts = fail(proxy, "InternalError", f"{method} [^?]*{ending}$")
    with pytest.raises(OSError, match=f"{bucket}/.*{ending}: .*gave up"):
        list(dataset)
    assert len({request.split()[0] for request in attempts}) == 1  # It gives up only once.
    assert 1 < max(attempts.values()) < 12
    proxy.fault = lambda request: None
    if ending == ".shard":  # The failure has damaged nothing.
        assert texts(dataset) == ["a1", "a2", "sub/b"]


def test_a_subfolder_that_fails_to_list_is_not_left_out(tmp_path, monkeypatch):
    """fsspec's own walk, which most file systems use, takes a failure for an empty folder."""
    from fsspec.implementations.local import LocalFileSystem

    (tmp_path / "sub").mkdir()
    for name in ("a.txt", "sub/b.txt"):
        (tmp_path / name).write_text(name)
    failures, ls = [ConnectionResetError()] * 2, LocalFileSystem.ls

    def failing_ls(system, path, **options):
        if path.endswith("sub") and failures:
            raise failures.pop()
        return ls(system, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", failing_ls)
    assert texts(read_text(f"file://{tmp_path}")) == ["a.txt", "sub/b.txt"] and not failures


@pytest.mark.parametrize("is_built", [False, True])
def test_an_outage_never_leaves_an_older_snapshot_as_the_latest(
    proxy,
    bucket,  # noqa: F811
    monkeypatch,
    is_built,
):
    def recipe(pattern):
        return read_text(f"{bucket}/in/{pattern}").snapshot(f"{bucket}/cache")

    if is_built:
        recipe("a*.txt").build()
    recipe("a1.txt").build()
    monkeypatch.setenv("PIPELINE_RETRY_SECONDS", "0.1")
    fail(proxy, "InternalError", "PUT [^?]*/latest$")
    with pytest.raises(OSError, match=r"latest: .*gave up"):
        recipe("a*.txt").build()
    proxy.fault = lambda request: None
    recipe("a*.txt").build()
    assert texts(pipeline.read_snapshot(f"{bucket}/cache")) == ["a1", "a2"]
