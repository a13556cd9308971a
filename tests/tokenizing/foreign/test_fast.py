"""gigatoken's and tokie's tokenizers are accepted as they are."""

import base64
import pickle

import pytest

from pipeline import as_tokenizer, from_arrays

TEXTS = ["The bread is still warm.", "", "Grüß Gott, 語! " * 5]


def tokenizer_file(model):
    return pytest.importorskip("huggingface_hub").hf_hub_download(model, "tokenizer.json")


def load(library, path):
    if library == "tokie":
        theirs = pytest.importorskip("tokie").Tokenizer.from_json(path)
        theirs.enable_truncation(3)
        return theirs
    theirs = pytest.importorskip("gigatoken").Tokenizer(path)
    return theirs if library == "gigatoken" else getattr(theirs, library)()


@pytest.mark.parametrize("library", ["gigatoken", "as_hf", "as_tiktoken", "tokie"])
def test_ids_special_ids_and_pickling(library):
    path = tokenizer_file("openai-community/gpt2")
    reference = pytest.importorskip("tokenizers").Tokenizer.from_file(path)
    expected = [reference.encode(text).ids for text in TEXTS]
    ours = as_tokenizer(load(library, path))
    assert (ours.vocab_size, ours.bos_id, ours.eos_id) == (50257, None, 50256)
    for each in (ours, pickle.loads(pickle.dumps(ours))):
        examples = iter(from_arrays({"text": TEXTS}).tokenize(each))
        assert [row["text"].tolist() for row in examples] == [[*ids, 50256] for ids in expected]
        assert examples.stats["bytes_tokenized"] == {"library": len("".join(TEXTS).encode())}
        assert each.decode_batch(expected) == TEXTS
        assert each.identity() == ours.identity()


@pytest.mark.parametrize(("library", "adds_bos"), [("gigatoken", 0), ("as_hf", 1), ("tokie", 1)])
def test_bos_is_added_where_the_library_adds_it(library, adds_bos, tmp_path):
    hf, plain = pytest.importorskip("tokenizers"), tokenizer_file("openai-community/gpt2")
    framing = hf.Tokenizer.from_file(plain)
    framing.add_special_tokens(["<s>"])
    framing.post_processor = hf.processors.TemplateProcessing("<s> $A", None, [("<s>", 50257)])
    framing.save(path := str(tmp_path / "tokenizer.json"))
    ours = as_tokenizer(load(library, path))
    (example,) = from_arrays({"text": ["a"]}).tokenize(ours)
    assert example["text"].tolist() == [50257] * adds_bos + [64, 50256]
    other = as_tokenizer(load(library, plain))
    assert ours.identity()["vocabulary"] != other.identity()["vocabulary"]


def test_the_pattern_of_a_tiktoken_file_is_part_of_the_identity(tmp_path):
    tokens = [bytes([byte]) for byte in range(256)] + [
        bytes(divmod(n, 256)) for n in range(1 << 16)
    ]
    (path := tmp_path / "ranks.tiktoken").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(token), id) for id, token in enumerate(tokens))
    )
    theirs = pytest.importorskip("gigatoken").Tokenizer
    names = ["gpt2", "gpt4", "o200k", "qwen2", "qwen35", "deepseek_v3", "nemotron", "kimi"]
    ours = [as_tokenizer(theirs.from_tiktoken(path, name)) for name in names]
    assert len({each.identity()["vocabulary"] for each in ours}) == len(names)
    with pytest.raises(TypeError, match="cannot pickle"):
        pickle.dumps(ours[0])
