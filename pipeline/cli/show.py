"""`pack --show`: packed rows as text, with one line for each segment."""

import shutil
from collections.abc import Iterator, Mapping
from itertools import groupby

import numpy as np

from pipeline.cli.inputs import Tokenized
from pipeline.cli.terminal import has_colour, has_unicode, printable
from pipeline.columns.layout.gather import SEGMENT_IDS

Arrays = Mapping[str, np.ndarray]

_BRIEF_ROWS = 3
_BRIEF_LINES = 15  # With the summary below them, they fill a screen of 24 lines.
_BRIEF_RUNS = 4  # Of a conversation, two questions and their answers.
_LEAST_CHARACTERS = 60


class Preview:
    """Keeps the first `count` rows to print in full. A count of 0 asks for a screenful."""

    def __init__(self, data: Tokenized, count: int | None) -> None:
        self._data, self._is_brief = data, count == 0
        self._wanted = _BRIEF_ROWS if self._is_brief else count or 0
        self._rows: list[Arrays] = []
        self._bar, self._opening, self._closing, self._gap = (
            "│⟦⟧…" if has_unicode() else ("|", "[[", "]]", "...")
        )
        self._width = shutil.get_terminal_size((100, 24)).columns

    def add(self, batch: Arrays) -> None:
        for row in range(min(len(batch[self._data.columns[0]]), self._wanted - len(self._rows))):
            self._rows.append({name: array[row] for name, array in batch.items()})

    def print(self) -> None:
        if not self._rows:
            return
        if any(self._data.learned(self._rows[0], name) is not None for name in self._data.columns):
            print(f"The model learns the tokens between {self._opening} and {self._closing}.")
        used = 0
        for number, row in enumerate(self._rows, 1):
            room = (_BRIEF_LINES - used) // (len(self._rows) - number + 1) - 1
            lines: list[str] = []
            for segment in self._segments(row):
                if self._is_brief and lines and self._height(lines + segment) > room:
                    break
                lines += segment
            used += 1 + self._height(lines)
            if self._is_brief and number > 1 and used > _BRIEF_LINES:
                break
            print(self._title(number, row, len(lines) // len(self._data.columns)), *lines, sep="\n")
        print()

    def _height(self, lines: list[str]) -> int:
        return sum(-(-len(line) // self._width) for line in lines)

    def _count(self, row: Arrays) -> int:
        return max(int(row[name + SEGMENT_IDS].max(initial=0)) for name in self._data.columns)

    def _title(self, number: int, row: Arrays, shown: int) -> str:
        count = self._count(row)
        fills = ", ".join(
            f"{name} {np.count_nonzero(row[name + SEGMENT_IDS]):,} of {len(row[name]):,}"
            for name in self._data.columns
        )
        some = f" ({shown} shown)" if shown < count else ""
        return printable(f"Row {number}: {count} segment{'s' * (count != 1)}{some}; {fills} tokens")

    def _segments(self, row: Arrays) -> Iterator[list[str]]:
        """For each segment, a line for each column."""
        labels = {name: printable(name) for name in self._data.columns}
        width = max(map(len, labels.values()))
        for segment in range(1, self._count(row) + 1):
            lines: list[str] = []
            for name, label in labels.items():
                start = f"{'' if lines else segment:>3} {label:{width}} {self._bar} "
                room = max(self._width - len(start), _LEAST_CHARACTERS)
                lines.append(start + self._text(row, name, segment, room))
            yield lines

    def _text(self, row: Arrays, name: str, segment: int, room: int) -> str:
        places = np.flatnonzero(row[name + SEGMENT_IDS] == segment)
        if (is_learned := self._data.learned(row, name)) is None:
            return self._decoded(name, row[name][places], room)
        runs = [(key, list(run)) for key, run in groupby(places, is_learned.__getitem__)]
        parts = []
        for learns, run in runs[:_BRIEF_RUNS] if self._is_brief else runs:
            text = self._decoded(name, row[name][run], 2 * room)
            marked = f"{self._opening}{text}{self._closing}"
            marked = f"\x1b[32m{marked}\x1b[0m" if has_colour() else marked
            parts.append(marked if learns else text)
        separator = "" if name in self._data.decoded else " "
        return separator.join(parts) + self._gap * (len(parts) < len(runs))

    def _decoded(self, name: str, values: np.ndarray, room: int) -> str:
        if name in self._data.decoded:
            text = self._data.tokenizer.decode(values.tolist())
        else:
            text = " ".join(map(str, values.tolist()))
        # The text must not pass for an escape or a mark of ours.
        text = printable(text.replace("\\", "\\\\"))
        for mark in (self._opening, self._closing):
            text = text.replace(mark, "".join(f"\\u{ord(c):04x}" for c in mark))
        if self._is_brief and len(text) > room:
            # The end stays, because that is where EOS should be.
            tail = room // 3
            return text[: room - tail - len(self._gap)] + self._gap + text[-tail:]
        return text
