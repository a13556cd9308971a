"""The results file, and the table made from it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness.job import OURS, Job, all_jobs

_FORMAT = 1
Entry = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """Our median for one figure, beside a peer's if one was run."""

    job: Job
    input: str
    figure: str
    ours: float
    runs: int
    note: str
    peer: str = ""
    theirs: float | None = None
    target: float | None = None

    @property
    def ratio(self) -> float | None:
        """How many times better we are."""
        if self.theirs is None:
            return None
        return self.theirs / self.ours if self.job.lower_is_better else self.ours / self.theirs

    @property
    def met(self) -> bool:
        goal = self.job.goal
        if goal is not None and (
            self.ours > goal if self.job.lower_is_better else self.ours < goal
        ):
            return False
        return self.target is None or self.ratio is None or self.ratio >= self.target


def load(path: Path) -> list[Entry]:
    if not path.exists():
        return []
    stored = json.loads(path.read_text())
    if stored["format"] != _FORMAT:
        raise SystemExit(f"{path} has format {stored['format']}, not {_FORMAT}; move it away")
    return stored["entries"]


def store(path: Path, entry: Entry) -> None:
    """Adds an entry, in place of any earlier one for the same job and input."""
    entries = {(each["job"], each["input"]): each for each in [*load(path), entry]}
    path.write_text(
        json.dumps({"format": _FORMAT, "entries": [*entries.values()]}, indent=1) + "\n"
    )


def comparisons(entries: list[Entry]) -> Iterator[Comparison]:
    for job in all_jobs().values():
        for entry in (entry for entry in entries if entry["job"] == job.name):
            ours = entry["sides"][OURS]
            peers = [
                side for side in job.sides.values() if side.name in entry["sides"].keys() - {OURS}
            ]
            for peer in peers:
                theirs = entry["sides"][peer.name]
                note = "; ".join(filter(None, [theirs.get("check"), ours["note"], theirs["note"]]))
                for figure in (figure for figure in ours["figures"] if figure in theirs["figures"]):
                    yield Comparison(
                        job,
                        entry["input"],
                        figure,
                        median(ours["figures"][figure]),
                        len(ours["figures"][figure]),
                        note,
                        peer.name,
                        median(theirs["figures"][figure]),
                        peer.targets.get(figure),
                    )
                    note = ""
            for figure, values in ours["figures"].items():
                if not any(figure in entry["sides"][peer.name]["figures"] for peer in peers):
                    yield Comparison(
                        job, entry["input"], figure, median(values), len(values), ours["note"]
                    )


def table(entries: list[Entry]) -> str:
    """Markdown, with a line for each comparison."""
    header = [
        "Job",
        "Input",
        "Figure",
        OURS,
        "Peer",
        "Peer's",
        "Times better",
        "Target",
        "Runs",
        "Notes",
    ]
    rows = [header, ["---", "---", "---", "--:", "---", "--:", "--:", "---", "--:", "---"]]
    previous = None
    for line in comparisons(entries):
        heading = [line.job.title, line.input]
        rows.append(
            [
                *(["", ""] if heading == previous else heading),
                line.figure,
                quantity(line.ours, line.job.unit),
                line.peer,
                "" if line.theirs is None else quantity(line.theirs, line.job.unit),
                "" if line.ratio is None else times(line.ratio),
                _target(line),
                str(line.runs),
                line.note,
            ]
        )
        previous = heading
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    machines = "; ".join(sorted({entry["machine"] for entry in entries}))
    return "\n".join([*lines, "", f"Medians, measured on {machines}.", ""])


def quantity(value: float, unit: str) -> str:
    return f"{value:.2f}%" if unit == "%" else f"{_rounded(value)} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:.3f}x" if 0.99 < ratio < 1.05 else f"{_rounded(ratio)}x"


def _rounded(value: float) -> str:
    """Three significant digits, never in exponent form."""
    return f"{float(f'{value:.3g}'):,.12g}"


def _target(line: Comparison) -> str:
    targets = [f"{_rounded(line.target)}x"] if line.target else []
    if line.job.goal is not None:
        targets.append(quantity(line.job.goal, line.job.unit))
    return f"{' and '.join(targets)}: {'met' if line.met else '**missed**'}" if targets else ""
