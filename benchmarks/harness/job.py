"""A job is one piece of work, with a function that does it for us and one for each peer."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from benchmarks.harness.run import Input, Result, Run

OURS = "pipeline"
Function = TypeVar("Function", bound=Callable)
_JOBS: dict[str, Job] = {}


@dataclass(frozen=True)
class Side:
    name: str
    measure: Callable[[Run], Result]
    environment: str | None
    targets: Mapping[str, float]


@dataclass
class Job:
    """Making one registers it.

    `goal` is a value that our own figures must reach, whatever the peers do. A job that is not
    `timed` gives the same figures every time, and so runs once.
    """

    name: str
    title: str
    unit: str
    inputs: Sequence[Input] = ()
    lower_is_better: bool = False
    goal: float | None = None
    timed: bool = True
    sides: dict[str, Side] = field(default_factory=dict, init=False)
    preparation: Callable[[Run], None] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if _JOBS.setdefault(self.name, self) is not self:
            raise ValueError(f"two jobs are called {self.name}")

    def prepare(self, function: Function) -> Function:
        """Registers untimed work that leaves files in `run.scratch` for every side."""
        self.preparation = function
        return function

    def ours(self, function: Function) -> Function:
        """Registers the function that measures `pipeline`."""
        return self.peer(OURS)(function)

    def peer(
        self, name: str, environment: str | None = None, targets: Mapping[str, float] | None = None
    ) -> Callable[[Function], Function]:
        """Registers a function to compare with, run in `environment` or else in ours.

        `targets` says, for each figure, how many times better than this peer we mean to be.
        """

        def register(function: Function) -> Function:
            self.sides[name] = Side(name, function, environment, targets or {})
            return function

        return register


def all_jobs() -> dict[str, Job]:
    """The jobs of every module in benchmarks/jobs/, by name."""
    package = importlib.import_module("benchmarks.jobs")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return _JOBS
