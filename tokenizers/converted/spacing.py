"""What a converted tokenizer does with spaces, read from the steps in its tokenizer.json."""

from __future__ import annotations

import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MARK = "▁"

# Each step that we know, by its settings, and the name by which the sequences below refer to it.
_REPLACEMENTS = {
    ("String", " ", MARK): "escape",
    ("Regex", " {2,}", " "): "squeeze",
    ("Regex", " {2,}", MARK): "squeeze_to_mark",
    ("Regex", r"\A +| +\z", ""): "trim",
    ("Regex", rf"\A{MARK}", 2 * MARK): "double_mark",
}
_SEQUENCES = (
    # T5 and XLM-R, as transformers 5 builds them.
    "(charsmap )?(rstrip )?(squeeze )?whitespace_split always",
    # The same as transformers 4 saved them, and a bare model as transformers 5 converts it.
    "(charsmap )?(rstrip )?squeeze(_to_mark)? (escape )?(always|first|never)",
    "(charsmap )?trim squeeze escape (double_mark )?always",
    # Llama 2 and Mistral in the legacy form, and Gemma, whose split finds no space to split at.
    "(prepend )?escape( split_at_spaces)?",
    # Llama 2 and Mistral in the newer form.
    "(escape )?(always|first|never)",
    "escape double_mark always",
)


class Spacing(NamedTuple):
    """A segment is a whole text, or the text between two added tokens."""

    #: SentencePiece's compiled normalisation rules, if there are any.
    charsmap: bytes
    #: Which segments get a space before them: "always", "first" in their text, or "never".
    prefix: str
    #: Whether they get it even if they begin with a space.
    doubles_space: bool
    #: Whether a run of spaces counts as one.
    squeezes: bool
    #: Whether spaces at the end of a segment are dropped.
    strips_end: bool
    #: Whether some step treats all of Unicode's whitespace as it treats the space.
    sees_all_whitespace: bool
    #: Whether the text is split at whitespace first, so that no word depends on its place.
    splits_first: bool
    #: Whether the model gets the text from one space to the next, rather than whole segments.
    splits: bool


def spacing_of(steps: Sequence[Mapping[str, Any]]) -> Spacing | None:
    """What the normaliser's and the pre-tokenizer's steps do, or None for an unknown sequence."""
    names = list(map(_name_of, steps))
    if not any(re.fullmatch(sequence, " ".join(names)) for sequence in _SEQUENCES):
        return None
    has, last = set(names).intersection, steps[-1]
    doubles_space = bool(has({"prepend", "double_mark"})) and not has({"trim"})
    return Spacing(
        charsmap=b64decode(steps[0].get("precompiled_charsmap", "")),
        prefix="always" if doubles_space else last.get("prepend_scheme", "never"),
        doubles_space=doubles_space,
        squeezes=bool(has({"squeeze", "squeeze_to_mark", "whitespace_split"})),
        strips_end=bool(has({"rstrip", "trim", "whitespace_split"})),
        sees_all_whitespace=bool(has({"rstrip", "whitespace_split"})),
        splits_first="whitespace_split" in names,
        splits="whitespace_split" in names or last.get("split", False),
    )


def _name_of(step: Mapping[str, Any]) -> str:
    match step:
        case {"type": "Precompiled", "precompiled_charsmap": str()}:
            return "charsmap"
        case {"type": "Strip", "strip_left": False, "strip_right": True}:
            return "rstrip"
        case {"type": "Prepend", "prepend": "▁"}:
            return "prepend"
        case {"type": "Replace", "pattern": pattern, "content": content}:
            return _REPLACEMENTS.get((*next(iter(pattern.items())), content), "unknown")
        case {"type": "WhitespaceSplit"}:
            return "whitespace_split"
        case {"type": "Split", "pattern": {"String": " "}, "invert": False}:
            return "split_at_spaces"
        case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}:
            return scheme
    return "unknown"
