"""Other libraries' tokenizers, and plain functions, behind the `Tokenizer` interface."""

from __future__ import annotations

import copy
import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.columns.spans import offsets_of
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.cache import WordCache
from pipeline.tokenizers.files import digest
from pipeline.tokenizers.foreign_words import is_separable, splits_before_spaces, through_cache
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.rows import Room, ids_from_lists

_LEAST_FOR_CACHE, _WORDS_A_TEXT = 1 << 16, 256
_END_OF_TEXT = "<|endoftext|>"
# A bare Hugging Face tokenizer does not say what its special tokens are for, but their names do.
_USUAL_NAMES = {
    "pad_id": ("<pad>", "[PAD]", "<|pad|>"),
    "bos_id": ("<s>", "<bos>", "[CLS]", "[BOS]", "<|begin_of_text|>", "<|startoftext|>"),
    "eos_id": ("</s>", "<eos>", "[SEP]", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "unk_id": ("<unk>", "[UNK]"),
}


def as_tokenizer(
    tokenizer: Any,
    *,
    pad_id: int | None = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
) -> Tokenizer:
    """Wraps a tokenizer of `tokenizers`, `transformers`, `tiktoken` or `sentencepiece`, or a
    function from `str` to ids. The ids given here take the place of its own special ids.
    """
    wrapped = _wrap(tokenizer)
    given = {"pad_id": pad_id, "bos_id": bos_id, "eos_id": eos_id}
    for name, id in given.items():
        if id is not None:
            if not isinstance(id, int | np.integer) or id < 0:
                raise ValueError(f"{name} must be an integer that is not negative, not {id!r}")
            wrapped = copy.copy(wrapped) if wrapped is tokenizer else wrapped
            setattr(wrapped, name, int(id))
    return wrapped


def as_tokenizers(by_column: Mapping[str, Any]) -> dict[str, Tokenizer]:
    """`as_tokenizer` of each. Columns that were given one object share one tokenizer."""
    wrapped = {id(each): as_tokenizer(each) for each in by_column.values()}
    return {name: wrapped[id(each)] for name, each in by_column.items()}


def around_backend(backend: Any) -> Tokenizer:
    """Wraps, without copying it, a `tokenizers.Tokenizer` that neither pads nor truncates."""
    wrapped = _HuggingFaceTokenizer(backend)
    wrapped._backend = backend
    return wrapped


def _wrap(tokenizer: Any) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if isinstance(tokenizer, type):
        raise TypeError(f"give an instance, such as {tokenizer.__name__}(...), not the class")
    libraries = {kind.__module__.partition(".")[0] for kind in type(tokenizer).__mro__}
    if "transformers" in libraries and hasattr(tokenizer, "get_vocab"):
        return _from_transformers(tokenizer)
    if "tokenizers" in libraries and hasattr(tokenizer, "to_str"):
        # The ready-made classes, such as BertWordPieceTokenizer, hold the real tokenizer.
        return _HuggingFaceTokenizer(getattr(tokenizer, "_tokenizer", tokenizer))
    if "tiktoken" in libraries:
        return _TiktokenTokenizer(tokenizer)
    if "sentencepiece" in libraries:
        from pipeline.tokenizers.sentencepiece import SentencePieceTokenizer

        if tokenizer._reverse:
            raise ValueError(
                "give a SentencePieceProcessor without reverse=True, and map() to reverse"
            )
        samples = tokenizer._enable_sampling
        sampling = (tokenizer._nbest_size, tokenizer._alpha) if samples else ()
        return SentencePieceTokenizer(tokenizer.serialized_model_proto(), *sampling)
    if callable(tokenizer):
        return _FunctionTokenizer(tokenizer)
    raise TypeError(
        f"cannot tokenize with a {type(tokenizer).__name__}; give a tokenizer such as "
        "SentencePieceTokenizer(path), one from Hugging Face or tiktoken, or a function"
    )


def _from_transformers(original: Any) -> Tokenizer:
    backend = getattr(original, "backend_tokenizer", None)
    wrapped = _PythonTokenizer(original) if backend is None else _HuggingFaceTokenizer(backend)
    wrapped.pad_id, wrapped.unk_id = original.pad_token_id, original.unk_token_id
    bos, eos = original.bos_token_id, original.eos_token_id
    wrapped.bos_id = original.cls_token_id if bos is None else bos
    wrapped.eos_id = original.sep_token_id if eos is None else eos
    return wrapped


class _CompiledTokenizer(Tokenizer):
    """A library's encoder, which large blocks reach through the word cache if it allows that."""

    def _encode(self, texts: Text, room: Room) -> Ragged:
        ids = None
        if texts.lengths.sum() >= _LEAST_FOR_CACHE and self._cache:
            ids = through_cache(self._cache, self._encode_words, texts, room)
        return room.around(self._encode_list(texts.tolist())) if ids is None else ids

    @lazy
    def _cache(self) -> WordCache | None:
        return WordCache() if self._is_separable() else None

    @abstractmethod
    def _encode_list(self, texts: list[str]) -> Ragged: ...

    @abstractmethod
    def _encode_words(self, words: list[str]) -> Ragged:
        """The same as `_encode_list`, without the library's price for each text."""

    @abstractmethod
    def _is_separable(self) -> bool: ...


class _HuggingFaceTokenizer(_CompiledTokenizer):
    """A copy of the tokenizer that neither pads nor truncates."""

    def __init__(self, original: Any) -> None:
        self._kind, self._json = type(original), original.to_str()
        self._splits_specials = original.encode_special_tokens
        self.vocab_size = original.get_vocab_size()
        added = original.get_added_tokens_decoder()
        specials = {token.content: id for id, token in added.items() if token.special}
        for role, names in _USUAL_NAMES.items():
            setattr(self, role, next((specials[name] for name in names if name in specials), None))

    @lazy
    def _backend(self) -> Any:
        backend = self._kind.from_str(self._json)
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = self._splits_specials
        return backend

    def _encode_list(self, texts: list[str]) -> Ragged:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return ids_from_lists([encoding.ids for encoding in encodings])

    def _encode_words(self, words: list[str]) -> Ragged:
        groups = [words[at : at + _WORDS_A_TEXT] for at in range(0, len(words), _WORDS_A_TEXT)]
        encoded = self._backend.encode_batch(groups, is_pretokenized=True, add_special_tokens=False)
        owners = ids_from_lists([encoding.word_ids for encoding in encoded])
        numbers = owners.values + np.repeat(np.arange(0, len(words), _WORDS_A_TEXT), owners.lengths)
        ids = ids_from_lists([encoding.ids for encoding in encoded])
        return Ragged(ids.values, offsets_of(np.bincount(numbers, minlength=len(words))))

    def _is_separable(self) -> bool:
        return is_separable(self._backend)

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids)

    def _identity(self) -> dict[str, Any]:
        content = self._backend.to_str().encode()
        return {"vocabulary": digest(content), "split_special_tokens": self._splits_specials}


