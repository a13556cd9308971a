"""Finds the conversation in a record, in whichever columns its file keeps that."""

import re
from collections.abc import Container, Mapping
from typing import Any

from pipeline.sources.bad_records import shown
from pipeline.stages.chat.messages import (
    ConversationError,
    Message,
    decoded,
    is_message,
    is_repr,
    media_in,
    standard_messages,
    standard_tools,
)

INSTRUCTION, VARIABLES = "instruction", "chat_template_kwargs"
# One column holds a whole conversation. Of two, the first is a prompt and the second is learned.
LAYOUTS = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("prompt", "completion"),
    (INSTRUCTION, "output"),
    (INSTRUCTION, "response"),
)
_INPUTS = ("input", "context")  # They follow an instruction, in Alpaca and in Dolly.
_SYSTEMS = ("system", "system_prompt")
_PLACEHOLDER = re.compile(r"<(image|audio|video)>")


def chat_columns(record: Mapping[str, Any]) -> tuple[str, ...]:
    """The columns of the first of the usual layouts that the record fills, or none."""
    for layout in LAYOUTS:
        if record.get(layout[0]) is not None and record.get(layout[-1]) is not None:
            return layout
    return ()


def layouts_among(names: Container[str]) -> list[tuple[str, ...]]:
    return [layout for layout in LAYOUTS if all(name in names for name in layout)]


def columns_read(named: tuple[str, ...], names: Container[str]) -> tuple[str, ...]:
    """The columns that go into the conversation, given those that the user named, if any."""
    layout = named or next(iter(layouts_among(names)), ())
    own = (*_INPUTS, "history") if _is_instruction(layout) else ()
    return (*layout, *own, *_SYSTEMS, "tools", "functions", VARIABLES)


def _is_instruction(columns: tuple[str, ...]) -> bool:
    """Whether the prompt is an instruction, to which other columns may belong."""
    return len(columns) == 2 and columns[0] == INSTRUCTION and columns[1] not in _INPUTS


def messages_of(
    record: Mapping[str, Any], columns: tuple[str, ...], from_arrow: bool
) -> list[Message]:
    """The conversation in `columns`, or in the usual ones, after the record's `system` prompt."""
    columns = columns or chat_columns(record)
    if not columns:
        raise ConversationError(f"it holds no conversation: {shown(dict(record))}")
    if len(columns) == 1:
        messages = standard_messages(record[columns[0]], from_arrow)
    else:
        prompt, answer = record[columns[0]], record[columns[1]]
        if _is_instruction(columns) and not isinstance(prompt, list):
            prompt = _alpaca_prompt(record)
            # The instruction may have asked for a conversation in JSON.
            answer = [{"role": "assistant", "content": answer}] if type(answer) is str else answer
        messages = _prompt_and_completion(prompt, answer, from_arrow)
    if len(record) == len(columns):
        return messages
    if (media := media_in(record)) and any(_PLACEHOLDER.search(m["content"]) for m in messages):
        raise ConversationError(
            f"the conversation refers to its {media[0]!r}, and only text can be tokenized. If you"
            " give those to the model yourself, rename() the column"
        )
    for name in filter(record.get, _SYSTEMS):
        if _or_none(record[name]):
            messages = _after_system(messages, name, record[name])
    return messages


def tools_of(record: Mapping[str, Any], from_arrow: bool) -> list[Any]:
    """The tools in `tools`, or in OpenAI's earlier `functions`."""
    tools, functions = record.get("tools"), record.get("functions")
    if tools is None and functions is None:  # As in most records.
        return []
    tools, functions = (standard_tools(_or_none(each), from_arrow) for each in (tools, functions))
    known = [tool.get("function", tool) for tool in tools]
    return tools + [each for each in functions if each.get("function", each) not in known]


def _or_none(value: Any) -> Any:
    """pandas has NaN in an empty cell."""
    return None if isinstance(value, float) and value != value else value


def _after_system(messages: list[Message], name: str, system: Any) -> list[Message]:
    (first,) = standard_messages([{"role": "system", "content": system}])
    if not messages or messages[0]["role"] != "system":
        return [first, *messages]
    if messages[0]["content"] != first["content"]:
        raise ConversationError(
            f"the column {name!r} and message 1 are different system prompts; leave out one"
        )
    return messages


def _prompt_and_completion(prompt: Any, completion: Any, from_arrow: bool) -> list[Message]:
    asked = standard_messages(_side(prompt, "user"), from_arrow)
    answered = standard_messages(_side(completion, "assistant"), from_arrow, len(asked) + 1)
    # Preference data often repeats the prompt in each answer, perhaps after a system prompt.
    for start in (0, 1) if answered and answered[0]["role"] == "system" else (0,):
        if answered[start : (end := start + len(asked))] == asked:
            asked, answered = answered[:end], answered[end:]
            break
    return [*({**m, "weight": 0} if m["role"] == "assistant" else m for m in asked), *answered]


def _side(value: Any, role: str) -> Any:
    """A prompt or a completion as messages. Text is one message, unless it is the JSON of some."""
    found = decoded(value)
    found = [found] if isinstance(found, Mapping) else found
    first = found[0] if isinstance(found, list) and found else None
    if is_message(first):
        return found
    is_text = isinstance(value, str) or not hasattr(value, "__len__")
    return [{"role": role, "content": value}] if is_text and not is_repr(value) else value


def _alpaca_prompt(record: Mapping[str, Any]) -> list[Message]:
    """The pairs of `history`, then the instruction and its input with a blank line between."""
    given = (_or_none(record.get(name)) for name in (INSTRUCTION, *_INPUTS))
    texts = [text for text in given if text is not None]
    if not all(isinstance(text, str) for text in texts):
        raise ConversationError(f"the instruction and its input must be text, not {shown(texts)}")
    history = decoded(_or_none(record.get("history"))) or []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise ConversationError(f"'history' must be a list of pairs, not {shown(history)}")
    turns = [*(text for pair in history for text in pair), "\n\n".join(filter(None, texts))]
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
