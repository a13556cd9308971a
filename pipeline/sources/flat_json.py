"""JSON lines that all have one flat shape, as a program writes them, parsed without objects.

The first line gives a template: the text between its strings and numbers. If every line has that
text in the same places among its quotes, the values are spans of the buffer. Anything else is
left to a JSON library.
"""

import re
from collections.abc import Mapping

import numpy as np

from pipeline.columns import Bytes, Text
from pipeline.columns.spans import span_indices
from pipeline.engine.values import Column
from pipeline.sources.numbers import plain_numbers
from pipeline.sources.quotes import QUOTE, runs_of, without

_BACKSLASH = ord("\\")
_KEY = re.compile(rb' *([{,]) *"([^"\\]*)" *: *')
_NUMBER = re.compile(rb"[-.0-9]+")
_CLOSE = re.compile(rb" *} *")
_NOT_FLAT = re.compile(rb'[^\\]" *: *[\[{tfn]')  # Seen early, it saves the scans.
_MAX_KEYS = 64  # Each costs a dozen array operations a block.

_ESCAPED = np.zeros(256, np.uint8)
_ESCAPED[list(b'"\\/bfnrtu')] = list(b'"\\/\b\f\n\r\tu')
_HEX = np.full(256, -(1 << 20), np.int32)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


class _Irregular(Exception):
    pass


def flat_columns(lines: Text, dtypes: Mapping[str, str], exact: bool) -> dict[str, Column] | None:
    """The columns, each "str" or of a numeric dtype. With `exact`, there may be no other keys."""
    try:
        return _columns(lines, dtypes, exact)
    except _Irregular:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _Irregular


def _columns(lines: Text, dtypes: Mapping[str, str], exact: bool) -> dict[str, Column]:
    _require(len(lines))
    buffer, ends = lines.buffer, lines.starts + lines.lengths
    first_line = buffer[lines.starts[0] : ends[0]].tobytes()
    _require(_KEY.match(first_line) and not _NOT_FLAT.search(first_line))
    escapes = _escapes(buffer)
    quotes: np.ndarray = np.flatnonzero(buffer == QUOTE)
    if len(escapes):
        quotes = np.delete(
            quotes, np.searchsorted(quotes, escapes[buffer[escapes + 1] == QUOTE] + 1)
        )
    _require(len(quotes) % len(lines) == 0 and len(quotes) <= 4 * _MAX_KEYS * len(lines))
    quotes = quotes.reshape(len(lines), -1)
    keys, literals = _template(first_line, (quotes[0] - lines.starts[0]).tolist())
    _require(all(keys.get(name) == (dtype == "str") for name, dtype in dtypes.items()))
    _require(len(keys) == len(dtypes) or not exact)
    spans = _value_spans(lines, quotes, literals)
    # No control character is in a line if they all lie between the lines.
    gaps = buffer[span_indices(ends, np.append(lines.starts[1:], len(buffer)) - ends)]
    _require(np.count_nonzero(buffer[lines.starts[0] :] < 0x20) == np.count_nonzero(gaps < 0x20))
    text, dropped = _unescaped(buffer, escapes)
    columns: dict[str, Column] = {}
    for (name, is_string), (starts, stops) in zip(keys.items(), spans, strict=True):
        if not is_string:
            field = Bytes.from_spans(buffer, starts, stops - starts)
            columns[name], plain = plain_numbers(field, np.dtype(dtypes.get(name, "float64")))
            _require(plain.all() and dtypes.get(name) != "bool")
        elif name in dtypes:
            starts = starts - np.searchsorted(dropped, starts)
            stops = stops - np.searchsorted(dropped, stops)
            columns[name] = Text.from_spans(text, starts, stops - starts)
    return {name: columns[name] for name in dtypes}


