"""The templates of real models, as TRL ships them. Set ALL_TEMPLATES=1 to try every one."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from stages.chat.conversations import TOOLS, assistant, call, learned_runs, result, system, user

import pipeline

if (TRL := find_spec("trl")) is None:
    pytest.skip("needs trl", allow_module_level=True)
FOLDER = Path(TRL.origin).with_name("chat_templates")
SOME = ["cohere", "deepseekv3", "gemma3", "glm4moe", "gptoss", "llama3", "llama3_1", "mistral_nemo"]
SOME += ["phi3", "qwen2_5", "qwen3", "qwen3_training", "smolvlm"]
NAMES = sorted(p.stem for p in FOLDER.glob("*.jinja")) if os.getenv("ALL_TEMPLATES") else SOME
OSLO = call("weather", '{"city":"Oslo"}')


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


# Each word that starts with In is given to the model, and each that starts with Out is learned.
CONVERSATIONS = [
    [user("In1"), assistant("Out1"), user(" In2 \n"), assistant("Out2 {é} 'Out3'\n")],
    [system("In1"), user(parts("In2 ", "In3")), assistant(parts("Out1 ", "Out2"))],
    [user("In1"), system("In2"), user("In3"), assistant("Out1")],
    [user("In1"), assistant("In2", weight=0), user("In3"), assistant("Out1")],
    [user("In1"), assistant("Out2", reasoning_content="Out1")],
    [user("In1"), assistant("<think>\nOut1\n</think>\n\nOut2"), user("In2"), assistant("Out3")],
    [user("In1"), assistant("Out1", tool_calls=[call("weather", {"city": "Out2"})])],
    [user("In1"), assistant(None, tool_calls=[call("weather", {"city": f"Out{n}"}) for n in "12"])],
    [
        user("In1"),
        assistant(None, tool_calls=[call("weather", '{"city": "Out1"}')]),
        result("In2"),
        assistant("Out2"),
    ],
]


@pytest.fixture
def real(tokenizer_for):
    return lambda name: tokenizer_for((FOLDER / f"{name}.jinja").read_text("utf-8"))


def tokenized(tokenizer, conversation, **options):
    source = pipeline.from_arrays({"messages": [conversation]})
    (example,) = source.tokenize_chat(tokenizer, **options)
    return tokenizer.decode(example["ids"]), learned_runs(tokenizer, example)


@pytest.mark.parametrize("name", NAMES)
def test_every_part_appears_once_on_the_right_side_or_is_refused(real, name):
    tokenizer, accepted = real(name), 0
    stops = tuple(tokenizer.added_tokens_encoder)
    # The later copies are filled into a stencil, where the template allows one.
    copies = [each for conversation in CONVERSATIONS for each in [conversation] * 3]
    source = pipeline.from_arrays({"messages": copies}).enumerate()
    examples = list(source.tokenize_chat(tokenizer, bad_records="skip"))
    for first, *others in zip(*[iter(examples)] * 3, strict=True):
        words = re.findall(r"(?:In|Out)\d", str(copies[first["index"]]))
        text, runs = tokenizer.decode(first["ids"]), learned_runs(tokenizer, first)
        assert sorted(re.findall(r"(?:In|Out)\d", text)) == sorted(words)
        learned = re.findall(r"(?:In|Out)\d", "".join(runs))
        wanted = sorted(word for word in words if "Out" in word)
        # Some templates for training put the reasoning outside their marks.
        assert sorted(learned) in ([wanted, wanted[1:]] if "training" in name else [wanted])
        assert runs[-1].rstrip().endswith(stops) and "'text'" not in text and '\\"city' not in text
        for other in others:
            assert (tokenizer.decode(other["ids"]), learned_runs(tokenizer, other)) == (text, runs)
        accepted += 1
    assert accepted >= 2 or (name.startswith("glm") and "training" not in name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3", ["A<|eot_id|>", "B<|eot_id|>"]),
        ("gemma3", ["A<end_of_turn>", "B<end_of_turn>"]),
        ("mistral_7b_v0_3", [" A</s>", " B</s>"]),
        ("qwen3", ["A<|im_end|>", "<think>\n\n</think>\n\nB<|im_end|>"]),
    ],
)
def test_the_text_is_the_librarys_and_each_answer_is_learned_with_its_stop(real, name, expected):
    tokenizer, chat = real(name), [user("1"), assistant("A"), user("2"), assistant("B")]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    assert tokenized(tokenizer, chat) == (text, expected)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen2_5", '"arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'),
        ("llama3_1", '"parameters": {"city": "Oslo"}}<|eot_id|>'),
        (
            "deepseekv3",
            '{"city": "Oslo"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>',
        ),
        ("gptoss", '{"city": "Oslo"}<|call|>'),
        ("gemma4", '{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>'),
    ],
)
def test_a_call_and_its_result_are_encoded_once(real, name, ending):
    chat = [user("?"), assistant(None, tool_calls=[OSLO]), result({"sky": "blue"}), assistant("A")]
    text, (calling, _) = tokenized(real(name), chat)
    assert calling.endswith(ending) and '{"sky": "blue"}' in text


@pytest.mark.parametrize(
    ("name", "chat", "cause"),
    [
        ("glm4moe", [user("?"), assistant("A")], "message 2 would teach no stop token"),
        ("mistral_nemo", [system("S"), user("?"), assistant("A")], r"of message 1 \(system\), 'S'"),
        ("qwen3", [user("?"), assistant("End with </think>.")], "changes the content of message 2"),
        ("phi3", [user("?"), result("R"), assistant("A")], r"content of message 2 \(tool\)"),
        ("llama3", [user("?"), assistant("A", thinking="T")], "reasoning of message 2"),
        ("llama3", [user("?"), assistant("", tool_calls=[OSLO])], "tool call 1 .* of message 2"),
        ("llama3_1", [user("?"), assistant("A", tool_calls=[OSLO])], "content of message 2"),
        ("gptoss", [user("?"), assistant("", tool_calls=[OSLO, OSLO])], "tool call 2"),
    ],
)
def test_what_a_template_loses_is_named(real, name, chat, cause):
    with pytest.raises(pipeline.DataError, match=cause):
        tokenized(real(name), chat)


def test_tools_are_described_or_may_be_omitted(real):
    source = pipeline.from_arrays({"messages": [[user("?"), assistant("A")]], "tools": [TOOLS]})
    (example,) = source.tokenize_chat(qwen := real("qwen2_5"))
    assert "Tells the sky." in qwen.decode(example["ids"])
    with pytest.raises(pipeline.DataError, match="leaves out 'weather' of tool 1"):
        list(source.tokenize_chat(real("llama3")))
    assert len(list(source.tokenize_chat(real("llama3"), may_omit="tools"))) == 1


@pytest.mark.parametrize("weights", [(0, 1), (1, 0)])
def test_a_masked_answer_is_not_learned_with_its_neighbour(real, weights):
    tokenizer = real("mistral_v2")
    answers = [assistant(f"Out{n}", weight=weight) for n, weight in enumerate(weights)]
    with pytest.raises(pipeline.DataError, match="one turn of messages 2 and 3"):
        tokenized(tokenizer, [user("In"), *answers])
    _, (run,) = tokenized(tokenizer, [user("In"), assistant("Out0"), assistant("Out1")])
    assert "Out0" in run and "Out1" in run


@pytest.mark.parametrize(
    "schema",
    [
        {"input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}},
        {"parameters": {"city": {"type": "str", "description": "Where."}}},
    ],
)
def test_parameters_in_other_layouts_appear_or_are_refused(real, schema):
    chat, tools = [user("In"), assistant("Out")], [{"name": "sky", "description": "It.", **schema}]
    assert "city" in tokenized(real("qwen2_5"), chat, tools=tools)[0]
    source = pipeline.from_arrays({"messages": [chat], "tools": [tools]})
    with pytest.raises(pipeline.DataError, match="leaves out 'city' of tool 1"):
        list(source.tokenize_chat(real("gptoss")))
