"""However a conversation is stored, it gives the same ids."""

import json

import pytest
from helpers import assert_resumes_everywhere, everything
from stages.chat.conversations import assistant, call, jsonl, learned_runs, result, system, user

import pipeline

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<|end|>{% endfor %}{{ '<|start|>assistant\n' if add_generation_prompt }}"
)
CHAT = [system("Be brief."), user("Add.\n\n2 + 2"), assistant("Four.")]
SHAREGPT = [{"from": "human", "value": "Add.\n\n2 + 2"}, {"from": "gpt", "value": "Four."}]
PARTS = [{"type": "text", "text": "Fo"}, {"type": "output_text", "text": "ur."}]


@pytest.fixture(scope="module")
def tokenizer(tokenizer_for):
    return tokenizer_for(TEMPLATE)


def stored(kind, folder, records):
    if kind == "json":
        return jsonl(folder, *records)
    if kind == "text":
        texts = [{k: v if type(v) is str else json.dumps(v) for k, v in r.items()} for r in records]
        return jsonl(folder, *texts)
    if kind == "datasets":
        return pipeline.from_arrow(pytest.importorskip("datasets").Dataset.from_list(records))
    if kind == "exported":
        table = pytest.importorskip("pyarrow").Table.from_pylist(records)
        return jsonl(folder, *table.to_pylist())
    pa, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    parquet.write_table(pa.Table.from_pylist(records), folder / "chats.parquet")
    return pipeline.read_parquet(folder / "chats.parquet")


@pytest.mark.parametrize("kind", ["json", "text", "parquet", "datasets"])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"messages": [{**m, "role": f" {m['role'].title()}"} for m in CHAT]},
        {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        {"messages": {key: [m[key] for m in CHAT] for key in ("role", "content")}},
        {"conversations": [{"from": "system", "value": "Be brief."}, *SHAREGPT]},
        {"conversations": SHAREGPT, "system": "Be brief."},
        {"prompt": CHAT[:2], "completion": [assistant(PARTS)]},
        {"prompt": CHAT[:2], "completion": CHAT},
        {"prompt": CHAT[1]["content"], "completion": CHAT},
        {"messages": [{**m, "language": "en"} for m in CHAT]},
        {"prompt": CHAT[1]["content"], "completion": "Four.", "system": "Be brief."},
        {"instruction": "Add.", "input": "2 + 2", "output": "Four.", "system": "Be brief."},
    ],
)
def test_every_layout_in_every_format(tokenizer, tmp_path, kind, record):
    (example,) = stored(kind, tmp_path, [record]).tokenize_chat(tokenizer)
    assert example.keys() == {"ids", "loss_weights"}
    assert tokenizer.decode(example["ids"]) == tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert learned_runs(tokenizer, example) == ["Four.<|end|>"]


@pytest.mark.parametrize("kind", ["json", "text", "parquet", "datasets", "exported"])
def test_a_call_has_its_own_arguments_and_tools_only(tokenizer, tmp_path, kind):
    arguments = {"f": {"at": {"x": 1}}, "g": {"at": {"y": "é"}, "z": [{"a": False}]}}
    records = [
        {
            "messages": [user("?"), assistant(None, tool_calls=[call(name, given)])],
            "tools": [{"name": name, "parameters": {"properties": dict.fromkeys(given, "any")}}],
        }
        for name, given in arguments.items()
    ]
    examples = list(stored(kind, tmp_path, records).tokenize_chat(tokenizer))
    assert [learned_runs(tokenizer, example) for example in examples] == [
        [name + json.dumps(given, ensure_ascii=False) + "<|end|>"]
        for name, given in arguments.items()
    ]
    assert not any("null" in tokenizer.decode(example["ids"]) for example in examples)


def test_the_spellings_of_a_call_agree_and_a_null_in_json_stays(tokenizer, tmp_path):
    function = {"name": "f", "arguments": {"x": None}}
    spellings = [
        [assistant(None, tool_calls=[call("f", '{"x":null}')]), result("R")],
        [assistant("", tool_calls=json.dumps([function])), result([{"type": "text", "text": "R"}])],
        [assistant(None, function_call=function), {"role": "function", "content": "R"}],
        [
            {"from": "function_call", "value": json.dumps(function)},
            {"from": "observation", "value": "R"},
        ],
    ]
    source = jsonl(tmp_path, *({"messages": [user("?"), *each]} for each in spellings))
    assert {tokenizer.decode(example["ids"]) for example in source.tokenize_chat(tokenizer)} == {
        '<|start|>user\n?<|end|><|start|>assistant\nf{"x": null}<|end|><|start|>tool\nR<|end|>'
    }


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [user("1"), assistant("A"), user("2")], "completion": "B"},
        {"instruction": "2", "output": "B", "history": [["1", "A"]]},
        {"messages": [user("1"), assistant("A", train=False), user("2"), assistant("B")]},
        {"messages": [user("1"), assistant("A", masked=True), user("2"), assistant("B")]},
    ],
)
def test_an_answer_in_the_prompt_or_under_a_mask_is_not_learned(tokenizer, tmp_path, record):
    (example,) = jsonl(tmp_path, record).tokenize_chat(tokenizer)
    assert "assistant\nA" in tokenizer.decode(example["ids"])
    assert learned_runs(tokenizer, example) == ["B<|end|>"]


