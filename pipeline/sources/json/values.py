"""The values that one key has in many JSON records, as a column."""

import json
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import offsets_of
from pipeline.columns.values import Column, object_column
from pipeline.sources.json.strings import find_escapes, unescaped
from pipeline.sources.json.types import ColumnType
from pipeline.sources.tables.fields import QUOTE, SPACE
from pipeline.sources.tables.numbers import misfits, plain_numbers
from pipeline.sources.text.line_blocks import LF, lines_of

_COMMA, _END_OF_LIST = b",]"


def stays_json(wanted: ColumnType) -> bool:
    """Whether the values should come as bytes of JSON, which are quicker than Python's objects."""
    is_ids = wanted.kind == "sequence" and np.dtype(wanted.dtype).kind in "iu"
    return is_ids or wanted.kind == "text"


def column_of(values: list[Any], wanted: ColumnType) -> Column | None:
    """None unless every value fits."""
    if wanted.kind == "object":
        return object_column(values)
    if wanted.kind == "text":
        return _text(_joined(values))
    dtype = np.dtype(wanted.dtype)
    if wanted.kind == "fixed":
        return _numbers(values, dtype)
    if stays_json(wanted):
        if (column := _plain_lists(_joined(values), len(values), dtype)) is not None:
            return column
        try:
            values = [json.loads(bytes(value)) for value in values]
        except (ValueError, RecursionError):
            return None
    if not set(map(type, values)) <= {list}:
        return None
    flat = _numbers(list(chain.from_iterable(values)), dtype)
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    return None if flat is None else Ragged(flat, offsets_of(lengths))


def misfit_rows(values: list[Any], wanted: ColumnType) -> list[int]:
    """Some or all of the values that `column_of` refuses."""
    if stays_json(wanted):  # Nulls may be many, and their first byte shows them.
        opening = b'"' if wanted.kind == "text" else b"["
        if rows := [row for row, value in enumerate(values) if bytes(value)[:1] != opening]:
            return rows

    def search(rows: range) -> list[int]:
        if column_of(values[rows.start : rows.stop], wanted) is not None:
            return []
        half = len(rows) // 2
        return search(rows[:half]) + search(rows[half:]) if half else [rows.start]

    return search(range(len(values)))


def _joined(values: list[Any]) -> np.ndarray:
    return np.frombuffer(b"\n".join([*values, b""]), np.uint8)


def _text(buffer: np.ndarray) -> Text | None:
    lines = lines_of(buffer)
    if not (buffer.take(lines.starts) == QUOTE).all():
        return None
    try:
        text, shifts = unescaped(buffer, find_escapes(buffer), lines.starts + lines.lengths)
    except ValueError:
        return None
    before = np.concatenate([[0], shifts])[:-1]
    return Text.from_spans(text, lines.starts + 1 - before, lines.lengths - 2 - shifts + before)


def _plain_lists(buffer: np.ndarray, count: int, dtype: np.dtype) -> Ragged | None:
    """Lines of valid JSON, if each is a list such as [1, 2] or [1,2]."""
    stops = np.flatnonzero((buffer == _COMMA) | (buffer == _END_OF_LIST))
    lasts = np.flatnonzero(buffer.take(stops) == _END_OF_LIST)
    if not 0 < len(lasts) == count or (buffer.take(stops[lasts] + 1) != LF).any():
        return None
    starts = np.concatenate([[0], stops[:-1]]) + 1
    starts[lasts[:-1] + 1] += 2
    starts += buffer.take(starts) == SPACE
    items, lengths = Bytes.from_spans(buffer, starts, stops - starts), np.diff(lasts, prepend=-1)
    if (is_empty := items.lengths[lasts] == 0).any():
        items, lengths = items[np.flatnonzero(items.lengths)], lengths - is_empty
    values, plain = plain_numbers(items, dtype)
    return Ragged(values, offsets_of(lengths)) if plain.all() else None


def _numbers(values: list[Any], dtype: np.dtype) -> np.ndarray | None:
    types = set(map(type, values))
    if not types <= ({bool} if dtype.kind == "b" else {int, float}):
        return None
    if types == ({float} if dtype.kind == "f" else {int}):
        with suppress(OverflowError), np.errstate(over="ignore"):
            wide = np.fromiter(values, np.float64 if dtype.kind == "f" else np.int64, len(values))
            column = wide.astype(dtype)
            exact = np.isfinite(column) if dtype.kind == "f" else column == wide
            if exact.all() and (dtype.kind != "u" or wide.min() >= 0):
                return column
    with suppress(OverflowError):
        return None if misfits(values, dtype) else np.array(values, dtype)
    return None
