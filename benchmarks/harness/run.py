"""What a side's function is given and what it returns: files, settings, the clock, figures."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness.tokens import Sequences, fingerprints

FIRST, LATER = "first pass", "later pass"


@dataclass(frozen=True)
class Input:
    """A file that the user names with `--<name>`. `--lines` shortens those that are `text`."""

    name: str
    help: str
    text: bool = False


@dataclass
class Result:
    """Figures by name, in the job's unit, and anything that a reader must know beside them."""

    figures: dict[str, float]
    note: str = ""


@dataclass
class Run:
    """One measurement of one side, in a process of its own."""

    files: dict[str, Path]
    scratch: Path
    length: int
    batch_size: int
    time_limit: float
    # Where the tokens' fingerprints go. Only the first repeat has one.
    check_file: Path | None = None
    _started: float | None = field(default=None, init=False)

    def path(self, file: Input) -> str:
        return str(self.files[file.name])

    def megabytes(self, file: Input) -> float:
        return self.files[file.name].stat().st_size / 1e6

    def lines(self, file: Input) -> list[str]:
        with self.files[file.name].open(encoding="utf-8", newline="\n") as lines:
            return [line.rstrip("\r\n") for line in lines]

    def start(self) -> None:
        """Starts the first pass's clock. Call it after the imports and before any set-up."""
        self._started = perf_counter()

    def passes(
        self,
        outputs: Callable[[], Iterable[Any]],
        amount: float,
        tokens: Callable[[Any], Iterable[Sequences]] | None = None,
        later: bool = True,
        steps: int | None = None,
    ) -> Result:
        """Times reading `outputs()` to its end, and returns `amount` a second for each pass.

        Args:
            tokens: gives an output's columns. They are checked in one more pass, off the clock.
            later: whether to time a second pass.
            steps: for an endless or slow peer, the number of outputs in a pass. It is stopped at
                that number or at the time limit, and then the rest is estimated.
        """
        if self._started is None:
            raise RuntimeError("call run.start() before the set-up that the first pass includes")
        seconds, share = self._time(outputs, self._started, steps)
        result = Result({FIRST: amount / seconds})
        if share < 1:
            result.note = (
                f"stopped after {self.time_limit:g} s; estimated from {share:.1%} of a pass"
            )
        if later:
            result.figures[LATER] = amount / self._time(outputs, perf_counter(), steps)[0]
        if tokens:
            self.check(lambda: map(tokens, outputs()))
        return result

    def check(self, outputs: Callable[[], Iterable[Iterable[Sequences]]]) -> None:
        """Records the examples in `outputs()`, to be compared with the other side's."""
        if self.check_file:
            np.save(self.check_file, np.concatenate([*map(fingerprints, outputs())]))

    def _time(
        self, outputs: Callable[[], Iterable[Any]], started: float, steps: int | None
    ) -> tuple[float, float]:
        """The seconds that a pass takes, and the share of it that was run."""
        # The clock stops at the last output: tf.data waits for its autotuner when the loop ends.
        times = []
        for _ in islice(outputs(), steps):
            times.append(perf_counter())
            if steps and len(times) > 1 and times[-1] - times[0] > self.time_limit:
                # What came before the first output is paid once, so it is not scaled up.
                rest = (times[-1] - times[0]) * (steps - 1) / (len(times) - 1)
                return times[0] - started + rest, len(times) / steps
        return times[-1] - started, 1.0
