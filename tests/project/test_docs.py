"""Runs the examples of the README and the manual, each page in a folder with `testdata/`."""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = {
    "torch",
    "torchdata",
    "jax",
    "tensorflow",
    "keras",
    "transformers",
    "trl",
    "peft",
    "tiktoken",
    "pyarrow",
    "datasets",
    "dask",
    "distributed",
    "fsspec",
    "PIL",
    "orbax",
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "testdata", tmp_path / "testdata")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for kind, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
        for module in OPTIONAL & set(re.findall(r"(?:import|from) (\w+)", code * (kind != "py"))):
            pytest.importorskip(module)
        if kind == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif kind == "pycon":
            test = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), 0)
            test.globs = namespace
            runner = doctest.DocTestRunner(
                optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
            )
            assert runner.run(test, clear_globs=False).failed == 0
        elif kind == "console":
            for arguments in re.findall(r"^\$ pipeline (.*)", code, re.M):
                command = [sys.executable, "-m", "pipeline", *arguments.split()]
                subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": str(ROOT)})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#\s]+)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_names_everything_public():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))
    methods = [name for name in vars(pipeline.Dataset) if not name.startswith("_")]
    assert {*pipeline.__all__, *methods} - words == set()
