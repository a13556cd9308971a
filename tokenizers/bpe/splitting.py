"""Splitting words into the very pieces that a library's regular expressions give.

Python's `re` lacks classes such as `\\p{L}`, and each library follows its own version of Unicode.
So the library itself is asked which characters each atom of a pattern matches, where an atom is a
class or a literal. Characters that match the same atoms get the same one-byte code, and `re` runs
the pattern over those codes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from pipeline.columns import Bytes
from pipeline.tokenizers.bpe.patterns import TEXT_END
from pipeline.tokenizers.lazy import WRITING
from pipeline.tokenizers.rows import spaced
from pipeline.tokenizers.search.trie import is_continuation

#: Gives those of some characters that an atom matches.
Matcher = Callable[[str, str], Collection[str]]

_SYNTAX = re.compile(
    r"(?P<atom>\[(?:\\.|[^\]\\])+\]|\\p\{\w+\}|\\[sS]|[a-z' ])"
    r"|(?P<count>[?*+]|\{[0-9,]+\})\+?|\((?:\?i?:|\?!)|[)|$]"
)
# The codes that no atom matches.
_UNSEEN, _BORDER, _END = range(3)
_WORD_END = 0xFF


class Splitter:
    """Applies patterns in turn. Both the matches and the text between them become pieces."""

    def __init__(self, patterns: Sequence[str], matcher: Matcher) -> None:
        self._matcher = matcher
        self._templates, self._atoms = [], list[str]()
        for pattern in patterns:
            self._templates.append(self._template_of(pattern))
        self._codes = np.zeros(0x110000, np.uint8)
        self._code_of_matches: dict[tuple[bool, ...], int] = {}
        self._learn(list(range(128)))

    def split(self, words: Bytes) -> tuple[Bytes, np.ndarray]:
        """The pieces of all the words, and the borders of each word's pieces among them."""
        words = spaced(words, filler=_WORD_END)
        data = words.buffer
        places = np.flatnonzero(~is_continuation(data))
        codes = self._codes_of(data, places)
        text = codes.tobytes()
        for pattern in self._compiled:
            text = bytes([_BORDER]).join(pattern.split(text))
        # The same characters are still there, now with borders around every piece.
        is_character = np.frombuffer(text, np.uint8) > _END
        edges = np.flatnonzero(is_character[1:] != is_character[:-1])
        lasts = np.cumsum(edges[1::2] - edges[::2]) - 1
        characters = np.flatnonzero(codes > _END)
        starts = places.take(characters.take(np.append(0, lasts + 1)[:-1]))
        ends = places.take(characters.take(lasts) + 1)
        borders = np.append(np.searchsorted(starts, words.starts), len(starts))
        return Bytes.from_spans(data, starts, ends - starts), borders

    def _codes_of(self, data: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The code of each character, given the places of their first bytes."""
        firsts = data.take(places)
        points = firsts.astype(np.intp)
        wide = data[(data > 0x7F) & (data < TEXT_END)].tobytes().decode().encode("utf-32-le")
        points[(firsts > 0x7F) & (firsts < TEXT_END)] = own = np.frombuffer(wide, "<u4")
        if len(unseen := own[self._codes.take(own) == _UNSEEN]):
            self._learn(list(set(unseen.tolist())))
        codes = self._codes.take(points)
        codes[firsts == _WORD_END], codes[firsts == TEXT_END] = _BORDER, _END
        return codes

    def _learn(self, points: list[int]) -> None:
        characters, known = "".join(map(chr, points)), self._code_of_matches
        with WRITING:
            matched = [set(self._matcher(atom, characters)) for atom in self._atoms]
            rows = zip(*(map(own.__contains__, characters) for own in matched), strict=True)
            count = len(known)
            codes = [known.setdefault(row, _END + 1 + len(known)) for row in rows]
            if len(known) > count:
                classes = [
                    "".join(f"\\x{code:02x}" for row, code in known.items() if row[atom])
                    for atom in range(len(self._atoms))
                ]
                sets = [f"[{each}]" if each else "(?:(?!))" for each in classes]
                self._compiled = [re.compile(own.format(*sets).encode()) for own in self._templates]
            # This comes last, so that no thread meets a code that its patterns lack.
            self._codes[points] = codes

    def _template_of(self, pattern: str) -> str:
        """The pattern in the syntax of `re`, with a numbered field for each atom."""
        parts, ignores_case = [], False
        for match in _SYNTAX.finditer(pattern):
            part = match[0]
            if match["atom"]:
                atom = f"(?i:{part})" if ignores_case else part
                if atom not in self._atoms:
                    self._atoms.append(atom)
                part = f"{{{self._atoms.index(atom)}}}"
            elif match["count"]:
                # In the known patterns, possessive counts only save time. Python 3.10 has none.
                part = match["count"].replace("{", "{{").replace("}", "}}")
            elif part in ("(?i:", ")"):
                ignores_case, part = part != ")", part.replace("i", "")
            elif part == "$":
                part = f"(?=\\x{_END:02x})"
            parts.append(part)
        return f"({''.join(parts)})"
