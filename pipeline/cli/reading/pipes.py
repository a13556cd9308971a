"""Standard input and other pipes, which are copied to files because commands read input twice."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from pipeline.cli.terminal import shown_as

STANDARD_INPUT = "-"


@contextmanager
def as_files(paths: Sequence[str]) -> Iterator[list[str]]:
    """The paths, with a temporary copy in the place of each pipe. Messages name the pipe."""
    if paths.count(STANDARD_INPUT) > 1:
        raise ValueError("standard input can be read only once; give - once")
    with ExitStack() as stack:
        yield [_copy(path, stack) if _is_pipe(path) else path for path in paths]


def _is_pipe(path: str) -> bool:
    if path in (STANDARD_INPUT, "/dev/stdin"):
        return True
    return os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode)


def _copy(path: str, stack: ExitStack) -> str:
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pipeline-"))
    is_standard = path == STANDARD_INPUT
    # A named pipe keeps its name, whose extension may tell the format.
    copy = os.path.join(folder, "stdin" if is_standard else os.path.basename(path))
    stack.enter_context(shown_as(copy, "standard input" if is_standard else path))
    with open(copy, "wb") as file:
        pipe = sys.stdin.buffer if is_standard else stack.enter_context(open(path, "rb"))  # noqa: SIM115
        shutil.copyfileobj(pipe, file)
    return copy
