import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def testdata():
    return Path(__file__).parent.parent / "testdata"


@pytest.fixture(scope="session")
def lingvo_data():
    folder = os.environ.get("LINGVO_DATA")
    if not folder:
        pytest.skip("set LINGVO_DATA to the lingvo/ folder of a Lingvo checkout")
    return Path(folder)


@pytest.fixture
def small_windows(monkeypatch):
    """Makes tiny inputs cross the borders of blocks and windows, as large ones do."""
    for module in ("order.shuffle", "shape.pack", "shape.bucket"):
        monkeypatch.setattr(f"pipeline.stages.{module}.WINDOW_ROWS", 7)
    monkeypatch.setattr("pipeline.stages.shape.pack._ROWS_PER_WINDOW", 2)
    monkeypatch.setattr("pipeline.stages.shape.queues._MAX_WAIT_ROWS", 20)
    monkeypatch.setattr("pipeline.stages.rowwise.calling._CALLS_PER_BLOCK", 3)
    monkeypatch.setattr("pipeline.stages.prepare.flat_map._RESULTS_PER_STEP", 5)
    monkeypatch.setattr("pipeline.sources.arrays.BLOCK_BYTES", 64)
    monkeypatch.setattr("pipeline.sources.text.lines.BLOCK_BYTES", 128)


@pytest.fixture
def unprimed_heap(monkeypatch):
    """Priming allocates memory that it never touches, which `tracemalloc` would count."""
    for module in ("pool", "threads"):
        monkeypatch.setattr(f"pipeline.engine.{module}.prime_heap", lambda: None)
