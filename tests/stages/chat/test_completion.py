import pytest
from helpers import assert_resumes_everywhere
from hypothesis import given
from hypothesis import strategies as st

import pipeline

BYTES = pipeline.ByteTokenizer()


@given(st.lists(st.tuples(st.text(max_size=5), st.text(max_size=5)), min_size=1), st.booleans())
def test_the_loss_is_on_the_completion_and_eos(pairs, eos):
    prompts, completions = map(list, zip(*pairs, strict=True))
    texts = pipeline.from_arrays({"prompt": prompts, "completion": completions}).enumerate()
    examples = texts.tokenize_completion(BYTES, eos=eos)
    for index, (example, pair) in enumerate(zip(examples, pairs, strict=True)):
        prompt, completion = (BYTES.encode(text).tolist() for text in pair)
        completion += [BYTES.eos_id] * eos
        assert example.keys() == {"index", "ids", "loss_weights"} and example["index"] == index
        assert example["ids"].tolist() == prompt + completion
        assert example["loss_weights"].tolist() == [0] * len(prompt) + [1] * len(completion)


def test_from_a_file_to_labels(testdata):
    tokenizer = pipeline.SentencePieceTokenizer(testdata / "sample.spm.model")
    pairs = pipeline.read_tsv(testdata / "sample.tsv", ["en", "de"])
    examples = pairs.tokenize_completion(tokenizer, "en", "de", bos=True)
    assert next(iter(examples))["ids"].tolist().count(tokenizer.bos_id) == 1
    batches = examples.shuffle(seed=0).pack({"ids": 512}, aligned={"loss_weights": "ids"}).batch(4)
    labels = [out["labels"] for out in batches.map(pipeline.huggingface_inputs)]
    expected = [token for pair in pairs.tokenize(tokenizer) for token in pair["de"].tolist()]
    assert sorted(token for each in labels for token in each[each != -100]) == sorted(expected)
    assert_resumes_everywhere(batches)


def test_a_wrong_recipe_fails_where_it_is_written():
    texts = pipeline.from_arrays({"prompt": ["a"], "completion": ["b"], "ids": [1]})
    with pytest.raises(ValueError, match="no column 'answer'"):
        texts.tokenize_completion(BYTES, completion="answer")
    with pytest.raises(ValueError, match="two columns"):
        texts.tokenize_completion(BYTES, "prompt", "prompt")
    with pytest.raises(ValueError, match="'ids' exists"):
        texts.tokenize_completion(BYTES)
