"""Hugging Face's and tiktoken's compiled tokenizers, behind the `Tokenizer` interface."""

from __future__ import annotations

import json
from abc import abstractmethod
from typing import Any, Protocol

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.columns.spans import offsets_of
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.bpe.from_hugging_face import HuggingFaceBpe
from pipeline.tokenizers.bpe.from_tiktoken import TiktokenBpe
from pipeline.tokenizers.converted.encoder import converted_encoder
from pipeline.tokenizers.converted.models import unigram_model_of
from pipeline.tokenizers.files import digest
from pipeline.tokenizers.foreign.names import USUAL_NAMES
from pipeline.tokenizers.foreign.words import (
    CachedWords,
    is_separable,
    splits_before_spaces,
    splits_clauses,
)
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.parts import no_cuts, or_clause_ends
from pipeline.tokenizers.rows import Room, ids_from_lists, spans_ended_by

# The library is quicker on a block of fewer bytes than this.
_LEAST_FOR_CACHE = 1 << 14
_WORDS_A_TEXT = 256
_END_OF_TEXT = "<|endoftext|>"


class Encoder(Protocol):
    """A quicker way to the ids that a library gives."""

    #: What `Tokenizer.method` says.
    method: str

    def encode(self, texts: Text, room: Room) -> Ragged: ...

    def find_cuts(self, data: np.ndarray) -> np.ndarray: ...


class _CompiledTokenizer(Tokenizer):
    """A library's tokenizer, whose large blocks go to a quicker encoder if its settings allow."""

    @property
    def method(self) -> str:
        return self._encoder.method if self._encoder else "library"

    def _encode(self, texts: Text, room: Room) -> Ragged:
        if texts.lengths.sum() >= _LEAST_FOR_CACHE and self._encoder:
            return self._encoder.encode(texts, room)
        return room.around(self._encode_list(texts.tolist()))

    def _find_cuts(self, data: np.ndarray) -> np.ndarray:
        return self._encoder.find_cuts(data) if self._encoder else no_cuts(data)

    @lazy
    def _encoder(self) -> Encoder | None:
        if encoder := self._numpy_encoder():
            return encoder
        return CachedWords(self._encode_list, self._encode_words) if self._is_separable() else None

    @abstractmethod
    def _numpy_encoder(self) -> Encoder | None:
        """An encoder that does the library's work itself, if one supports these settings."""

    @abstractmethod
    def _encode_list(self, texts: list[str]) -> Ragged: ...

    @abstractmethod
    def _encode_words(self, words: list[str]) -> Ragged:
        """The same as `_encode_list`, but with many words in each text that the library sees."""

    @abstractmethod
    def _is_separable(self) -> bool: ...


