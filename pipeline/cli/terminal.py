"""What the commands print."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import Any

from pipeline.dataset import Dataset
from pipeline.sources.base import SeekableSource

_REFRESH_SECONDS = 0.1
_shown_names: dict[str, str] = {}


@contextmanager
def shown_as(path: str, name: str) -> Iterator[None]:
    """Has messages call a temporary file by the name that the user knows."""
    _shown_names[path] = name
    yield
    del _shown_names[path]  # After an error it stays, for the message that is yet to be printed.


def printable(text: object) -> str:
    """The text on one line, with anything that a terminal would obey spelled out."""
    line = str(text)
    for path, name in _shown_names.items():
        line = line.replace(path, name)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def has_unicode() -> bool:
    return "utf" in (sys.stdout.encoding or "utf-8").lower()


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(len(printable(name)) for name in fields)
    for name, value in fields.items():
        print(f"{printable(name):{width}}  {printable(value)}")


def listed(values: Mapping[str, Any], form: str = ",") -> str:
    return ", ".join(f"{name} {value:{form}}" for name, value in values.items())


class Progress:
    """Iterates a dataset under a progress bar of its input bytes, if a terminal is watching."""

    def __init__(self, dataset: Dataset, label: str) -> None:
        self._iterator, self._label = iter(dataset), label
        source = next(dataset._stage.lineage())
        files = getattr(source, "files", ()) if isinstance(source, SeekableSource) else ()
        self._total = sum(file.size for file in files) or None

    @property
    def stats(self) -> dict[str, Any]:
        return self._iterator.stats

    def __iter__(self) -> Iterator[Any]:
        from tqdm import tqdm

        shown = monotonic()
        with (
            self._iterator,
            tqdm(
                desc=self._label,
                total=self._total,
                unit="B",
                unit_scale=True,
                leave=False,
                disable=None,
            ) as bar,
        ):
            for output in self._iterator:
                if monotonic() - shown > _REFRESH_SECONDS:
                    shown = monotonic()
                    bar.update(self.stats.get("bytes_read", 0) - bar.n)
                yield output
