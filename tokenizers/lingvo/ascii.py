"""Lingvo's character tokenizer."""

from __future__ import annotations

import re
import string
from typing import Any

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.columns.spans import span_indices
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.lists import utf8_of
from pipeline.tokenizers.rows import Room, drop_values, rows_holding, spaced

_SYMBOLS = (
    *("<unk>", "<s>", "</s>", " ", "<noise>"),
    *string.ascii_lowercase,
    *".'-:!~`;",
    *string.digits,
    *'"#$%&()*+,/<=>?@[\\]^_{|}',
    *("<epsilon>", "<text_only>", "<sorw>"),
)
_IDS = {symbol.encode(): id for id, symbol in enumerate(_SYMBOLS)}
_ID_OF_BYTE = bytes(_IDS.get(bytes([byte]).lower(), 0) for byte in range(256))
_NAMES = re.compile(b"|".join(name for name in _IDS if len(name) > 1), re.IGNORECASE)


class AsciiTokenizer(Tokenizer):
    """76 ids: lower-cased ASCII characters, and seven names such as `<noise>`. Other bytes are 0.

    Takes Lingvo's `vocab_size`, `append_eos`, `pad_to_max_length` and `target_*_id`.
    """

    vocab_size = len(_SYMBOLS)
    unk_id, bos_id, eos_id = 0, 1, 2

    def __init__(self, **lingvo_params: Any) -> None:
        self._accept(**lingvo_params)

    def encode(self, text: str) -> np.ndarray:
        data = utf8_of(text)
        if _NAMES.search(data):
            return super().encode(text)
        return np.frombuffer(data.translate(_ID_OF_BYTE), np.uint8).astype(np.int32)

    def _encode(self, texts: Text, room: Room) -> Ragged:
        rows = spaced(texts, filler=0, gap=room.gap)
        data = rows.buffer.tobytes()
        values = np.frombuffer(data.translate(_ID_OF_BYTE), np.uint8).astype(np.int32)
        return _with_names(room.within(values, rows.starts, rows.lengths), data)

    def _decode(self, ids: list[int]) -> str:
        return "".join([_SYMBOLS[id if 0 <= id < len(_SYMBOLS) else 0] for id in ids])

    def most_tokens(self, max_length: int) -> int:
        return max_length - 1


def _with_names(ids: Ragged, data: bytes) -> Ragged:
    """Gives each name in `data` one id in place of one a byte."""
    found = [(*match.span(), _IDS[match[0].lower()]) for match in _NAMES.finditer(data)]
    if not found:
        return ids
    starts, ends, names = np.array(found).T
    ids.buffer[starts] = names
    inner = span_indices(starts + 1, ends - starts - 1)
    return drop_values(ids, inner + (ids.offsets[:-1] - ids.starts)[rows_holding(ids, inner)])
