"""A plain function behind the `Tokenizer` interface."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.columns.spans import offsets_of
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.rows import Room


class FunctionTokenizer(Tokenizer):
    """Its `vocab_size` is unknown, and it cannot decode."""

    thread_safe = False
    function: Callable[[Any], Any]

    def __init__(self, function: Callable[[Any], Any], batched: bool = False) -> None:
        self.function, self.vocab_size = function, None  # type: ignore[assignment]
        self._batched = batched

    def _encode(self, texts: Text, room: Room) -> Ragged:
        function = self.function  # The built-in map would take its StopIteration for the end.
        rows = function(texts.tolist()) if self._batched else [function(text) for text in texts]
        try:
            ids = _as_column(rows)
            values = ids.values
            is_valid = values.ndim == 1 and (values.dtype.kind in "iu" or not len(values))
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid or not np.array_equal(values, narrow := values.astype(np.int32)):
            example = "it" if self._batched else f"for {texts[0][:40]!r} it"
            raise TypeError(
                "a tokenizing function must return a sequence of 32-bit integers for each text; "
                f"{example} returned {rows if self._batched else rows[0]!r:.80}"
            )
        if len(ids) != len(texts):
            raise ValueError(
                f"a tokenizing function was given {len(texts)} texts, but returned {len(ids)} rows"
            )
        return room.around(Ragged(narrow, ids.offsets))

    def _decode(self, ids: list[int]) -> str:
        raise TypeError("a tokenizer made from a function cannot decode")

    def _identity(self) -> dict[str, Any]:
        # Saved states and snapshots know the class by this name.
        return {"class": "_FunctionTokenizer", **({"batched": True} if self._batched else {})}


def _as_column(rows: Any) -> Ragged:
    if isinstance(rows, Ragged):
        return rows
    if type(rows).__module__.startswith("awkward."):  # Its rows are slow to take one at a time.
        import awkward

        return Ragged(awkward.flatten(rows).to_numpy(), offsets_of(awkward.num(rows).to_numpy()))
    return Ragged.from_rows(rows)
