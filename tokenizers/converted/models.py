"""Hugging Face's Unigram and BPE models, on normalised text with a space for each mark."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.tokenizers.bpe.pairs import PairMerger
from pipeline.tokenizers.converted.spacing import MARK
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.rows import (
    drop_values,
    ids_from_lists,
    replace_rows,
    rows_ended_by,
    rows_holding,
)
from pipeline.tokenizers.search.trie import NO_ID, is_continuation, one_id_a_character
from pipeline.tokenizers.search.unigram import Unigram
from pipeline.tokenizers.sentencepiece.model import HUGE_SCORE, UNKNOWN_PENALTY
from pipeline.tokenizers.sentencepiece.parts import UNDECIDED, PartCache
from pipeline.tokenizers.sentencepiece.search import merge_unknowns
from pipeline.tokenizers.sentencepiece.ties import search_with_tolerances

Settings = Mapping[str, Any]
_BYTE_NAMES = [f"<0x{byte:02X}>" for byte in range(256)]
# Words are searched side by side, a character at a time, so the library gets any longer ones.
_LONG_WORD = 2048


def marked_for_library(ids: Ragged, rows: np.ndarray, length: int = 1) -> Ragged:
    """The ids with `NO_ID` in these rows, which sends each text that holds one to the library."""
    if not len(rows):
        return ids
    marks = Ragged(np.full(len(rows) * length, NO_ID, np.int32), np.arange(len(rows) + 1) * length)
    return replace_rows(ids, rows, marks)


def unigram_model_of(settings: Settings) -> Any:
    """The library's model. Its own reader of JSON moves scores by a last bit, which turns ties."""
    from tokenizers import models

    pieces = list(map(tuple, settings["vocab"]))
    return models.Unigram(pieces, settings["unk_id"], settings["byte_fallback"])


class UnigramModel:
    """The library adds scores in float64, from zero in each word. We search the parts of words in
    float32, and search a whole word as the library does where that is too close to call.
    """

    def __init__(self, settings: Settings) -> None:
        vocab, self._settings = settings["vocab"], settings
        by_name = {entry[0]: id for id, entry in enumerate(vocab)}  # The last of equal names wins.
        scores = np.array([entry[1] for entry in vocab])
        unknown_score = scores.min() - UNKNOWN_PENALTY
        #: Text that holds one of these strings must go to the library.
        self.reserved = [vocab[settings["unk_id"]][0]]
        self.unknown_id: int | None = None
        if settings["byte_fallback"]:
            byte_ids = np.array([by_name[name] for name in _BYTE_NAMES])
        else:
            self.unknown_id = settings["unk_id"]
            byte_ids = one_id_a_character(settings["unk_id"])
        pieces, matchable = _matchable(by_name)
        ids = np.fromiter(by_name.values(), np.int64)[matchable]
        byte_scores = np.where(is_continuation(np.arange(256)), 0, unknown_score)
        self._search = search = Unigram(pieces, ids, scores[ids], byte_ids, byte_scores)
        worst = max(abs(unknown_score), scores.max())
        self.parts = PartCache(pieces, partial(search_with_tolerances, search, worst))

    @staticmethod
    def supports(settings: Settings) -> bool:
        names, scores = ([entry[field] for entry in settings["vocab"]] for field in (0, 1))
        needed = {MARK, *(_BYTE_NAMES if settings["byte_fallback"] else ())}
        has_usual_scores = -HUGE_SCORE < min(scores) <= 0 and max(scores) < HUGE_SCORE
        return settings["unk_id"] is not None and has_usual_scores and not needed.difference(names)

    def encode(self, words: Bytes) -> Ragged:
        ids, tolerances = self.parts.encode(words)
        # The library's rounding is 2**29 times finer than the rounding that tolerances allow for.
        is_doubtful, is_long = tolerances <= words.lengths / 1000, words.lengths > _LONG_WORD
        if len(short := np.flatnonzero(is_doubtful & ~is_long)):
            ids = replace_rows(ids, short, self._search.best_in_float64(words[short]))
        if len(long := np.flatnonzero(is_doubtful & is_long)):
            texts = (word.decode().replace(" ", MARK) for word in words[long])
            exact = [[token.id for token in self._library.tokenize(text)] for text in texts]
            ids = replace_rows(ids, long, ids_from_lists(exact))
        return merge_unknowns(ids, self.unknown_id)

    @lazy
    def _library(self) -> Any:
        return unigram_model_of(self._settings)


