"""Numbers written as text."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Text
from pipeline.sources.bad_records import BadRows, shown

_MAX_DIGITS = 18  # They fit an int64.
_POWERS = 10.0 ** np.arange(_MAX_DIGITS + 1)
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def parse_numbers(name: str, fields: Text, dtype: np.dtype) -> np.ndarray:
    """Raises `BadRows` for fields that are not numbers, or that `dtype` cannot hold."""
    values, plain = plain_numbers(fields, dtype)
    rest = np.flatnonzero(~plain)
    if not len(rest):
        return values
    texts = fields[rest].tolist()
    read: Callable[[str], Any] = {"f": _real, "b": _truth}.get(dtype.kind, _whole)
    numbers = list(map(read, texts))
    if bad := out_of_range(numbers, dtype):
        wanted = "true or false" if dtype.kind == "b" else f"a number that {dtype} can hold"
        form = ", written like -1234.5" * (dtype.kind == "f")
        raise BadRows(rest[bad], f"{name!r} is {shown(texts[bad[0]])}, not {wanted}{form}")
    values[rest] = numbers
    return values


def out_of_range(numbers: list[Any], dtype: np.dtype) -> list[int]:
    """The places of those Python numbers that are None or out of the range of `dtype`."""
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max) * (1 + float(np.finfo(dtype).eps) / 4)
        return [
            at
            for at, number in enumerate(numbers)
            if number is None or (abs(number) > most and abs(number) != float("inf"))
        ]
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return [
        at
        for at, number in enumerate(numbers)
        if number is None or not low <= number <= high or number % 1
    ]


def _real(text: str) -> float | None:
    try:
        return None if "_" in text else float(text)
    except ValueError:
        return None


def _whole(text: str) -> int | None:
    """Takes 12.0 and 1.2e1 too, as spreadsheets write them, and exactly."""
    from decimal import Decimal, InvalidOperation

    try:
        number = Decimal(text)
    except InvalidOperation:
        return None
    if "_" in text or not number.is_finite() or (number and number.adjusted() > 20):
        return None
    return int(number) if number == number.to_integral_value() else None


def _truth(text: str) -> bool | None:
    return _TRUTH.get(text.strip().lower())


def plain_numbers(fields: Bytes, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Reads fields such as 7 and -0.25 all at once. Returns values, and which of them hold.

    Each field that holds is a JSON number too, and its value is the one that `float` gives.
    """
    buffer, count = fields.buffer, len(fields)
    if not count or not len(buffer):
        return np.zeros(count, dtype), np.zeros(count, bool)
    negative = buffer.take(fields.starts, mode="clip") == ord("-")
    starts, lengths = fields.starts + negative, fields.lengths - negative
    plain = (lengths > 0) & (lengths <= _MAX_DIGITS)
    lengths = np.where(plain, lengths, 0).astype(np.uint8)
    # A row for each place in a field, so that every step works on contiguous bytes.
    places = np.arange(max(2, lengths.max()), dtype=np.uint8)[:, None]
    characters, inside = buffer.take(starts + places, mode="clip"), places < lengths
    digits = characters - np.uint8(ord("0"))
    is_digit, is_point = (digits < 10) & inside, (characters == ord(".")) & inside
    points = is_point.sum(axis=0, dtype=np.uint8)
    point_at = (is_point * places).sum(axis=0, dtype=np.uint8)
    decimals = np.where(points == 1, lengths - point_at - 1, 0)
    plain &= is_digit.sum(axis=0, dtype=np.uint8) + (decimals > 0) == lengths
    plain &= is_digit[0] & ~((digits[0] == 0) & is_digit[1])
    whole = np.zeros(count, np.int64)
    for factor, digit in zip(is_digit * np.uint8(9) + 1, digits * is_digit, strict=True):
        whole *= factor
        whole += digit
    if dtype.kind == "f":
        # Both are exact in a float64, so their quotient is rounded once.
        values = whole / _POWERS[decimals]
        plain &= (whole < 1 << 53) & (values <= np.finfo(dtype).max)
        return np.where(plain, np.where(negative, -values, values), 0).astype(dtype), plain
    values = np.where(negative, -whole, whole)
    converted = values.astype(dtype)
    return converted, plain & (points == 0) & (converted == values) & ((converted < 0) == negative)
