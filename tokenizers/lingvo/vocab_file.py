"""Lingvo's word-level tokenizer."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.errors import DataError
from pipeline.tokenizers.cache.by_word import WordTokenizer
from pipeline.tokenizers.files import FilePath, digest, read_lines, require_tokens
from pipeline.tokenizers.rows import Room

_SPECIALS = ("<unk>", "<s>", "</s>")


class VocabFileTokenizer(WordTokenizer):
    """Looks each word up whole.

    A line of `token_vocab_filepath` is a token, a tab and its id; without
    `load_token_ids_from_vocab`, the ids follow the order of the lines. Each byte of
    `tokens_delimiter` ends a word, and an empty one makes each byte a word. A vocabulary given as
    `ngram_vocab_filepath` only decodes, joining with `ngram_separator`. Also takes Lingvo's
    `vocab_size`, `append_eos`, `pad_to_max_length` and `target_*_id`.
    """

    unk_id: int

    def __init__(
        self,
        token_vocab_filepath: FilePath | None = None,
        *,
        tokens_delimiter: str = " ",
        load_token_ids_from_vocab: bool = True,
        ngram_vocab_filepath: FilePath | None = None,
        ngram_separator: str = "",
        **lingvo_params: Any,
    ) -> None:
        path = token_vocab_filepath or ngram_vocab_filepath
        if not path or (token_vocab_filepath and ngram_vocab_filepath):
            raise ValueError("give either token_vocab_filepath or ngram_vocab_filepath")
        self._only_decodes = not token_vocab_filepath
        self._joiner = ngram_separator if self._only_decodes else tokens_delimiter
        self._separators = tokens_delimiter.encode()
        entries = _read_entries(path, load_token_ids_from_vocab and not self._only_decodes)
        self._tokens = {id: token for token, id in entries}
        ids = dict(entries)
        specials = [name if "<s>" in ids else name.upper() for name in _SPECIALS]
        require_tokens(path, ids, specials)
        for name in specials:
            if name.swapcase() in ids:
                raise DataError(f"{path}: has both {name} and {name.swapcase()}")
        self._ids = {token.encode(): id for token, id in ids.items()}
        self.unk_id, self.bos_id, self.eos_id = (ids[name] for name in specials)
        self.vocab_size = max(self._tokens) + 1
        self._accept(**lingvo_params)

    def _encode(self, texts: Text, room: Room) -> Ragged:
        self._require_encoding()
        if self._separators:
            return super()._encode(texts, room)
        of_byte = np.array(self._encode_text(bytes(range(256))), np.int32)
        return room.around(Ragged(of_byte.take(texts.values), texts.offsets))

    def _encode_text(self, text: bytes) -> list[int]:
        self._require_encoding()
        if self._separators:
            words = re.split(b"[%s]" % re.escape(self._separators), text)
            words = [word for word in words if word.strip()]
        else:
            words = [bytes([byte]) for byte in text]
        return [self._ids.get(word, self.unk_id) for word in words]

    def _encode_words(self, words: Bytes) -> Ragged:
        texts = words.tolist()
        ids = np.array([self._ids.get(text, self.unk_id) for text in texts], np.int32)
        is_blank = np.fromiter(map(bytes.isspace, texts), bool, len(texts))
        return Ragged.from_spans(ids, np.arange(len(ids)), (~is_blank).astype(np.int64))

    def _require_encoding(self) -> None:
        if self._only_decodes:
            raise ValueError("an n-gram vocabulary only decodes; give token_vocab_filepath")

    def _decode(self, ids: list[int]) -> str:
        unknown = self._tokens[self.unk_id]
        return self._joiner.join([self._tokens.get(id, unknown) for id in ids])

    def _identity(self) -> dict[str, Any]:
        lines = (f"{token.decode()}\t{id}" for token, id in self._ids.items())
        return {"vocabulary": digest(lines), "tokens_delimiter": self._separators.decode()}


def _read_entries(path: FilePath, has_ids: bool) -> list[tuple[str, int]]:
    entries: list[tuple[str, int]] = []
    for number, line in enumerate(read_lines(path), 1):
        if not line:
            continue
        token, id, *_ = *line.split("\t"), ""
        if has_ids and not re.fullmatch(r" *[0-9]{1,9} *", id):
            raise DataError(
                f"{path}, line {number}: expected a token, a tab and an id, but found "
                f"{line[:60]!r}; to number the lines, pass load_token_ids_from_vocab=False"
            )
        entries.append((token, int(id) if has_ids else len(entries)))
    return entries
