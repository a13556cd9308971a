"""The plain line formats: one text a line, and tab-separated fields."""

from dataclasses import dataclass

import numpy as np

from pipeline.columns import Text
from pipeline.engine.block import Counts
from pipeline.engine.stage import Kinds
from pipeline.engine.table import Columns
from pipeline.sources.lines import BadLine, LineFormat


@dataclass(frozen=True)
class PlainText(LineFormat):
    name = "read_text"

    @property
    def kinds(self) -> Kinds:
        return {"text": "text"}

    def parse(self, lines: Text, keys: np.ndarray) -> tuple[Columns, Counts]:
        return Columns({"text": lines}, keys), {}


@dataclass(frozen=True)
class TabSeparated(LineFormat):
    name = "read_tsv"
    columns: tuple[str, ...]

    @property
    def kinds(self) -> Kinds:
        return dict.fromkeys(self.columns, "text")

    def parse(self, lines: Text, keys: np.ndarray) -> tuple[Columns, Counts]:
        blank = int((lines.lengths == 0).sum())
        rows = np.flatnonzero(lines.lengths)
        if blank:
            lines, keys = lines[rows], keys[rows]
        ends = lines.starts + lines.lengths
        tabs = np.flatnonzero(lines.buffer[: ends.max(initial=0)] == ord("\t"))
        found = np.diff(np.searchsorted(tabs, ends), prepend=0) + 1
        if len(wrong := np.flatnonzero(found != len(self.columns))):
            raise BadLine(
                int(rows[wrong[0]]),
                f"{found[wrong[0]]} tab-separated fields, but the columns are {list(self.columns)}",
            )
        borders = [lines.starts - 1, *tabs.reshape(len(lines), len(self.columns) - 1).T, ends]
        columns = {
            name: Text.from_spans(lines.buffer, borders[i] + 1, borders[i + 1] - borders[i] - 1)
            for i, name in enumerate(self.columns)
        }
        return Columns(columns, keys), {"filtered/blank_line": blank}
