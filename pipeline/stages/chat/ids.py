"""The ids of rendered conversations, and which of them lie in the assistant's turns."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.stages.chat.turns import Span
from pipeline.tokenizers.foreign.compiled import HuggingFaceTokenizer
from pipeline.tokenizers.lists import as_text
from pipeline.tokenizers.rows import ids_from_lists

# A byte-level vocabulary writes these bytes as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]

Encoded = tuple[Ragged, list[Span]]  # With the first and the last id of each turn, among all ids.


class Chat(NamedTuple):
    text: str
    turns: list[Span]  # What the model is to learn.


class ChatEncoder:
    def __init__(self, backend: Any) -> None:
        self.tokenizer = HuggingFaceTokenizer(backend, splits_specials=False)

    @cached_property
    def _spellings(self) -> Bytes | None:
        return _spellings_of(self.tokenizer.backend)

    def encode(self, chats: Sequence[Chat]) -> tuple[Ragged, np.ndarray]:
        """The ids, and a weight for each: 1 if any of its characters is in a turn."""
        ids, turns = self._by_spelling(chats) or self._by_offsets(chats)
        weights = np.zeros(len(ids.values), np.float32)
        for first, last in turns:
            weights[first:last] = 1
        return ids, weights

    def _by_spelling(self, chats: Sequence[Chat]) -> Encoded | None:
        """Ids that spell their text out need no offsets, and so can come from the word cache."""
        if self._spellings is None:
            return None
        texts = as_text([chat.text for chat in chats])
        ids = self.tokenizer.encode_column(texts)
        spelled, bases = self._spellings[ids.values], texts.offsets
        borders = spelled.offsets
        if not (
            np.array_equal(borders[ids.offsets], bases)
            and np.array_equal(spelled.values, texts.values)
        ):
            return None
        spans = [
            span
            for chat, base in zip(chats, bases.tolist(), strict=False)
            for span in _in_bytes(chat, base)
        ]
        starts, ends = np.array(spans).reshape(-1, 2).T
        firsts, lasts = borders[1:].searchsorted(starts, "right"), borders.searchsorted(ends)
        return ids, list(zip(firsts.tolist(), lasts.tolist(), strict=True))

    def _by_offsets(self, chats: Sequence[Chat]) -> Encoded:
        # The template has written the special tokens already.
        texts = [chat.text for chat in chats]
        encodings = self.tokenizer.backend.encode_batch(texts, add_special_tokens=False)
        ids = ids_from_lists([encoding.ids for encoding in encodings])
        return ids, [
            _tokens_in(encoding, turn, base)
            for chat, encoding, base in zip(chats, encodings, ids.starts.tolist(), strict=True)
            for turn in chat.turns
        ]


def _spellings_of(backend: Any) -> Bytes | None:
    """The bytes of each id, if the vocabulary is byte-level and its offsets keep their spaces."""
    after = backend.post_processor
    trims = after is not None and b'"trim_offsets":true' in after.__getstate__()
    if trims or type(backend.decoder).__name__ != "ByteLevel":
        return None
    as_bytes = dict(enumerate(_UNPRINTABLE, 0x100))
    spellings = {
        id: token.translate(as_bytes).encode("latin-1", "replace")
        for token, id in backend.get_vocab(with_added_tokens=False).items()
    }
    spellings |= {id: t.content.encode() for id, t in backend.get_added_tokens_decoder().items()}
    return Bytes.from_rows(spellings.get(id, b"") for id in range(max(spellings) + 1))


def _in_bytes(chat: Chat, base: int) -> list[Span]:
    """The turns, which are in order, as spans of the text's UTF-8 at `base`."""
    spans, done = [], 0
    for start, end in chat.turns:
        first = base + len(chat.text[done:start].encode())
        base, done = first + len(chat.text[start:end].encode()), end
        spans.append((first, base))
    return spans


def _tokens_in(encoding: Any, turn: Span, base: int) -> Span:
    """The first token that ends after the turn's start, and the first that lies beyond the turn."""
    # Two searches cost less than making a tuple for every token, as `encoding.offsets` does.
    tokens, span_of = range(len(encoding)), encoding.token_to_chars
    last = bisect_left(tokens, (turn[1],), key=span_of)
    first = bisect_right(tokens, turn[0], hi=last, key=lambda token: span_of(token)[1])
    return base + first, base + last