def _template(line: bytes, quotes: list[int]) -> tuple[dict[str, bool], list[bytes]]:
    """Whether each key has a string, and the text before, between and after the values."""
    keys: dict[str, bool] = {}
    literals, closing = [], dict(zip(quotes[::2], quotes[1::2], strict=False))
    at = literal_start = 0
    while key := _KEY.match(line, at):
        name, start = key[2].decode(), key.end()
        _require(key[1] == (b"," if keys else b"{") and name not in keys)
        keys[name] = start in closing
        literals.append(line[literal_start : start + keys[name]])
        if keys[name]:
            literal_start, at = closing[start], closing[start] + 1
        elif number := _NUMBER.match(line, start):
            literal_start = at = number.end()
        else:
            raise _Irregular
    _require(_CLOSE.fullmatch(line, at))
    literals.append(line[literal_start:])
    _require(b"".join(literals).count(b'"') == len(quotes))
    return keys, literals


def _value_spans(
    lines: Text, quotes: np.ndarray, literals: list[bytes]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Finds each literal by its first quote, and checks that it is there."""
    buffer, places, seen = lines.buffer, [], 0
    for literal in literals[:-1]:
        places.append(quotes[:, seen] - literal.index(b'"'))
        seen += literal.count(b'"')
    places.append(lines.starts + lines.lengths - len(literals[-1]))
    _require(np.array_equal(places[0], lines.starts))
    _require(b'"' not in literals[-1] or np.array_equal(places[-1], quotes[:, -1]))
    for place, literal in zip(places, literals, strict=True):
        windows = np.ndarray(len(buffer) - len(literal) + 1, f"V{len(literal)}", buffer, 0, (1,))
        _require(place.min() >= 0 and place.max() < len(windows))
        _require(windows[place].tobytes() == literal * len(place))
    return [(places[i] + len(literals[i]), places[i + 1]) for i in range(len(places) - 1)]


def _escapes(buffer: np.ndarray) -> np.ndarray:
    """The places of the backslashes that are not themselves escaped."""
    places = np.flatnonzero(buffer == _BACKSLASH)
    if (places[1:] - places[:-1] > 1).all():
        return places
    starts, lengths = runs_of(places)
    return places[(places - np.repeat(starts, lengths)) & 1 == 0]


def _unescaped(buffer: np.ndarray, escapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The buffer with each escape as the UTF-8 that it stands for, and the places dropped."""
    if not len(escapes):
        return buffer, escapes
    letters = _ESCAPED[buffer[escapes + 1]]
    _require(letters.all())
    text, dropped = buffer.copy(), escapes
    text[escapes + 1] = letters
    if len(coded := np.flatnonzero(letters == ord("u"))):
        surplus = np.ones(len(escapes), np.int64)
        surplus[coded] = 6 - _write_code_points(buffer, escapes[coded], text)
        dropped = span_indices(escapes, surplus)
    return without(text, dropped), dropped


def _write_code_points(buffer: np.ndarray, places: np.ndarray, text: np.ndarray) -> np.ndarray:
    """Writes each \\uXXXX as UTF-8 that ends where it ends. Returns the number of bytes."""
    digits = [_HEX[buffer.take(places + at, mode="clip")].astype(np.int64) for at in range(2, 6)]
    codes = digits[0] * 4096 + digits[1] * 256 + digits[2] * 16 + digits[3]
    _require(codes.min() >= 0)
    high, low = np.flatnonzero(codes >> 10 == 0x36), np.flatnonzero(codes >> 10 == 0x37)
    _require(np.array_equal(places[high] + 6, places[low]))
    codes[low] = 0x10000 + ((codes[high] & 0x3FF) << 10) + (codes[low] & 0x3FF)
    sizes = 1 + (codes >= 0x80) + (codes >= 0x800) + (codes >= 0x10000)
    for back in range(int(sizes.max()) - 1):
        text[places + 5 - back] = 0x80 | codes >> 6 * back & 0x3F
    text[places + 6 - sizes] = np.array([0, 0, 0xC0, 0xE0, 0xF0])[sizes] | codes >> 6 * (sizes - 1)
    sizes[high] = 0
    return sizes
