"""Packing: several examples share a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.columns.hashing import permutation
from pipeline.columns.layout.groups import Packed
from pipeline.columns.spans import offsets_of
from pipeline.columns.table import Columns, Table
from pipeline.engine.block import NO_COUNTS, START, Counts, Step, Steps, add_counts
from pipeline.engine.checks import need_columns, need_sequences, one_of
from pipeline.engine.facts import Facts, Kinds, Layout
from pipeline.engine.fields import ADDED
from pipeline.engine.needs import Needs
from pipeline.engine.stage import Request
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS, WindowReader
from pipeline.plans.dense import plan_dense
from pipeline.plans.ordered import plan_ordered
from pipeline.stages.shape.overlong import (
    Fitting,
    as_pieces,
    check_overlong,
    fit,
    repeat_examples,
)

# The last row of each window is half empty on average. A window grows until it makes this many
# rows, so that the waste is negligible.
_ROWS_PER_WINDOW = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Pack(Fitting):
    name = "pack"
    lengths: Mapping[str, int]
    strategy: str = "dense"
    aligned: Mapping[str, str] = field(default_factory=dict)
    overlong: str = "error"
    max_segments: int | None = None
    pad_values: Mapping[str, Any] = field(default_factory=dict)
    keep_eos: bool = field(default=False, metadata=ADDED)

    def __post_init__(self) -> None:
        one_of("strategy", self.strategy, ("dense", "ordered", "concat"))
        check_overlong(self.name, self.overlong, self.keep_eos)
        if self.upstream.facts.level != "examples":
            raise ValueError("pack works on examples; call it once, before bucket or batch")
        for side, main in self.aligned.items():
            if main not in self.lengths or side in self.lengths:
                raise ValueError(
                    f"pack: aligned maps a column without a length to one with a length,"
                    f" such as {{'loss_weights': 'ids'}}; not {side!r} to {main!r}"
                )
        if self.strategy == "concat":
            if len(self.lengths) > 1:
                raise ValueError(
                    "pack: 'concat' cuts one column; select one, or name the others in aligned="
                )
            if self.overlong in ("drop", "truncate") or self.max_segments:
                raise ValueError(
                    "pack: 'concat' fills every row, so leave out overlong= and max_segments="
                )
        self._check_columns(self.upstream.facts.kinds)

    def _check_columns(self, kinds: Kinds | None) -> None:
        need_sequences(self.name, self._widths, kinds)
        need_columns(self.name, self.pad_values, kinds)
        for name, kind in (kinds or {}).items():
            if kind == "sequence" and name not in self._widths:
                raise ValueError(
                    f"pack: the sequence column {name!r} needs a length, or an entry in aligned=;"
                    " or leave it out with select()"
                )

    @property
    def _widths(self) -> dict[str, int]:
        return {**self.lengths, **{side: self.lengths[main] for side, main in self.aligned.items()}}

    def describe(self) -> Facts:
        given = self.upstream.facts
        dense = self.strategy == "dense"  # The other strategies keep the order of the examples.
        return given.inherited(
            level="rows",
            kinds=None,
            layout=Layout({**given.layout.fills, **self.pad_values}, True, self.max_segments),
            varies_by_pass=given.varies_by_pass or dense,
            input_order="any" if dense else "needed",
        )

    def steps(self, request: Request, state: Any) -> Steps:
        # `mark` is the window's number, or for "concat" the tokens used of its first example.
        position, mark = state or (START, 0)
        needs = Needs(self, lambda _: dict.fromkeys(self._widths, "numbers"))
        with WindowReader(self.upstream, request, position, needs=needs) as reader:
            if request.on_skip and self.strategy == "concat" and mark and reader.fill(1):
                delivered = dict.fromkeys(self._widths, (0, mark))
                request.on_skip(as_pieces(reader.peek(1).gather(), delivered))
            while reader.more():
                table, last = self._window(reader)
                rows: Table = table
                used, counts = len(table), NO_COUNTS
                if used and self.strategy == "concat":
                    rows, used, mark = self._concatenate(table, mark, last)
                elif used:
                    rows, counts = self._pack(table, self.seed_for(0, request.order_epoch, mark))
                    mark += 1
                block = reader.consume(used, rows)
                counts = add_counts(block.counts, counts)
                yield Step(rows, (block.end, mark), counts, block.ends_pass)

    def _window(self, reader: WindowReader) -> tuple[Columns, bool]:
        wanted = 4 * _ROWS_PER_WINDOW * sum(self._widths.values())
        max_rows, max_bytes = WINDOW_ROWS, min(max(wanted, WINDOW_BYTES), 4 * WINDOW_BYTES)
        while True:
            size, last = reader.measure(max_rows, max_bytes)
            table = reader.peek(size).gather()
            if size:
                self._check_columns(table.kinds)
            if last or not size or max_rows >= 16 * WINDOW_ROWS:
                break
            rows = max(table.lengths(name).sum() / width for name, width in self.lengths.items())
            if rows >= _ROWS_PER_WINDOW or 2 * table.row_bytes().sum() > max_bytes:
                break
            max_rows *= 2
        for side, main in self.aligned.items() if size else ():
            own, expected = table.lengths(side), table.lengths(main)
            if len(wrong := np.flatnonzero(own != expected)):
                row = int(wrong[0])
                cause = f"{side!r} has length {own[row]}, but {main!r} has {expected[row]}"
                raise self.bad_row(table, row, cause)
        return table, last

    def _packed(self, table: Columns, counts: np.ndarray) -> Packed:
        fills, aligned = self.facts.layout.fills, frozenset(self.aligned)
        return Packed(table, counts, self._widths, self.max_segments, aligned, pad_values=fills)

    def _pack(self, table: Columns, seed: int) -> tuple[Packed, Counts]:
        table, counts = fit(self, table, self._widths, self.overlong, self.keep_eos)
        aligned = {f"truncated_tokens/{side}" for side in self.aligned}
        counts = {key: count for key, count in counts.items() if key not in aligned}
        columns, widths = [table.lengths(name) for name in self.lengths], [*self.lengths.values()]
        if self.max_segments:  # One more column, of which each example takes one slot.
            columns.append(np.ones(len(table), np.int64))
            widths.append(self.max_segments)
        lengths = np.stack(columns, axis=1)
        if self.strategy == "ordered":
            return self._packed(table, np.diff(plan_ordered(lengths, np.array(widths)))), counts
        order, offsets = plan_dense(lengths, np.array(widths))
        rows = self._packed(table.take(order), np.diff(offsets))
        return rows.take(permutation(len(rows), seed)), counts  # The plan sorts by length.

    def _concatenate(self, table: Columns, skipped: int, last: bool) -> tuple[Packed, int, int]:
        """The full rows, the examples that they use up, and the tokens used of the next example.

        The first `skipped` tokens of `table` went into earlier rows.
        """
        ((name, width),) = self.lengths.items()
        borders = offsets_of(table.lengths(name)) - skipped
        starts, ends = borders[:-1], borders[1:]
        total = int(ends[-1])
        closes = last or total < width
        rows = max(1, -(-total // width)) if closes else total // width
        used = len(table) if closes else int(np.searchsorted(ends, rows * width, "right"))
        left = rows * width - int(starts[used]) if used < len(table) else 0
        count = used + (left > 0)
        starts, ends = starts[:count], ends[:count]
        first_row = np.minimum(np.maximum(starts, 0) // width, rows - 1)
        pieces = np.maximum(np.minimum((ends - 1) // width, rows - 1) - first_row, 0) + 1
        table, number = repeat_examples(table.take(slice(0, count)), pieces)
        row = np.repeat(first_row, pieces) + number
        start = row * width - np.repeat(starts, pieces)
        table = as_pieces(table, dict.fromkeys(self._widths, (np.maximum(start, 0), start + width)))
        return self._packed(table, np.bincount(row, minlength=rows)), used, left
