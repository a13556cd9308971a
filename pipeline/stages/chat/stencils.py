"""Renders a template once for each shape of conversation, and fills in the text of the others.

A template costs far more than tokenizing what it writes, and checking it doubles that. But most
templates only copy a message's text. For those, a conversation with a blank for each piece of text
is rendered and checked once, and the result is a stencil for all that have the same roles.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from pipeline.stages.chat.ids import Runs
from pipeline.stages.chat.messages import (
    OTHER_PARTS,
    REASONING,
    STANDARD_KEYS,
    ConversationError,
    Message,
    is_learned,
)
from pipeline.stages.chat.parts import BLANK, Markup

_BORDER = "\ufdd1"  # A noncharacter, which stands between the runs of a stencil.
_MOST_SHAPES = 4096


class _Stencil(NamedTuple):
    fill: Callable[..., str]
    sought: tuple[str, ...]  # The template would treat a text that holds one of these otherwise.


class Stencils:
    """`render` is the slow way, and `adapt` gives messages as that passes them to the template."""

    def __init__(
        self,
        template: str,
        variables: Mapping[str, Any],
        markup: Markup,
        adapt: Callable[[list[Message]], list[Message]],
        render: Callable[[list[Message]], Runs],
    ) -> None:
        self._template, self._variables, self._markup = template, variables, markup
        self._adapt, self._render = adapt, render
        self._known: dict[tuple[Any, ...], _Stencil | None] = {}
        self._seen: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Stencils, (self._template, self._variables, self._markup, self._adapt, self._render)

    @cached_property
    def _tracer(self) -> Any:
        from pipeline.stages.chat.tracing import Tracer  # It needs Jinja, which is optional.

        return Tracer(self._template, self._variables)

    def filled(self, messages: list[Message]) -> Runs | None:
        """The same as `render` gives, or None if no stencil is sure to give that."""
        shape: list[Any] = []
        texts: list[str] = []
        has_markup = bool(self._markup.words)
        for message in messages:
            text = message["content"]
            if len(message) == 2 and text and text.strip() is text:
                if not (has_markup and self._markup.is_in(text)):
                    shape.append(message["role"])
                    texts.append(text)
                    continue
            elif "tool_calls" in message or any(
                key in OTHER_PARTS or key in self._template
                for key in message.keys() - STANDARD_KEYS
            ):
                return None
            cuts = {k: self._markup.cut(message[k]) for k in (REASONING, "content") if k in message}
            texts += [piece for cut in cuts.values() for piece in cut[1::2]]
            around = tuple((key, tuple(cut[::2])) for key, cut in cuts.items())
            shape.append((message["role"], message.get("weight", 1), around))
        key = tuple(shape)
        stencil = self._known.get(key) or self._stencil(key)
        if stencil is None:
            return None
        joined = "".join(texts)
        for sought in stencil.sought:
            if sought in joined:
                return None
        return stencil.fill(*texts).split(_BORDER)

    def _stencil(self, shape: tuple[Any, ...]) -> _Stencil | None:
        """Makes a stencil when a shape comes for the second time, since many never do."""
        if len(self._seen) >= _MOST_SHAPES:
            self._known, self._seen = {}, set()
        if hash(shape) not in self._seen:
            self._seen.add(hash(shape))
            return None
        if shape in (known := self._known):
            return known[shape]
        return known.setdefault(shape, self._made(shape))

    def _made(self, shape: tuple[Any, ...]) -> _Stencil | None:
        messages, count = [], 0
        for each in shape:
            role, weight, around = (each, 1, [("content", ("", ""))]) if type(each) is str else each
            message = {"role": role} if weight else {"role": role, "weight": 0}
            for key, literals in around:
                blanks = [f"{BLANK}{count + i}{BLANK}" for i in range(len(literals) - 1)]
                pairs = zip(literals, [*blanks, ""], strict=True)
                message[key], count = "".join(map("".join, pairs)), count + len(blanks)
            messages.append(message)
        if not any(map(is_learned, messages)):
            return None
        try:
            runs = self._render(messages)
        except ConversationError:
            return None
        sought = self._tracer.sought(self._adapt(messages), "".join(runs))
        if sought is None:
            return None
        parts = _BORDER.join(runs).replace("{", "{{").replace("}", "}}").split(BLANK)
        parts[1::2] = [f"{{{number}}}" for number in parts[1::2]]
        # An answer's own EOS is taken off before it is rendered.
        sought |= {_BORDER, self._variables.get("eos_token") or _BORDER}
        return _Stencil("".join(parts).format, tuple(sought))
