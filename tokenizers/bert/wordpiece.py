"""BERT's wordpiece tokenizer."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.spans import span_indices
from pipeline.tokenizers.bert.text import BertCharacters
from pipeline.tokenizers.cache.by_word import WordTokenizer
from pipeline.tokenizers.cache.words import split_words
from pipeline.tokenizers.files import FilePath, digest, read_lines, require_tokens
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.parts import or_clause_ends
from pipeline.tokenizers.rows import (
    ids_from_lists,
    join_rows,
    replace_rows,
    rows_ended_by,
    rows_holding,
    spaced,
)
from pipeline.tokenizers.search.trie import NO_ID, PieceTrie, in_parts, is_continuation

_SPECIALS = ("[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]")
_CONTINUES = "##"
# A word of more characters than this is unknown, as in BERT.
_LONGEST_WORD = 100


class WordPieceTokenizer(WordTokenizer):
    """Cuts words into the longest pieces of a BERT `vocab.txt`, with the ids of Hugging Face.

    `lowercase` defaults to whether the vocabulary is free of capitals, and `strip_accents` to
    `lowercase`. `[CLS]` is BOS and `[SEP]` is EOS. Such a name in the text gives its id, unless
    `split_special_tokens` is set. Also takes Lingvo's `vocab_size`, `append_eos`,
    `pad_to_max_length` and `target_*_id`.
    """

    _separators = b" \t\n\r"
    _least_for_cache = 1 << 15
    unk_id: int

    def __init__(
        self,
        vocab_filepath: FilePath,
        lowercase: bool | None = None,
        *,
        strip_accents: bool | None = None,
        split_special_tokens: bool = False,
        **lingvo_params: Any,
    ) -> None:
        self._pieces = list(map(str.rstrip, read_lines(vocab_filepath)))
        self._ids = dict(zip(self._pieces, range(len(self._pieces)), strict=True))
        require_tokens(vocab_filepath, self._ids, ["[UNK]"])
        if lowercase is None:
            words = "\n".join(self._pieces)
            lowercase = not re.search(r"^(##)?[A-Z]", words, re.MULTILINE)
        self.lowercase = bool(lowercase)
        self.strip_accents = self.lowercase if strip_accents is None else bool(strip_accents)
        self.split_special_tokens = bool(split_special_tokens)
        names = [] if split_special_tokens else [name for name in _SPECIALS if name in self._ids]
        self._names = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})".encode())
        self.vocab_size = len(self._pieces)
        self.pad_id, self.bos_id, self.eos_id = map(self._ids.get, _SPECIALS[:3])
        self.unk_id, self.adds_bos = self._ids["[UNK]"], self.bos_id is not None
        self._accept(**lingvo_params)

    def _encode_text(self, text: bytes) -> list[int]:
        ids, known = [], self._ids
        for index, part in enumerate(self._names.split(text)):
            decoded = part.decode()
            for word in [decoded] if index % 2 else decoded.translate(self._characters).split():
                if len(word) > _LONGEST_WORD:
                    ids.append(self.unk_id)
                elif word in known:
                    ids.append(known[word])
                else:
                    ids += self._cut_word(word)
        return ids

    def _find_cuts(self, data: np.ndarray) -> np.ndarray:
        return or_clause_ends(super()._find_cuts(data), data)

    def _cut_word(self, word: str) -> list[int]:
        ids, known, least = [], self._ids, 0
        while len(word) > least:
            for end in range(len(word), least, -1):
                if word[:end] in known:
                    break
            else:
                return [self.unk_id]
            ids.append(known[word[:end]])
            word, least = _CONTINUES + word[end:], len(_CONTINUES)
        return ids

    def _encode_words(self, words: Bytes) -> Ragged:
        lines = spaced(words, filler=ord("\n"))
        raw = lines.buffer.tobytes()
        clean = raw[1:].decode().translate(self._characters).encode()
        parts = split_words(rows_ended_by(clean, ord("\n")), b" ")
        filled = np.flatnonzero(parts.spans.lengths)
        spans = parts.spans[filled]
        ids = in_parts(spans, lambda part: self._cut_words(spans[part]))
        ids = join_rows(ids, np.searchsorted(filled, parts.borders))
        if names := [match.start() for match in self._names.finditer(raw)]:
            named = np.flatnonzero(np.bincount(rows_holding(lines, np.array(names))))
            ids = replace_rows(ids, named, ids_from_lists([*map(self._encode_text, words[named])]))
        return ids

    def _cut_words(self, words: Bytes) -> Ragged:
        """Takes the longest piece off every word, round by round."""
        words = spaced(words, filler=ord(" "), slack=1)
        data, starts, ends = words.buffer, words.starts - 1, words.starts + words.lengths
        longest = self._trie.singles(data)
        for places, numbers in self._trie.walk(data, np.flatnonzero(~is_continuation(data[:-1]))):
            longest[places] = np.maximum(longest.take(places), numbers)
        is_unknown = words.lengths > _LONGEST_WORD
        if is_unknown.any():
            characters = np.cumsum(~is_continuation(data))
            is_unknown = characters[ends - 1] - characters[starts] > _LONGEST_WORD
        chosen = np.zeros(len(data), np.int32)
        live = np.flatnonzero(~is_unknown)
        places = starts.take(live)
        while len(live):
            chosen[places] = numbers = longest.take(places)
            is_stuck = self._trie.ids.take(numbers) == NO_ID
            is_unknown[live[is_stuck]] = True
            places += self._trie.lengths.take(numbers)
            going = np.flatnonzero((places < ends.take(live)) & ~is_stuck)
            live, places = live.take(going), places.take(going)
        unknown = np.flatnonzero(is_unknown)
        chosen[span_indices(words.starts[unknown], words.lengths[unknown])] = 0
        chosen[starts[unknown]] = 1 + 0xFF
        return self._trie.collect(chosen, Bytes.from_spans(data, starts, words.lengths + 1))

    @lazy
    def _trie(self) -> PieceTrie:
        """Pieces that start a word follow a space. Byte 0xFF, which no text has, is unknown."""
        usable = [
            piece for piece in self._ids if piece not in ("", _CONTINUES) and " " not in piece
        ]
        lines = "\n ".join(["", *usable, ""]).replace(f"\n {_CONTINUES}", "\n")
        pieces = rows_ended_by(lines[1:].encode(), ord("\n"))
        ids = np.fromiter(map(self._ids.get, usable), np.int32, len(usable))
        return PieceTrie(pieces, ids, np.append(np.full(255, NO_ID), self.unk_id))

    @lazy
    def _characters(self) -> BertCharacters:
        return BertCharacters(lowercase=self.lowercase, strip_accents=self.strip_accents)

    def _decode(self, ids: list[int]) -> str:
        self._check_ids(ids)
        silent = self.pad_id, self.bos_id, self.eos_id
        text = " ".join([self._pieces[id] for id in ids if id not in silent])
        return text.replace(f" {_CONTINUES}", "")

    def _identity(self) -> dict[str, Any]:
        return {
            "vocabulary": digest(self._pieces),
            "lowercase": self.lowercase,
            "strip_accents": self.strip_accents,
            "split_special_tokens": self.split_special_tokens,
        }
