"""A converted tokenizer in NumPy, with exactly the ids of Hugging Face's own object.

Texts are split at added tokens into segments, and segments are cut before spaces into words, which
go through the word cache. A text that we cannot be sure of goes to the library whole.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.tokenizers.bpe.added import AddedTokens
from pipeline.tokenizers.cache.table import WordCache
from pipeline.tokenizers.cache.words import LONGEST_KEY, Words
from pipeline.tokenizers.converted.charsmap import Charsmap
from pipeline.tokenizers.converted.models import BpeModel, UnigramModel, marked_for_library
from pipeline.tokenizers.converted.spacing import MARK, Spacing, spacing_of
from pipeline.tokenizers.converted.words import UNSURE, UNSURE_AT_ENDS, NewWords, longest_unspaced
from pipeline.tokenizers.foreign.words import steps_of
from pipeline.tokenizers.parts import PART_BYTES, encode_in_parts, no_cuts
from pipeline.tokenizers.rows import Room, cut_rows, replace_rows, spaced
from pipeline.tokenizers.search.trie import NO_ID

_SPACE, _FILLER = ord(" "), 0xFF


def converted_encoder(
    settings: Mapping[str, Any],
    splits_specials: bool,
    by_library: Callable[[list[str]], Ragged],
) -> ConvertedEncoder | None:
    """An encoder for the settings of a tokenizer.json, or None if we cannot match its ids."""
    spacing = spacing_of(steps_of(settings["normalizer"]) + steps_of(settings["pre_tokenizer"]))
    if spacing is None:
        return None
    charsmap = Charsmap(spacing.charsmap) if spacing.charsmap else None
    normalize = charsmap.by_library if charsmap else str
    raw = [token for token in settings["added_tokens"] if not token["normalized"]]
    rest = [
        normalize(token["content"]) for token in settings["added_tokens"] if token["normalized"]
    ]
    if (
        (charsmap and not charsmap.keeps_words_apart())
        or any(token["single_word"] or not token["content"] for token in raw)
        or not all(map(longest_unspaced, rest))
    ):
        return None
    model: UnigramModel | BpeModel
    kind = settings["model"]["type"]
    # Unless a unigram model gets single words, its near-ties depend on the text before them.
    if kind == "Unigram" and spacing.splits and UnigramModel.supports(settings["model"]):
        model = UnigramModel(settings["model"])
    elif kind == "BPE" and BpeModel.supports(settings["model"]):
        model = BpeModel(settings["model"])
    else:
        return None
    may_cut = _cuts_of(spacing, model, normalize)
    if may_cut is None:
        return None
    words = NewWords(spacing, charsmap, model, rest)
    return ConvertedEncoder(spacing, AddedTokens(raw, splits_specials), may_cut, words, by_library)


def _cuts_of(
    spacing: Spacing, model: UnigramModel | BpeModel, normalize: Callable[[str], str]
) -> np.ndarray | None:
    """Entry [b, a] says whether a word ends between a byte a and a byte b of at most a space."""
    seams = model.parts.seams.between_bytes[: _SPACE + 1]
    may_cut = np.zeros_like(seams)
    if spacing.squeezes:
        if not (spacing.splits or np.delete(seams[_SPACE], [_SPACE, _FILLER]).all()):
            return None
        for byte in b" \t\n\v\f\r":
            spaces = (" ", chr(byte)) if spacing.splits_first else (" ",)
            may_cut[byte] = normalize(chr(byte)) in spaces
    elif spacing.splits:
        may_cut[_SPACE] = np.arange(256) != _SPACE  # Indentation stays one word, which is quicker.
    else:
        # A line break may be unknown, and must then stay with the unknown characters before it.
        first = 0 if model.unknown_id is None else _SPACE
        may_cut[first:] = seams[first:]
    return may_cut


class ConvertedEncoder:
    method = "numpy"
    find_cuts = staticmethod(no_cuts)  # Long texts are cut later, when the added tokens are out.

    def __init__(
        self,
        spacing: Spacing,
        tokens: AddedTokens,
        may_cut: np.ndarray,
        new_words: NewWords,
        by_library: Callable[[list[str]], Ragged],
    ) -> None:
        self._spacing, self._tokens, self._may_cut = spacing, tokens, may_cut
        self._new_words, self._by_library, self._cache = new_words, by_library, WordCache()

    def encode(self, texts: Text, room: Room) -> Ragged:
        if (segments := self._tokens.split(texts)) is None:
            ids = self._encode_segments(texts, room, np.arange(len(texts)))
        else:
            own = self._encode_segments(segments.texts, Room(after=1), segments.borders[:-1])
            ids = segments.join(own, room)
        room.fill(ids, 0, 0)
        # The buffer is quicker to scan, but may hold anything between the rows.
        may_have_marks = ids.buffer.min(initial=0) <= NO_ID
        if not (may_have_marks and len(marks := np.flatnonzero(ids.values == NO_ID))):
            return ids
        unsure = np.unique(np.searchsorted(ids.offsets, marks, "right") - 1)
        return replace_rows(ids, unsure, room.around(self._by_library(texts[unsure].tolist())))

    def _encode_segments(self, texts: Text, room: Room, firsts: np.ndarray) -> Ragged:
        """`firsts` are the segments that begin a text."""
        is_huge = texts.lengths.sum() > 2 * PART_BYTES
        if is_huge and not self._spacing.squeezes:
            # The mark means a space. Left as it is, one would send the whole text to the library.
            texts = Text.from_rows(row.replace(MARK.encode(), b" ") for row in Bytes.tolist(texts))
        gets_space = np.full(len(texts), self._spacing.prefix == "always")
        gets_space[firsts] = self._spacing.prefix != "never"
        gets_space &= texts.lengths > 0
        if not self._spacing.doubles_space and len(texts.buffer):
            first_bytes = texts.buffer.take(texts.starts, mode="clip")
            gets_space &= ~np.isin(first_bytes, self._spaces)
        if not is_huge:
            return self._encode_part(texts, room, gets_space)
        rows = spaced(texts, _SPACE)
        prefixed = Text.from_spans(rows.buffer, rows.starts - gets_space, rows.lengths + gets_space)
        return encode_in_parts(prefixed, room, self._encode_part, self._find_cuts)

    @property
    def _spaces(self) -> np.ndarray:
        """The bytes that are a space once they are normalised."""
        return np.flatnonzero(self._may_cut[:, 0]) if self._spacing.squeezes else np.array([_SPACE])

    def _encode_part(
        self, texts: Text, room: Room, gets_space: np.ndarray | bool = False
    ) -> Ragged:
        words = self._words_of(texts, gets_space)
        word_ids, notes = self._cache.look_up(words.spans, self._new_words.encode)
        ids = words.join(word_ids, room)[0]
        noted = np.flatnonzero(notes <= UNSURE_AT_ENDS)
        rows = words.rows_of(noted)
        # The very first or last word may be a mere space, so the one beside it is at the end too.
        is_at_end = np.minimum(noted - words.borders[rows], words.borders[rows + 1] - 1 - noted) < 2
        unsure = np.unique(rows[is_at_end | (notes[noted] == UNSURE)])
        return marked_for_library(ids, unsure, 1 + sum(room))

    def _words_of(self, texts: Text, gets_space: np.ndarray | bool) -> Words:
        rows = spaced(texts, _FILLER, slack=LONGEST_KEY)
        cuts = self._word_starts(rows.buffer)
        if self._spacing.squeezes:
            rows.buffer[cuts] = _SPACE
        spans, borders = cut_rows(rows, cuts)
        rows.buffer[rows.starts - 1] = _SPACE
        spans.starts[borders[:-1]] -= gets_space
        spans.lengths[borders[:-1]] += gets_space
        return self._squeezed(spans, borders) if self._spacing.squeezes else Words(spans, borders)

    def _squeezed(self, spans: Bytes, borders: np.ndarray) -> Words:
        """The words without the bare spaces, apart from one that counts at the end of a row."""
        short = np.flatnonzero(spans.lengths == 1)
        is_kept = np.ones(len(spans), bool)
        is_kept[short] = spans.buffer.take(spans.starts.take(short)) != _SPACE
        lasts = borders[1:] - 1
        if self._spacing.strips_end:
            spans.lengths[lasts] *= is_kept[lasts]
        is_kept[lasts] = True  # Every row needs a word, even if it is empty.
        if is_kept.all():
            return Words(spans, borders)
        kept = np.flatnonzero(is_kept)
        return Words(spans[kept], np.searchsorted(kept, borders))

    def _word_starts(self, data: np.ndarray) -> np.ndarray:
        places = np.flatnonzero(data[1:] <= _SPACE)
        pairs = np.ndarray(len(data) - 1, "<u2", data, strides=(1,))[places]
        return places[self._may_cut.take(pairs)] + 1

    def _find_cuts(self, data: np.ndarray) -> np.ndarray:
        places = self._word_starts(np.ascontiguousarray(data))
        return places[data[places - 1] > _SPACE]
