"""Runs the checks on a recipe, and shrinks a recipe that fails one."""

import importlib
import io
import pkgutil
import random
import re
import signal
import traceback
import warnings
from contextlib import contextmanager, redirect_stderr
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from promises.checks import CHECKS
from promises.outputs import Broken
from promises.recipes import Recipe, Workspace
from promises.stages import Shard, generated

import pipeline.stages

_CPU_SECONDS = 20
_SHORT_STEPS = {
    "_STEP_ROWS": 11,
    "_STEP_BATCHES": 4,
    "_MAP_BLOCK_ROWS": 13,
    "_LEAST_BLOCK_BYTES": 512,
}
_TRIES = 8  # Some checks draw their steps, so a smaller recipe gets several chances to fail.


class Failure(NamedTuple):
    recipe: Recipe
    check: object
    kind: str
    detail: str

    def __str__(self):
        return f"{self.recipe}\n      {self.detail[:400]}"


def recipe_of(seed):
    return generated(random.Random(seed))


def shorten_steps(patch):
    """Goes beyond `small_windows`: endless recipes of a few examples would fill these slowly."""
    for found in pkgutil.walk_packages(pipeline.stages.__path__, "pipeline.stages."):
        if found.name.startswith("pipeline.stages.chat."):  # It needs jinja2, which is optional.
            continue
        module = importlib.import_module(found.name)
        for constant, size in _SHORT_STEPS.items():
            if hasattr(module, constant):
                patch.setattr(module, constant, size)
    patch.setattr("pipeline.stages.rowwise.tokenize.BLOCK_BYTES", 2048)


@contextmanager
def workspace():
    """A quiet workspace with a limit on CPU time, so that a recipe that spins is a failure."""

    def give_up(*_):
        raise TimeoutError("the recipe spins")

    handler = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    try:
        with (
            TemporaryDirectory() as folder,
            warnings.catch_warnings(),
            redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield Workspace(folder)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def failure_of(recipe, seed, checks=CHECKS, tries=1):
    """The first check that the recipe fails, or None."""
    with workspace() as work:
        for check in checks:
            try:
                for attempt in range(tries):
                    check(recipe, work, random.Random(f"{seed} {check.__name__} {attempt}"))
            except Broken as error:
                return Failure(recipe, check, error.promise, str(error))
            except Exception as error:
                if _may_refuse(recipe, error):
                    return None
                place = traceback.extract_tb(error.__traceback__)[-1]
                message = re.sub(r"'[^']*'|\S*[/\d]\S*", "_", str(error))[:60]
                kind = f"{check.__name__} raises {type(error).__name__}: {message}"
                detail = f"{error!r} at {Path(place.filename).name}:{place.lineno}"
                return Failure(recipe, check, kind, detail)
    return None


def _may_refuse(recipe, error):
    """Whether the error is one that the manual allows a `shard` to raise."""
    if not isinstance(error, ValueError) or not any(isinstance(s, Shard) for s in recipe.stages):
        return False
    if recipe.facts.unmarked and re.search("mask|padding", str(error)):
        return True
    return "gets nothing" in str(error) and any(
        recipe.prefix(at + 1).facts.endless for at in range(len(recipe.stages))
    )


def shrunk(failure, seed):
    """A failure of the same kind, from a recipe that no single step makes simpler."""
    while "TimeoutError" not in failure.kind:  # Each try of one that spins takes seconds.
        for recipe in _simpler(failure.recipe):
            tries = 1 if failure.check in CHECKS[:4] else _TRIES
            found = recipe.facts and failure_of(recipe, seed, [failure.check], tries)
            if found and found.kind == failure.kind:
                failure = found
                break
        else:
            break
    return failure


def _simpler(recipe):
    source, count = recipe.source, len(recipe.stages)
    yield from (recipe.prefix(at) for at in range(count))
    yield from (recipe.with_stage(at) for at in range(count))
    plain = replace(source, kind="arrays", files=1)
    sources = [plain, replace(source, files=1), replace(source, size=-(-source.size // 2))]
    yield from (Recipe(each, recipe.stages) for each in sources if each != source)
    if not source.tokenized:
        tokenized = Recipe(replace(plain, tokenized=True), recipe.stages)
        yield from (tokenized.with_stage(at) for at in range(count))
    for at, stage in enumerate(recipe.stages):
        for field in fields(stage):
            # A default of None may stand for an endless repeat, or for a missing limit.
            if field.name not in ("count", "limit", "max_tokens", "bounds"):
                default = getattr(type(stage), field.name, getattr(stage, field.name))
                if default != getattr(stage, field.name):
                    yield recipe.with_stage(at, replace(stage, **{field.name: default}))