def test_named_columns_and_an_answer_that_is_json(tokenizer, tmp_path):
    source = jsonl(tmp_path, {"ask": "?", "reply": '[{"role": "admin"}]', "score": 3})
    (example,) = source.tokenize_chat(tokenizer, ("ask", "reply"))
    assert learned_runs(tokenizer, example) == ['[{"role": "admin"}]<|end|>']
    assert example["score"] == 3
    with pytest.raises(ValueError, match=r"no column 'messages'.*column=\("):
        source.tokenize_chat(tokenizer)


BAD = {
    "message 1 has 'images'": [{**user("?"), "images": ["cat.png"]}, assistant("A")],
    "surrogates not allowed": json.dumps([user("\ud800"), assistant("A")]),
    "no assistant turn": [user("?")],
    "part 2 of the content of message 1 is not text": [
        user([PARTS[0], {"type": "image_url", "image_url": {"url": "cat.png"}}]),
        assistant("A"),
    ],
    "message 1 is from 'narrator'": [{"from": "narrator", "value": "?"}, SHAREGPT[1]],
    "tool call 1 of message 2 has no 'name'": [user("?"), assistant("", tool_calls=[{"id": "1"}])],
    "'weight' of message 2 must be 0 or 1": [user("?"), assistant("A", weight=0.5)],
    "leaves out the reasoning of message 2": [user("?"), assistant("A", reasoning="R")],
    "leaves out or changes the arguments": [
        user("?"),
        assistant("", tool_calls=[call("f", '{"a')]),
    ],
}


@pytest.mark.parametrize("cause", BAD)
def test_a_fault_names_its_line_and_part(tokenizer, tmp_path, cause):
    source = jsonl(tmp_path, {"messages": CHAT}, {"messages": BAD[cause]})
    with pytest.raises(pipeline.DataError, match=rf"chats\.jsonl, line 2: .*{cause}"):
        list(source.tokenize_chat(tokenizer))


def test_faults_are_skipped_and_counted_if_the_reader_skips(tokenizer, tmp_path):
    pairs = [each for bad in BAD.values() for each in (bad, CHAT)]
    records = [{"messages": each, "line": line} for line, each in enumerate(pairs, 1)]
    dataset = jsonl(tmp_path, *records, bad_records="skip").tokenize_chat(tokenizer)
    iterator = iter(dataset)
    assert [example["line"] for example in iterator] == list(range(2, len(pairs) + 1, 2))
    assert iterator.stats["filtered"] == {"bad_record": len(BAD)}
    assert_resumes_everywhere(dataset.shuffle(seed=0).batch(2))
    asked = jsonl(tmp_path, *records).tokenize_chat(tokenizer, bad_records="skip")
    assert everything(asked) == everything(jsonl(tmp_path, *records[1::2]).tokenize_chat(tokenizer))


def test_skipping_leaves_no_false_length(tokenizer):
    source = pipeline.from_arrays({"messages": [[user("?")]]})
    dataset = source.tokenize_chat(tokenizer, bad_records="skip")
    assert list(iter(dataset)) == []
    with pytest.raises(TypeError, match="no known length"):
        len(dataset)


def rendered(tokenizer, folder, *records, **options):
    examples = jsonl(folder, *records).tokenize_chat(tokenizer, **options)
    return [(tokenizer.decode(each["ids"]), learned_runs(tokenizer, each)) for each in examples]


@pytest.mark.parametrize("mask", [{"loss_weight": 0.0}, {"loss": False}, {"step_loss_mask": 0}])
def test_other_trainers_masks_leave_a_turn_out(tokenizer, tmp_path, mask):
    record = {"messages": [user("1"), assistant("Bad.", **mask), user("2"), assistant("Good.")]}
    assert [runs for _, runs in rendered(tokenizer, tmp_path, *[record] * 3)] == [
        ["Good.<|end|>"]
    ] * 3


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Add.", "context": "2 + 2", "response": "Four.", "system": "Be brief."},
        {"messages": [CHAT[1], {"role": "bot", "content": "Four."}], "system_prompt": "Be brief."},
    ],
)
def test_other_names_for_the_parts(tokenizer, tmp_path, record):
    assert rendered(tokenizer, tmp_path, record) == rendered(
        tokenizer, tmp_path, {"messages": CHAT}
    )


