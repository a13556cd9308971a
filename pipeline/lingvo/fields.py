"""The arrays of a `TextPackedInput` batch."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of, span_indices
from pipeline.engine.block import NO_COUNTS, Block, Counts, Cursor, Step, split_blocks
from pipeline.engine.gather import Placement
from pipeline.engine.groups import Batches, Packed
from pipeline.engine.table import Columns, Table
from pipeline.engine.values import Spec, as_sequences, object_column
from pipeline.lingvo.nested import NestedMap
from pipeline.lingvo.operators import join_texts
from pipeline.lingvo.pairs import SIDES
from pipeline.stages.rowwise import RowWise

_BLOCK_CELLS = 1 << 18  # Of one field. Fewer pay too much for each call; more leave the cache.


@dataclass(frozen=True, eq=False, repr=False)
class Fields(RowWise):
    """Carries out planned batches of pairs, packed or not, as Lingvo's fields.

    MASS brings the columns `tgt_ids` and `tgt_weights`. Otherwise both follow from the labels.
    """

    name = "fields"
    widths: Mapping[str, int]
    sos_id: int
    languages: Mapping[str, tuple[int, ...]]  # For each side, the language of each source.
    heights: tuple[int, int]  # The fewest and the most rows that a batch can have.
    floats: np.dtype
    strs: bool

    def parameters(self) -> dict[str, Any]:
        return {**super().parameters(), "floats": self.floats.name}

    def present(self, row: dict[str, Any]) -> NestedMap:
        return NestedMap.from_flat(row)

    def spec(self) -> dict[str, Spec]:
        height = self.heights[0] if self.heights[0] == self.heights[1] else None
        return {
            name: Spec(spec.dtype, (height, self.widths[name.partition(".")[0]])[: len(spec.shape)])
            for name, spec in super().spec().items()
        }

    def sized(self, blocks: Cursor) -> Iterable[Block]:
        cells = self.heights[1] * max(self.widths.values())
        return split_blocks(blocks, 2**60, max(1, _BLOCK_CELLS // cells))

    def step_of(self, block: Block) -> Step:
        return block.step(*self.apply(block.table)) if len(block.table) else block.step(block.table)

    def apply(self, table: Table) -> tuple[Columns, Counts]:
        assert isinstance(table, Batches)
        members, borders = table.members, offsets_of(table.heights)
        counts = np.zeros(borders[-1], np.int64)  # Pairs in each row.
        filled = span_indices(borders[:-1], table.counts)
        if isinstance(members, Packed):
            pairs, counts[filled] = members.members, members.counts
        else:
            pairs, counts[filled] = members.gather(), 1
        self._check_segments(pairs, counts)
        cuts = list(map(slice, borders[:-1].tolist(), borders[1:].tolist()))
        columns = {
            f"{side}.{name}": object_column(map(rows.__getitem__, cuts))
            for side in SIDES
            for name, rows in self._side(side, pairs, counts)
        }
        return Columns(columns, table.keys), NO_COUNTS

    def _check_segments(self, pairs: Columns, counts: np.ndarray) -> None:
        numbers = np.arange(counts.max() + 1)
        if (numbers.astype(self.floats).astype(np.int64) != numbers).any():
            raise self.bad_row(
                pairs,
                int(counts[: counts.argmax()].sum()),
                f"this pair's row has {counts.max()} segments, more than segment_ids of"
                f" {self.floats.name} can tell apart; choose a wider fprop_dtype or shorter rows",
            )

    def _side(
        self, side: str, pairs: Columns, counts: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each field's name and its rows."""
        ids, shape = as_sequences(pairs[side]), (len(counts), self.widths[side])
        placement = Placement(ids.lengths, counts, np.full(*shape))
        filled = np.diff(ids.offsets[offsets_of(counts)])

        def placed(name: str) -> np.ndarray:
            return placement.values(as_sequences(pairs[name])).reshape(shape)

        def spread(values: np.ndarray) -> np.ndarray:
            if not values.any():
                return np.zeros(shape, np.int32)
            return placement.spread(values).reshape(shape)

        labels, is_masked = placed(side), f"{side}_weights" in pairs.kinds
        if side == "src":
            yield "ids", labels
        else:
            starts = placement.starts[ids.lengths > 0]
            yield "ids", placed("tgt_ids") if is_masked else self._shifted(labels, starts, filled)
            yield "labels", labels
        real = _steps(filled, shape[1], 1, 0, self.floats)
        yield "weights", placed("tgt_weights").astype(self.floats) if is_masked else real
        yield "paddings", _steps(filled, shape[1], 0, 1, self.floats)
        one_a_row = counts.max() <= 1
        segment_ids = real.copy() if one_a_row else placement.segment_ids(self.floats)
        yield "segment_ids", segment_ids.reshape(shape)
        yield "segment_pos", placement.segment_pos().reshape(shape)
        sources = np.asarray(pairs["source_id"])
        yield "task_ids", spread(np.array(self.languages[side], np.int32)[sources])
        yield "source_ids", spread(sources)
        if self.strs:
            yield "strs", join_texts(as_sequences(pairs[f"{side}_text"]), counts, b"\t")

    def _shifted(self, labels: np.ndarray, starts: np.ndarray, filled: np.ndarray) -> np.ndarray:
        """Each segment's SOS, and then its labels but the last."""
        ids = np.empty_like(labels)
        flat, open_rows = ids.reshape(-1), np.flatnonzero(filled < labels.shape[1])
        flat[1:] = labels.reshape(-1)[:-1]
        ids[:, 0] = ids[open_rows, filled[open_rows]] = 0
        flat[starts] = self.sos_id
        return ids


def _steps(lengths: np.ndarray, width: int, before: int, after: int, dtype: np.dtype) -> np.ndarray:
    """Rows of `before` up to their lengths and of `after` from there: one memcpy each."""
    step = np.repeat(np.array([before, after], dtype), width)
    windows = np.ndarray((width + 1, width), dtype, step, strides=step.strides * 2)
    return windows[width - lengths]
