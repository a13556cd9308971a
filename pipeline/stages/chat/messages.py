"""Brings messages and tools to one form, which is OpenAI's with text for content.

A message has a `role` and a `content`, which is a string. An assistant's message may also have
`reasoning_content`, `tool_calls` whose arguments are decoded, and a `weight` of 0 or 1.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.sources.bad_records import shown

Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")  # Templates differ in the one they read.
STANDARD_KEYS = frozenset(("role", "content", "weight", REASONING, "tool_calls"))
# Keys that only some templates read, and that hold a part of the conversation itself.
# Each comes with the name under which `may_omit` can excuse it.
OTHER_PARTS = {
    **dict.fromkeys(("tools", "functions"), "tools"),
    **dict.fromkeys(("tool_plan", "thought"), "reasoning"),
    **dict.fromkeys(("function_calls", "tool_responses"), None),
}
MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_LISTS = (list, tuple, np.ndarray)
_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(("model", "ai", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # In ShareGPT, the text of these is a call's JSON.
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_PART_KEYS = frozenset(("type", "text", "content", "value", "annotations", "cache_control"))
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = frozenset(("name", "type", "id", "call_id", "index", *_ARGUMENT_KEYS))
_REPR = re.compile(r"\[\{'(role|content|from)': ['\"].*'(role|content|value)': ", re.DOTALL)
_PLAIN_ROLES = frozenset(("system", "user", "assistant"))
# The keys by which other trainers leave a turn out of the loss, and the value that keeps it in.
_MASKS = {
    **dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training"), True),
    "masked": False,
}


class ConversationError(Exception):
    """A fault in one conversation. The stage adds where that lies."""


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def is_message(value: Any) -> bool:
    """Whether a value that may be any JSON is a message, with a role that is known."""
    if not isinstance(value, Mapping) or value.keys().isdisjoint(
        ("content", "value", "tool_calls")
    ):
        return False
    speaker = str(value.get("role", value.get("from"))).strip().lower()
    return speaker in (*_ROLES, *_CALLING_ROLES, "developer")


def is_repr(value: Any) -> bool:
    """Whether the value is a list of messages as pandas writes one into a CSV."""
    return isinstance(value, str) and _REPR.match(value) is not None


def _repr_fault(value: str, what: str) -> ConversationError:
    return ConversationError(
        f"{shown(value)} is Python's repr of {what}; save them as JSON, or map() it with"
        " ast.literal_eval"
    )


def media_in(holder: Mapping[str, Any]) -> list[str]:
    """The keys under which a record, a message or a part has pictures or sound."""
    return [key for key in MEDIA if key in holder and _is_filled(holder[key])]


def _is_filled(value: Any) -> bool:
    return len(value) > 0 if hasattr(value, "__len__") else value is not None


def decoded(value: Any) -> Any:
    """The list or dict of which `value` is the JSON text, or else `value` itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def standard_messages(messages: Any, from_arrow: bool = False, first: int = 1) -> list[Message]:
    """The messages in the one form. Errors number them from `first`."""
    if type(messages) is not list:
        messages = _as_list(decoded(messages))
    has_filler = _has_filler_nulls(messages, from_arrow)
    # Most messages have the form already, and this test is all that they cost.
    return [
        message
        if type(message) is dict
        and len(message) == 2
        and type(message.get("content")) is str
        and type(role := message.get("role")) is str
        and role in _PLAIN_ROLES
        else _standard_message(message, f"message {number}", has_filler)
        for number, message in enumerate(messages, first)
    ]


def standard_tools(tools: Any, from_arrow: bool = False) -> list[Any]:
    if tools is None or (isinstance(tools, str) and tools.strip() in ("", "null")):
        return []
    # A schema has no use for a null, except as a value that a parameter may take.
    found = _nested(tools, lambda key: from_arrow or key not in ("default", "const"))
    if isinstance(found, list):
        found = list(map(decoded, found))
        if all(isinstance(tool, dict) for tool in found):
            return found
    raise ConversationError(
        f"'tools' must be a list of dicts, or the JSON of one, not {shown(tools)}"
    )


