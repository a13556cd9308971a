"""A Hugging Face tokenizer as a byte-level BPE of ours, read from its tokenizer.json."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.tokenizers.bpe.added import AddedTokens
from pipeline.tokenizers.bpe.encoder import ByteLevelBpe, Vocabulary
from pipeline.tokenizers.bpe.normalizing import FORMS, normalized
from pipeline.tokenizers.bpe.pairs import PairMerger
from pipeline.tokenizers.bpe.patterns import GPT2, LIKE_GPT2, LIKE_GPT4, NUMERIC, are_known
from pipeline.tokenizers.foreign.words import steps_of
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.parts import no_cuts
from pipeline.tokenizers.rows import Room, spaced
from pipeline.tokenizers.search.trie import NO_ID

Settings = Mapping[str, Any]

# A byte-level vocabulary spells each byte as a character. A byte that prints well in Latin-1 is
# that character, and the others are counted from U+0100.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_ALPHABET = "".join(
    chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)
)
_BYTES_OF_UTF8 = [*range(0xC0), *range(0xC2, 0xF5)]


class HuggingFaceBpe:
    """Takes the library's steps in its order: raw added tokens, the normaliser, normalised added
    tokens, the prefix space, and then the patterns and merges.

    `backend` gives the library's own tokenizer, which is slow to copy and seldom needed.
    """

    method = "numpy"
    find_cuts = staticmethod(no_cuts)  # Long texts are cut later, when the added tokens are out.

    def __init__(
        self, settings: Settings, splits_specials: bool, backend: Callable[[], Any]
    ) -> None:
        self._model, self._backend = settings["model"], backend
        steps = steps_of(settings["pre_tokenizer"])
        self._patterns, self._adds_space = _patterns_of(steps), steps[-1]["add_prefix_space"]
        self._form = next((step["type"] for step in steps_of(settings["normalizer"])), None)
        tokens = settings["added_tokens"]
        raw = [token for token in tokens if not token["normalized"]]
        rest = [token for token in tokens if token["normalized"]]
        self._raw_tokens = AddedTokens(raw, splits_specials)
        self._normalized_tokens = AddedTokens(rest, splits_specials)

    @staticmethod
    def supports(settings: Settings) -> bool:
        model, tokens = settings["model"], settings["added_tokens"]
        forms = [step["type"] for step in steps_of(settings["normalizer"])]
        options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
        if model["type"] != "BPE" or any(model[option] for option in options):
            return False
        has_all_bytes = all(_ALPHABET[byte] in model["vocab"] for byte in _BYTES_OF_UTF8)
        return (
            bool(_patterns_of(steps_of(settings["pre_tokenizer"])))
            and (has_all_bytes or (model["unk_token"] is None and not model["byte_fallback"]))
            and forms in ([], *([form] for form in FORMS))
            and not any(token["single_word"] or not token["content"] for token in tokens)
            # The library looks for a normalised token in its normalised spelling.
            and all(
                _normalizer(form)(token["content"]) == token["content"]
                for form in forms
                for token in tokens
                if token["normalized"]
            )
        )

    def encode(self, texts: Text, room: Room) -> Ragged:
        return self._raw_tokens.encode(texts, room, self._encode_raw)

    def _encode_raw(self, texts: Text, room: Room) -> Ragged:
        if self._form:
            texts = normalized(texts, self._form, _normalizer(self._form))
        return self._normalized_tokens.encode(texts, room, self._encode_plain)

    def _encode_plain(self, texts: Text, room: Room) -> Ragged:
        if self._adds_space:
            rows = spaced(texts, filler=ord(" "))
            lacks = rows.buffer.take(rows.starts) != ord(" ")  # An empty text gets none.
            texts = Text.from_spans(rows.buffer, rows.starts - lacks, rows.lengths + lacks)
        return self._bpe.encode(texts, room)

    @lazy
    def _bpe(self) -> ByteLevelBpe:
        model = self._model
        vocab, merges = model["vocab"], model["merges"]
        byte_ids = np.array([vocab.get(letter, NO_ID) for letter in _ALPHABET], np.int32)
        merger = PairMerger.of_names(vocab, merges)
        whole_pieces = _by_bytes(vocab) if model["ignore_merges"] else {}
        vocabulary = Vocabulary(byte_ids, merger, whole_pieces, self._merge_long)
        bpe = ByteLevelBpe(vocabulary, self._patterns, _matching)
        del self._model  # Its many small objects are not needed again.
        return bpe

    def _merge_long(self, piece: bytes) -> list[int]:
        from tokenizers import Tokenizer

        # Unlike the model itself, a bare tokenizer around it releases the GIL.
        bare, spelled = Tokenizer(self._backend().model), piece.decode("latin-1")
        return bare.encode_batch_fast([spelled.translate(_ALPHABET)])[0].ids


def _patterns_of(steps: list[Settings]) -> list[str]:
    """The patterns of a pre-tokenizer, or none unless it is a known one that ends in bytes."""
    if not steps or steps[-1]["type"] != "ByteLevel":
        return []
    *splits, last = steps
    if last["add_prefix_space"] and splits:  # Every piece would get a space.
        return []
    patterns = [*map(_pattern_of, splits), *[GPT2] * last["use_regex"]]
    return patterns if patterns and are_known(patterns) else []


def _pattern_of(step: Settings) -> str:
    if step["type"] == "Digits":
        return NUMERIC if step["individual_digits"] else f"{NUMERIC}+"
    if step["type"] != "Split":
        return ""
    pattern = step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n")
    if "++$" in pattern:  # This is tiktoken's syntax, which means something else to this library.
        return ""
    matches_all = pattern in (*LIKE_GPT2, *LIKE_GPT4)
    drops_nothing = step["behavior"] == "Removed" and step["invert"] and matches_all
    return pattern if step["behavior"] == "Isolated" or drops_nothing else ""


def _by_bytes(vocab: Mapping[str, int]) -> dict[bytes, int]:
    letters, to_bytes = set(_ALPHABET), codecs.charmap_build(_ALPHABET)
    return {
        codecs.charmap_encode(token, "strict", to_bytes)[0]: id
        for token, id in vocab.items()
        if letters.issuperset(token)
    }


def _matching(atom: str, characters: str) -> list[str]:
    """Those of the characters that the atom matches."""
    text = "--".join(["", *characters, ""]) if atom == NUMERIC else characters
    return [piece for piece, _ in _splitter(atom).pre_tokenize_str(text) if len(piece) == 1]


@cache
def _splitter(atom: str) -> Any:
    """Makes a piece of each match. `Digits` also keeps the rest, which dashes make longer."""
    from tokenizers import Regex, pre_tokenizers

    if atom == NUMERIC:
        return pre_tokenizers.Digits(individual_digits=True)
    return pre_tokenizers.Split(Regex(atom), "removed", invert=True)


@cache
def _normalizer(form: str) -> Callable[[str], str]:
    from tokenizers import normalizers

    return getattr(normalizers, form)().normalize_str
