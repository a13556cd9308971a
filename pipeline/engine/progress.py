"""Shows how far a build has come, once it has taken long enough to wonder."""

from __future__ import annotations

import sys
import time
from typing import Any

_DELAY_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 30.0  # Where the output is a file, and not a terminal.


class Progress:
    def __init__(self, title: str, total: int | None, unit: str, show: bool) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._due = time.monotonic() + _DELAY_SECONDS if show and sys.stderr else None
        self._done, self._note = 0, ""
        self._bar: Any = None

    def advance(self, amount: int, note: str = "") -> None:
        if self._bar is None and self._due is not None and time.monotonic() >= self._due:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._title,
                total=self._total,
                initial=self._done,
                unit=f" {self._unit}",
                unit_scale=True,
                miniters=0,
                mininterval=0.1 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS,
            )
        self._done += amount
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=bool(note) and not self._note)
            self._bar.update(amount)
            self._note = note

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
