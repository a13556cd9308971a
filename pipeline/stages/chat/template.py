"""Renders a conversation with a Hugging Face chat template, and checks that nothing is lost."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

from pipeline.engine.checks import one_of
from pipeline.sources.bad_records import shown
from pipeline.stages.chat.ids import ChatEncoder, Runs
from pipeline.stages.chat.messages import (
    REASONING,
    REASONING_KEYS,
    STANDARD_KEYS,
    ConversationError,
    Message,
    decoded,
    is_learned,
)
from pipeline.stages.chat.parts import (
    Markup,
    Rendering,
    Span,
    check_other_parts,
    check_tools,
    with_generation_marks,
    with_marks,
)
from pipeline.stages.chat.stencils import Stencils
from pipeline.stages.chat.turns import TurnFinder
from pipeline.tokenizers.files import digest

_MOST_VARIED = 64


class ChatTemplate:
    """A `transformers` tokenizer with its template. `variables` are passed to the template."""

    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        variables: Mapping[str, Any],
        may_omit: Collection[str] = (),
    ) -> None:
        if not all(hasattr(tokenizer, n) for n in ("apply_chat_template", "backend_tokenizer")):
            raise TypeError(
                "tokenize_chat needs a fast Hugging Face tokenizer, as from"
                f" transformers.AutoTokenizer.from_pretrained; not a {type(tokenizer).__name__}"
            )
        if not (template or tokenizer.chat_template):
            raise ValueError("tokenize_chat: this tokenizer has no template; pass chat_template=")
        if fixed := {"tokenize", "add_generation_prompt", "continue_final_message"} & {*variables}:
            raise TypeError(f"tokenize_chat decides {min(fixed)} itself; leave it out")
        for part in may_omit:
            one_of("may_omit", part, ("reasoning", "tools"))
        self._tokenizer, self._variables = tokenizer, dict(variables)
        self._may_omit = sorted(may_omit)
        # Some tokenizers keep a second template for conversations with tools.
        self._templates = [tokenizer.get_chat_template(template, t) for t in (None, list[Any]())]
        self._marked = list(map(with_generation_marks, self._templates))
        self._markup = Markup("".join(self._templates))
        self.encoder = ChatEncoder(tokenizer.backend_tokenizer)
        self._prepare()

    def _prepare(self) -> None:
        """Sets up what depends on the variables."""
        tokenizer, self._varied = self._tokenizer, dict[str, ChatTemplate]()
        tokens = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        added = {token.content: token.special for token in tokens}
        probe = partial(self._apply, self._templates[0], [])
        self._turns = TurnFinder(probe, added, tokenizer.eos_token)
        self._stencils = Stencils(
            self._templates[0],
            {**tokenizer.special_tokens_map, **self._variables},
            self._markup,
            self._for_template,
            partial(self._checked, tools=[]),
        )

    def with_variables(self, given: Any) -> ChatTemplate:
        """The template with one record's variables, which come before those of all records."""
        if not isinstance(variables := decoded(given), Mapping):
            raise ConversationError(f"'chat_template_kwargs' must be a dict, not {shown(given)}")
        if (varied := self._varied.get(key := repr(variables))) is None:
            varied, own = copy(self), {k: v for k, v in variables.items() if v is not None}
            varied._variables = self._variables | own
            varied._prepare()
            if len(self._varied) < _MOST_VARIED:
                self._varied[key] = varied
        return varied

    def identity(self) -> dict[str, Any]:
        settings = [self._templates, self._tokenizer.special_tokens_map, self._variables]
        return {
            "vocabulary": self.encoder.tokenizer.vocabulary_digest,
            "template": digest(json.dumps(settings, sort_keys=True, default=str).encode()),
            **({"may_omit": self._may_omit} if self._may_omit else {}),
        }

    def __repr__(self) -> str:
        return f"ChatTemplate({self._tokenizer.name_or_path!r})"

    def render(self, messages: list[Message], tools: list[Any]) -> Runs:
        if not tools and (runs := self._stencils.filled(messages)):
            return runs
        if not any(map(is_learned, messages)):
            raise ConversationError("the conversation has no assistant turn to learn from")
        errors = []
        for each in _variants(list(map(self._turns.without_own_eos, messages)), tools):
            try:
                return self._checked(*each)
            except ConversationError as error:
                errors.append(error)
        # A lost part says more than a failure, which may only be that of the wrong spelling.
        raise min(errors, key=lambda error: error.__cause__ is not None)

    def _checked(self, messages: list[Message], tools: list[Any]) -> Runs:
        template, marking = self._templates[bool(tools)], self._marked[bool(tools)]
        marked, pieces = with_marks(messages, self._markup)
        text = self._apply(template, tools, messages)
        rendering = Rendering(self._apply(marking, tools, marked))
        extents = rendering.extents(messages, pieces, self._may_omit)
        if rendering.text != text:
            raise _unsteady(text, rendering, extents)
        if marking != template:
            turns = self._turns.generated(rendering, messages, extents)
        else:
            turns = self._turns.find(
                rendering,
                messages,
                extents,
                lambda n, prompt: Rendering(self._apply(template, tools, marked[:n], prompt)),
            )
        runs = [text[a:b] for a, b in pairwise([0, *(at for t in turns for at in t), len(text)])]
        if "tools" not in self._may_omit:
            check_tools("".join(runs[::2]), tools or self._variables.get("tools") or [])
        check_other_parts(text, messages, self._may_omit)
        for index in rendering.quotes_json(messages, extents):
            result = messages[index]["content"]
            for quoted in {json.dumps(result), json.dumps(result, ensure_ascii=False)}:
                runs[::2] = [run.replace(quoted, result) for run in runs[::2]]
        return runs

    def _apply(
        self, template: str, tools: list[Any], messages: list[Message], prompt: bool = False
    ) -> str:
        return self._call(template, tools, self._for_template(messages), prompt)

    def _call(self, template: str, tools: list[Any], messages: list[Message], prompt: bool) -> str:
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

    def _for_template(self, messages: list[Message]) -> list[Message]:
        """The messages with the keys, roles and type of content that this template reads."""
        source, converted = self._templates[-1], []
        for given in messages:
            message = {key: given[key] for key in given if key in STANDARD_KEYS or key in source}
            if REASONING in message:
                message |= dict.fromkeys(REASONING_KEYS, message[REASONING])
            if message["role"] == "developer" and "developer" not in source:
                message["role"] = "system"
            if "tool_calls" in message and "function" not in source:
                message["tool_calls"] = [call["function"] for call in message["tool_calls"]]
            if self._takes_parts:
                message["content"] = _as_parts(message["content"])
            converted.append(message)
        return converted

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content must be a list of parts, as for some models that also see images."""

        def keeps(question: Any, answer: Any) -> bool:
            chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            try:
                text = self._call(self._templates[0], [], chat, False)
            except ConversationError:
                return False
            return "Qa7x" in text and "Aa7x" in text and "'Aa7x'" not in text

        return not keeps("Qa7x", "Aa7x") and keeps(_as_parts("Qa7x"), _as_parts("Aa7x"))


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _variants(messages: list[Message], tools: list[Any]) -> Iterator[tuple[list[Message], Any]]:
    """The conversation, and then the other spellings of its tools that some templates need."""
    nested = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    for each in [tools] if nested == tools else [tools, nested]:
        yield messages, each
        if any("tool_calls" in message for message in messages):
            yield list(map(_with_json_arguments, messages)), each


def _with_json_arguments(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        if not isinstance(arguments := call["function"]["arguments"], str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def _unsteady(text: str, rendering: Rendering, extents: dict[int, Span]) -> ConversationError:
    """The error for a template that rewrites a message because of the very words in it."""
    pairs = enumerate(zip(text, rendering.text, strict=False))
    at = next((at for at, (a, b) in pairs if a != b), len(text))
    index = next((i for i, (_, end) in extents.items() if end > at), max(extents, default=0))
    return ConversationError(
        f"the template changes the content of message {index + 1}, or treats it specially; pass"
        " another chat_template=, or map() the conversation to what this one takes"
    )
