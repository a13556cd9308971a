"""SentencePiece's normalisation rules, applied as Hugging Face's `Precompiled` step applies them.

That step replaces each character that has a rule. The exception is a grapheme of several
characters and under six bytes, such as "e" with a combining accent, which it replaces whole if a
rule matches its beginning. Characters are replaced here in NumPy, and a word that may hold such a
grapheme goes to the library's step.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.tokenizers.rows import replace_rows, rows_ended_by, rows_holding, spaced

_FILLER = 0xFF  # UTF-8 has no such byte.
_LONGEST_GRAPHEME = 5
# The size of a character in UTF-8, by its first byte.
_SIZES = np.searchsorted([0, 0xC0, 0xE0, 0xF0], np.arange(256), "right")
# The few characters that form a grapheme with whatever follows them all lie in these ranges.
_MAY_PREPEND = (range(0x600, 0xE00), range(0x11000, 0x12000))


class Normalized(NamedTuple):
    words: Bytes
    is_changed: np.ndarray
    #: Whether the result depends on what kind of whitespace, if any, comes before the word.
    needs_context: np.ndarray


class Charsmap:
    """The rules are a double-array trie of Darts, followed by replacements that end in NUL."""

    def __init__(self, content: bytes) -> None:
        from tokenizers.normalizers import Precompiled

        self.by_library = Precompiled(content).normalize_str
        size = int.from_bytes(content[:4], "little")
        units = np.frombuffer(content, "<u4", size // 4, offset=4).astype(np.int64)
        self._labels, self._values = units & 0x800000FF, units & 0x7FFFFFFF
        self._labels[self._labels == 0] = -1  # No rule matches NUL.
        self._is_rule = units & 0x100 != 0
        self._children = np.arange(len(units)) ^ (units >> 10 << ((units & 0x200) >> 6))
        self._replacements = np.frombuffer(content, np.uint8, offset=4 + size)
        self._ends = np.flatnonzero(self._replacements == 0)
        # Entry 256 * b + a says whether a rule may match text that begins with the bytes a and b.
        firsts, self._starts_rule = self._step(np.zeros(256, np.intp), np.arange(256))
        has_second = self._step(firsts, np.arange(256)[:, None])[1]
        self._may_match = (self._starts_rule & (has_second | self._is_rule[firsts])).reshape(-1)

    def keeps_words_apart(self) -> bool:
        """Whether no rule reaches across a space or a line break, as holds for the usual rules."""
        probe = "".join(f"{chr(code)} ~" for codes in _MAY_PREPEND for code in codes)
        return (
            not self._starts_rule[ord(" ")]
            and self.by_library("\r~\n") in (" ~ ", "\r~\n")
            and self.by_library("\r\n") in (" ", "  ", "\r\n")
            and self.by_library(probe).count(" ~") == probe.count(" ~")
        )

    def normalize(self, words: Bytes) -> Normalized:
        rows = spaced(words, _FILLER, slack=_LONGEST_GRAPHEME)
        data = rows.buffer
        starts, ends, values = self._shortest_matches(data)
        is_changed, needs_context = np.zeros((2, len(words)), bool)
        if not len(starts):
            return Normalized(rows, is_changed, needs_context)
        owners = rows_holding(rows, starts)
        is_changed[owners] = True
        is_single = ends - starts == _SIZES[data[starts]]
        following = data[ends]
        may_join = (following >= 0x80) & (following != _FILLER)
        may_join &= ends - starts + _SIZES[following] <= _LONGEST_GRAPHEME
        text = self._replaced(data, starts[is_single], ends[is_single], values[is_single])
        normalized = rows_ended_by(text[1:-_LONGEST_GRAPHEME], _FILLER).copy()

        doubtful = np.unique(owners[may_join | ~is_single])
        texts = [word.decode() for word in words[doubtful]]
        exact = list(map(self.by_library, texts))
        # A combining mark forms a grapheme with a space, but not with a line break.
        needs_context[doubtful] = [
            text[0] == " " and own != " " + self.by_library(text[1:])
            for text, own in zip(texts, exact, strict=True)
        ]
        whole = replace_rows(normalized, doubtful, Bytes.from_rows(exact))
        return Normalized(
            Bytes.from_spans(whole.buffer, whole.starts, whole.lengths), is_changed, needs_context
        )

    def _step(self, nodes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each node's child for a byte, and whether it has that child."""
        children = np.minimum(self._children[nodes] ^ labels, len(self._labels) - 1)
        return children, self._labels[children] == labels

    def _shortest_matches(self, data: np.ndarray) -> np.ndarray:
        """The start, the end and the replacement's offset of each match, as three rows."""
        pairs = np.ndarray(len(data) - 1, "<u2", data, strides=(1,))
        starts = np.flatnonzero(self._may_match.take(pairs, mode="wrap"))
        nodes, found = np.zeros(len(starts), np.intp), []
        for depth in range(_LONGEST_GRAPHEME):
            nodes, is_alive = self._step(nodes, data[depth:].take(starts))
            is_match = is_alive & self._is_rule[nodes]
            values = self._values[self._children[nodes[is_match]]]
            found.append([starts[is_match], starts[is_match] + depth + 1, values])
            goes_on = np.flatnonzero(is_alive & ~is_match)
            nodes, starts = nodes.take(goes_on), starts.take(goes_on)
        matches = np.concatenate(found, axis=1)
        return matches[:, np.argsort(matches[0], kind="stable")]

    def _replaced(
        self, data: np.ndarray, starts: np.ndarray, ends: np.ndarray, values: np.ndarray
    ) -> bytes:
        # The spans alternate between the text that is kept and a replacement.
        firsts, lengths = np.empty((2, 2 * len(starts) + 1), np.int64)
        firsts[::2] = np.append(0, ends)
        lengths[::2] = np.append(starts, len(data)) - firsts[::2]
        firsts[1::2] = len(data) + values
        lengths[1::2] = self._ends[np.searchsorted(self._ends, values)] - values
        source = np.concatenate([data, self._replacements])
        return Ragged.from_spans(source, firsts, lengths).values.tobytes()
