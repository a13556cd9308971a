"""Lingvo's wordpiece tokenizer."""

from __future__ import annotations

from typing import Any

from pipeline.columns import Bytes, Ragged, Text
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.files import FilePath, digest, read_lines, require_tokens
from pipeline.tokenizers.rows import Room, ids_from_lists

_SPECIALS = ("<unk>", "<s>", "</s>")


class WpmTokenizer(Tokenizer):
    """Merges the characters of each word pair by pair, the lowest id first."""

    def __init__(self, vocab_filepath: FilePath, **lingvo_params: Any) -> None:
        pieces = (line.strip().partition("\t")[0] for line in read_lines(vocab_filepath))
        self._pieces = [piece for piece in pieces if piece]
        require_tokens(vocab_filepath, self._pieces, _SPECIALS)
        self._ids = {piece: id for id, piece in enumerate(self._pieces)}
        self.vocab_size = len(self._pieces)
        self.unk_id, self.bos_id, self.eos_id = map(self._pieces.index, _SPECIALS)
        self._accept(**lingvo_params)

    def _encode(self, texts: Text, room: Room) -> Ragged:
        rows = [
            [id for word in text.split() for id in self._merge(word.decode())]
            for text in Bytes.tolist(texts)
        ]
        return room.around(ids_from_lists(rows))

    def _merge(self, word: str) -> list[int]:
        ids = self._ids
        parts = [char if char in ids else "<unk>" for char in "▁" + word]
        while pairs := [
            (ids[pair], i)
            for i in range(len(parts) - 1)
            if (pair := parts[i] + parts[i + 1]) in ids
        ]:
            id, i = min(pairs)
            parts[i : i + 2] = [self._pieces[id]]
        return [ids[part] for part in parts]

    def _decode(self, ids: list[int]) -> str:
        pieces = [self._pieces[id] if 0 <= id < self.vocab_size else "<unk>" for id in ids]
        return "".join(pieces).replace("▁", " ").strip(" \t\n\v\f\r")

    def _identity(self) -> dict[str, Any]:
        return {"vocabulary": digest(self._pieces)}

    def _unpadded_width(self, longest: int, append_eos: bool) -> int:
        return longest + append_eos
