"""What it costs to start, and how much memory the main job takes."""

from __future__ import annotations

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import recipes
from benchmarks.harness import Job, Result, Run
from benchmarks.inputs import PAIRS, SPM_MODEL

_IMPORT, _FIRST_BATCH, _RESUME, _PEAK = "import", "first batch", "resume", "peak RSS"
_ONCE = "pipeline, on the corpus once"

importing = Job("import", "Importing the library", "ms", lower_is_better=True)
starting = Job(
    "start", "Starting, at ten times the corpus", "ms", [PAIRS, SPM_MODEL], lower_is_better=True
)
memory = Job(
    "memory",
    "Memory for packed batches, at ten times the corpus",
    "MB",
    [PAIRS, SPM_MODEL],
    lower_is_better=True,
    goal=400,
)


def _import(module: str, run: Run, tries: int = 1) -> Result:
    # This process has imported NumPy already, so it takes another.
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    seconds = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(tries)]
    return Result({_IMPORT: 1000 * median(seconds)})


importing.ours(partial(_import, "pipeline", tries=7))
importing.peer("NumPy", targets={_IMPORT: 1 / 1.5})(partial(_import, "numpy", tries=7))
importing.peer("Grain", "others")(partial(_import, "grain"))
importing.peer("TensorFlow", "tensorflow")(partial(_import, "tensorflow"))


def _start(run: Run, path: str | Path) -> Result:
    """Times the first batch, and then the first after resuming from the middle of a pass."""
    recipes.import_ours()
    started = time.perf_counter()
    with iter(recipes.packed_batches(run, recipes.shuffled_ids(run, path))) as batches:
        next(batches)
        first = time.perf_counter() - started
        states = [batches.state_dict(), *(batches.state_dict() for _ in batches)]

    started = time.perf_counter()
    with iter(recipes.packed_batches(run, recipes.shuffled_ids(run, path))) as batches:
        batches.load_state_dict(states[len(states) // 2])
        next(batches, None)
        resumed = time.perf_counter() - started
    return Result({_FIRST_BATCH: 1000 * first, _RESUME: 1000 * resumed})


def _peak_memory(run: Run, path: str | Path) -> Result:
    for _ in recipes.packed_batches(run, recipes.shuffled_ids(run, path)):
        pass
    return peak_memory()


def peak_memory() -> Result:
    # Not getrusage, whose peak includes that of the process that started this one.
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return Result({_PEAK: int(kibibytes) * 1024 / 1e6})


# The yardstick here is our own figure on a tenth of the data.
starting.prepare(recipes.write_ten_times)
starting.ours(lambda run: _start(run, recipes.ten_times(run)))
starting.peer(_ONCE, targets={_FIRST_BATCH: 0.8, _RESUME: 0.8})(
    lambda run: _start(run, run.path(PAIRS))
)
memory.prepare(recipes.write_ten_times)
memory.ours(lambda run: _peak_memory(run, recipes.ten_times(run)))
memory.peer(_ONCE, targets={_PEAK: 1 / 1.1})(lambda run: _peak_memory(run, run.path(PAIRS)))
