"""Finds where the assistant's turns begin and end in the text that a chat template makes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from pipeline.stages.chat.messages import ConversationError, Message, is_learned
from pipeline.stages.chat.parts import Rendering, Span, end_of_calls

Render = Callable[..., str]  # Takes messages, and `prompt=True` to ask for an answer.
_UNIT = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)  # A tag, a word or any other character.


class _Frame(NamedTuple):
    """What a template writes around an answer."""

    header: str = ""  # It asks for an answer, and may go on to open a thought.
    opening: str = ""  # The part of the header that every answer has.
    closings: tuple[str, ...] = ()  # They end the last answer and an earlier one.


class TurnFinder:
    """`added` tells for each of the tokenizer's added tokens whether it is a special one."""

    def __init__(self, render: Render, added: Mapping[str, bool], eos: str | None) -> None:
        self._render, self._added, self._eos = render, added, eos
        tokens = sorted((text for text in added if text.strip()), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def find(
        self,
        rendering: Rendering,
        messages: list[Message],
        extents: dict[int, Span],
        render_prefix: Callable[[int, bool], Rendering],
    ) -> list[Span]:
        """The turns to learn. `render_prefix(n, prompt)` renders the first n messages."""
        text, turns, done = rendering.text, [], 0
        # To render the conversation so far at every turn would take quadratic time.
        header_sizes: dict[str, int] = {}
        call_stop = None
        for i, window in _windows(messages, extents, len(text)):
            message, (earliest, limit) = messages[i], window
            earliest = max(earliest, done)
            first, last = extents.get(i, (limit, earliest))
            start = self._after_header(text, earliest, first)
            if start is None and (gap := text[earliest:first]) in header_sizes:
                start = earliest + header_sizes[gap]
            elif start is None:
                start = self._after_prompt(rendering, render_prefix, i, earliest, first)
                header_sizes |= {} if start is None else {gap: start - earliest}
            if start is None and i in extents and "tool_calls" not in message:
                start = first
            if start is None or not earliest <= start <= first <= limit:
                end_of_calls(text, window, message, i + 1)
                raise ConversationError(
                    f"cannot find the assistant's turn (message {i + 1}) in the text that the"
                    " template makes; pass a chat_template= that puts {% generation %} and"
                    " {% endgeneration %} around each of the assistant's turns"
                )
            last = max(last, end_of_calls(text, (start, limit), message, i + 1))
            end = self._after_closing(text, last, limit)
            if end is None and "tool_calls" in message:
                # A call has a stop token of its own, which ends a conversation that is cut there.
                call_stop = call_stop or self._last_stop(render_prefix(i + 1, False).text)
                at = text.find(call_stop, last, limit) if call_stop else -1
                end = at + len(call_stop) if at >= 0 else None
            if end is None and self._frame.closings:
                end = next((stop.end() for stop in self._stops(text, last, limit)), None)
            if is_learned(message):
                if end is None:
                    raise _no_stop(i)
                turns.append((start, end))
            done = end or last
        return turns

    def generated(
        self, rendering: Rendering, messages: list[Message], extents: dict[int, Span]
    ) -> list[Span]:
        """What the template's {% generation %} tags enclose, in the turns to learn."""
        text, spans, turns, done = rendering.text, rendering.generated[::-1], [], 0
        windows = list(_windows(messages, extents, len(text)))
        one_each = len(spans) == len(windows)
        for i, (earliest, limit) in windows:
            own = [spans.pop()] if one_each else []
            while not one_each and spans and spans[-1][1] <= limit:
                own.append(spans.pop())
            last = end_of_calls(text, (max(earliest, done), limit), messages[i], i + 1)
            done = max(last, extents.get(i, (0, 0))[1])
            _check_are_apart(own, i, messages, extents)
            if is_learned(messages[i]) and (own := [span for span in own if span[1] > span[0]]):
                if not any(any(self._stops(text, max(a, done), b)) for a, b in own):
                    raise _no_stop(i)
                turns += own
        if not turns:
            raise ConversationError("the template's {% generation %} marks hold no text")
        return turns

    def without_own_eos(self, message: Message) -> Message:
        """The message, less an EOS at the end of an answer that the template closes with one."""
        content, eos = message["content"].rstrip(), self._eos
        if not (message["role"] == "assistant" and eos and content.endswith(eos)):
            return message
        is_added = any(closing.startswith(eos) for closing in self._frame.closings)
        return {**message, "content": content.removesuffix(eos)} if is_added else message

    def _after_header(self, text: str, earliest: int, latest: int) -> int | None:
        header, opening, _ = self._frame
        at = text.find(opening, earliest, latest) if opening else -1
        return None if at < 0 else at + len(self._shared(header, text[at:latest]))

    def _after_prompt(
        self,
        rendering: Rendering,
        render_prefix: Callable[[int, bool], Rendering],
        i: int,
        earliest: int,
        latest: int,
    ) -> int | None:
        """Where the text stops agreeing with what the model is given to produce this turn."""
        if i == 0:
            return None
        asking = render_prefix(i, True)
        # Earlier text may differ, as where tools are listed before the last question.
        shared = [number for number in asking.spans if number in rendering.spans]
        anchor = max(shared, key=asking.spans.__getitem__, default=None)
        own, at = (0, 0) if anchor is None else (r.spans[anchor][0][1] for r in (asking, rendering))
        at += len(self._shared(asking.text[own:], rendering.text[at:latest]))
        return at if at >= earliest else None

    def _after_closing(self, text: str, earliest: int, limit: int) -> int | None:
        if self._frame.opening and (at := text.find(self._frame.opening, earliest, limit)) >= 0:
            limit = at
        found = ((text.find(each, earliest, limit), each) for each in self._frame.closings)
        return next((at + len(each) for at, each in found if at >= 0), None)

    def _stops(self, text: str, start: int, end: int) -> Iterator[re.Match[str]]:
        """The tokens at which generation can stop. `</think>` and its like are not special."""
        for token in self._token.finditer(text, start, end):
            if self._added[token[0]] or token[0] in self._closing_tokens:
                yield token

    def _last_stop(self, text: str) -> str:
        stops = [stop[0] for stop in self._stops(text, 0, len(text))]
        return stops[-1] if stops and text.rstrip().endswith(stops[-1]) else ""

    @cached_property
    def _closing_tokens(self) -> list[str]:
        return [token for each in self._frame.closings for token in self._token.findall(each)]

    @cached_property
    def _frame(self) -> _Frame:
        texts = ["Qa7x", "Aa7x", "Qb7x", "Ab7x"]
        chat = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
        try:
            bare, asking = self._render(chat[:1]), self._render(chat[:1], prompt=True)
            footer = self._render(chat[:2]).partition(texts[1])[2]
        except ConversationError:
            return _Frame()
        try:
            longer = self._render(chat)
        except ConversationError:  # The template takes one exchange only.
            longer = self._render(chat[:2])
        header = asking[len(self._shared(bare, asking)) :]
        before, _, after = longer.partition(texts[0])[2].partition(texts[1])
        openings = (self._shared(header, before[at:]) for at in range(len(before)))
        opening = max(openings, key=len, default="")
        footers = (footer, self._shared(footer, after))
        closings = (self._through_stop(each, has_header=bool(header)) for each in footers)
        return _Frame(header, opening if opening.strip() else "", tuple(filter(None, closings)))

    def _through_stop(self, footer: str, has_header: bool) -> str:
        """A footer as far as its EOS, or else its last added token.

        Some templates ask for an answer unbidden, so their footer runs on into the next header.
        """
        tokens = list(self._token.finditer(footer))
        ends = [token for token in tokens if token[0] == self._eos]
        ends = ends or (tokens[-1:] if has_header else tokens[:1])
        return footer[: ends[0].end()].lstrip() if ends else ""

    def _shared(self, one: str, other: str) -> str:
        """The start that two texts share, without half of a token, tag or word at its end."""
        at = 0
        while at < len(one):
            unit = self._token.match(one, at) or _UNIT.match(one, at)
            if unit is None or not other.startswith(unit[0], at):
                break
            at = unit.end()
        return one[:at]


def _windows(
    messages: list[Message], extents: dict[int, Span], size: int
) -> Iterator[tuple[int, Span]]:
    """Each assistant's turn, and the gap between the texts of the messages on either side."""
    limits = [size] * len(messages)
    for i in range(len(messages) - 1, 0, -1):
        # A template may move the system prompt anywhere, so that is no limit.
        bounds = i in extents and messages[i]["role"] != "system"
        limits[i - 1] = extents[i][0] if bounds else limits[i]
    earliest = 0
    for i, message in enumerate(messages):
        if message["role"] == "assistant":
            yield i, (earliest, limits[i])
        if i in extents and message["role"] != "system":
            earliest = extents[i][1]


def _check_are_apart(
    spans: list[Span], index: int, messages: list[Message], extents: dict[int, Span]
) -> None:
    """Some templates make one turn of several answers in a row, which is learned whole or not."""
    for other in range(index - 1, -1, -1):
        if messages[other]["role"] != "assistant":
            break
        is_joined = other in extents and any(start < extents[other][1] for start, _ in spans)
        if is_joined and is_learned(messages[other]) != is_learned(messages[index]):
            raise ConversationError(
                f"the template makes one turn of messages {other + 1} and {index + 1}, of which"
                " only one is to be learned, but a turn is learned whole or not"
            )


def _no_stop(index: int) -> ConversationError:
    return ConversationError(
        f"the answer in message {index + 1} would teach no stop token, so the model would never"
        " learn to end its turn. Pass a chat_template= that closes each answer with one of this"
        " tokenizer's special tokens, inside the {% generation %} marks if it has those"
    )
