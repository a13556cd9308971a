"""Packing by Lingvo's `packing_factor`: a set number of pairs makes each batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.columns.layout.groups import Packed
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.columns.table import EMPTY, Columns, Table
from pipeline.engine.block import START, Step, Steps, add_counts
from pipeline.engine.stage import Request
from pipeline.engine.windows import WINDOW_BYTES, WINDOW_ROWS, WindowReader
from pipeline.lingvo.pairs import SIDES
from pipeline.plans.lockstep import spread_first_fit
from pipeline.stages.shape.batch import Batching


@dataclass(frozen=True, eq=False, repr=False)
class PackByFactor(Batching):
    """Packs each `pairs` consecutive pairs into a batch of `rows` rows.

    Rows beyond those, which Lingvo discards, are pooled. They leave as an extra batch whenever
    there are enough of them, and at the end of a window.
    """

    name = "pack_by_factor"
    widths: Mapping[str, int]
    rows: int
    pairs: int
    flush_every_n: int = 0

    def steps(self, request: Request, state: Any) -> Steps:
        position, since_flush = state or (START, 0)
        with WindowReader(self.upstream, request, position, across_passes=True) as reader:
            while reader.more():
                sizes = self._group_sizes(reader, since_flush)
                window = reader.take(int(sizes.sum()))
                if self.flush_every_n:
                    since_flush = (since_flush + len(window.table)) % self.flush_every_n
                batches: Table = EMPTY
                surplus = 0
                if len(sizes):
                    rows, counts, surplus = self._plan(window.table.gather(), sizes)
                    batches, _, _ = self.batches(
                        rows, counts, np.full_like(counts, self.rows), True
                    )
                totals = add_counts(window.counts, {"surplus_rows": surplus})
                yield Step(batches, (window.end, since_flush), totals)

    def _group_sizes(self, reader: WindowReader, since_flush: int) -> np.ndarray:
        """The number of pairs in each batch of the next window."""
        size, last = reader.measure(WINDOW_ROWS, WINDOW_BYTES // 2)
        if not last and size < self.pairs:
            size = min(self.pairs, reader.fill(self.pairs))
            last = size < self.pairs
        places = np.arange(size + 1)
        if self.flush_every_n:
            places = (places + since_flush) % self.flush_every_n
        starts = places % self.pairs == 0
        starts[size] |= last
        return np.diff(np.flatnonzero(starts))

    def _plan(self, table: Columns, sizes: np.ndarray) -> tuple[Packed, np.ndarray, int]:
        """The rows in the order they leave, how many each batch has, and how many are surplus."""
        lengths = np.stack([table.lengths(side) for side in SIDES], axis=1)
        row_of = spread_first_fit(
            lengths, (self.widths["src"], self.widths["tgt"]), sizes, self.rows
        )
        used = np.maximum.reduceat(row_of, offsets_of(sizes)[:-1]) + 1
        # Batch 2g is group g's own. Extra batches that it completes follow it, as 2g + 1.
        turn = 2 * np.repeat(np.arange(len(sizes)), used)
        surplus = np.flatnonzero(span_indices(0, used) >= self.rows)
        completing = (np.arange(len(surplus)) // self.rows + 1) * self.rows - 1
        turn[surplus] = np.append(turn[surplus], turn[-1])[np.minimum(completing, len(surplus))] + 1
        in_turn = np.bincount(turn)
        counts = _cut_into(in_turn[in_turn > 0], self.rows)
        rank = np.empty_like(turn)
        rank[np.argsort(turn, kind="stable")] = np.arange(len(turn))
        row_of = rank[row_of + np.repeat(offsets_of(used)[:-1], sizes)]
        order = np.argsort(row_of.astype(np.min_scalar_type(len(rank))), kind="stable")
        return Packed(table.take(order), np.bincount(row_of), self.widths), counts, len(surplus)


def _cut_into(totals: np.ndarray, size: int) -> np.ndarray:
    """Each total as parts of `size`, and then what remains of it."""
    parts = -(-totals // size)
    return np.minimum(np.repeat(totals, parts) - size * span_indices(0, parts), size)
