"""The ids of words that the cache has not seen. A word includes the space before it."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.tokenizers.bpe.added import WHITESPACE, AddedTokens
from pipeline.tokenizers.converted.charsmap import Charsmap
from pipeline.tokenizers.converted.models import BpeModel, UnigramModel
from pipeline.tokenizers.converted.spacing import MARK, Spacing
from pipeline.tokenizers.rows import cut_rows, join_rows, rows_ended_by, rows_holding, spaced

#: The cache's notes on a word: its ids may be wrong anywhere, or only at the ends of a segment.
UNSURE, UNSURE_AT_ENDS = 0, 1
_SPACE, _FILLER = ord(" "), 0xFF


def longest_unspaced(text: str) -> str:
    """The longest stretch of the text that is sure to lie within one word."""
    return max(re.split(f"[\0- {MARK}]", text), key=len)


class NewWords:
    """`reserved` are strings that only the library can encode, as they read after normalising."""

    def __init__(
        self,
        spacing: Spacing,
        charsmap: Charsmap | None,
        model: UnigramModel | BpeModel,
        reserved: Sequence[str],
    ) -> None:
        self._spacing, self._charsmap, self._model = spacing, charsmap, model
        other_whitespace = WHITESPACE.replace(" ", "") * spacing.sees_all_whitespace
        strings = {MARK, *other_whitespace, *map(longest_unspaced, [*reserved, *model.reserved])}
        plain = dict.fromkeys(("id", "lstrip", "rstrip", "special"), 0)
        tokens = [{"content": string, **plain} for string in strings if string]
        self._reserved = AddedTokens(tokens, splits_specials=False)

    def encode(self, words: Bytes) -> tuple[Ragged, np.ndarray]:
        notes = np.full(len(words), np.inf, np.float32)
        if self._charsmap:
            words = self._normalize(self._charsmap, words, notes)
        words = spaced(words, _FILLER)
        found = self._reserved.split(Text.from_spans(words.buffer, words.starts, words.lengths))
        if found is not None:
            notes[np.diff(found.borders) > 1] = UNSURE
        if not self._spacing.splits:
            return self._model.encode(words), notes
        parts, borders = cut_rows(words, np.flatnonzero(words.buffer == _SPACE))
        return join_rows(self._model.encode(parts), borders), notes

    def _normalize(self, charsmap: Charsmap, words: Bytes, notes: np.ndarray) -> Bytes:
        """Applies the rules, and drops the spaces that they leave before another or at the end."""
        normalized, is_changed, needs_context = charsmap.normalize(words)
        if not is_changed.any():
            return normalized
        rows = spaced(normalized, _FILLER)
        spaces = np.flatnonzero(rows.buffer == _SPACE)
        spaces = spaces[np.isin(rows.buffer.take(spaces + 1), [_SPACE, _FILLER])]
        owners = rows_holding(rows, spaces)
        spaces = spaces[is_changed[owners]]  # A word may also be a bare space, which stays.
        if not self._spacing.splits_first:
            # At the end of a segment such a space may count, and at the start so may any change.
            notes[is_changed & (self._spacing.prefix != "always")] = UNSURE_AT_ENDS
            notes[owners[is_changed[owners]]] = UNSURE_AT_ENDS
        notes[needs_context] = UNSURE
        return rows_ended_by(np.delete(rows.buffer, spaces)[1:].tobytes(), _FILLER)
