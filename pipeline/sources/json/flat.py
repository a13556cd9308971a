"""JSON lines that all have one flat shape, as a program writes them, parsed without objects.

The first line gives a template: the text between its strings and numbers. If every line has that
text in the same places among its quotes, the values are spans of the buffer. Anything else is
left to a JSON library.
"""

import re
from collections.abc import Mapping

import numpy as np

from pipeline.columns import Bytes, Text
from pipeline.columns.joining import interleaved
from pipeline.columns.values import Column
from pipeline.sources.json.strings import find_escapes, unescaped
from pipeline.sources.tables.fields import QUOTE
from pipeline.sources.tables.numbers import plain_numbers

_KEY = re.compile(rb' *([{,]) *"([^"\\]*)" *: *')
_CLOSE = re.compile(rb" *} *")
_NOT_FLAT = re.compile(rb'[^\\]" *: *[\[{tfn]')  # Seen early, it saves the scans.
_MAX_KEYS = 64  # Each costs a dozen array operations a block.


def flat_columns(lines: Text, dtypes: Mapping[str, str], exact: bool) -> dict[str, Column] | None:
    """The columns, each "str" or of a numeric dtype. With `exact`, there may be no other keys.

    The lines hold no control character, and their buffer holds nothing else but line ends.
    """
    try:
        return _columns(lines, dtypes, exact)
    except ValueError:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("the lines do not have one flat shape")


def _columns(lines: Text, dtypes: Mapping[str, str], exact: bool) -> dict[str, Column]:
    _require(len(lines))
    buffer, first_line = lines.buffer, lines[0].encode()
    _require(_KEY.match(first_line) and not _NOT_FLAT.search(first_line))
    escapes, is_quote = find_escapes(buffer), buffer == QUOTE
    is_quote[1:][escapes.places] = False
    quotes: np.ndarray = np.flatnonzero(is_quote)
    del is_quote  # Its memory, still in the cache, serves the next pass.
    _require(len(quotes) % len(lines) == 0 and len(quotes) <= 4 * _MAX_KEYS * len(lines))
    quotes = quotes.reshape(len(lines), -1)
    keys, literals = _template(first_line, (quotes[0] - lines.starts[0]).tolist())
    _require(all(keys.get(name) == (dtype == "str") for name, dtype in dtypes.items()))
    _require(len(keys) == len(dtypes) or not exact)
    columns: dict[str, Column] = {}
    strings = {}
    for name, (starts, stops) in zip(keys, _value_spans(lines, quotes, literals), strict=True):
        if keys[name]:
            strings[name] = starts, stops
            continue
        field = Bytes.from_spans(buffer, starts, stops - starts)
        columns[name], plain = plain_numbers(field, np.dtype(dtypes.get(name, "float64")))
        _require(plain.all() and dtypes.get(name) != "bool")
    if strings:
        all_stops = interleaved([stops for _, stops in strings.values()])
        text, shifts = unescaped(buffer, escapes, all_stops)
        # Only strings hold escapes, so each starts with the shift with which the last one stopped.
        shifts = np.concatenate([[0], shifts])
        for turn, (name, (starts, stops)) in enumerate(strings.items()):
            starts = starts - shifts[turn : -1 : len(strings)]
            lengths = stops - shifts[turn + 1 :: len(strings)] - starts
            columns[name] = Text.from_spans(text, starts, lengths)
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
        else:
            literal_start = at = len(line) - len(line[start:].lstrip(b"-.0123456789"))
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
