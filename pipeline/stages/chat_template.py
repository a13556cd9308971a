"""Renders a conversation with a Hugging Face chat template, and finds the assistant's turns."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.spans import offsets_of
from pipeline.tokenizers.files import digest
from pipeline.tokenizers.rows import ids_from_lists

Message = dict[str, Any]
Span = tuple[int, int]  # Of characters.
Render = Callable[..., str]

# Noncharacters, which Unicode keeps for a program's own use. They never reach the tokenizer.
_OPEN, _CLOSE = "\ufdd0\ufdd1\ufdd0", "\ufdd0\ufdd2\ufdd0"
_MARKED = re.compile(f"{_OPEN}(.*?){_CLOSE}", re.DOTALL)
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_MAX_MARKUP = 64  # Characters that a template may put beside an answer, such as an empty thought.


class ConversationError(Exception):
    """A fault in one conversation. The stage adds where that lies."""


class Chat(NamedTuple):
    text: str
    turns: list[Span]  # What the model is to learn.


class ChatTemplate:
    """A `transformers` tokenizer with its template. `variables` are passed to the template."""

    def __init__(self, tokenizer: Any, template: str | None, variables: Mapping[str, Any]) -> None:
        if not all(hasattr(tokenizer, n) for n in ("apply_chat_template", "backend_tokenizer")):
            raise TypeError(
                "tokenize_chat needs a fast Hugging Face tokenizer, as from"
                f" transformers.AutoTokenizer.from_pretrained; not a {type(tokenizer).__name__}"
            )
        if not (template or tokenizer.chat_template):
            raise ValueError("tokenize_chat: this tokenizer has no template; pass chat_template=")
        if fixed := {"tokenize", "add_generation_prompt", "continue_final_message"} & {*variables}:
            raise TypeError(f"tokenize_chat decides {min(fixed)} itself; leave it out")
        self._tokenizer, self._variables = tokenizer, dict(variables)
        # Some tokenizers keep a second template for conversations with tools.
        self._templates = [tokenizer.get_chat_template(template, t) for t in (None, list[Any]())]
        self._marked = [_GENERATION.sub(_with_mark, each) for each in self._templates]
        # A copy, since calling the tokenizer elsewhere sets the original to pad and truncate.
        backend = tokenizer.backend_tokenizer
        self._backend = type(backend).from_str(backend.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        added = (t.content for t in self._backend.get_added_tokens_decoder().values())
        controls = sorted((text for text in added if text.strip()), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def identity(self) -> dict[str, Any]:
        settings = [self._templates, self._tokenizer.special_tokens_map, self._variables]
        return {
            "vocabulary": digest(self._backend.to_str().encode()),
            "template": digest(json.dumps(settings, sort_keys=True, default=str).encode()),
        }

    def __repr__(self) -> str:
        return f"ChatTemplate({self._tokenizer.name_or_path!r})"

    def render(self, messages: Any, tools: Any = None) -> Chat:
        messages, tools = _checked(messages), _tool_list(tools)
        spoken = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        learned = [messages[i].get("weight", 1) == 1 for i in spoken]
        if not any(learned):
            raise ConversationError("the conversation has no assistant turn to learn from")
        template, marked = self._templates[bool(tools)], self._marked[bool(tools)]
        if "tool_calls" not in template and any(map(_calls_tools, messages)):
            raise ConversationError("it has 'tool_calls', which this template would leave out")
        render = partial(self._apply, marked, tools)
        if marked != template:
            text, turns = _unmarked(render(messages))
            if not any(end > start for start, end in turns):
                raise ConversationError("the template's {% generation %} marks hold no text")
            if all(learned):
                return Chat(text, turns)
            if len(turns) != len(spoken):
                raise ConversationError("'weight' needs one {% generation %} mark for each turn")
        else:
            text = render(messages)
            turns = self._find_turns(text, messages, spoken, render)
        return Chat(text, [turn for turn, wanted in zip(turns, learned, strict=True) if wanted])

    def encode(self, chats: Sequence[Chat]) -> tuple[Ragged, np.ndarray]:
        """The ids, and a weight for each: 1 if any of its characters is in a turn."""
        # The template has written the special tokens already.
        encodings = self._backend.encode_batch([c.text for c in chats], add_special_tokens=False)
        ids = ids_from_lists([encoding.ids for encoding in encodings])
        pairs = chain.from_iterable(encoding.offsets for encoding in encodings)
        tokens = np.fromiter(chain.from_iterable(pairs), np.int64, 2 * len(ids.values))
        bases = offsets_of(np.array([len(chat.text) for chat in chats]))[:-1]
        tokens = tokens.reshape(-1, 2) + np.repeat(bases, ids.lengths)[:, None]
        turns = np.array([turn for chat in chats for turn in chat.turns])
        turns += np.repeat(bases, [len(chat.turns) for chat in chats])[:, None]
        begun = np.searchsorted(turns[:, 0], tokens[:, 1], "left")
        ended = np.searchsorted(turns[:, 1], tokens[:, 0], "right")
        return ids, (begun > ended).astype(np.float32)

    def _apply(
        self, template: str, tools: Any, messages: list[Message], prompt: bool = False
    ) -> str:
        options = {**self._variables, **({"tools": tools} if tools else {})}
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                add_generation_prompt=prompt,
                tokenize=False,
                **options,
            )
        except ImportError:
            raise
        except Exception as error:  # A template is a program, and fails in any way it likes.
            raise ConversationError(f"the chat template fails on it: {error}") from error

    # Templates without {% generation %}.

    def _find_turns(
        self, text: str, messages: list[Message], spoken: list[int], render: Render
    ) -> list[Span]:
        # One more rendering finds all the answers that are text. Any other turn takes two.
        answers = _find_answers(text, messages, spoken, render)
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
        render = partial(self._apply, self._templates[0], None)
        try:
            bare, asking = render([question]), render([question], prompt=True)
            _, _, footer = render([question, answer]).partition(_OPEN)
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


def _with_mark(tag: re.Match[str]) -> str:
    """A generation tag that also writes a mark, and trims the same whitespace as before."""
    left, end, right = tag.groups("")
    mark = _CLOSE if end else _OPEN
    return f"{{%{left} if true %}}{mark}{{% endif %}}{{% {end}generation {right}%}}"


def _unmarked(marked: str) -> tuple[str, list[Span]]:
    """The text without its marks, and the spans of it that they enclosed."""
    parts = [part.replace(_OPEN, "") for part in _MARKED.split(marked)]
    ends = list(accumulate(map(len, parts)))
    return "".join(parts), list(zip(ends[::2], ends[1::2], strict=False))


def _find_answers(
    text: str, messages: list[Message], spoken: list[int], render: Render
) -> dict[int, Span]:
    """Where the turns' answers lie, found by rendering them with marks on."""
    found = {i: message for i in spoken if (message := _with_marks(messages[i]))}
    marked = [found.get(i, message) for i, message in enumerate(messages)]
    same, spans = _unmarked(render(marked)) if found else (text, [])
    if same == text and len(spans) < len(found):
        raise ConversationError("the template leaves out the content of the assistant's turn")
    return dict(zip(found, spans, strict=True)) if (same, len(spans)) == (text, len(found)) else {}


