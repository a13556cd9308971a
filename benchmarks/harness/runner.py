"""Runs the sides of a job in turn, each time in a fresh process, and collects their figures."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.job import OURS, Job, Side
from benchmarks.harness.tokens import compare

_REPOSITORY = Path(__file__).parents[2]
_VARIABLES = {
    "PYTHONPATH": str(_REPOSITORY),
    "PYTHONDONTWRITEBYTECODE": "",  # The peers were compiled when installed; a checkout was not.
    "NO_GCE_CHECK": "true",  # Or TensorFlow spends seconds looking for a cloud's metadata server.
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


class SideFailedError(Exception):
    """A measuring process ended in an error."""


@dataclass
class Runner:
    """`pythons` holds the interpreter of each peer environment that is to be run."""

    files: dict[str, Path]
    pythons: dict[str, Path]
    settings: dict[str, Any]
    repeats: int
    lines: int | None

    def measure(self, job: Job) -> dict[str, Any]:
        """One entry of the results file."""
        sides = [job.sides[OURS], *(side for side in job.sides.values() if side.name != OURS)]
        sides = [side for side in sides if side.environment in (None, *self.pythons)]
        records: dict[str, Any] = {side.name: {"figures": {}} for side in sides}
        with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
            scratch = Path(folder)
            request = {"job": job.name, "files": self._files(job, scratch), "scratch": scratch}
            if job.preparation:
                self._run(request, None, None)
            checks = {
                side.name: scratch / f"tokens-{index}.npy" for index, side in enumerate(sides)
            }
            # Sides take turns, so that a change in the machine's speed touches them all alike.
            for repeat in range(self.repeats if job.timed else 1):
                for side in sides:
                    result = self._run(request, side, None if repeat else checks[side.name])
                    records[side.name]["note"] = result["note"]
                    for figure, value in result["figures"].items():
                        records[side.name]["figures"].setdefault(figure, []).append(value)
            for side in sides[1:]:
                if checks[OURS].exists() and checks[side.name].exists():
                    records[side.name]["check"] = compare(
                        np.load(checks[OURS]), np.load(checks[side.name])
                    )
        return {
            "job": job.name,
            "input": self._describe(job),
            "date": date.today().isoformat(),
            "machine": _machine(),
            "sides": records,
        }

    def _files(self, job: Job, scratch: Path) -> dict[str, Path]:
        files = {file.name: self.files[file.name].absolute() for file in job.inputs}
        for file in job.inputs:
            if file.text and self.lines:
                prefix = scratch / f"{file.name}-{files[file.name].name}"
                with files[file.name].open("rb") as whole:
                    prefix.write_bytes(b"".join(islice(whole, self.lines)))
                files[file.name] = prefix
        return files

    def _describe(self, job: Job) -> str:
        return ", ".join(
            self.files[file.name].name
            + (f" ({self.lines:,} lines)" if file.text and self.lines else "")
            for file in job.inputs
        )

    def _run(self, request: dict[str, Any], side: Side | None, check_file: Path | None) -> Any:
        result_file = request["scratch"] / "result.json"
        request = request | {
            "side": side and side.name,
            "settings": self.settings,
            "check_file": check_file,
            "result_file": result_file,
        }
        python = self.pythons[side.environment] if side and side.environment else sys.executable
        process = subprocess.run(
            [python, "-m", "benchmarks.harness.child", json.dumps(request, default=str)],
            env=os.environ | _VARIABLES,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if process.returncode:
            name = side.name if side else "preparing"
            raise SideFailedError(f"{request['job']}: {name} failed:\n{process.stderr[-4000:]}")
        return side and json.loads(result_file.read_text())


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"{cores} cores of {models[0] if models else platform.machine()}, {platform.system()}, "
        f"Python {platform.python_version()}, NumPy {np.__version__}"
    )
