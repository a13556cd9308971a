"""A prompt and its completion become one sequence, with the loss on the completion alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.layout.losses import IDS, LOSS_WEIGHTS
from pipeline.columns.spans import copy_spans, offsets_of
from pipeline.columns.table import Columns
from pipeline.columns.values import as_sequences
from pipeline.engine.block import NO_COUNTS, Counts
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Stage
from pipeline.stages.rowwise.base import RowWise
from pipeline.stages.rowwise.tokenize import Tokenize, default_bos


def tokenize_completion(
    upstream: Stage, tokenizer: Any, prompt: str, completion: str, bos: bool | None, eos: bool
) -> Stage:
    # Each is encoded alone, so the prompt has the ids that it will have when the model is used.
    if prompt == completion:
        raise ValueError("tokenize_completion: the prompt and the completion must be two columns")
    if (upstream.facts.kinds or {}).get(prompt) == "object":
        raise ValueError(
            f"tokenize_completion: column {prompt!r} is not text; for lists of messages, call"
            " tokenize_chat"
        )
    adds_bos = default_bos(bos, [tokenizer])
    stage = Tokenize(upstream, {prompt: tokenizer}, adds_bos, False, is_bos_default=bos is None)
    return JoinCompletion(Tokenize(stage, {completion: tokenizer}, False, eos), prompt, completion)


@dataclass(frozen=True, eq=False, repr=False)
class WeightedIds(RowWise):
    """A stage that puts `ids` and `loss_weights` in the place of the columns that it reads."""

    def reads(self, names: Iterable[str]) -> tuple[str, ...]:
        """The columns that it replaces, given those that there are."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        if self.upstream.facts.level != "examples":
            raise ValueError(f"{self.name} works on examples; call it before pack, bucket or batch")
        self._others(self.upstream.facts.kinds or ())

    def _others(self, names: Iterable[str]) -> list[str]:
        others = [name for name in names if name not in self.reads(names)]
        if taken := {IDS, LOSS_WEIGHTS} & {*others}:
            raise ValueError(f"{self.name}: the column {min(taken)!r} exists; rename() it first")
        return others

    def describe(self) -> Facts:
        given = self.upstream.facts
        if given.kinds is None:
            return given.row_wise()
        others = {name: given.kinds[name] for name in self._others(given.kinds)}
        return given.row_wise(kinds={**others, IDS: "sequence", LOSS_WEIGHTS: "sequence"})

    def replaced(self, table: Columns, ids: Ragged, weights: np.ndarray) -> Columns:
        others = table.renamed({name: name for name in self._others(table.kinds)})
        return others.with_columns({IDS: ids, LOSS_WEIGHTS: Ragged(weights, ids.offsets)})


@dataclass(frozen=True, eq=False, repr=False)
class JoinCompletion(WeightedIds):
    name = "tokenize_completion"
    prompt: str
    completion: str

    def reads(self, names: Iterable[str]) -> tuple[str, ...]:
        return (self.prompt, self.completion)

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        parts = [as_sequences(table[name]) for name in (self.prompt, self.completion)]
        lengths = np.stack([part.lengths for part in parts], axis=1).reshape(-1)
        borders = offsets_of(lengths)
        ids = np.empty(borders[-1], np.int32)
        for i, part in enumerate(parts):
            copy_spans(part.buffer, part.starts, ids, borders[i:-1:2], part.lengths)
        weights = np.repeat(np.tile(np.array([0, 1], np.float32), len(table)), lengths)
        return self.replaced(table, Ragged(ids, borders[::2]), weights), NO_COUNTS
