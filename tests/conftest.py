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