def _has_filler_nulls(messages: list[Any], from_arrow: bool) -> bool:
    """Whether the messages were Arrow structs, in which a null stands for a key that is absent.

    Such messages all have the same keys. Even after a copy to JSON, a question then has a null for
    its `tool_calls`.
    """
    first = messages[0] if messages else None
    if not isinstance(first, dict) or not (from_arrow or first.get("tool_calls", ()) is None):
        return False
    return all(isinstance(each, dict) and each.keys() == first.keys() for each in messages)


def _as_list(messages: Any) -> list[Any]:
    if isinstance(messages, _LISTS):
        return list(messages)
    if isinstance(messages, Mapping):  # `datasets` stores a `Sequence` of dicts as a dict of lists.
        sizes = {len(each) if isinstance(each, _LISTS) else None for each in messages.values()}
        if len(sizes) == 1 and None not in sizes:
            rows = zip(*messages.values(), strict=True)
            return [dict(zip(messages, row, strict=True)) for row in rows]
    if is_repr(messages):
        raise _repr_fault(messages, "messages")
    raise ConversationError(
        f"a conversation is a list of messages, or the JSON of one, not {shown(messages)}"
    )


def _standard_message(given: Any, place: str, has_filler: bool) -> Message:
    given = decoded(given)
    # Parquet gives every message every key.
    pairs = given.items() if isinstance(given, Mapping) else ()
    message = {key: value for key, value in pairs if value is not None}
    speaker = message.pop("role" if "role" in message else "from", None)
    if not isinstance(speaker, str):
        raise ConversationError(
            f"{place} must be a dict with a 'role' and a 'content', or with a 'from' and a"
            f" 'value', not {shown(given)}; map() other layouts to that"
        )
    spelled = speaker.strip().lower()
    if "from" in given and spelled not in (*_ROLES, *_CALLING_ROLES):
        raise ConversationError(
            f"{place} is from {shown(speaker)}; map() that to 'system', 'human', 'gpt' or 'tool'"
        )
    if media := media_in(message):
        raise ConversationError(f"{place} has {media[0]!r}, and only text can be tokenized")
    texts = [message.pop(key) for key in ("content", "value", "refusal") if key in message]
    calls = [message.pop(key) for key in ("tool_calls", "function_call") if key in message]
    thoughts = [message.pop(key) for key in REASONING_KEYS if key in message]
    for key in ("thinking_blocks", "reasoning_details"):  # These often repeat the reasoning.
        if key in message and not any(map(_is_filled, thoughts)):
            texts.append(message.pop(key))
    if not (texts or calls or thoughts or "function_calls" in message):
        raise ConversationError(f"{place} has no 'content'")
    role = _ROLES.get(spelled, speaker)
    if spelled in _CALLING_ROLES:
        role, calls, texts = "assistant", calls + texts, []
    message |= {"role": role, "content": ""}
    for text in texts:
        if role in ("tool", "ipython") and not (isinstance(text, str) or _is_parts(text)):
            text = json.dumps(_nested(text, lambda _: has_filler), ensure_ascii=False, default=str)
        message["content"] += _text_of(text, place, thoughts, calls)
    if not all(isinstance(thought, str) for thought in thoughts):
        raise ConversationError(f"the reasoning of {place} must be text, not {shown(thoughts)}")
    if reasoning := "".join(dict.fromkeys(thoughts)):  # Some files repeat it under two keys.
        message[REASONING] = reasoning
    if calls := [call for each in calls for call in _standard_calls(each, place, has_filler)]:
        if role != "assistant":
            raise ConversationError(f"{place} has 'tool_calls', but is not the assistant's")
        message["tool_calls"] = calls
    if len(message) == 2:
        return message
    is_masked = _is_masked(message, place)
    message = {key: value for key, value in message.items() if key not in _MASKS}
    return {**message, "weight": 0} if is_masked else message


