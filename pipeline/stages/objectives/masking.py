"""BERT's masked language modelling (arXiv:1810.04805), at the rates of Hugging Face's collator."""

from dataclasses import dataclass

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.hashing import scramble, token_keys, uniform
from pipeline.columns.layout.gather import SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.layout.losses import IGNORED, LABELS
from pipeline.columns.layout.segments import Segments
from pipeline.columns.spans import copy_spans
from pipeline.columns.values import Column, as_sequences
from pipeline.engine.facts import Facts
from pipeline.stages.objectives.base import Blame, Objective


@dataclass(frozen=True, eq=False, repr=False)
class MaskTokens(Objective):
    name = "mask_tokens"
    adds = (LABELS,)
    keeps_column = True
    mlm_probability: float
    mask_replace_prob: float
    random_replace_prob: float
    mask_id: int
    vocab_size: int
    special_ids: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask_replace_prob + self.random_replace_prob > 1 + 1e-9:
            raise ValueError("mask_replace_prob and random_replace_prob add up to more than 1")

    def describe(self) -> Facts:
        facts = super().describe()
        fills = {**facts.layout.fills, LABELS: IGNORED}
        return facts._replace(layout=facts.layout._replace(fills=fills))

    def noised(self, name: str, ids: Ragged, seeds: np.ndarray, blame: Blame) -> dict[str, Ragged]:
        tokens = ids.values.astype(np.int64 if ids.dtype == np.int64 else np.int32)
        draws = scramble(token_keys(seeds, ids.lengths))
        chosen = np.flatnonzero(draws < np.uint64(min(self.mlm_probability * 2**64, 2**64 - 1)))
        # All the rest is done for the chosen tokens alone, which are few.
        chosen = chosen[~np.isin(tokens[chosen], self.special_ids)]
        labels = np.full_like(tokens, IGNORED)
        labels[chosen] = tokens[chosen]
        fates = uniform(draws[chosen])
        tokens[chosen[fates < self.mask_replace_prob]] = self.mask_id
        fates -= self.mask_replace_prob
        replaced = chosen[(fates >= 0) & (fates < self.random_replace_prob)]
        tokens[replaced] = scramble(draws[replaced], 1) % np.uint64(self.vocab_size)
        offsets = ids.offsets
        return {name: Ragged(tokens, offsets), LABELS: Ragged(labels, offsets)}

    def in_rows(
        self, name: str, new: Ragged, rows: Column, segments: Segments
    ) -> dict[str, Column]:
        """Every token keeps its place. The labels get segment columns, as `aligned=` gives them."""
        flat, offsets = as_sequences(rows).values.astype(new.dtype), segments.ids.offsets
        starts, lengths = offsets[segments.rows] + segments.starts, segments.lengths
        columns = {name: flat}
        if name == LABELS:
            flat[:] = IGNORED
            positions = np.zeros(len(flat), np.int32)
            counting = np.arange(lengths.max(initial=0), dtype=np.int32)
            copy_spans(counting, np.zeros_like(starts), positions, starts, lengths)
            columns[name + SEGMENT_IDS] = segments.ids.values.copy()
            columns[name + SEGMENT_POS] = positions
        copy_spans(new.buffer, new.starts, flat, starts, lengths)
        return {
            each: Ragged(values, offsets)
            if isinstance(rows, Ragged)
            else values.reshape(rows.shape)
            for each, values in columns.items()
        }
