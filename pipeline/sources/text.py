"""The plainest line format: one text a line."""

from dataclasses import dataclass

import numpy as np

from pipeline.columns import Text
from pipeline.engine.block import Counts
from pipeline.engine.stage import Kinds
from pipeline.engine.table import Columns
from pipeline.sources.lines import LineFormat


@dataclass(frozen=True)
class PlainText(LineFormat):
    name = "read_text"

    @property
    def kinds(self) -> Kinds:
        return {"text": "text"}

    def parse(self, lines: Text, keys: np.ndarray) -> tuple[Columns, Counts]:
        return Columns({"text": lines}, keys), {}
