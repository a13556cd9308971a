"""The encoder itself: text is cut into words, and only new words are split and merged."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.tokenizers.bpe.pairs import LONG_WORD, PairMerger
from pipeline.tokenizers.bpe.patterns import LIKE_GPT2, TEXT_END, follows_visible, word_starts
from pipeline.tokenizers.bpe.splitting import Matcher, Splitter
from pipeline.tokenizers.cache.table import WordCache
from pipeline.tokenizers.cache.words import LONGEST_KEY, Words
from pipeline.tokenizers.parts import encode_in_parts, or_clause_ends
from pipeline.tokenizers.rows import (
    Room,
    drop_values,
    ids_from_lists,
    join_rows,
    replace_rows,
    spaced,
)
from pipeline.tokenizers.search.trie import NO_ID

# Masks of this many bytes stay in the CPU's cache.
_SCAN_BYTES = 1 << 18


class Vocabulary(NamedTuple):
    #: The id of each byte. A byte with `NO_ID` is left out.
    byte_ids: np.ndarray
    merger: PairMerger
    #: Pieces that give their own id without any merging, as with `ignore_merges`.
    whole_pieces: Mapping[bytes, int]
    #: The library's merging, which is quicker than ours on a very long piece.
    merge_long: Callable[[bytes], Sequence[int]]


class ByteLevelBpe:
    """Encodes text that holds no added tokens, under patterns that `are_known`."""

    def __init__(self, vocabulary: Vocabulary, patterns: Sequence[str], matcher: Matcher) -> None:
        self._vocabulary, self._splitter = vocabulary, Splitter(patterns, matcher)
        self._like_gpt2 = patterns[-1] in LIKE_GPT2
        self._cache = WordCache()

    def encode(self, texts: Text, room: Room) -> Ragged:
        return encode_in_parts(texts, room, self._encode_part, self._find_cuts)

    def _encode_part(self, texts: Text, room: Room) -> Ragged:
        words = self._words_of(texts)
        return words.join(self._cache.look_up(words.spans, self._encode_words)[0], room)[0]

    def _words_of(self, texts: Text) -> Words:
        """The last word of a text includes `TEXT_END`, since a pattern may look for the end."""
        rows = spaced(texts, filler=TEXT_END, slack=LONGEST_KEY)
        data, end = rows.buffer, int(rows.starts[-1] + rows.lengths[-1]) + 1
        is_start = np.zeros(end + 1, bool)
        for start in range(2, end, _SCAN_BYTES):
            stop = min(start + _SCAN_BYTES, end)
            is_start[start:stop] = word_starts(data[start - 2 : stop + 1], self._like_gpt2)
        is_start[rows.starts] = is_start[end] = True
        starts = np.flatnonzero(is_start)
        borders = np.searchsorted(starts, np.append(rows.starts, end))
        return Words(Bytes.from_spans(data, starts[:-1], np.diff(starts)), borders)

    def _find_cuts(self, data: np.ndarray) -> np.ndarray:
        # Whitespace at the end of a text may split in a way of its own, so no part may end within
        # a run of it.
        is_in_no_run = follows_visible(data) | (data[2:-1] > ord(" "))
        cuts = np.flatnonzero(word_starts(data, self._like_gpt2) & is_in_no_run) + 2
        return or_clause_ends(cuts, data)

    def _encode_words(self, words: Bytes) -> tuple[Ragged, None]:
        pieces, borders = self._splitter.split(words)
        return join_rows(self._encode_pieces(pieces), borders), None

    def _encode_pieces(self, pieces: Bytes) -> Ragged:
        byte_ids, merger, whole_pieces, merge_long = self._vocabulary
        known = np.full(len(pieces), NO_ID, np.int32)
        if whole_pieces:
            known[:] = list(map(whole_pieces.get, pieces.tolist(), repeat(NO_ID)))
        is_long = pieces.lengths > LONG_WORD
        is_merged = (known == NO_ID) & ~is_long
        merged = Bytes.from_spans(pieces.buffer, pieces.starts, pieces.lengths * is_merged)
        symbols = Ragged(byte_ids.take(merged.values), merged.offsets)
        ids = merger.merge(drop_values(symbols, np.flatnonzero(symbols.values == NO_ID)))
        if len(whole := np.flatnonzero(known != NO_ID)):
            ids = replace_rows(ids, whole, Ragged(known[whole], np.arange(len(whole) + 1)))
        if len(long := np.flatnonzero(is_long)):
            ids = replace_rows(ids, long, ids_from_lists(list(map(merge_long, pieces[long]))))
        return ids
