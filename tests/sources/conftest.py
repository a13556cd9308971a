import pytest
from servers import serving


@pytest.fixture(params=["", ".gz"])
def suffix(request):
    """A plain file is read by byte ranges, and a compressed one as a stream."""
    return request.param


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes tiny files cross the borders of blocks, as large ones do."""
    monkeypatch.setattr("pipeline.sources.text.line_blocks._STREAM_PIECE_BYTES", 16)
    monkeypatch.setattr("pipeline.sources.base._JOINED_BYTES", 40)
    monkeypatch.setattr("pipeline.sources.tables.fields._TAIL_BYTES", 9)
    monkeypatch.setattr("pipeline.sources.tables.fields._SLAB_BYTES", 4)
    monkeypatch.setattr("pipeline.sources.text.lines.BLOCK_BYTES", 64)
    monkeypatch.setattr("pipeline.sources.text.parallel.BLOCK_BYTES", 64)


@pytest.fixture
def site(tmp_path):
    """A web server for the files in `tmp_path`."""
    pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    with serving(tmp_path) as server:
        yield server
