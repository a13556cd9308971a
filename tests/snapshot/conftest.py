import os

import pytest
from helpers import write_lines

import pipeline


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def corpus(tmp_path):
    return write_lines(tmp_path / "corpus.txt", [f"line {i} " + "ab" * (i % 7) for i in range(300)])


@pytest.fixture
def ids(corpus):
    return pipeline.read_text(corpus).tokenize(pipeline.ByteTokenizer())


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes tiny inputs fill many blocks, jobs and groups, as large ones do."""
    monkeypatch.setattr("pipeline.snapshot.format.cutting.STORED_BLOCK_BYTES", 300)
    monkeypatch.setattr("pipeline.snapshot.format.cutting._JOB_BYTES", 1000)
    monkeypatch.setattr("pipeline.snapshot.source._GROUP_BYTES", 2000)


@pytest.fixture
def bytes_read(monkeypatch):
    """A function that calls another, and returns how many bytes that read from local shards."""
    sizes, pread = [], os.pread

    def counting(descriptor, *span):
        data = pread(descriptor, *span)
        if os.fstat(descriptor).st_nlink:  # A shuffle's temporary copy has no name.
            sizes.append(len(data))
        return data

    def measure(work):
        sizes.clear()
        work()
        return sum(sizes)

    monkeypatch.setattr(os, "pread", counting)
    return measure
