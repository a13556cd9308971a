"""Other libraries' tokenizers, and plain functions, behind the `Tokenizer` interface."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.files import digest
from pipeline.tokenizers.foreign.compiled import HuggingFaceTokenizer, TiktokenTokenizer
from pipeline.tokenizers.foreign.fast import GigatokenTokenizer, TokieTokenizer
from pipeline.tokenizers.foreign.function import FunctionTokenizer
from pipeline.tokenizers.rows import Room, ids_from_lists


def as_tokenizer(
    tokenizer: Any,
    *,
    batched: bool = False,
    pad_id: int | None = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
) -> Tokenizer:
    """Wraps a tokenizer of `tokenizers`, `transformers`, `tiktoken`, `sentencepiece`, `gigatoken`
    or `tokie`, or a function from `str` to ids.

    With `batched`, the function takes a list of texts and returns a row of ids for each. The ids
    given here take the place of the tokenizer's own special ids.
    """
    wrapped = _wrap(tokenizer)
    if batched:
        if wrapped is tokenizer or not isinstance(wrapped, FunctionTokenizer):
            raise TypeError("batched=True is for a function; give a tokenizer without it")
        wrapped = FunctionTokenizer(tokenizer, batched=True)
    given = {"pad_id": pad_id, "bos_id": bos_id, "eos_id": eos_id}
    for name, id in given.items():
        if id is not None:
            if not isinstance(id, int | np.integer) or id < 0:
                raise ValueError(f"{name} must be an integer that is not negative, not {id!r}")
            wrapped = copy.copy(wrapped) if wrapped is tokenizer else wrapped
            setattr(wrapped, name, int(id))
            wrapped.earlier = {key: old for key, old in wrapped.earlier.items() if key != name}
    return wrapped


def as_tokenizers(by_column: Mapping[str, Any]) -> dict[str, Tokenizer]:
    """`as_tokenizer` of each. Columns that were given one object share one tokenizer."""
    wrapped = {id(each): as_tokenizer(each) for each in by_column.values()}
    return {name: wrapped[id(each)] for name, each in by_column.items()}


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
        backend = getattr(tokenizer, "_tokenizer", tokenizer)
        wrapped = HuggingFaceTokenizer(backend, backend.encode_special_tokens)
        return _with_bos(wrapped, _ids_before_text(backend))
    if "tiktoken" in libraries:
        return TiktokenTokenizer(tokenizer)
    if "sentencepiece" in libraries:
        from pipeline.tokenizers.sentencepiece.tokenizer import SentencePieceTokenizer

        if tokenizer._reverse:
            raise ValueError(
                "give a SentencePieceProcessor without reverse=True, and map() to reverse"
            )
        samples = tokenizer._enable_sampling
        sampling = (tokenizer._nbest_size, tokenizer._alpha) if samples else ()
        pieces = SentencePieceTokenizer(tokenizer.serialized_model_proto(), *sampling)
        return _with_bos(pieces, [pieces.bos_id] if tokenizer._add_bos else [])
    if "gigatoken" in libraries:
        # Only its imitation of `transformers` puts special ids before a text.
        return _with_bos(GigatokenTokenizer(tokenizer), getattr(tokenizer, "_prefix_ids", []))
    if hasattr(tokenizer, "encode_batch_flat"):  # tokie's class does not name its module.
        copied = TokieTokenizer(tokenizer)
        return _with_bos(copied, copied.ids_before_text())
    if callable(tokenizer):
        return FunctionTokenizer(tokenizer)
    raise TypeError(
        f"cannot tokenize with a {type(tokenizer).__name__}; give a tokenizer such as "
        "SentencePieceTokenizer(path), one from Hugging Face or tiktoken, or a function"
    )


def _from_transformers(original: Any) -> Tokenizer:
    wrapped: Tokenizer
    if (backend := getattr(original, "backend_tokenizer", None)) is None:
        wrapped = _PythonTokenizer(original)
    else:  # The backend's own flag only tells what the last call asked for.
        wrapped = HuggingFaceTokenizer(backend, original.split_special_tokens)
    wrapped.pad_id, wrapped.unk_id = original.pad_token_id, original.unk_token_id
    wrapped.special_ids = tuple(original.all_special_ids)
    bos, eos = original.bos_token_id, original.eos_token_id
    wrapped.bos_id = original.cls_token_id if bos is None else bos
    wrapped.eos_id = original.sep_token_id if eos is None else eos
    if backend is not None:
        return _with_bos(wrapped, _ids_before_text(backend))
    framed = original.build_inputs_with_special_tokens([-1])
    return _with_bos(wrapped, framed[: framed.index(-1)])


def _ids_before_text(backend: Any) -> list[int]:
    """The special ids that a tokenizer of the `tokenizers` library puts before each text."""
    if backend.post_processor is None:
        return []
    from tokenizers import Tokenizer as Bare
    from tokenizers.models import WordLevel

    # A text of our own vocabulary is safe from the real one's padding and unknown words.
    text = Bare(WordLevel({"a": 0}, "a")).encode("a")
    framed = backend.post_processor.process(text)
    return framed.ids[: framed.special_tokens_mask.index(0)]


def _with_bos(tokenizer: Tokenizer, before_text: list[Any]) -> Tokenizer:
    """Notes whether the tokenizer's own library starts each text with a BOS, and with which ids."""
    if before_text and before_text[0] is not None:
        if before_text != [tokenizer.bos_id]:
            tokenizer.earlier = {"bos_id": tokenizer.bos_id, "after_bos": ()}
        tokenizer.bos_id, tokenizer.adds_bos = before_text[0], True
        tokenizer.after_bos = tuple(before_text[1:])
    return tokenizer


class _PythonTokenizer(Tokenizer):
    """A `transformers` tokenizer that is written in Python."""

    method = "library"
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
