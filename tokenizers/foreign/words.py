"""The word cache in front of another library's tokenizer, where that cannot change an id.

Most of them first cut text into pieces, and encode each by itself. If no piece runs from a visible
character into whitespace, then text can be cut there, and the parts encoded apart.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.tokenizers.cache.table import TooManyNewWords, WordCache
from pipeline.tokenizers.cache.words import LONGEST_KEY, Words
from pipeline.tokenizers.rows import Room, cut_rows, spaced

ListEncoder = Callable[[list[str]], Ragged]

# This expression matches other expressions. It knows the alternatives of GPT-2's pattern, and of
# those that descend from it.
_LEAD = r"(?: \?|\[\^\\r\\n\\p\{L\}\\p\{N\}\]\?\+?)?"
_LETTERS = r"(?:\\p\{[LMN]\w?\}|\[(?:\\p\{[LMN]\w?\})+\])(?:\{1,3\}|[*+])?\+?"
_CONTRACTION = r"(?:'[a-z]+|'?\(\?i?:['a-z|\[\]]+\)\??)"
_MARKS = r" \?\[\^\\s\\p\{L\}(?:\\p\{M\})?\\p\{N\}\]\++(?:\[\\r\\n/?\]\*\+?)?"
_SPACES = r"\\s\*\[\\r\\n\]\+?|\\s\+\+\$|\\s\+\(\?!\\S\)"
_ALTERNATIVE = f"{_CONTRACTION}|{_LEAD}(?:{_LETTERS})+{_CONTRACTION}?|{_MARKS}|{_SPACES}"
_KNOWN_PATTERN = rf"(?:(?:{_ALTERNATIVE})\|)+\\s\+?"

# Hugging Face's steps, by the names in tokenizer.json.
_DROP_WHITESPACE = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_WITHIN_PIECES = {"ByteLevel", "Digits", "Punctuation", "Split"}
_BY_CHARACTER = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}

# The last two bytes of each whitespace character beyond ASCII.
_WIDE_SPACES = [0x85, 0xA0, 0x1680, 0x180E, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F]
_SPACE_ENDINGS = [int.from_bytes(chr(c).encode()[-2:], "big") for c in (*_WIDE_SPACES, 0x3000)]
_IS_ALPHANUMERIC = np.array([bytes([byte]).isalnum() for byte in range(256)])
# Where more of a block's words than this are new, the library is quicker on whole texts.
_MOST_NEW = 0.6


def splits_before_spaces(pattern: str) -> bool:
    return re.fullmatch(_KNOWN_PATTERN, pattern) is not None


def is_separable(backend: Any) -> bool:
    """Whether a `tokenizers.Tokenizer` may have its words cached."""
    normalizers = {step["type"] for step in steps_of(backend.normalizer)}
    steps = steps_of(backend.pre_tokenizer)
    first = next((i for i, step in enumerate(steps) if step["type"] != "Digits"), None)
    if first is None or any(step["type"] not in _WITHIN_PIECES for step in steps[first + 1 :]):
        return False
    added = backend.get_added_tokens_decoder().values()
    if steps[first]["type"] in _DROP_WHITESPACE:
        breaks = normalizers <= _BY_CHARACTER
    else:  # Other normalisers may turn a visible character into whitespace, or into nothing.
        breaks = normalizers <= {"NFC"} and _has_known_pattern(steps[first])
    return (
        breaks
        and type(backend.model).__name__ in ("BPE", "WordLevel", "WordPiece")
        and not getattr(backend.model, "dropout", None)
        and all(_stays_in_its_word(token, bool(normalizers)) for token in added)
    )


def splits_clauses(backend: Any) -> bool:
    """Whether a tokenizer that `is_separable` may also have its text cut by `or_clause_ends`."""
    steps = {step["type"] for step in steps_of(backend.pre_tokenizer)}
    added = "".join(token.content for token in backend.get_added_tokens_decoder().values())
    return "WhitespaceSplit" not in steps and added.isascii() and "," not in added


def steps_of(step: Any) -> list[Any]:
    """The settings of a normaliser or pre-tokenizer, or of each in a sequence of them."""
    if not isinstance(step, dict | None):
        step = json.loads(step.__getstate__())
    if step and step["type"] == "Sequence":
        inner = step.get("normalizers") or step.get("pretokenizers") or ()
        return [each for own in inner for each in steps_of(own)]
    return [step] if step else []


def _has_known_pattern(step: Mapping[str, Any]) -> bool:
    if step["type"] == "ByteLevel":
        return step["use_regex"] and not step["add_prefix_space"]
    return (
        step["type"] == "Split"
        and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True))
        and splits_before_spaces(step["pattern"].get("Regex", ""))
    )


def _stays_in_its_word(token: Any, normalizes: bool) -> bool:
    content = token.content
    may_gain_spaces = normalizes and token.normalized and not content.isascii()
    return not (token.rstrip or may_gain_spaces or re.search(r"\s", content))


class CachedWords:
    """Gives the library only the words that the cache lacks, or else whole texts if few recur."""

    method = "cache"

    def __init__(self, encode_texts: ListEncoder, encode_words: ListEncoder) -> None:
        self._encode_texts, self._encode_words = encode_texts, encode_words
        self._cache = WordCache()

    def encode(self, texts: Text, room: Room) -> Ragged:
        rows = spaced(texts, filler=0xFF, slack=LONGEST_KEY)
        words = Words(*cut_rows(rows, self.find_cuts(rows.buffer)))

        def encode_new(new: Bytes) -> tuple[Ragged, None]:
            if len(new) > _MOST_NEW * len(words.spans):
                raise TooManyNewWords
            texts = Text.from_spans(new.buffer, new.starts, new.lengths)
            return self._encode_words(texts.tolist()), None

        try:
            return words.join(self._cache.look_up(words.spans, encode_new)[0], room)[0]
        except TooManyNewWords:
            return room.around(self._encode_texts(texts.tolist()))

    @staticmethod
    def find_cuts(data: np.ndarray) -> np.ndarray:
        """Cuts before a space that follows a visible character, and before a line break that
        follows a letter or a digit. Punctuation may share a piece with line breaks."""
        places = np.flatnonzero(data[2:] <= ord(" ")) + 2
        own, before = data.take(places), data.take(places - 1)
        is_cut = (own == ord(" ")) & (before > ord(" "))
        wide = np.flatnonzero(before > 0x7F)
        endings = data.take(places[wide] - 2).astype(np.uint16) << 8 | before[wide]
        is_cut[wide[np.isin(endings, _SPACE_ENDINGS)]] = False
        breaks = np.flatnonzero((own == ord("\n")) | (own == ord("\r")))
        is_cut[breaks] = _IS_ALPHANUMERIC[before[breaks]]
        return places[is_cut]
