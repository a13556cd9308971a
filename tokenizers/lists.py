"""Turning a caller's list of texts into columns, a part for each thread, and joining the ids."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import copy_spans, offsets_of
from pipeline.engine.pool import run_all
from pipeline.errors import DataError
from pipeline.tokenizers.rows import rows_ended_by

Texts = Iterable[str] | Bytes


def as_text(rows: list[Any] | Bytes) -> Text:
    if isinstance(rows, Text):
        return rows
    try:
        encoded = list(map(str.encode, rows))
    except (TypeError, UnicodeError):
        encoded = list(map(utf8_of, rows))
    joined = rows_ended_by(b"\xff".join([*encoded, b""]), 0xFF)  # UTF-8 has no such byte.
    return Text.from_spans(joined.buffer, joined.starts, joined.lengths)


def utf8_of(text: Any) -> bytes:
    """The UTF-8 of a text given as `str` or `bytes`."""
    if not isinstance(text, str | bytes):
        raise TypeError(f"a text must be str, not {type(text).__name__}")
    try:
        return (text if isinstance(text, str) else text.decode()).encode()
    except UnicodeError as error:
        raise DataError(f"the text {text[:40]!r} is not valid Unicode: {error}") from None


def sample_of(texts: list[Any], count: int = 64) -> tuple[bytes, int]:
    """Joins every nth text, about `count` in all, and returns that sample and n."""
    step = len(texts) // count | 1  # Odd, since sources and targets often alternate.
    return b" ".join(map(utf8_of, texts[::step])), step


def parts_of(rows: list[Any] | Bytes, threads: int, least: int, most: int) -> list[slice]:
    """Divides the rows into slices of about `least` to `most` bytes, equally many a thread."""
    if isinstance(rows, Bytes):
        size = int(rows.lengths.sum())
    else:
        some, times = sample_of(rows)
        size = times * len(some)
    if size <= 2 * least or len(rows) < 2:
        return [slice(None)]
    threads = min(threads, size // least)
    count = min(threads * -(-size // (most * threads)), len(rows))
    return [slice(len(rows) * i // count, len(rows) * (i + 1) // count) for i in range(count)]


def compact(parts: list[Ragged], threads: int) -> Ragged:
    """The rows of all parts, end to end."""
    if len(parts) == 1:
        return Ragged(parts[0].values, parts[0].offsets)
    offsets = offsets_of(np.concatenate([part.lengths for part in parts]))
    values = np.empty(offsets[-1], np.int32)

    def copy(part: Ragged, row: int) -> None:
        # Rows that abut move together.
        starts, places = part.starts, offsets[row : row + len(part) + 1]
        runs = np.flatnonzero(np.diff(starts - places[:-1], prepend=np.inf))
        sizes = np.diff(places[runs], append=places[-1])
        copy_spans(part.buffer, starts[runs], values, places[runs], sizes)

    rows = accumulate(map(len, parts), initial=0)
    run_all([partial(copy, *pair) for pair in zip(parts, rows, strict=False)], threads)
    return Ragged(values, offsets)
