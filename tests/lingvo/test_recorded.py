"""What the real Lingvo made of the sample. testdata/lingvo/record.py recorded it."""

import json
from pathlib import Path

import pytest

from tests.lingvo import comparing

RECORDED = Path(__file__).parents[2] / "testdata/lingvo/recorded.jsonl"
CASES = [json.loads(line) for line in RECORDED.read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_equals_lingvo(testdata, monkeypatch, case):
    monkeypatch.chdir(testdata)
    getattr(comparing, case["kind"])(case)
