"""The arrays of a `TextPackedInput` batch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.layout.gather import Placement
from pipeline.columns.layout.groups import Batches, Packed, members_of
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.columns.table import Columns, Table
from pipeline.columns.values import Spec, as_sequences, object_column
from pipeline.engine.block import NO_COUNTS, Block, Counts, Cursor, Step, split_blocks
from pipeline.engine.facts import Facts
from pipeline.lingvo.nested import NestedMap
from pipeline.lingvo.operators import join_texts
from pipeline.lingvo.pairs import SIDES
from pipeline.stages.rowwise.base import RowWise

# The size of a block's plan. Its fields take three times as much. With smaller blocks, the fixed
# cost of each call into NumPy would dominate.
_BLOCK_BYTES = 8 << 20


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

    def describe(self) -> Facts:
        return self.upstream.facts.row_wise(present=NestedMap.from_flat)

    def spec(self) -> dict[str, Spec]:
        height = self.heights[0] if self.heights[0] == self.heights[1] else None
        return {
            name: Spec(spec.dtype, (height, self.widths[name.partition(".")[0]])[: len(spec.shape)])
            for name, spec in super().spec().items()
        }

    def sized(self, blocks: Cursor) -> Iterable[Block]:
        return split_blocks(map(self._at_full_width, blocks), _BLOCK_BYTES)

    def _at_full_width(self, block: Block) -> Block:
        """Rows are equally wide in every bucket, which is what decides the size of a block."""
        if not isinstance(table := block.table, Batches):
            return block
        widths = {side: np.full(len(table), width) for side, width in self.widths.items()}
        return block._replace(table=replace(table, widths=widths))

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
            name: object_column(map(rows.__getitem__, cuts))
            for name, rows in sorted(self._fields(pairs, counts).items())
        }
        return Columns(columns, table.keys).with_members(members_of(table)), NO_COUNTS

    def _check_segments(self, pairs: Columns, counts: np.ndarray) -> None:
        numbers = np.arange(counts.max() + 1)
        if (numbers.astype(self.floats).astype(np.int64) != numbers).any():
            raise self.bad_row(
                pairs,
                int(counts[: counts.argmax()].sum()),
                f"this pair's row has {counts.max()} segments, more than segment_ids of"
                f" {self.floats.name} can tell apart; choose a wider fprop_dtype or shorter rows",
            )

    def _fields(self, pairs: Columns, counts: np.ndarray) -> dict[str, np.ndarray]:
        """The rows of each field."""
        # The target's rows follow the source's in one layout. With threads, each call into NumPy
        # costs a switch, and this halves their number.
        ids, both_counts = _both_sides(pairs, ""), np.tile(counts, 2)
        widths = [self.widths[side] for side in SIDES]
        placement = Placement(ids.lengths, both_counts, np.repeat(widths, len(counts)))
        filled = np.diff(ids.offsets[offsets_of(both_counts)]).reshape(2, -1)
        border = len(counts) * widths[0]

        def sides(name: str, flat: np.ndarray) -> dict[str, np.ndarray]:
            src, tgt = flat[:border].reshape(-1, widths[0]), flat[border:].reshape(-1, widths[1])
            return {f"src.{name}": src, f"tgt.{name}": tgt}

        def spread(values: np.ndarray) -> np.ndarray:
            return placement.spread(values) if values.any() else np.zeros(placement.size, np.int32)

        sources = np.asarray(pairs["source_id"])
        languages = np.array([self.languages[side] for side in SIDES], np.int32)
        fields = sides("ids", placement.values(ids))
        fields |= sides("task_ids", spread(languages[:, sources].reshape(-1)))
        fields |= sides("source_ids", spread(np.tile(sources, 2)))
        is_packed = counts.max() > 1
        if is_packed:
            segment_ids, positions = placement.segments()
            fields |= sides("segment_ids", segment_ids.astype(self.floats))
            fields |= sides("segment_pos", positions)
        for side, lengths, width in zip(SIDES, filled, widths, strict=True):
            fields[f"{side}.weights"] = _steps(lengths, width, 1, 0, self.floats)
            fields[f"{side}.paddings"] = _steps(lengths, width, 0, 1, self.floats)
            if not is_packed:
                fields[f"{side}.segment_ids"] = fields[f"{side}.weights"].copy()
                fields[f"{side}.segment_pos"] = mask = _steps(lengths, width, -1, 0, np.int32)
                mask &= np.arange(width, dtype=np.int32)
        if self.strs:
            texts = join_texts(_both_sides(pairs, "_text"), both_counts, b"\t")
            fields["src.strs"], fields["tgt.strs"] = texts.reshape(2, -1)

        labels = fields["tgt.labels"] = fields["tgt.ids"]
        if "tgt_weights" in pairs.kinds:
            return fields | self._masked_target(pairs, counts)
        starts = placement.starts[len(pairs) :][pairs.lengths("tgt") > 0] - border
        return fields | {"tgt.ids": self._shifted(labels, starts, filled[1])}

    def _masked_target(self, pairs: Columns, counts: np.ndarray) -> dict[str, np.ndarray]:
        width = self.widths["tgt"]
        placement = Placement(pairs.lengths("tgt"), counts, np.full(len(counts), width))
        ids, weights = (
            placement.values(as_sequences(pairs[name])).reshape(-1, width)
            for name in ("tgt_ids", "tgt_weights")
        )
        return {"tgt.ids": ids, "tgt.weights": weights.astype(self.floats, copy=False)}

    def _shifted(self, labels: np.ndarray, starts: np.ndarray, filled: np.ndarray) -> np.ndarray:
        """Each segment's SOS, and then its labels but the last."""
        ids = np.empty_like(labels)
        flat, open_rows = ids.reshape(-1), np.flatnonzero(filled < labels.shape[1])
        flat[1:] = labels.reshape(-1)[:-1]
        ids[:, 0] = ids[open_rows, filled[open_rows]] = 0
        flat[starts] = self.sos_id
        return ids


def _both_sides(pairs: Columns, suffix: str) -> Ragged:
    return Ragged.concatenate([as_sequences(pairs[side + suffix]) for side in SIDES])


def _steps(lengths: np.ndarray, width: int, before: int, after: int, dtype: Any) -> np.ndarray:
    """Rows of `before` up to their lengths and of `after` from there: one memcpy each."""
    step = np.repeat(np.array([before, after], dtype), width)
    windows = np.ndarray((width + 1, width), dtype, step, strides=step.strides * 2)
    return windows[width - lengths]
