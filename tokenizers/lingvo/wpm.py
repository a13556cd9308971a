"""Lingvo's wordpiece tokenizer."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.hashing import uniform
from pipeline.columns.spans import span_indices
from pipeline.errors import DataError
from pipeline.tokenizers.cache.by_word import WordTokenizer
from pipeline.tokenizers.cache.words import LONGEST_KEY, split_words
from pipeline.tokenizers.files import FilePath, digest, read_lines, require_tokens
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.rows import Room, ids_from_lists, replace_rows, rows_ended_by, spaced
from pipeline.tokenizers.search.merging import Merger, merge_parts
from pipeline.tokenizers.search.trie import one_id_a_character

_UNKNOWN = "<unk>"
_SPECIALS = (_UNKNOWN, "<s>", "</s>")
_WORD_START = "▁"


class WpmTokenizer(WordTokenizer):
    """Merges the characters of each word pair by pair, the piece of lowest id first.

    `vocab_filepath` has a piece on each line. With `merge_prob` below 1, each merge happens with
    that chance, and the first that does not ends its word. Also takes Lingvo's `vocab_size`,
    `append_eos`, `pad_to_max_length` and `target_*_id`.
    """

    _separators = b" \t\n\v\f\r"
    unk_id: int

    def __init__(
        self,
        vocab_filepath: FilePath,
        merge_prob: float = 1.0,
        *,
        seed: int = 0,
        **lingvo_params: Any,
    ) -> None:
        if not 0 <= merge_prob <= 1:
            raise ValueError(f"merge_prob must lie in 0 to 1, not {merge_prob}")
        self.merge_prob, self.samples = float(merge_prob), merge_prob < 1
        self.seed = operator.index(seed)
        pieces = (line.strip().partition("\t")[0] for line in read_lines(vocab_filepath))
        self._pieces = [piece for piece in pieces if piece]
        self._ids = {piece: id for id, piece in enumerate(self._pieces)}
        require_tokens(vocab_filepath, self._ids, _SPECIALS)
        for special in _SPECIALS:
            if special.upper() in self._ids:
                raise DataError(f"{vocab_filepath}: has both {special} and {special.upper()}")
        self.vocab_size = len(self._pieces)
        self.unk_id, self.bos_id, self.eos_id = map(self._pieces.index, _SPECIALS)
        self._accept(**lingvo_params)

    def _encode_text(self, text: bytes) -> list[int]:
        remembered, afresh = self._encode_short_word, self._encode_word
        return [
            id
            for word in text.split()
            for id in (remembered if len(word) <= LONGEST_KEY else afresh)(word)
        ]

    @lazy
    def _encode_word(self) -> Callable[..., list[int]]:
        return partial(_encode_word, self._ids, self.unk_id)

    @lazy
    def _encode_short_word(self) -> Callable[[bytes], list[int]]:
        return lru_cache(1 << 16)(self._encode_word)

    def _encode_words(self, words: Bytes, limits: np.ndarray | None = None) -> Ragged:
        if self._merger is None:
            most = np.full(len(words), np.inf) if limits is None else limits
            return ids_from_lists(list(map(self._encode_word, words, most)))
        lines = spaced(words, filler=ord("\n")).buffer[1:].tobytes()
        lines = b" " + lines.replace(b"\n", b"\n ").replace(_WORD_START.encode(), b" ")
        marked = rows_ended_by(lines, ord("\n"))
        return self._merger.merge(marked, limits)

    def _sample(self, texts: Text, room: Room, keys: np.ndarray) -> Ragged:
        words = split_words(texts, self._separators)
        ids, counts = self._look_up(words.spans), np.diff(words.borders)
        with np.errstate(divide="ignore"):
            draws = 1 - uniform(np.repeat(keys, counts), span_indices(0, counts))
            limits = np.floor(np.log(draws) / np.log(self.merge_prob))
        # A word keeps its cached ids unless its limit may stop it before its last merge.
        stopped = np.flatnonzero((limits <= words.spans.lengths - ids.lengths) & (ids.lengths > 0))
        if len(stopped):
            partly = self._encode_words(words.spans[stopped], limits[stopped])
            ids = replace_rows(ids.copy(), stopped, partly)
        return words.join(ids, room)[0]

    @lazy
    def _merger(self) -> Merger | None:
        """Merges words in which a space stands for the mark that starts them.

        It is None if a longer piece holds "<unk>", since only `merge_parts` can merge that text.
        """
        lines = "\n".join([*self._pieces, ""])
        if lines.count(_UNKNOWN) > self._pieces.count(_UNKNOWN):
            return None
        letters = {piece for piece in self._ids if len(piece) == 1}
        is_usable = np.fromiter(map(letters.issuperset, self._pieces), bool, self.vocab_size)
        ids = np.fromiter(self._ids.values(), np.int32, len(self._ids))
        ids = ids[is_usable[ids]]
        pieces = rows_ended_by(lines.replace(_WORD_START, " ").encode(), ord("\n"))
        return Merger(pieces[ids], ids, ids, one_id_a_character(self.unk_id))

    def _decode(self, ids: list[int]) -> str:
        pieces = [self._pieces[id] if 0 <= id < self.vocab_size else _UNKNOWN for id in ids]
        return "".join(pieces).replace(_WORD_START, " ").strip(self._separators.decode())

    def _identity(self) -> dict[str, Any]:
        return {"vocabulary": digest(self._pieces), "merge_prob": self.merge_prob}

    def _unpadded_width(self, longest: int, append_eos: bool) -> int:
        return longest + append_eos


def _encode_word(ids: dict[str, int], unk_id: int, word: bytes, limit: float = np.inf) -> list[int]:
    # As in Lingvo, an unknown character takes part in merges as the text "<unk>".
    parts = [letter if letter in ids else _UNKNOWN for letter in _WORD_START + word.decode()]
    return [unk_id if part is _UNKNOWN else ids[part] for part in merge_parts(parts, ids, limit)]