def _is_masked(holder: Mapping[str, Any], place: str) -> bool:
    """Whether a message, or a part of its content, asks to be left out of the loss."""
    if _is_filled(holder.get("train_detail")):
        raise ConversationError(f"{place} has 'train_detail', but a turn is learned whole or not")
    masks = {key: holder[key] for key in _MASKS if holder.get(key) is not None}
    for key, value in masks.items():
        if np.ndim(value) or value not in (0, 1):
            raise ConversationError(f"the {key!r} of {place} must be 0 or 1, not {shown(value)}")
    return any(value != _MASKS[key] for key, value in masks.items())


def _is_parts(content: Any) -> bool:
    """Whether a tool's result is a list of content parts, and not a list of its own values."""

    def is_part(part: Any) -> bool:
        if not isinstance(part, Mapping) or part.get("type") not in (*_TEXT_TYPES, *MEDIA):
            return False
        return part["type"] in MEDIA or all(k in _PART_KEYS or part[k] is None for k in part)

    return isinstance(content, _LISTS) and any(map(is_part, content))


def _text_of(content: Any, place: str, thoughts: list[Any], calls: list[Any]) -> str:
    """The text parts of a content, joined. Its other parts are added to `thoughts` or `calls`."""
    if isinstance(content, str):
        return str(content)
    if not isinstance(content, (*_LISTS, Mapping)):
        raise ConversationError(
            f"the 'content' of {place} must be text or a list of text parts, not {shown(content)}"
        )
    texts: list[str] = []
    for number, part in enumerate([content] if isinstance(content, Mapping) else content, 1):
        part = part if isinstance(part, Mapping) else {"text": part}
        kind = str(next(iter(media_in(part)), part.get("type") or "text")).partition(".")[0]
        if _is_masked(part, f"part {number} of {place}"):
            raise ConversationError(
                f"part {number} of {place} is masked, but a turn is learned whole or not"
            )
        found = (part.get(key) for key in ("text", kind, "content", "value"))
        text = next((each for each in found if isinstance(each, str)), None)
        if text is not None and kind in _TEXT_TYPES:
            texts.append(text)
        elif text is not None and kind in REASONING_KEYS:
            thoughts.append(text)
        elif kind in ("tool_call", "tool_use"):
            calls.append(text or part.get(kind) or part)
        else:
            raise ConversationError(
                f"part {number} of the content of {place} is not text: {shown(dict(part))}"
            )
    return "".join(texts)


def _standard_calls(given: Any, place: str, has_filler: bool) -> list[dict[str, Any]]:
    calls = _nested(given, lambda _: has_filler) or []
    standard = []
    for number, call in enumerate(calls if isinstance(calls, list) else [calls], 1):
        call = decoded(call)
        function = decoded(call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ConversationError(f"tool call {number} of {place} has no 'name': {shown(call)}")
        keys = _ARGUMENT_KEYS
        arguments: Any = next((function[key] for key in keys if function.get(key)), {})
        if not any(key in function for key in keys) and function.keys() - _CALL_KEYS:
            raise ConversationError(
                f"tool call {number} of {place} has no 'arguments': {shown(call)}"
            )
        if isinstance(arguments, str) and arguments.startswith("{'"):
            raise _repr_fault(arguments, f"the arguments of {place}")
        own = {"name": function["name"], "arguments": decoded(arguments)}
        rest = {k: v for k, v in call.items() if v is not None and k not in ("name", *keys)}
        standard.append({**rest, "type": "function", "function": own})
    return standard


def _nested(value: Any, is_filler: Callable[[str], bool]) -> Any:
    """A value that may be JSON text, as lists and dicts. `is_filler` tells which nulls to drop."""
    return decoded(value) if isinstance(value, str) else _plain(value, is_filler)


def _plain(value: Any, is_filler: Callable[[str], bool]) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list) and value and all(map(_is_map_entry, value)):
        value = dict(value)
    if isinstance(value, Mapping):
        pairs = ((k, v) for k, v in value.items() if v is not None or not is_filler(k))
        return {key: _plain(inner, is_filler) for key, inner in pairs}
    if isinstance(value, list | tuple):
        return [_plain(inner, is_filler) for inner in value]
    return value


def _is_map_entry(value: Any) -> bool:
    """Arrow gives a map as a list of pairs."""
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str)
