"""Unicode normalisation by the library, for the few texts that it would change."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.tokenizers.rows import replace_rows

FORMS = ("NFC", "NFD", "NFKC", "NFKD")
# No ASCII character combines with what precedes it, so a text may be normalised in stretches that
# end before one. That bounds the library's memory, which is many times the size of its input.
_STRETCH = re.compile(rb"(?s).{1,2048}[\x80-\xff]*")


def normalized(texts: Text, form: Any, normalize: Callable[[str], str]) -> Text:
    """The texts in one of the `FORMS`, as `normalize` gives them.

    Python's tables only tell which text is in that form already. The library's are older, and text
    that is normalised under one version of Unicode is so under all earlier ones.
    """

    def fix(stretch: re.Match[bytes]) -> bytes:
        text = stretch[0].decode()
        return stretch[0] if unicodedata.is_normalized(form, text) else normalize(text).encode()

    data = texts.values
    is_wide = data > 0x7F
    is_wide[:-1] |= is_wide[1:]  # A mark may combine with the ASCII character before it.
    places = np.flatnonzero(is_wide)
    doubtful = Text(data.take(places), np.searchsorted(places, texts.offsets))
    rows = np.flatnonzero(doubtful.lengths)
    rows = rows[[not unicodedata.is_normalized(form, text) for text in doubtful[rows]]]
    if not len(rows):
        return texts
    fixed = Text.from_rows(_STRETCH.sub(fix, text) for text in Bytes.tolist(texts[rows]))
    result = replace_rows(Ragged(data.copy(), texts.offsets), rows, fixed)
    return Text.from_spans(result.buffer, result.starts, result.lengths)
