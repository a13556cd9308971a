"""The interface between a format of lines, such as TSV, and the sources that read it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns import Text
from pipeline.columns.table import Columns, Index
from pipeline.engine.block import Counts
from pipeline.engine.facts import Kinds
from pipeline.sources.text.line_blocks import end_of_lines, lines_of


class Records(NamedTuple):
    """The records of a buffer, and a parser that knows what the scan for them saw."""

    lines: Text
    # Takes some rows and their keys. If it raises `BadRows`, it is called again without those.
    parse: Callable[[Index, np.ndarray], tuple[Columns, Counts]]
    numbers: np.ndarray | None = None  # The line on which each starts, if records span lines.
    checks_encoding: bool = False  # The parser itself refuses text that is not valid UTF-8.


class LineFormat(ABC):
    """Turns lines into columns. It is immutable, and compared to see which files are alike."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The name of the reader, such as "read_tsv"."""

    @property
    @abstractmethod
    def kinds(self) -> Kinds | None: ...

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What saved state depends on."""

    @abstractmethod
    def records(self, buffer: np.ndarray) -> Records:
        """`buffer` holds whole records and ends with an LF. It may not be valid UTF-8."""

    def unrevised(self) -> LineFormat:
        """The format as release 0.3.0 read it."""
        return self

    def for_file(self, path: str, head: Iterator[bytes]) -> tuple[LineFormat, int]:
        """The format of one file, and the size of the lines in `head` that are not records."""
        return self, 0

    @property
    def spans_lines(self) -> bool:
        """Whether a record may hold an LF, so that a file can only be read from its start."""
        return False

    def end_of_records(self, data: bytearray) -> int:
        """The size of the whole records that `data` starts with."""
        return end_of_lines(data)

    def for_start(self, start: bytes) -> LineFormat | None:
        """The format of a file with these first bytes, if they plainly start with a record.

        That avoids `for_file`, which opens the file again and so is slow on many small files.
        """
        return self


class PlainText(LineFormat):
    name = "read_text"

    def __repr__(self) -> str:
        return "PlainText()"

    @property
    def kinds(self) -> Kinds:
        return {"text": "text"}

    def identity(self) -> dict[str, Any]:
        return {}

    def records(self, buffer: np.ndarray) -> Records:
        lines = lines_of(buffer)
        return Records(lines, lambda rows, keys: (Columns({"text": lines[rows]}, keys), {}))
