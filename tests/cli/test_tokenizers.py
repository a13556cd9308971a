"""`--tokenizer` with other libraries' tokenizers, and the conversations that need them."""

import json

import numpy as np
import pytest
from helpers import write_lines

import pipeline

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
RENDERED = r"<|start|>user\nHi<|stop|><|start|>assistant\n⟦Hello<|stop|>⟧"


@pytest.fixture
def model(tmp_path):
    """A chat model's folder. Its EOS is not the token that has the usual name of one."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {letter: id for id, letter in enumerate(sorted(level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|start|>", "<|stop|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|stop|>", unk_token="<|stop|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(tmp_path / "model")
    return transformers.AutoTokenizer.from_pretrained(tmp_path / "model")


@pytest.mark.parametrize("name", ["model", "model/tokenizer.json"])
def test_the_ids_are_those_of_python(run, model, name):
    status, out, _ = run(f"pack a.tsv --tokenizer {name} --length 32 --output out")
    assert status == 0 and f"{name}: 259 ids, bos none, eos 258 (added)" in out
    pairs = pipeline.read_tsv("a.tsv", ["src", "tgt"]).tokenize(model)
    (expected,) = pairs.pack({"src": 32, "tgt": 32}).batch(64)
    np.testing.assert_equal(dict(np.load("out/batch-00000000.npz")), dict(expected))


def test_a_tokenizer_json_alone_goes_by_its_tokens_names(run, model, tmp_path):
    (tmp_path / "model" / "tokenizer_config.json").unlink()
    assert "eos 256" in run("pack a.tsv --tokenizer model")[1]


def test_an_eos_that_is_also_the_unknown_token_is_not_counted(run, model):
    out = run("inspect a.tsv --tokenizer model")[1]
    assert "unknown" not in out and "Suggested: pipeline pack a.tsv --tokenizer model" in out


def test_a_folder_without_a_vocabulary(run, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "model").mkdir()
    assert "cannot be loaded" in run("pack a.tsv --tokenizer model")[2]
    (tmp_path / "model" / "config.json").write_text('{"model_type": "gpt2"}')
    status, _, err = run("pack a.tsv --tokenizer model")
    assert status == 1 and "--tokenizer model" in err


def test_a_tiktoken_name(run, monkeypatch):
    tiktoken = pytest.importorskip("tiktoken")
    ranks, specials = {bytes([n]): n for n in range(256)}, {"<|endoftext|>": 256}
    own = tiktoken.Encoding("t1k_base", pat_str=".", mergeable_ranks=ranks, special_tokens=specials)
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, own.name, own)
    out = run("pack a.tsv --tokenizer t1k_base --show")[1]
    assert "eos 256" in out and "ab.<eos>" in out


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"id": "a", "messages": MESSAGES, "text": "Hi Hello"}, ""),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "Hello"},
                ]
            },
            "",
        ),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, ""),
        ({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}, ""),
        ({"messages": json.dumps(MESSAGES)}, "--strategy bucket"),
        ({"q": "Hi", "a": "Hello"}, "--chat q,a"),
        ({"chosen": MESSAGES, "rejected": MESSAGES[:1]}, "--columns chosen"),
        ({"data": {"turns": MESSAGES}}, "--chat data.turns"),
    ],
)
def test_conversations(run, model, tmp_path, record, options):
    write_lines(tmp_path / "a.jsonl", [json.dumps(record)])
    status, out, err = run(f"pack a.jsonl --tokenizer model --show --output out {options}")
    assert status == 0 and RENDERED in out and "learned    ids 6" in out, err
    assert np.load("out/batch-00000000.npz")["loss_weights"].sum() == 6
    out = run(f"inspect a.jsonl --tokenizer model {options.replace('--strategy bucket', '')}")[1]
    assert "learned" in out and RENDERED in run(out.split("Suggested: pipeline ")[1] + " --show")[1]


def test_a_snapshot_of_conversations_keeps_what_is_learned(run, model, tmp_path):
    write_lines(tmp_path / "a.jsonl", [json.dumps({"messages": MESSAGES})])
    assert "eos 258" in run("snapshot build a.jsonl --tokenizer model -o cache")[2]
    assert RENDERED in run("pack cache --tokenizer model --show")[1]


def test_a_bad_conversation_is_named_or_skipped(run, model, tmp_path):
    write_lines(tmp_path / "a.jsonl", [json.dumps({"messages": MESSAGES[:n]}) for n in (2, 1)])
    assert "a.jsonl, line 2" in run("pack a.jsonl --tokenizer model")[2]
    assert "bad_record 1" in run("pack a.jsonl --tokenizer model --bad-records skip")[1]


def test_conversations_need_a_template(run, model, tmp_path):
    write_lines(tmp_path / "a.jsonl", [json.dumps({"messages": MESSAGES})])
    (tmp_path / "model" / "chat_template.jinja").rename("own.jinja")
    assert "has no chat template" in run("pack a.jsonl --tokenizer model")[2]
    assert RENDERED in run("pack a.jsonl --tokenizer model --chat-template own.jinja --show")[1]
    assert "Training on 2 lines" in run("vocab a.jsonl")[2]
