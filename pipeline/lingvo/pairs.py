"""What happens to each pair before batching: labelling, cutting and filtering.

From here on a pair is the ids `src` and `tgt`, the texts `src_text` and `tgt_text`, and
`source_id`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.table import Columns
from pipeline.columns.values import as_sequences
from pipeline.engine.block import NO_COUNTS, Counts, Cursor
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.fields import SETTING
from pipeline.stages.rowwise.base import RowWise
from pipeline.tokenizers.base import Tokenizer

SIDES = ("src", "tgt")


@dataclass(frozen=True, eq=False, repr=False)
class _Light(RowWise):
    """This stage copies no sequences, so a thread would cost more than the work that it took."""

    @property
    def own_threads(self) -> int | None:
        return 0

    def sized(self, blocks: Cursor) -> Cursor:
        return blocks


@dataclass(frozen=True, eq=False, repr=False)
class Arrange(_Light):
    """Gives the columns `{new: old}`, in which an old one may occur twice, and `constants`."""

    name = "arrange"
    columns: Mapping[str, str]
    constants: Mapping[str, int | float] = field(default_factory=dict)

    def describe(self) -> Facts:
        given = self.upstream.facts
        if not given.kinds:
            return given.row_wise()
        added: Kinds = dict.fromkeys(self.constants, "fixed")
        kept = {new: given.kinds[old] for new, old in self.columns.items()}
        return given.row_wise(kinds={**kept, **added})

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        old = table.columns
        columns = {new: old[name] for new, name in self.columns.items()}
        for name, value in self.constants.items():
            columns[name] = np.full(len(table), value, np.int32 if type(value) is int else "f4")
        return Columns(columns, table.keys), NO_COUNTS


@dataclass(frozen=True, eq=False, repr=False)
class Truncate(_Light):
    """Cuts each side to its width in the way that its tokenizer's `strings_to_ids` does."""

    name = "truncate"
    widths: Mapping[str, int]
    tokenizers: Mapping[str, Tokenizer] = field(metadata=SETTING, repr=False)  # See `Tokenize`.

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        columns, counts, cut = {}, {}, np.zeros(len(table), bool)
        for side, width in self.widths.items():
            ids, tokenizer = as_sequences(table[side]), self.tokenizers[side]
            most = tokenizer.most_tokens(width)
            lengths = np.minimum(ids.lengths, min(width, most + tokenizer.append_eos))
            shorter = lengths < ids.lengths
            counts[f"truncated_tokens/{side}"] = int((ids.lengths - lengths).sum())
            ids = Ragged.from_spans(ids.buffer, ids.starts, lengths)
            if most < width and tokenizer.append_eos:
                # The tokenizer has just made this buffer, and nobody else holds it.
                ids.buffer[ids.starts[shorter] + most] = tokenizer.eos_id
            columns[side], cut = ids, cut | shorter
        return table.with_columns(columns), {**counts, "examples_truncated": int(cut.sum())}


@dataclass(frozen=True, eq=False, repr=False)
class FilterPairs(_Light):
    """Drops pairs, and counts each under the first reason that applies."""

    name = "filter_pairs"
    limits: Mapping[str, int]
    filled: tuple[str, ...]  # Columns that must not be empty.
    is_poor: Callable[[Any], Any] | None  # Given a `score`, whether to drop the pair.
    unscored: tuple[int, ...]  # The monolingual sources, whose `score` is only a placeholder.

    def describe(self) -> Facts:
        return self.upstream.facts.row_wise(keeps_rows=False)

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        faults = [("empty", table.lengths(name) == 0) for name in self.filled]
        if self.is_poor is not None:
            poor = poor_scores(self.is_poor, np.array(table["score"]))
            poor[np.isin(np.asarray(table["source_id"]), self.unscored)] = False
            faults.append(("quality_score", poor))
        faults += [("overlong", table.lengths(side) > most) for side, most in self.limits.items()]
        kept, counts = np.ones(len(table), bool), {f"filtered/{why}": 0 for why, _ in faults}
        for why, faulty in faults:
            counts[f"filtered/{why}"] += int(np.count_nonzero(kept & faulty))
            kept &= ~faulty
        return table if kept.all() else table.take(np.flatnonzero(kept)), counts


def poor_scores(is_poor: Callable[[Any], Any], scores: np.ndarray) -> np.ndarray:
    """Asks about all the scores at once if the function allows it. NaN is always poor."""
    unknown = np.isnan(scores)
    try:
        verdicts = np.asarray(is_poor(scores))
    except (TypeError, ValueError):  # The function takes single numbers only, not an array.
        verdicts = np.array([is_poor(score) for score in scores])
    if verdicts.dtype != bool:
        raise ValueError(
            "quality_score_filter_fn must return a bool, as in lambda score: score <= 0.3"
        )
    return verdicts | unknown
