"""SentencePiece."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pipeline.columns import Bytes, Ragged, Text
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.files import FilePath, digest
from pipeline.tokenizers.rows import Room, ids_from_lists


class SentencePieceTokenizer(Tokenizer):
    """Gives the ids of the `sentencepiece` library."""

    def __init__(self, spm_model: FilePath, **lingvo_params: Any) -> None:
        import sentencepiece

        self._content = Path(spm_model).read_bytes()
        self._library = library = sentencepiece.SentencePieceProcessor(model_proto=self._content)
        self.vocab_size = len(library)
        specials = library.pad_id(), library.bos_id(), library.eos_id(), library.unk_id()
        self.pad_id, self.bos_id, self.eos_id, self.unk_id = (
            id if id >= 0 else None for id in specials
        )
        self._accept(**lingvo_params)

    def _encode(self, texts: Text, room: Room) -> Ragged:
        return room.around(ids_from_lists(self._library.encode(Bytes.tolist(texts), num_threads=1)))

    def _decode(self, ids: list[int]) -> str:
        self._check_ids(ids)
        return self._library.decode(ids)

    def _identity(self) -> dict[str, Any]:
        return {"vocabulary": digest(self._content)}
