"""A conversation gives the same whether it is rendered or filled into a stencil."""

from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from stages.chat.conversations import assistant, user

import pipeline
from pipeline.stages.chat.messages import ConversationError
from pipeline.stages.chat.template import ChatTemplate

pytest.importorskip("transformers")

COPYING = [
    "{{ m.content }}",
    "{{ m['content'] | trim if m.content is string and m.content | length > 0 }}",
    "{{ m.content.split('</think>')[-1].lstrip('\n') if not loop.last else m.content }}",
    "{{ '!' if 'hi' in '-' ~ m.content }}{{ m.content }}",
    "{{ '!' if m.content.endswith('i ') or m.content == '{}' }}{{ m.content }}",
    "{{ m.content | replace('\n', ' ') }}",
]
INSPECTING = [
    "{{ m.content[:9] }}",
    "{{ m.content | lower }}",
    "{{ m.content | tojson }}",
    "{{ m.content.strip('?') }}",
    "{{ '!' if m.content | length > 8 }}{{ m.content }}",
    "{{ '!' if m == messages[0] and not loop.first }}{{ m.content }}",
    "{{ '!' if m.content in ['hi'] }}{{ m.content }}",
    "{{ '!' if m.content in 'hi there' }}{{ m.content }}",
    "{{ '!' if messages | selectattr('content', 'lt', 'h') | list }}{{ m.content }}",
    "{{ '%.9s' % m.content }}",
]
_WORDS = [
    "hi",
    "Hi there",
    "?",
    " ",
    "\n",
    '"',
    "{}",
    "{0}",
    "<think>",
    "</think>",
    "\ufdd1",
    "\ufdd0",
]
TEXTS = st.lists(st.sampled_from(_WORDS), max_size=3).map("".join)


def framed(body):
    return (
        "{% for m in messages %}<|start|>{{ m.role }}:" + body + "<|end|>{% endfor %}"
        "{{ '<|start|>assistant:' if add_generation_prompt }}"
    )


@pytest.fixture(scope="module")
def tokenizer(tokenizer_for):
    return tokenizer_for(framed(""))


@pytest.mark.parametrize("body", COPYING + INSPECTING)
def test_a_stencil_gives_what_rendering_does(tokenizer, body):
    template = ChatTemplate(tokenizer, framed(body), {})

    @settings(max_examples=25)
    @given(st.lists(TEXTS, min_size=4, max_size=4))
    @example(["hi", "hi ", "hi", "?Hi there, hi"])
    def check(texts):
        chat = [(user, assistant)[i % 2](text) for i, text in enumerate(texts)]
        template._stencils.filled(chat)
        if (runs := template._stencils.filled(chat)) is not None:
            assert body in COPYING or not any(map(str.strip, texts)) or "think>" in "".join(texts)
            assert runs == template._checked(chat, [])

    check()


@pytest.mark.parametrize("body", COPYING)
def test_a_template_that_only_copies_is_not_run_for_each_conversation(tokenizer, body):
    source = pipeline.from_arrays({"messages": [[user("Q"), assistant(f"{n}")] for n in range(99)]})
    with mock.patch.object(
        tokenizer, "apply_chat_template", wraps=tokenizer.apply_chat_template
    ) as applied:
        examples = list(source.tokenize_chat(tokenizer, chat_template=framed(body)))
    assert applied.call_count < 20
    assert tokenizer.decode(examples[-1]["ids"]).endswith("assistant:98<|end|>")


@pytest.mark.parametrize(
    ("body", "verb"),
    [
        ("{{ m.content[:30] }}", "leaves out"),
        ("{{ m.content | replace('\n', ' ') }}", "changes"),
        ("{{ m.content | tojson }}", "changes"),
        ("{{ m.content }}{{ m.content if m.role == 'assistant' }}", "repeats"),
    ],
)
def test_a_late_conversation_that_the_template_mangles_is_refused(tokenizer, body, verb):
    template = ChatTemplate(tokenizer, framed(body), {})
    for _ in range(3):
        with pytest.raises(ConversationError, match=f"{verb} the content of message 2"):
            template.render([user("Q"), assistant("A line\nand another, which is long")], [])