class BpeModel:
    """Merges start from characters. One that is no piece is spelled in bytes, or is unknown."""

    def __init__(self, settings: Settings) -> None:
        vocab, merges = settings["vocab"], settings["merges"]
        self.reserved: list[str] = []
        self.unknown_id: int | None = None
        if settings["byte_fallback"]:
            self._byte_ids = np.array([vocab.get(name, NO_ID) for name in _BYTE_NAMES])
        else:
            self._byte_ids = one_id_a_character(vocab[settings["unk_token"]])
            self.unknown_id = vocab[settings["unk_token"]] if settings["fuse_unk"] else None
        characters = {ord(name): id for name, id in vocab.items() if len(name) == 1}
        characters[ord(" ")] = vocab[MARK]
        # The last entry stands for every higher code point.
        self._character_ids = np.full(max(characters) + 2, NO_ID, np.int32)
        self._character_ids[list(characters)] = list(characters.values())
        self._merger = PairMerger.of_names(vocab, merges)
        self.parts = PartCache(_matchable(map("".join, merges))[0], self._merge)

    @staticmethod
    def supports(settings: Settings) -> bool:
        vocab = settings["vocab"]
        if settings["byte_fallback"]:
            # Gemma has the tab as a piece in the place of its byte.
            has_bytes = (
                name in vocab or (byte < 0x80 and chr(byte) in vocab)
                for byte, name in enumerate(_BYTE_NAMES)
            )
            stand_ins, has_stand_ins = set(_BYTE_NAMES), all(has_bytes)
        else:
            stand_ins, has_stand_ins = {settings["unk_token"]}, settings["unk_token"] in vocab
        options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
        merges = settings["merges"]
        return (
            has_stand_ins
            and MARK in vocab
            and not any(settings[option] for option in options)
            # What stands in for an unknown character must take no part in merging.
            and stand_ins.isdisjoint(chain(chain.from_iterable(merges), map("".join, merges)))
        )

    def encode(self, words: Bytes) -> Ragged:
        ids, notes = self.parts.encode(words)
        ids = merge_unknowns(ids, self.unknown_id)
        return marked_for_library(ids, np.flatnonzero(notes == UNDECIDED))

    def _merge(self, parts: Bytes) -> tuple[Ragged, None]:
        data = parts.values
        codes = np.frombuffer(data.tobytes().decode().encode("utf-32-le"), "<u4")
        is_first = ~is_continuation(data)
        # Each byte looks at the id of the character that it belongs to.
        own = self._character_ids.take(codes, mode="clip").take(np.cumsum(is_first) - 1)
        symbols = np.where(own == NO_ID, self._byte_ids.take(data), np.where(is_first, own, NO_ID))
        kept = drop_values(Ragged(symbols, parts.offsets), np.flatnonzero(symbols == NO_ID))
        return self._merger.merge(kept), None


def _matchable(names: Iterable[str]) -> tuple[Bytes, np.ndarray]:
    """The pieces that text can match, with a space for the mark, and their places among `names`."""
    # A piece with a real space never matches, since the model sees none. Those become 0xFE.
    joined = b"\xff".join([*map(str.encode, names), b""]).replace(b" ", b"\xfe")
    pieces = rows_ended_by(joined.replace(MARK.encode(), b" "), 0xFF)
    can_match = pieces.lengths > 0
    can_match[rows_holding(pieces, np.flatnonzero(pieces.buffer == 0xFE))] = False
    return pieces[can_match], np.flatnonzero(can_match)