def _with_marks(message: Message) -> Message | None:
    """Closes a mark after the answer, and opens one wherever a template might begin the turn."""
    if not isinstance(message.get("content"), str) or _calls_tools(message):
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


def _calls_tools(message: Message) -> bool:
    return len(message.get("tool_calls", ())) > 0


def _checked(messages: Any) -> list[Message]:
    if not isinstance(messages, list | tuple | np.ndarray):
        raise ConversationError(f"a conversation is a list of messages, not {messages!r:.60}")
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ConversationError(
                f"message {number} must be a dict with a 'role' and a 'content', not"
                f" {message!r:.60}; map() other layouts to that"
            )
        # Parquet gives every message every key.
        message = {key: value for key, value in message.items() if value is not None}
        if message.keys() <= {"role", "name", "weight"}:
            raise ConversationError(f"message {number} has no 'content'")
        if message.get("weight", 1) not in (0, 1):
            raise ConversationError(f"the 'weight' of message {number} must be 0 or 1")
        checked.append(message)
    return checked


def _tool_list(tools: Any) -> list[Any]:
    try:
        tools = json.loads(tools or "null") if isinstance(tools, str) else tools
        return [] if tools is None else list(tools)
    except (ValueError, TypeError) as error:
        raise ConversationError(f"'tools' must be a list, or the JSON of one: {error}") from None