class HuggingFaceTokenizer(_CompiledTokenizer):
    """A copy of the tokenizer that neither pads nor truncates."""

    def __init__(self, original: Any, splits_specials: bool) -> None:
        model = original.model
        # A copy loses these settings, and the library's own samples follow no seed.
        if getattr(model, "alpha", None) and model.nbest_size != 1:
            raise ValueError(
                f"this Hugging Face tokenizer samples (alpha={model.alpha}), and its samples "
                "cannot be repeated in a resumed run or on another rank; give "
                "SentencePieceTokenizer(spm_model, nbest_size=-1, alpha=...) to sample, or set "
                "its model's alpha to None"
            )
        self.unseeded = 0 < (getattr(model, "dropout", None) or 0) < 1
        self._kind, self._json = type(original), original.to_str()
        self._splits_specials = bool(splits_specials)
        self._is_unigram = type(model).__name__ == "Unigram"
        self.revision = int(self._is_unigram)
        self.vocab_size = original.get_vocab_size()
        added = original.get_added_tokens_decoder()
        specials = {token.content: id for id, token in added.items() if token.special}
        self.special_ids = tuple(specials.values())
        for role, names in USUAL_NAMES.items():
            setattr(self, role, next((specials[name] for name in names if name in specials), None))

    @lazy
    def backend(self) -> Any:
        backend = self._copy()
        if self._is_unigram:
            backend.model = unigram_model_of(json.loads(self._json)["model"])
        return backend

    def _copy(self) -> Any:
        backend = self._kind.from_str(self._json)
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = self._splits_specials
        return backend

    @lazy
    def vocabulary_digest(self) -> str:
        return digest((self._copy() if self._is_unigram else self.backend).to_str().encode())

    def _encode_list(self, texts: list[str]) -> Ragged:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return ids_from_lists([encoding.ids for encoding in encodings])

    def _encode_words(self, words: list[str]) -> Ragged:
        groups = [words[at : at + _WORDS_A_TEXT] for at in range(0, len(words), _WORDS_A_TEXT)]
        encoded = self.backend.encode_batch(groups, is_pretokenized=True, add_special_tokens=False)
        owners = ids_from_lists([encoding.word_ids for encoding in encoded])
        numbers = owners.values + np.repeat(np.arange(0, len(words), _WORDS_A_TEXT), owners.lengths)
        ids = ids_from_lists([encoding.ids for encoding in encoded])
        return Ragged(ids.values, offsets_of(np.bincount(numbers, minlength=len(words))))

    def _numpy_encoder(self) -> Encoder | None:
        settings = json.loads(self._json)
        if HuggingFaceBpe.supports(settings):
            return HuggingFaceBpe(settings, self._splits_specials, lambda: self.backend)
        return converted_encoder(settings, self._splits_specials, self._encode_list)

    def _is_separable(self) -> bool:
        return is_separable(self.backend)

    def _find_cuts(self, data: np.ndarray) -> np.ndarray:
        cuts = super()._find_cuts(data)
        return or_clause_ends(cuts, data) if self._splits_clauses else cuts

    @lazy
    def _splits_clauses(self) -> bool:
        return self.method == "cache" and splits_clauses(self.backend)

    def _decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids)

    def _identity(self) -> dict[str, Any]:
        return {
            "class": "_HuggingFaceTokenizer",  # As saved states have it.
            "vocabulary": self.vocabulary_digest,
            "split_special_tokens": self._splits_specials,
        }


class TiktokenTokenizer(_CompiledTokenizer):
    """The name of a special token in the text is ordinary text."""

    def __init__(self, encoding: Any) -> None:
        self._encoding, self.vocab_size = encoding, encoding.n_vocab
        if _END_OF_TEXT in encoding.special_tokens_set:
            self.eos_id = encoding.eot_token

    def _encode_list(self, texts: list[str]) -> Ragged:
        return ids_from_lists(list(map(self._encoding.encode_ordinary, texts)))

    def _encode_words(self, words: list[str]) -> Ragged:
        if _END_OF_TEXT not in self._encoding.special_tokens_set:
            return self._encode_list(words)
        # The text between two special tokens is encoded by itself.
        text = _END_OF_TEXT.join([*words, ""])
        joined = self._encoding.encode(text, allowed_special={_END_OF_TEXT}, disallowed_special=())
        ids = np.array(joined, np.int32)
        rows = Ragged.from_spans(ids, *spans_ended_by(ids, self._encoding.eot_token))
        if len(rows) > len(words):  # A word holds that token's name.
            return self._encode_list(words)
        return rows

    def _numpy_encoder(self) -> Encoder | None:
        return TiktokenBpe(self._encoding) if TiktokenBpe.supports(self._encoding) else None

    def _is_separable(self) -> bool:
        return splits_before_spaces(self._encoding._pat_str)

    def _decode(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)

    def _identity(self) -> dict[str, Any]:
        ranks = sorted(self._encoding._mergeable_ranks.items())
        vocabulary = digest([self._encoding._pat_str, *map(repr, ranks)])
        return {"class": "_TiktokenTokenizer", "vocabulary": vocabulary}  # As saved states have it.
