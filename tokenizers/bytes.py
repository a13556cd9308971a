"""A tokenizer that needs no vocabulary."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.lists import utf8_of
from pipeline.tokenizers.rows import Room, spaced

_SPECIALS = 3


class ByteTokenizer(Tokenizer):
    """259 ids: padding, BOS and EOS, then each byte of UTF-8 as its value plus 3.

    Takes Lingvo's `vocab_size`, `append_eos`, `pad_to_max_length` and `target_*_id`.
    """

    vocab_size = 256 + _SPECIALS
    pad_id, bos_id, eos_id = 0, 1, 2

    def __init__(self, **lingvo_params: Any) -> None:
        self._accept(**lingvo_params)

    def encode(self, text: str) -> np.ndarray:
        return _ids_of(np.frombuffer(utf8_of(text), np.uint8))

    def _encode(self, texts: Text, room: Room) -> Ragged:
        rows = spaced(texts, filler=0, gap=room.gap)
        return room.within(_ids_of(rows.buffer), rows.starts, rows.lengths)

    def _decode(self, ids: list[int]) -> str:
        self._check_ids(ids)
        return bytes([id - _SPECIALS for id in ids if id >= _SPECIALS]).decode(errors="replace")


def _ids_of(data: np.ndarray) -> np.ndarray:
    return np.add(data, _SPECIALS, dtype=np.int32)
