"""The plain line formats: one text a line, and tab-separated fields."""

from dataclasses import dataclass, field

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
    dtypes: dict[str, str] = field(default_factory=dict)
    extra_fields: bool = False
    header: bool | None = None

    @property
    def kinds(self) -> Kinds:
        return {name: "fixed" if name in self.dtypes else "text" for name in self.columns}

    def parse(self, lines: Text, keys: np.ndarray) -> tuple[Columns, Counts]:
        blank = int((lines.lengths == 0).sum())
        rows = np.flatnonzero(lines.lengths)
        if blank:
            lines, keys = lines[rows], keys[rows]
        ends = lines.starts + lines.lengths
        tabs = np.flatnonzero(lines.buffer[: ends.max(initial=0)] == ord("\t"))
        first = np.searchsorted(tabs, lines.starts)
        found = np.searchsorted(tabs, ends) - first + 1
        count = len(self.columns)
        if len(wrong := np.flatnonzero(found < count if self.extra_fields else found != count)):
            raise BadLine(
                int(rows[wrong[0]]),
                f"{found[wrong[0]]} tab-separated fields, but the columns are {list(self.columns)}",
            )
        tabs, starts, columns = np.append(tabs, len(lines.buffer)), lines.starts, {}
        for i, name in enumerate(self.columns):
            stops = np.minimum(tabs[first + i], ends)
            columns[name] = Text.from_spans(lines.buffer, starts, stops - starts)
            starts = stops + 1
        for name, dtype in self.dtypes.items():
            columns[name] = np.array(columns[name].tolist(), dtype)
        return Columns(columns, keys), {"filtered/blank_line": blank}
