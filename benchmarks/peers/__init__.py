"""The peers' environments: one for each requirement list in this folder."""

from pathlib import Path

FOLDER = Path(__file__).parent
NAMES = sorted(path.stem for path in FOLDER.glob("*.txt"))


def environment(name: str) -> Path:
    return FOLDER.parents[1] / f".venv-{name}"


def python(name: str) -> Path:
    return environment(name) / "bin" / "python"
