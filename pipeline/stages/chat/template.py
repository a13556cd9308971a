"""Renders a conversation with a Hugging Face chat template, and finds the turns in it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from pipeline.stages.chat.ids import Chat, ChatEncoder
from pipeline.stages.chat.messages import (
    ConversationError,
    Message,
    calls_tools,
    checked_messages,
    checked_tools,
)
from pipeline.stages.chat.turns import TurnFinder, unmarked, with_generation_marks
from pipeline.tokenizers.files import digest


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
        self._marked = list(map(with_generation_marks, self._templates))
        backend = tokenizer.backend_tokenizer
        self.encoder = ChatEncoder(backend)
        added = (token.content for token in backend.get_added_tokens_decoder().values())
        self._turns = TurnFinder(partial(self._apply, self._templates[0], None), added)

    def identity(self) -> dict[str, Any]:
        settings = [self._templates, self._tokenizer.special_tokens_map, self._variables]
        return {
            "vocabulary": self.encoder.tokenizer.vocabulary_digest,
            "template": digest(json.dumps(settings, sort_keys=True, default=str).encode()),
        }

    def __repr__(self) -> str:
        return f"ChatTemplate({self._tokenizer.name_or_path!r})"

    def render(self, messages: Any, tools: Any = None) -> Chat:
        messages, tools = checked_messages(messages), checked_tools(tools)
        spoken = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        learned = [messages[i].get("weight", 1) == 1 for i in spoken]
        if not any(learned):
            raise ConversationError("the conversation has no assistant turn to learn from")
        template, marked = self._templates[bool(tools)], self._marked[bool(tools)]
        if "tool_calls" not in template and any(map(calls_tools, messages)):
            raise ConversationError("it has 'tool_calls', which this template would leave out")
        render = partial(self._apply, marked, tools)
        if marked != template:
            text, turns = unmarked(render(messages))
            if not any(end > start for start, end in turns):
                raise ConversationError("the template's {% generation %} marks hold no text")
            if all(learned):
                return Chat(text, turns)
            if len(turns) != len(spoken):
                raise ConversationError("'weight' needs one {% generation %} mark for each turn")
        else:
            text = render(messages)
            turns = self._turns.find(text, messages, spoken, render)
        return Chat(text, [turn for turn, wanted in zip(turns, learned, strict=True) if wanted])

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
