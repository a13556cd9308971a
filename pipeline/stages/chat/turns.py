"""Finds the assistant's turns in the text that a chat template makes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate

from pipeline.stages.chat.messages import ConversationError, Message, calls_tools

Span = tuple[int, int]  # Of characters.
Render = Callable[..., str]

# Noncharacters, which Unicode keeps for a program's own use. They never reach the tokenizer.
_OPEN, _CLOSE = "\ufdd0\ufdd1\ufdd0", "\ufdd0\ufdd2\ufdd0"
_MARKED = re.compile(f"{_OPEN}(.*?){_CLOSE}", re.DOTALL)
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_PLAIN_KEYS = {"role", "content", "weight"}
_MAX_MARKUP = 64  # Characters that a template may put beside an answer, such as an empty thought.


class TurnFinder:
    """For a template without {% generation %}. `controls` are the tokens that may end a turn."""

    def __init__(self, render: Render, controls: Iterable[str]) -> None:
        self._render = render
        controls = sorted((text for text in controls if text.strip()), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def find(
        self, text: str, messages: list[Message], spoken: list[int], render: Render
    ) -> list[Span]:
        # If need be, one more rendering finds all the answers that are text. Other turns take two.
        answers = self._framed_answers(text, messages, spoken)
        answers = answers or _find_answers(text, messages, spoken, render)
        turns: list[Span] = []
        for i in spoken:
            done = turns[-1][1] if turns else 0
            turn = self._turn_around(text, answers[i], done) if i in answers else None
            turn = turn or self._turn_by_prefix(text, messages, i, render)
            if turn is None or turn[0] < done:
                raise ConversationError(
                    f"cannot find the assistant's turn (message {i + 1}) in the text that the"
                    " template makes; pass a chat_template= that puts {% generation %} and"
                    " {% endgeneration %} around each of the assistant's turns"
                )
            turns.append(turn)
        return turns

    def _framed_answers(
        self, text: str, messages: list[Message], spoken: list[int]
    ) -> dict[int, Span]:
        """Where the answers lie, if each stands alone in its frame and there is no other frame."""
        (header, footer), answers, end = self._frame, {}, 0
        if not (header and footer) or text.count(header) != len(spoken):
            return {}
        for i in spoken:
            at, answer = text.find(header, end), _plain_answer(messages[i])
            if at < 0 or not (answer and text.startswith(answer + footer, at + len(header))):
                return {}
            end = at + len(header) + len(answer)
            answers[i] = at + len(header), end
        return answers

    def _turn_around(self, text: str, answer: Span, done: int) -> Span | None:
        """Widens an answer back to the request for it, and on to the token that ends the turn."""
        (start, end), (header, footer) = answer, self._frame
        control = self._control.search(text, end)
        at = text.find(footer, end, end + len(footer) + _MAX_MARKUP) if footer else -1
        if at >= 0 and not text[end:at].strip():
            end = at + len(footer)
        elif control and not text[end : control.start()].strip():
            end = control.end()
        elif end < len(text):
            return None
        # The header may overlap the turn, where it opens a thought.
        earliest = max(done, start - len(header) - _MAX_MARKUP)
        at = text.rfind(header, earliest, start + len(header) - 1)
        if header and at >= 0 and not (footer and footer in text[at + len(header) : start]):
            start = at + len(header)
        return start, end

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """What the template adds to ask for an answer, and what it adds after one."""
        question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": _OPEN}
        try:
            bare, asking = self._render([question]), self._render([question], prompt=True)
            _, _, footer = self._render([question, answer]).partition(_OPEN)
        except ConversationError:
            return "", ""
        return asking[len(bare) :] if asking.startswith(bare) else "", footer.strip()

    def _turn_by_prefix(
        self, text: str, messages: list[Message], i: int, render: Render
    ) -> Span | None:
        """What the turn adds to the conversation so far and the request for an answer."""
        if i == 0:
            return None
        before, through = render(messages[:i], prompt=True), render(messages[: i + 1])
        if not (text.startswith(before) and through.startswith(before)):
            return None
        turn = through[len(before) :]
        *_, last = None, *self._control.finditer(turn)
        if last and not turn[last.end() :].strip():
            turn = turn[: last.end()]  # The model stops here, before any line break.
        if turn and text.startswith(turn, len(before)):
            return len(before), len(before) + len(turn)
        # Templates of reasoning models open the last turn with a block that earlier ones lack.
        end = text.find(last.group(), len(before)) + len(last.group()) if last else 0
        return (
            (len(before), end)
            if end > len(before) and turn.endswith(text[len(before) : end])
            else None
        )


def with_generation_marks(template: str) -> str:
    """The template, made to write marks around what its {% generation %} tags enclose."""
    return _GENERATION.sub(_marked_tag, template)


def _marked_tag(tag: re.Match[str]) -> str:
    """A generation tag that also writes a mark, and trims the same whitespace as before."""
    left, end, right = tag.groups("")
    mark = _CLOSE if end else _OPEN
    return f"{{%{left} if true %}}{mark}{{% endif %}}{{% {end}generation {right}%}}"


def unmarked(marked: str) -> tuple[str, list[Span]]:
    """The text without its marks, and the spans of it that they enclosed."""
    parts = [part.replace(_OPEN, "") for part in _MARKED.split(marked)]
    ends = list(accumulate(map(len, parts)))
    return "".join(parts), list(zip(ends[::2], ends[1::2], strict=False))


def _find_answers(
    text: str, messages: list[Message], spoken: list[int], render: Render
) -> dict[int, Span]:
    """Where the turns' answers lie, found by rendering them with marks on."""
    found = {i: message for i in spoken if (message := _marked_message(messages[i]))}
    marked = [found.get(i, message) for i, message in enumerate(messages)]
    same, spans = unmarked(render(marked)) if found else (text, [])
    if same == text and len(spans) < len(found):
        raise ConversationError("the template leaves out the content of the assistant's turn")
    return dict(zip(found, spans, strict=True)) if (same, len(spans)) == (text, len(found)) else {}


def _plain_answer(message: Message) -> str:
    """The content of a turn that has nothing else, or an empty string."""
    content = message.get("content")
    if message.keys() <= _PLAIN_KEYS and isinstance(content, str) and "think>" not in content:
        return content.strip()
    return ""


def _marked_message(message: Message) -> Message | None:
    """Closes a mark after the answer, and opens one wherever a template might begin the turn."""
    if not isinstance(message.get("content"), str) or calls_tools(message):
        return None
    thought, closing, answer = message["content"].rpartition("</think>")
    if not answer.strip():
        return None
    thought = "<think>".join(map(_opened, thought.split("<think>", 1)))
    if thought.lstrip().startswith("<think>"):
        thought = _opened(thought)
    end = len(answer.rstrip())
    thoughts = {
        key: _opened(message[key]) for key in _THOUGHTS if isinstance(message.get(key), str)
    }
    content = thought + closing + _opened(answer[:end]) + _CLOSE + answer[end:]
    return {**message, **thoughts, "content": content}


def _opened(text: str) -> str:
    """The mark goes inside any whitespace, so that a template can still trim that."""
    rest = text.lstrip()
    return text.removesuffix(rest) + _OPEN + rest if rest else text
