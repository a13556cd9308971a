"""Tokenizers for which a word's ids do not depend on the words around it."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.cache.table import WordCache
from pipeline.tokenizers.cache.words import split_words
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.lists import utf8_of
from pipeline.tokenizers.parts import no_cuts
from pipeline.tokenizers.rows import Room, ids_from_lists, is_any_of


class WordTokenizer(Tokenizer):
    """Encodes blocks through the word cache, and a few lines in plain Python, which is quicker."""

    #: The bytes that end a word.
    _separators: bytes
    #: Fewer bytes of text than this are encoded in plain Python.
    _least_for_cache = 1 << 12

    def encode(self, text: str) -> np.ndarray:
        data = utf8_of(text)
        if self.samples or len(data) >= self._least_for_cache:
            return super().encode(text)
        return np.array(self._encode_text(data), np.int32)

    def _encode(self, texts: Text, room: Room) -> Ragged:
        if texts.lengths.sum() < self._least_for_cache:
            return room.around(ids_from_lists(list(map(self._encode_text, Bytes.tolist(texts)))))
        words = split_words(texts, self._separators)
        return words.join(self._look_up(words.spans), room)[0]

    def _find_cuts(self, data: np.ndarray) -> np.ndarray:
        return (
            np.flatnonzero(is_any_of(data, self._separators)) if self._separators else no_cuts(data)
        )

    def _look_up(self, words: Bytes) -> Ragged:
        return self._cache.look_up(words, lambda new: (self._encode_words(new), None))[0]

    @lazy
    def _cache(self) -> WordCache:
        return WordCache()

    @abstractmethod
    def _encode_text(self, text: bytes) -> list[int]:
        """The ids of one text."""

    @abstractmethod
    def _encode_words(self, words: Bytes) -> Ragged:
        """The ids of each word. None is empty or holds a separator."""
