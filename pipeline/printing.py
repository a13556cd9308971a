"""Keeps the text of each call that builds a dataset, so that it prints as it was written."""

import os
import reprlib
import textwrap
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar, cast

from pipeline.sources.files.paths import Url, is_url

F = TypeVar("F", bound=Callable[..., Any])

INDENT = "  "
_MOST_ITEMS = 8


def printed_as_called(function: F) -> F:
    """For a function that returns a new dataset, or a method of `Dataset` that does."""
    is_method = "." in function.__qualname__

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        dataset = function(*arguments, **keywords)
        earlier = arguments[0]._calls if is_method else ()
        text = call_text(function.__name__, arguments[is_method:], keywords)
        dataset._calls = (*earlier, text)
        return dataset

    return cast(F, call)


def call_text(name: str, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> str:
    shown = [*map(_shown, arguments), *(f"{key}={_shown(v)}" for key, v in keywords.items())]
    return f"{name}({', '.join(shown)})"


def _shown(value: Any) -> str:
    """Short, and safe to print: data and a URL's secrets are left out."""
    if hasattr(value, "_calls"):  # A dataset among the arguments.
        return ".".join(value._calls)
    if isinstance(value, str | os.PathLike):
        text = str(value)
        return repr(Url(text) if is_url(text) else text[:200])
    if isinstance(value, dict):
        return _listed("{}", value.values(), (f"{k!r}: {_shown(v)}" for k, v in value.items()))
    if isinstance(value, list | tuple):
        return _listed("[]" if isinstance(value, list) else "()", value, map(_shown, value))
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if value is None or isinstance(value, int | float | range) or not hasattr(value, "__len__"):
        return reprlib.repr(value) if type(value).__module__ == "builtins" else _short(value)
    return f"<{type(value).__name__}>"


def _short(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 and " at 0x" not in text else f"<{type(value).__name__}>"


def _listed(brackets: str, values: Any, shown: Any) -> str:
    if hasattr(next(iter(values), None), "_calls"):  # The sources of a mixture get a line each.
        lines = "".join(textwrap.indent(f"{each},\n", 2 * INDENT) for each in shown)
        return f"{brackets[0]}\n{lines}{brackets[1]}"
    first = [each for _, each in zip(range(_MOST_ITEMS), shown, strict=False)]
    return brackets[0] + ", ".join(first + ["..."] * (len(values) > _MOST_ITEMS)) + brackets[1]
