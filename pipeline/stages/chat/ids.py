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


class ChatEncoder:
    def __init__(self, backend: Any) -> None:
        self.tokenizer = HuggingFaceTokenizer(backend, splits_specials=False)

    @cached_property
    def _spellings(self) -> Bytes | None:
        return _spellings_of(self.tokenizer.backend)

    def encode(self, chats: Sequence[Runs]) -> tuple[Ragged, np.ndarray]:
        """The ids, and a weight for each: 1 if any of its characters is in a run to learn.

        Ids that spell their text out tell where each run lies. Only for other conversations, such
        as one that a normalizer changes, is the library asked for its offsets, which is slow.
        """
        if not chats:
            return Ragged(np.zeros(0, np.int32), [0]), np.zeros(0, np.float32)
        if self._spellings is None:
            ids, turns = self._by_offsets(chats)
        else:
            ids, turns = self._by_spelling(chats, self._spellings)
        weights = np.zeros(len(ids.values), np.float32)
        weights[span_indices(turns[:, 0], turns[:, 1] - turns[:, 0])] = 1
        return ids, weights

    def _by_spelling(self, chats: Sequence[Runs], spellings: Bytes) -> tuple[Ragged, np.ndarray]:
        """The ids, and among them all the first and the end of each run to learn."""
        runs = as_text(list(chain.from_iterable(chats)))
        counts, places = np.fromiter(map(len, chats), np.int64, len(chats)), runs.offsets
        texts = Text(runs.values, places[offsets_of(counts)])
        ids = self.tokenizer.encode_column(texts)
        ids = Ragged(ids.values, ids.offsets)
        spelled = spellings[ids.values]
        borders = spelled.offsets
        spelled = Bytes(spelled.values, borders[ids.offsets])
        learned = np.flatnonzero(span_indices(0, counts) % 2)
        owners = np.repeat(np.arange(len(chats)), counts // 2)
        shifts = (spelled.starts - texts.starts)[owners]
        firsts = borders[1:].searchsorted(places[learned] + shifts, "right")
        turns = np.stack([firsts, borders.searchsorted(places[learned + 1] + shifts)], axis=1)
        if len(others := _differing_rows(spelled, texts)):
            own, own_turns = self._by_offsets([chats[row] for row in others])
            moves = np.repeat(ids.starts[others] - own.starts, counts[others] // 2)
            turns[np.isin(owners, others)] = own_turns + moves[:, None]
        return ids, turns

    def _by_offsets(self, chats: Sequence[Runs]) -> tuple[Ragged, np.ndarray]:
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


def _differing_rows(spelled: Bytes, texts: Text) -> np.ndarray:
    same = spelled.lengths == texts.lengths
    rows = np.flatnonzero(same)
    one, other = (spelled, texts) if same.all() else (spelled[rows], texts[rows])
    wrong = np.flatnonzero(one.values != other.values)
    same[rows[one.offsets.searchsorted(wrong, "right") - 1]] = False
    return np.flatnonzero(~same)


def _spellings_of(backend: Any) -> Bytes | None:
    """The bytes of each id, if the tokens are bytes or SentencePiece's and offsets keep spaces."""
    after, decoder = (
        b"" if part is None else part.__getstate__()
        for part in (backend.post_processor, backend.decoder)
    )
    is_byte_level = b'"ByteLevel"' in decoder
    if b'"trim_offsets":true' in after or not (is_byte_level or "▁".encode() in decoder):
        return None
    as_bytes = dict(enumerate(_UNPRINTABLE, 0x100))
    vocabulary = backend.get_vocab(with_added_tokens=False)
    if is_byte_level:
        spellings = {
            id: token.translate(as_bytes).encode("latin-1", "replace")
            for token, id in vocabulary.items()
        }
    else:
        spellings = {id: token.replace("▁", " ").encode() for token, id in vocabulary.items()}
        names = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
        spellings |= {vocabulary[name]: byte for name, byte in names.items() if name in vocabulary}
    spellings |= {id: t.content.encode() for id, t in backend.get_added_tokens_decoder().items()}
    return Bytes.from_rows(spellings.get(id, b"") for id in range(max(spellings) + 1))


def _tokens_in(encoding: Any, turn: Span, base: int) -> Span:
    """The first token that ends after the turn's start, and the first that lies beyond the turn."""
    # Two searches cost less than making a tuple for every token, as `encoding.offsets` does.
    tokens, span_of = range(len(encoding)), encoding.token_to_chars
    last = bisect_left(tokens, (turn[1],), key=span_of)
    first = bisect_right(tokens, turn[0], hi=last, key=lambda token: span_of(token)[1])
    return base + first, base + last
