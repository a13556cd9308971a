"""Runs a template on a conversation of blanks, and watches what it does to them.

A stencil is right for any text only if the template's output depends on nothing in the text. So
every operation that could look into a string is watched. Copying and trimming are harmless. Looking
for a fixed string is harmless for the texts that lack it. Anything else rules the stencil out.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import wraps
from threading import Lock
from typing import Any

from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from pipeline.stages.chat.messages import Message
from pipeline.stages.chat.parts import BLANK, Rendering, with_generation_marks

_TRIMS = {"trim", "strip", "lstrip", "rstrip"}
_SEARCHES = {"startswith", "endswith", "split", "rsplit", "replace", "partition", "count"}
_COPIES = {"string", "safe", "default", "d"}
_TYPE_TESTS = {"string", "mapping", "iterable", "sequence", "defined", "undefined", "none"}
_TYPE_TESTS |= {"number", "boolean", "true", "false"}
# These take lists and dicts apart or put them together, and do not look at the strings in them.
_STRUCTURAL = {"length", "count", "list", "first", "last", "reverse", "items", "join", "map"}
_STRUCTURAL |= {"select", "reject", "selectattr", "rejectattr", "default", "d", "index"}
_COMPARISONS = {"eq", "ne", "equalto", "==", "!="}


class _Inspected(Exception):
    """The template does something to a text that a stencil cannot imitate."""


class Tracer(ImmutableSandboxedEnvironment):
    """Jinja as `transformers` sets it up, with every filter, test and method watched."""

    intercepted_binops = frozenset(("%", "*"))

    def __init__(self, template: str, variables: Mapping[str, Any]) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
            value, ensure_ascii=ensure_ascii, **options
        )
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        for table in (self.filters, self.tests):
            table.update({name: self._watched(name, each) for name, each in table.items()})
        self.filters.update(watch=self._watch, plain_length=len)
        self._source = with_generation_marks(template)
        self._variables = {"tools": None, "documents": None, **variables}
        self._compiled: Any = None
        self._sought: set[str] = set()
        self._lock = Lock()

    def sought(self, messages: list[Message], expected: str) -> set[str] | None:
        """The strings that the template looks for in the texts, or None if it does more."""
        with self._lock:
            self._sought = set()
            try:
                if self._compiled is None:
                    tree = _Watching().visit(self.parse(self._source))
                    self._compiled = self.from_string(tree.set_environment(self))
                text = self._compiled.render(
                    self._variables, messages=messages, add_generation_prompt=False
                )
            except Exception:  # The slow way is always right, and reports a template's faults.
                return None
            return self._sought if Rendering(text).text == expected else None

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        owner, name = getattr(owner, "__self__", None), getattr(owner, "__name__", "")
        if isinstance(owner, str):
            self._watch(args[0], name) if name == "join" else self._watch(owner, name, *args)
        elif isinstance(owner, list | tuple):
            self._watch(owner, "method", *args)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        return super().call_binop(context, operator, self._watch(left, operator, right), right)

    def _watched(self, name: str, function: Any) -> Callable[..., Any]:
        skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes these its context first.

        @wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._watch(args[skipped], name, *args[skipped + 1 :], *kwargs.values())
            return function(*args, **kwargs)

        return watched

    def _watch(self, value: Any, operation: str, *others: Any) -> Any:
        """Returns `value` if the operation gives the same for a blank as for a text."""
        if operation in _TYPE_TESTS or not _holds_blank([value, *others]):
            return value
        first = others[0] if others else None
        if operation in _COMPARISONS and not _holds_blank(value):
            self._watch(first, operation, value)
            return value
        if _holds_blank(others):
            harmless = operation in ("default", "d")
        elif not isinstance(value, str):
            is_key = operation == "contains" and isinstance(value, dict)
            is_other_type = operation in _COMPARISONS and not isinstance(first, list | dict)
            harmless = operation in _STRUCTURAL or is_key or is_other_type
        elif operation in _TRIMS:
            harmless = not (first or "").strip()
        elif operation in _COMPARISONS:
            harmless = not isinstance(first, str) or not first or self._seeks(first)
        elif operation in _SEARCHES or operation == "contains":
            harmless = isinstance(first, str) and self._seeks(first)
        else:
            harmless = operation in _COPIES
        if not harmless:
            raise _Inspected
        return value

    def _seeks(self, text: str) -> bool:
        # Whitespace around a text is not part of its blank, so a match may run over into that.
        self._sought.update(text.split() or [text])
        return not any(map(str.isdigit, text))  # A blank holds digits.


def _holds_blank(value: Any) -> bool:
    if isinstance(value, str):
        return BLANK in value
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return any(map(_holds_blank, value))
    return hasattr(value, "__next__")  # A generator cannot be looked into without using it up.


class _Watching(NodeTransformer):
    """Sends through the `watch` filter what Jinja would otherwise leave to Python's operators."""

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        node.node = _watch(node.node, "index")
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _watch(node.iter, "index")
        return node

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        left, operand = node.expr, node.ops[0]
        if (
            len(node.ops) == 1
            and isinstance(left, nodes.Filter)
            and left.name == "length"
            and left.node is not None
            and operand.expr == nodes.Const(0)
        ):  # Only asks whether the value is empty, which no text with a blank is.
            left.node = self.visit(left.node)
            left.name = "plain_length"
            return node
        self.generic_visit(node)
        before = node.expr
        for operand in node.ops:
            value = operand.expr
            operation = "contains" if operand.op in ("in", "notin") else operand.op
            operand.expr, before = _watch(value, operation, before), value
        return node


def _watch(value: Any, operation: str, *others: nodes.Expr) -> nodes.Filter:
    arguments = [nodes.Const(operation), *others]
    return nodes.Filter(value, "watch", arguments, [], None, None, lineno=value.lineno)
