"""Checks of arguments and columns, shared so that every message reads the same."""

from collections.abc import Collection, Iterable, Mapping
from math import inf
from numbers import Integral, Real
from typing import Any

from pipeline.columns.values import Kind


def whole(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as a Python int, which JSON can hold."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def optional_whole(name: str, value: Any, least: int | None = 1) -> int | None:
    return None if value is None else whole(name, value, least)


def positive(name: str, value: Any) -> float:
    """`value` as a Python int if it is of an integer type, and otherwise as a float."""
    if isinstance(value, Integral):
        return whole(name, value)
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < inf:
        raise ValueError(f"{name} must be finite and above 0, not {value}")
    return float(value)


def chance(name: str, value: Any) -> float:
    """`value` as a float, which must be a probability."""
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must lie in 0 to 1, not {float(value)}")
    return float(value)


def by_column(name: str, value: Any) -> dict[str, Any]:
    if value is not None and not hasattr(value, "items"):
        raise TypeError(f"{name} must be a dict by column name, not {type(value).__name__}")
    return {} if value is None else dict(value.items())


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def need_columns(stage: str, names: Iterable[str], kinds: Mapping[str, Kind] | None) -> None:
    """`kinds` is None while the columns are unknown; the check runs again on the data."""
    for name in names:
        if kinds is not None and name not in kinds:
            raise ValueError(f"{stage}: there is no column {name!r}; there are {list(kinds)}")


def need_sequences(stage: str, names: Collection[str], kinds: Mapping[str, Kind] | None) -> None:
    need_columns(stage, names, kinds)
    for name in names:
        if kinds is not None and kinds[name] in ("text", "bytes"):
            advice = "call tokenize() first" if kinds[name] == "text" else "map() it to numbers"
            raise ValueError(f"{stage}: column {name!r} holds {kinds[name]}, not ids; {advice}")
