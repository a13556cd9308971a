"""The ids of rendered conversations, and which of them lie in the assistant's turns."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.stages.chat.parts import Span
from pipeline.tokenizers.foreign.compiled import HuggingFaceTokenizer
from pipeline.tokenizers.lists import as_text
from pipeline.tokenizers.rows import ids_from_lists

# A byte-level vocabulary writes these bytes as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]

# A conversation's text, cut so that the runs at the odd places are those to learn. Their number is
# odd, so the first and the last are not learned, and may be empty.
Runs = list[str]
_Encoded = tuple[Ragged, np.ndarray]  # With the first and the end of each turn, among all ids.


class ChatEncoder:
    def __init__(self, backend: Any) -> None:
        self.tokenizer = HuggingFaceTokenizer(backend, splits_specials=False)

    @cached_property
    def _spellings(self) -> Bytes | None:
        return _spellings_of(self.tokenizer.backend)

    def encode(self, chats: Sequence[Runs]) -> tuple[Ragged, np.ndarray]:
        """The ids, and a weight for each: 1 if any of its characters is in a run to learn."""
        if not chats:
            return Ragged(np.zeros(0, np.int32), [0]), np.zeros(0, np.float32)
        ids, turns = self._by_spelling(chats) or self._by_offsets(chats)
        weights = np.zeros(len(ids.values), np.float32)
        weights[span_indices(turns[:, 0], turns[:, 1] - turns[:, 0])] = 1
        return ids, weights

    def _by_spelling(self, chats: Sequence[Runs]) -> _Encoded | None:
        """Ids that spell their text out need no offsets, and so can come from the word cache."""
        if self._spellings is None:
            return None
        runs = as_text(list(chain.from_iterable(chats)))
        counts, places = np.fromiter(map(len, chats), np.int64, len(chats)), runs.offsets
        texts = Text(runs.values, places[offsets_of(counts)])
        ids = self.tokenizer.encode_column(texts)
        spelled = self._spellings[ids.values]
        borders = spelled.offsets
        if not (
            np.array_equal(borders[ids.offsets], texts.offsets)
            and np.array_equal(spelled.values, texts.values)
        ):
            return None
        learned = np.flatnonzero(span_indices(0, counts) % 2)
        firsts = borders[1:].searchsorted(places[learned], "right")
        return ids, np.stack([firsts, borders.searchsorted(places[learned + 1])], axis=1)

    def _by_offsets(self, chats: Sequence[Runs]) -> _Encoded:
        # The template has written the special tokens already.
        texts = list(map("".join, chats))
        encodings = self.tokenizer.backend.encode_batch(texts, add_special_tokens=False)
        ids = ids_from_lists([encoding.ids for encoding in encodings])
        turns = []
        for runs, encoding, base in zip(chats, encodings, ids.starts.tolist(), strict=True):
            ends = list(accumulate(map(len, runs)))
            spans = zip(ends[::2], ends[1::2], strict=False)
            turns += [_tokens_in(encoding, span, base) for span in spans]
        return ids, np.array(turns, np.int64).reshape(-1, 2)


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


def _tokens_in(encoding: Any, turn: Span, base: int) -> Span:
    """The first token that ends after the turn's start, and the first that lies beyond the turn."""
    # Two searches cost less than making a tuple for every token, as `encoding.offsets` does.
    tokens, span_of = range(len(encoding)), encoding.token_to_chars
    last = bisect_left(tokens, (turn[1],), key=span_of)
    first = bisect_right(tokens, turn[0], hi=last, key=lambda token: span_of(token)[1])
    return base + first, base + last