def test_functions_are_tools_and_a_call_may_be_a_part(tokenizer, tmp_path):
    part = {"type": "tool_call", "value": '{"name": "f", "arguments": {"a": 1}}'}
    record = {"messages": [user("?"), assistant([part])], "functions": [{"name": "f"}]}
    ((text, runs),) = rendered(tokenizer, tmp_path, record)
    assert text.startswith('[{"name": "f"}]') and runs == ['f{"a": 1}<|end|>']


def test_a_result_that_only_resembles_text_parts_keeps_its_keys(tokenizer, tmp_path):
    found = [{"type": "text", "text": "x", "score": 3}]
    chat = [user("?"), result(found), assistant("A")]
    assert json.dumps(found) in rendered(tokenizer, tmp_path, {"messages": chat})[0][0]


def test_an_answer_in_json_is_learned_as_it_is_written(tokenizer, tmp_path):
    chat, money = json.dumps([user("Hi"), assistant("Ho")]), '{"from": "USD", "value": 3}'
    records = [{"instruction": "?", "output": chat}, {"prompt": "?", "completion": money}]
    learned = [runs for _, runs in rendered(tokenizer, tmp_path, *records)]
    assert learned == [[f"{chat}<|end|>"], [f"{money}<|end|>"]]


def test_a_records_own_variables_come_first(tokenizer, tmp_path):
    plain = {"messages": CHAT}
    records = [plain, {**plain, "chat_template_kwargs": {"mood": "sad"}}] * 3
    found = rendered(
        tokenizer, tmp_path, *records, chat_template="{{ mood }}" + TEMPLATE, mood="shy"
    )
    assert [text[:3] for text, _ in found] == ["shy", "sad"] * 3


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (assistant("A", function_calls="f(a=1)"), "leaves out the 'function_calls' of message 2"),
        (assistant("A", tool_plan="Plan."), "leaves out the 'tool_plan'"),
        (assistant("A", thinking_blocks=[{"type": "thinking", "thinking": "T"}]), "the reasoning"),
        (assistant("A", train_detail=[{"begin_offset": 0}]), "learned whole"),
        (assistant([{"type": "text", "text": "A", "train": False}]), "part 1 of message 2 is mask"),
        (assistant([{"text": "A", "image": "a.png"}]), "is not text"),
        (assistant("", tool_calls=[{"name": "f", "params": {"a": 1}}]), "has no 'arguments'"),
    ],
)
def test_what_would_be_lost_is_named_even_after_a_stencil(tokenizer, tmp_path, answer, cause):
    records = [{"messages": [user("?"), each]} for each in [*[assistant("A")] * 3, answer]]
    with pytest.raises(pipeline.DataError, match=f"line 4: .*{cause}"):
        rendered(tokenizer, tmp_path, *records)


def test_a_key_that_the_template_reads_is_kept(tokenizer, tmp_path):
    record = {"messages": [user("?"), assistant(None, function_calls="f(a=1)")]}
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ m.function_calls }}")
    assert rendered(tokenizer, tmp_path, record, chat_template=template)[0][1] == ["f(a=1)<|end|>"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": repr([user("?")]), "completion": repr([assistant("A")])}, "Python's repr"),
        ({"messages": [user("<image>?"), assistant("A")], "images": ["a.png"]}, "its 'images'"),
    ],
)
def test_a_record_that_would_teach_the_wrong_thing_is_refused(tokenizer, tmp_path, record, cause):
    with pytest.raises(pipeline.DataError, match=cause):
        rendered(tokenizer, tmp_path, record)


def test_empty_cells_of_pandas_and_empty_tools_hide_nothing(tokenizer):
    def text(**record):
        (example,) = pipeline.from_iterable(lambda: [record]).tokenize_chat(tokenizer)
        return tokenizer.decode(example["ids"])

    alpaca, nan = {"instruction": "Add.", "output": "Four."}, float("nan")
    assert text(**alpaca, input=nan, system=nan, history=nan, tools=nan) == text(**alpaca)
    first, second = ([{"name": name}] for name in ("first", "second"))
    for tools in ([], "", first):
        assert text(**alpaca, tools=tools, functions=first) == text(**alpaca, tools=first)
    assert text(**alpaca, tools=first, functions=second) == text(**alpaca, tools=first + second)


def test_the_repr_of_arguments_is_not_learned(tokenizer, tmp_path):
    chat = [user("Weather?"), assistant("", tool_calls=[call("weather", "{'city': 'Oslo'}")])]
    with pytest.raises(pipeline.DataError, match=r"line 1.*Python's repr of the arguments"):
        list(jsonl(tmp_path, {"messages": chat}).tokenize_chat(tokenizer))
