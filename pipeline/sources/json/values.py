"""The values that one key has in many JSON records, as a column."""

from contextlib import suppress
from itertools import chain, compress
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.misfits import with_blanks
from pipeline.columns.spans import offsets_of
from pipeline.columns.values import Column, object_column
from pipeline.sources.json.types import ColumnType
from pipeline.sources.tables.numbers import out_of_range, plain_numbers

_COMMA, _END_OF_LIST, _SPACE, _LF = b",] \n"
_NO_ROWS = np.zeros(0, np.int64)


def column_of(values: list[Any], wanted: ColumnType, is_given: bool) -> tuple[Column, np.ndarray]:
    """The column, and the rows that are blank in it because their values do not fit.

    Only a dtype that the user has given may round an integer.
    """
    if wanted.dtype == "object":
        return object_column(values), _NO_ROWS
    if wanted.kind == "text":
        return _text(values)
    dtype = np.dtype(wanted.dtype)
    if wanted.kind == "fixed":
        return _numbers(values, dtype, is_given)
    lists = [value if type(value) is list else [None] for value in values]
    offsets = offsets_of(_lengths(lists))
    flat, bad_items = _numbers(list(chain.from_iterable(lists)), dtype, is_given)
    if not len(bad_items):
        return Ragged(flat, offsets), _NO_ROWS
    is_bad = np.zeros(len(values), bool)
    is_bad[np.searchsorted(offsets, bad_items, "right") - 1] = True
    return with_blanks(Ragged(flat, offsets)[~is_bad], is_bad), np.flatnonzero(is_bad)


def _lengths(values: list[Any]) -> np.ndarray:
    return np.fromiter(map(len, values), np.int64, len(values))


def _text(values: list[Any]) -> tuple[Text, np.ndarray]:
    try:
        rows, bad = list(map(str.encode, values)), _NO_ROWS
    except (TypeError, UnicodeEncodeError):
        encoded = list(map(_utf8, values))
        rows = [row or b"" for row in encoded]
        bad = np.flatnonzero([row is None for row in encoded])
    return Text(np.frombuffer(b"".join(rows), np.uint8), offsets_of(_lengths(rows))), bad


def _utf8(value: Any) -> bytes | None:
    try:
        return value.encode() if type(value) is str else None
    except UnicodeEncodeError:  # Half of a surrogate pair.
        return None


def _numbers(values: list[Any], dtype: np.dtype, may_round: bool) -> tuple[np.ndarray, np.ndarray]:
    types = set(map(type, values))
    if types == {{"f": float, "b": bool}.get(dtype.kind, int)}:  # Nearly always.
        with suppress(OverflowError), np.errstate(over="ignore"):
            wide = np.fromiter(values, np.float64 if dtype.kind == "f" else np.int64, len(values))
            column = wide.astype(dtype)
            exact = np.isfinite(column) if dtype.kind == "f" else column == wide
            if exact.all() and (dtype.kind != "u" or wide.min() >= 0):
                return column, _NO_ROWS
    allowed = (bool,) if dtype.kind == "b" else (int, float)
    numbers = [value if type(value) in allowed else None for value in values]
    is_bad = np.zeros(len(values), bool)
    is_bad[out_of_range(numbers, dtype)] = True
    if dtype.kind == "f" and not may_round:
        is_bad |= np.array(
            [type(number) is int and abs(number) > 2**53 for number in numbers], bool
        )
    column = np.zeros(len(values), dtype)
    column[~is_bad] = np.array(list(compress(numbers, ~is_bad)), dtype)
    return column, np.flatnonzero(is_bad)


def integer_lists(texts: list[Any], dtype: np.dtype) -> Ragged | None:
    """Parses pieces of valid JSON, if each is a list such as [1, 2] or [1,2] that fits `dtype`.

    For token ids this is several times quicker than making a Python object of each number.
    """
    buffer = np.frombuffer(b"\n".join([*texts, b""]), np.uint8)
    stops = np.flatnonzero((buffer == _COMMA) | (buffer == _END_OF_LIST))
    lasts = np.flatnonzero(buffer.take(stops) == _END_OF_LIST)
    if not 0 < len(lasts) == len(texts) or (buffer.take(stops[lasts] + 1) != _LF).any():
        return None
    starts = np.concatenate([[0], stops[:-1]]) + 1
    starts[lasts[:-1] + 1] += 2
    starts += buffer.take(starts) == _SPACE
    items, lengths = Bytes.from_spans(buffer, starts, stops - starts), np.diff(lasts, prepend=-1)
    if (is_empty := items.lengths[lasts] == 0).any():
        items, lengths = items[np.flatnonzero(items.lengths)], lengths - is_empty
    values, plain = plain_numbers(items, dtype)
    return Ragged(values, offsets_of(lengths)) if plain.all() else None