class _PythonTokenizer(Tokenizer):
    """A `transformers` tokenizer that is written in Python."""

    thread_safe = False

    def __init__(self, original: Any) -> None:
        self._original, self.vocab_size = original, len(original)

    def _encode(self, texts: Text, room: Room) -> Ragged:
        rows = self._original(texts.tolist(), add_special_tokens=False, verbose=False)["input_ids"]
        return room.around(ids_from_lists(rows))

    def _decode(self, ids: list[int]) -> str:
        return self._original.decode(ids, skip_special_tokens=True)

    def _identity(self) -> dict[str, Any]:
        original = self._original
        # Options are flags and numbers. The strings among its arguments are mostly paths.
        options = {k: v for k, v in original.init_kwargs.items() if isinstance(v, bool | int)}
        content = json.dumps([original.get_vocab(), options], sort_keys=True).encode()
        return {"kind": type(original).__name__, "vocabulary": digest(content)}


class _TiktokenTokenizer(_CompiledTokenizer):
    """The name of a special token in the text is ordinary text."""

    def __init__(self, encoding: Any) -> None:
        self._encoding, self.vocab_size = encoding, encoding.n_vocab
        if _END_OF_TEXT in encoding.special_tokens_set:
            self.eos_id = encoding.eot_token

    def _encode_list(self, texts: list[str]) -> Ragged:
        return ids_from_lists(list(map(self._encoding.encode_ordinary, texts)))

    def _encode_words(self, words: list[str]) -> Ragged:
        # The text between two special tokens is encoded by itself.
        text = _END_OF_TEXT.join([*words, ""])
        if _END_OF_TEXT not in self._encoding.special_tokens_set or text.count(_END_OF_TEXT) > len(
            words
        ):
            return self._encode_list(words)
        joined = self._encoding.encode(text, allowed_special={_END_OF_TEXT}, disallowed_special=())
        ids = np.array(joined, np.int32)
        ends = np.flatnonzero(ids == self._encoding.eot_token)
        lengths = np.diff(ends, prepend=-1) - 1
        return Ragged.from_spans(ids, ends - lengths, lengths)

    def _is_separable(self) -> bool:
        return splits_before_spaces(self._encoding._pat_str)

    def _decode(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)

    def _identity(self) -> dict[str, Any]:
        ranks = sorted(self._encoding._mergeable_ranks.items())
        return {"vocabulary": digest([self._encoding._pat_str, *map(repr, ranks)])}


class _FunctionTokenizer(Tokenizer):
    """Its `vocab_size` is unknown, and it cannot decode."""

    thread_safe = False
    function: Callable[[str], Any]

    def __init__(self, function: Callable[[str], Any]) -> None:
        self.function, self.vocab_size = function, None  # type: ignore[assignment]

    def _encode(self, texts: Text, room: Room) -> Ragged:
        rows = [self.function(text) for text in texts]
        try:
            ids = Ragged.from_rows(rows)
            values = ids.values
            is_valid = values.ndim == 1 and (values.dtype.kind in "iu" or not len(values))
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid or not np.array_equal(values, values.astype(np.int32)):
            raise TypeError(
                "a tokenizing function must return a sequence of 32-bit integers for each text; "
                f"for {texts[0][:40]!r} it returned {rows[0]!r:.80}"
            )
        return room.around(Ragged(values.astype(np.int32), ids.offsets))

    def _decode(self, ids: list[int]) -> str:
        raise TypeError("a tokenizer made from a function cannot decode")
