import io
import shlex

import pytest
from helpers import write_lines

from pipeline.cli.main import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder that holds a.tsv. Returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    write_lines(tmp_path / "a.tsv", ["ab.\td.", "f\tghijk.", "m.\to"])

    def run(command, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main(shlex.split(command))
        return status, *capsys.readouterr()

    return run
