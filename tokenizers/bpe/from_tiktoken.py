"""A `tiktoken.Encoding` as a byte-level BPE of ours."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.tokenizers.bpe.encoder import ByteLevelBpe, Vocabulary
from pipeline.tokenizers.bpe.pairs import PairMerger
from pipeline.tokenizers.bpe.patterns import LIKE_GPT2, LIKE_GPT4
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.parts import no_cuts
from pipeline.tokenizers.rows import Room, slices_of_size, spaced
from pipeline.tokenizers.search.trie import NO_ID, PieceTrie

_BYTES = [bytes([byte]) for byte in range(256)]


class TiktokenBpe:
    method = "numpy"
    find_cuts = staticmethod(no_cuts)  # `encode` cuts long texts itself.

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding

    @staticmethod
    def supports(encoding: Any) -> bool:
        has_bytes = all(byte in encoding._mergeable_ranks for byte in _BYTES)
        return has_bytes and encoding._pat_str in (*LIKE_GPT2, *LIKE_GPT4)

    def encode(self, texts: Text, room: Room) -> Ragged:
        return self._bpe.encode(texts, room)

    @lazy
    def _bpe(self) -> ByteLevelBpe:
        encoding, ranks = self._encoding, self._encoding._mergeable_ranks
        byte_ids = np.array([ranks[byte] for byte in _BYTES], np.int32)
        vocabulary = Vocabulary(byte_ids, _merger_of(ranks), ranks, encoding._encode_single_piece)
        return ByteLevelBpe(vocabulary, [encoding._pat_str], _matching)


def _merger_of(ranks: Mapping[bytes, int]) -> PairMerger:
    """In tiktoken, any two tokens merge if they spell a third, whose id is also the pair's rank."""
    usable = [token for token in ranks if token and 0xFF not in token]  # UTF-8 has no such byte.
    tokens, ids = Bytes.from_rows(usable), np.array(list(map(ranks.get, usable)), np.int64)
    trie = PieceTrie(tokens, ids, np.full(256, NO_ID))
    parts = slices_of_size(tokens.lengths, 1 << 17)
    left, right, merged = np.hstack([_halves(trie, tokens[part], ids[part]) for part in parts])
    return PairMerger(left, right, merged, np.arange(ids.max() + 1))


def _halves(trie: PieceTrie, tokens: Bytes, ids: np.ndarray) -> np.ndarray:
    """Every way to split each token into two, as rows of left ids, right ids and its own id."""
    tokens = spaced(tokens, filler=0xFF, slack=1)
    data, is_first = tokens.buffer, np.zeros(len(tokens.buffer), bool)
    is_first[tokens.starts] = True
    # These hold the match of all of a token before each place, and of all of it from there on.
    before, after = np.zeros((2, len(data)), np.int32)
    places = np.flatnonzero(data != 0xFF)
    levels = [(places, trie.singles(data.take(places))), *trie.walk(data, places)]
    for length, (starts, numbers) in enumerate(levels, 1):
        first = np.flatnonzero(is_first.take(starts))
        last = np.flatnonzero(data.take(starts + length) == 0xFF)
        before[starts[first] + length], after[starts[last]] = numbers[first], numbers[last]
    left, right = trie.ids.take(before), trie.ids.take(after)
    splits = np.flatnonzero((left != NO_ID) & (right != NO_ID))
    return np.stack([left[splits], right[splits], ids[np.cumsum(is_first)[splits] - 1]])


def _matching(atom: str, characters: str) -> str:
    return bytes(_encoding_of(atom).encode_ordinary(characters)).decode()


@cache
def _encoding_of(atom: str) -> Any:
    """An encoding that gives the bytes of what the atom matches, and drops the other text."""
    from tiktoken import Encoding

    ranks = {byte: byte[0] for byte in _BYTES}
    return Encoding(atom, pat_str=atom, mergeable_ranks=ranks, special_tokens={})
