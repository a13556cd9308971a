"""The splitting patterns of known models, and the places where each of them is sure to split.

A byte-level BPE first splits text into pieces with a regular expression, and then encodes each
piece by itself. Running that expression over all the text would take longer than everything else.
So a few comparisons of bytes cut the text into words, each of which is a whole number of pieces,
and only the words that the cache lacks are split further.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

#: Ends each text. UTF-8 has no such byte.
TEXT_END = 0xFE
#: Stands for the characters that Hugging Face's `Digits` step splits off.
NUMERIC = r"\p{Numeric}"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_R50K = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
_SHORT_GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)


def _heirs_of_gpt4(digits: str) -> list[str]:
    """Models differ in how many digits they put into a piece."""
    by_case = [
        f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
        rf"|{digits}|{_MARKS}[\r\n/]*|{_SPACES}"
        for ending in (f"{_CONTRACTION}?", "")  # o200k, and Mistral's Tekken.
    ]
    return [
        *by_case,
        # Llama 3 and Qwen 2, then Qwen 3.5, then the earlier spelling of cl100k.
        rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}|{_MARKS}[\r\n]*|{_SPACES}",
        rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{digits}"
        rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
        rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}+\p{{L}}+|{digits}|{_MARKS}+[\r\n]*"
        r"|\s*[\r\n]|\s+(?!\S)|\s+",
    ]


_DIGITS = (r"\p{N}", r"\p{N}{1,2}", r"\p{N}{1,3}")
#: Patterns that treat a line break as any other whitespace.
LIKE_GPT2 = (GPT2, _R50K, _SHORT_GPT2)
#: Patterns that join line breaks to the punctuation or the whitespace before them.
LIKE_GPT4 = (_CL100K, *(pattern for digits in _DIGITS for pattern in _heirs_of_gpt4(digits)))
# Steps that may come before the main pattern.
_FIRST_STEPS = {*_DIGITS, NUMERIC, f"{NUMERIC}+", _DEEPSEEK_SCRIPTS}


def are_known(patterns: Sequence[str]) -> bool:
    """Whether `word_starts` holds for text that is split by these patterns in turn."""
    *first, main = patterns
    return _FIRST_STEPS.issuperset(first) and main in (*LIKE_GPT2, *LIKE_GPT4, _DEEPSEEK_WORDS)


def word_starts(data: np.ndarray, like_gpt2: bool) -> np.ndarray:
    """Whether a word starts at each byte of `data[2:-1]`, which the bytes around it tell.

    The text on either side of such a place splits alone as it does together:

        "if (x) {\\n    y.z;"  ->  "if", " (", "x", ")", " {", "\\n   ", " y", ".", "z", ";"
    """
    before, own, after = slice(1, -2), slice(2, -1), slice(3, None)
    is_digit, is_letter = _in_range(data, "0", "9"), _in_range(data | 0x20, "a", "z")
    is_graphic, is_apostrophe = _in_range(data, "!", "~"), data == ord("'")
    is_blank = (data == ord(" ")) | (data == ord("\t"))
    if like_gpt2:
        is_blank |= (data == ord("\n")) | (data == ord("\r"))

    # A run of letters or of digits ends at any other ASCII, though "'s" may follow letters.
    is_ascii = data[own] <= 0x7F
    starts = is_letter[before] & ~(is_letter | is_apostrophe)[own]
    starts |= is_digit[before] & ~is_digit[own]
    starts &= is_ascii
    # Digits never join the punctuation before them, and under GPT-2's pattern nor do letters.
    is_mark = is_graphic[before] & ~(is_letter | is_digit | is_apostrophe)[before]
    starts |= is_mark & (is_digit[own] | is_letter[own] if like_gpt2 else is_digit[own])

    # The first blank of a run starts a piece. So does the last, unless digits follow, which some
    # models split off beforehand.
    starts |= is_blank[own] & (follows_visible(data) | (is_graphic[after] & ~is_digit[after]))

    if not like_gpt2:
        # A line starts a piece, except that o200k joins a slash to the line break before it.
        # Whitespace beyond ASCII begins with 0xC2 or with 0xE1 to 0xE3.
        is_wide = _in_range(data, "\xc3", "\xe0") | _in_range(data, "\xe4", "\xf4")
        starts |= (data[before] == ord("\n")) & ((is_graphic | is_wide) & (data != ord("/")))[own]
    return starts


def follows_visible(data: np.ndarray) -> np.ndarray:
    """Whether the character before each byte of `data[2:-1]` is sure to be no whitespace."""
    last, last_but_one = data[1:-2], data[:-3]
    # Whitespace beyond ASCII has 0x80, 0x81, 0x9A or 0xC2 as its last byte but one.
    may_be_space = ((last_but_one | 1) == 0x81) | (last_but_one == 0x9A) | (last_but_one == 0xC2)
    return (last > ord(" ")) & ~(may_be_space & (last > 0x7F))


def _in_range(data: np.ndarray, low: str, high: str) -> np.ndarray:
    return data - np.uint8(ord(low)) <= ord(high) - ord(low)  # Lower bytes wrap around.
