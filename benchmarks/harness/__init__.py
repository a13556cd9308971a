"""What a job file needs. Peers' environments import this, so it uses NumPy and nothing else."""

from benchmarks.harness.job import Job
from benchmarks.harness.run import FIRST, LATER, Input, Result, Run
from benchmarks.harness.tokens import Sequences, from_lists, from_packed, from_padded

__all__ = [
    "FIRST",
    "LATER",
    "Input",
    "Job",
    "Result",
    "Run",
    "Sequences",
    "from_lists",
    "from_packed",
    "from_padded",
]
