"""The stages that add noise to the pairs of some sources."""

from dataclasses import dataclass

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.table import Columns
from pipeline.columns.values import as_sequences
from pipeline.engine.block import NO_COUNTS, Counts
from pipeline.engine.facts import Facts
from pipeline.lingvo.noise import Denoise, Mass, shift_right
from pipeline.stages.rowwise.base import RowWise
from pipeline.tokenizers.rows import replace_rows


@dataclass(frozen=True, eq=False, repr=False)
class _Noising(RowWise):
    sources: tuple[int, ...]
    seed: int

    def adding(self, *sequences: str) -> Facts:
        given = self.upstream.facts
        kinds = given.kinds and {**given.kinds, **dict.fromkeys(sequences, "sequence")}
        return given.row_wise(kinds=kinds, varies_by_pass=True)

    def chosen(self, table: Columns) -> tuple[np.ndarray, Ragged, np.ndarray]:
        """The rows that come from `sources`, their source sides and their seeds."""
        rows = np.flatnonzero(np.isin(np.asarray(table["source_id"]), self.sources))
        own = table.take(rows)
        return rows, as_sequences(own["src"]), self.row_seeds(self.seed, own)


@dataclass(frozen=True, eq=False, repr=False)
class MaskPairs(_Noising):
    """Masks `src`, and gives every pair `tgt_ids` and `tgt_weights`."""

    name = "mass"
    mass: Mass
    sos_id: int  # It starts the masked pairs' targets, which use the source's tokenizer.
    other_sos_id: int  # It starts the other pairs' targets.

    def describe(self) -> Facts:
        return self.adding("tgt_ids", "tgt_weights")

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        rows, ids, seeds = self.chosen(table)
        masked: list[Ragged] = [*self.mass.apply(ids, seeds, sos_id=self.sos_id)]
        if len(rows) < len(table):
            inputs = shift_right(as_sequences(table["tgt"]), self.other_sos_id)
            ones = Ragged(np.ones(len(inputs.buffer), np.float32), inputs.offsets)
            plain = as_sequences(table["src"]), inputs, ones
            masked = [replace_rows(old, rows, new) for old, new in zip(plain, masked, strict=True)]
        names = ("src", "tgt_ids", "tgt_weights")
        return table.with_columns(dict(zip(names, masked, strict=True))), NO_COUNTS


@dataclass(frozen=True, eq=False, repr=False)
class DenoisePairs(_Noising):
    """Adds noise to `src`. Lingvo buckets by the earlier length, so `clean` may keep the ids."""

    name = "denoise"
    denoise: Denoise
    eos_id: int | None
    keeps_clean: bool

    def describe(self) -> Facts:
        return self.adding("clean") if self.keeps_clean else self.adding()

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        rows, ids, seeds = self.chosen(table)
        clean, noisy = (
            as_sequences(table["src"]),
            self.denoise.apply(ids, seeds, eos_id=self.eos_id),
        )
        columns = {"src": replace_rows(clean, rows, noisy) if len(rows) < len(table) else noisy}
        if self.keeps_clean:
            columns["clean"] = clean
        return table.with_columns(columns), NO_COUNTS
