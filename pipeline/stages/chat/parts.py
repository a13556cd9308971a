"""Finds each part of a conversation in the rendered text, or says which one is missing.

The conversation is rendered a second time with a numbered mark on either side of each piece of
text. The marks show where a piece went, and whether the template dropped, repeated or changed it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from pipeline.sources.bad_records import shown
from pipeline.stages.chat.messages import (
    OTHER_PARTS,
    REASONING,
    ConversationError,
    Message,
    decoded,
)

Span = tuple[int, int]  # Of characters.

BLANK = "\ufdd0"  # A noncharacter. In a stencil, a number between two of these stands for a piece.
# Marks are letters and digits, which no escaping changes. "G" is for {% generation %}.
_MARK = re.compile(r"Zq7(\d+|G)([ab])xJ")
_MENTIONED_THOUGHT = re.compile(r"[ `'\"]</think>")
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")


def _mark(number: int | str, closes: bool) -> str:
    return f"Zq7{number}{'ab'[closes]}xJ"


class Piece(NamedTuple):
    message: int
    part: str  # "content" or "reasoning".
    text: str


class Markup:
    """Cuts text at the tags and flags that a template looks for, such as `</think>`."""

    def __init__(self, template: str) -> None:
        tags = set(re.findall(r"</?\w+>", template))
        tags |= {"<think>"} if "</think>" in tags else set()
        flags = set(re.findall(r"""["'](/\w+)["']""", template))
        patterns = [*sorted(tags), *(rf"(?<!\S){flag}\b" for flag in sorted(flags))]
        self.words = tags | flags
        self._pattern = re.compile(f"({'|'.join(patterns) or '(?!)'})")

    def is_in(self, text: str) -> bool:
        return ("<" in text or "/" in text) and self._pattern.search(text) is not None

    def cut(self, text: str) -> list[str]:
        """Pieces at the odd places, and at the even places the markup and spaces around them.

        Those stay outside the marks, so the template can still find or trim them.
        """
        # A sentence that only mentions the tag must not be cut up into a thought and an answer.
        mentions = _MENTIONED_THOUGHT.search(text) and not text.lstrip().startswith("<think>")
        cut = [""]
        for number, run in enumerate([text] if mentions else self._pattern.split(text)):
            if number % 2 or not (piece := run.strip()):
                cut[-1] += run
            else:
                before, _, after = run.partition(piece)
                cut[-1] += before
                cut += [piece, after]
        return cut


def with_marks(messages: list[Message], markup: Markup) -> tuple[list[Message], list[Piece]]:
    pieces: list[Piece] = []
    marked = [dict(message) for message in messages]
    for number, message in enumerate(marked):
        for key in (REASONING, "content") if REASONING in message else ("content",):
            cut = markup.cut(message[key])
            answer = max((i for i in range(0, len(cut), 2) if "</think>" in cut[i]), default=0)
            for i in range(1, len(cut), 2):
                thinks = key == REASONING or (i < answer and message["role"] == "assistant")
                pieces.append(Piece(number, "reasoning" if thinks else "content", cut[i]))
                cut[i] = _mark(len(pieces) - 1, False) + cut[i] + _mark(len(pieces) - 1, True)
            message[key] = "".join(cut)
    return marked, pieces


def with_generation_marks(template: str) -> str:
    """The template, made to write marks around what its {% generation %} tags enclose."""

    def marked(tag: re.Match[str]) -> str:
        left, end, right = tag.groups("")  # The new tag trims the same whitespace as the old.
        return f"{{%{left} if true %}}{_mark('G', bool(end))}{{% endif {right}%}}"

    return _GENERATION.sub(marked, template)


class Rendering:
    """A text that was rendered with marks: the text without them, and what they enclosed."""

    def __init__(self, marked: str) -> None:
        self.generated: list[Span] = []
        self.spans: dict[int, list[Span]] = {}  # By the number of the piece.
        runs = _MARK.split(marked)
        self.text, at, opened = "".join(runs[::3]), 0, {}
        for run, name, side in zip(runs[::3], runs[1::3], runs[2::3], strict=False):
            at += len(run)
            if side == "a":
                opened[name] = at
            elif name in opened:
                found = self.generated if name == "G" else self.spans.setdefault(int(name), [])
                found.append((opened.pop(name), at))

    def extents(
        self, messages: list[Message], pieces: list[Piece], may_omit: Collection[str]
    ) -> dict[int, Span]:
        """From where to where the text of each message lies. Each piece must be there once."""
        extents: dict[int, Span] = {}
        for number, (index, part, text) in enumerate(pieces):
            spans, role = self.spans.get(number, ()), messages[index]["role"]
            if not spans and part in may_omit:
                continue
            # A tool's result may be written as a JSON string.
            allowed = _spellings(text) if role in ("tool", "ipython") else (text,)
            if len(spans) != 1 or self.text[slice(*spans[0])] not in allowed:
                raise _fault(len(spans), part, f"message {index + 1} ({role}), {shown(text)}")
            first, last = extents.get(index, spans[0])
            extents[index] = min(first, spans[0][0]), max(last, spans[0][1])
        return extents

    def quotes_json(self, messages: list[Message], extents: dict[int, Span]) -> list[int]:
        """The tools' results that are JSON already, and that the template has encoded again."""
        return [
            index
            for index, (start, end) in extents.items()
            if messages[index]["role"] in ("tool", "ipython")
            and self.text[start - 1 : start] == '"'
            and decoded(messages[index]["content"]) is not messages[index]["content"]
            and self.text[start:end] != messages[index]["content"].strip()
        ]


def _fault(count: int, part: str, place: str) -> ConversationError:
    verb = {0: "leaves out", 1: "changes"}.get(count, "repeats")
    remedy = "pass another chat_template=, or map() the conversation to what this one takes"
    if part == "reasoning" and not count:
        remedy = "pass a chat_template= that keeps it, or may_omit=['reasoning']"
    return ConversationError(f"the template {verb} the {part} of {place}; {remedy}")


def end_of_calls(text: str, window: Span, message: Message, number: int) -> int:
    """Where the last of a message's tool calls ends. Each must be whole within the window."""
    at, limit = window
    for count, call in enumerate(message.get("tool_calls", ()), 1):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        place = f"tool call {count} ({shown(name)}) of message {number}"
        ends = [_end_of(name, text, at, limit)]
        if not ends[0]:
            raise ConversationError(f"the template leaves out {place}")
        if isinstance(arguments, str):  # Text is right only as it is, and not encoded again.
            ends.append(text.find(arguments, at, limit) + 1 or None)
            lost = arguments if ends[-1] is None else None
        else:
            values = list(_leaves(arguments))
            ends += [_end_of(value, text, at, limit) for value in values]
            lost = values[ends.index(None) - 1] if None in ends else None
            if arguments and text.find(repr(arguments), at, limit) >= 0:
                ends, lost = [None], arguments
        if None in ends:
            raise ConversationError(
                f"the template leaves out or changes the arguments of {place}: {shown(lost)}"
            )
        at = max(filter(None, ends))
    return at


def check_tools(text: str, tools: list[Any]) -> None:
    """Each tool's name, description and parameters must be in the text."""
    for number, tool in enumerate(tools, 1):
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        names = _parameter_names(function)
        for value in (function.get("name"), function.get("description"), *names):
            if value and _end_of(value, text, 0, len(text)) is None:
                raise ConversationError(
                    f"the template leaves out {shown(value)} of tool {number} in 'tools'; pass a"
                    " chat_template= that describes tools, or may_omit=['tools']"
                )


def _parameter_names(function: dict[str, Any]) -> Collection[str]:
    """From OpenAI's or Anthropic's JSON schema, or from xLAM's dict of the parameters alone."""
    schema = decoded(function.get("parameters") or function.get("input_schema"))
    if not isinstance(schema, dict):
        return ()
    if "properties" in schema or isinstance(schema.get("type"), str):
        return schema.get("properties") or ()
    return [name for name, value in schema.items() if isinstance(value, dict)]


def check_other_parts(text: str, messages: list[Message], may_omit: Collection[str]) -> None:
    """What a message holds under a key that only some templates read must be in the text."""
    for number, message in enumerate(messages, 1):
        for key in filter(OTHER_PARTS.__contains__, message):
            part = OTHER_PARTS[key]
            values = () if part in may_omit else _leaves(decoded(message[key]), keys=False)
            if any(isinstance(v, str) and _end_of(v, text, 0, len(text)) is None for v in values):
                raise ConversationError(
                    f"the template leaves out the {key!r} of message {number}; pass a"
                    f" chat_template= that reads it{f', or may_omit={[part]}' if part else ''}"
                )


def _leaves(value: Any, keys: bool = True) -> Iterator[Any]:
    """The single values in JSON's lists and dicts, and perhaps the keys."""
    if isinstance(value, dict):
        value = [each for pair in value.items() for each in (pair if keys else pair[1:])]
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each, keys)
    else:
        yield value


def _spellings(value: Any) -> tuple[str, ...]:
    if not isinstance(value, str):
        return json.dumps(value, default=str), str(value)
    value = value.strip()
    return value, json.dumps(value, ensure_ascii=False)[1:-1], json.dumps(value)[1:-1]


def _end_of(value: Any, text: str, start: int, stop: int) -> int | None:
    """Where the value first ends in a range of the text, as itself or in JSON's spelling."""
    found = ((text.find(each, start, stop), each) for each in _spellings(value))
    return min((at + len(each) for at, each in found if at >= 0), default=None)
