"""A second cache, for the parts of words that the word cache has not seen.

Most new words are old ones in new company, such as `(word),` or `self.word[0]`. A seam is a place
between two characters that no piece holds side by side. Every way to encode a word breaks at its
seams, so the parts between them can be encoded apart, and they recur far more than words do.
"""

from __future__ import annotations

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.tokenizers.cache.table import WordCache, WordEncoder
from pipeline.tokenizers.cache.words import LONGEST_KEY, Words
from pipeline.tokenizers.rows import Room, cut_rows, spaced
from pipeline.tokenizers.search.trie import is_continuation

#: The note on a part or a word that was not encoded, and that only the library can encode.
UNDECIDED = -1.0
#: A longer part, such as a run of dashes, is `UNDECIDED`. The library is far quicker on it.
LONGEST_PART = 1 << 14
_CAPACITY = 1 << 19
_FILLER = 0xFF  # UTF-8 has no such byte.
_HASH_BITS = 21
# The two lowest bytes of this number are zero, so a product ignores the last two of eight bytes.
_MULTIPLIER = np.uint64(0x9E37_79B9_7F4B_0000)


class Seams:
    """Finds seams by the pairs of neighbours that the vocabulary's pieces hold."""

    def __init__(self, pieces: Bytes) -> None:
        data = spaced(pieces, _FILLER, slack=8).buffer
        #: Entry [b, a] says whether text may be cut between a byte a and a following byte b.
        self.between_bytes = np.ones((256, 256), bool)
        self.between_bytes.reshape(-1)[_byte_pairs(data)] = False
        self.between_bytes[is_continuation(np.arange(256))] = self.between_bytes[_FILLER] = False
        # Two bytes say little about two Chinese characters, so those are hashed whole. A collision
        # only hides a seam.
        self._between_wide = np.ones(1 << _HASH_BITS, bool)
        self._between_wide[_wide_pairs(data)[1]] = False

    def cut(self, words: Bytes) -> Words:
        """The parts of each word, ready for a `WordCache`."""
        words = spaced(words, _FILLER, slack=LONGEST_KEY)
        is_seam = self.between_bytes.take(_byte_pairs(words.buffer), mode="wrap")
        places, hashes = _wide_pairs(words.buffer)
        is_seam[places - 1] = self._between_wide.take(hashes)
        return Words(*cut_rows(words, np.flatnonzero(is_seam) + 1))


class PartCache:
    """Encodes normalised words part by part. `encode` gets the new parts, as in a `WordCache`."""

    def __init__(self, pieces: Bytes, encode: WordEncoder) -> None:
        self.seams, self._encode, self._cache = Seams(pieces), encode, WordCache(_CAPACITY)

    def look_up(self, parts: Bytes) -> tuple[Ragged, np.ndarray]:
        """The ids and the note of each part from `seams.cut`."""
        is_long = parts.lengths > LONGEST_PART
        short = Bytes.from_spans(parts.buffer, parts.starts, parts.lengths * ~is_long)
        ids, notes = self._cache.look_up(short, self._encode)
        return ids, np.where(is_long, np.float32(UNDECIDED), notes)

    def encode(self, words: Bytes) -> tuple[Ragged, np.ndarray]:
        """The ids of each word, and the least note among its parts."""
        parts = self.seams.cut(words)
        ids, notes = self.look_up(parts.spans)
        return parts.join(ids, Room())[0], np.minimum.reduceat(notes, parts.borders[:-1])


def _byte_pairs(data: np.ndarray) -> np.ndarray:
    return np.ndarray(len(data) - 1, "<u2", data, strides=(1,))


def _wide_pairs(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each place between two characters of three bytes, and a hash of those characters."""
    is_wide = data & 0xF0 == 0xE0
    firsts = np.flatnonzero(is_wide[:-3] & is_wide[3:])
    hashes = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))[firsts] * _MULTIPLIER
    return firsts + 3, (hashes >> np.uint64(64 - _HASH_BITS)).view(np.int64)
