"""Checks the messages and tools of a conversation."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

Message = dict[str, Any]


class ConversationError(Exception):
    """A fault in one conversation. The stage adds where that lies."""


def calls_tools(message: Message) -> bool:
    return len(message.get("tool_calls", ())) > 0


def checked_messages(messages: Any) -> list[Message]:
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


def checked_tools(tools: Any) -> list[Any]:
    try:
        tools = json.loads(tools or "null") if isinstance(tools, str) else tools
        return [] if tools is None else list(tools)
    except (ValueError, TypeError) as error:
        raise ConversationError(f"'tools' must be a list, or the JSON of one: {error}") from None
