"""`tokenize` adds the BOS that the tokenizer's library would, and never a second BOS or EOS."""

import pytest

import pipeline


def ids_of(tokenizer, *texts, **options):
    examples = pipeline.from_arrays({"text": list(texts)}).tokenize(tokenizer, **options)
    return [example["text"].tolist() for example in examples]


def pretrained(name):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small"]
)
def test_the_default_is_the_librarys_and_is_not_doubled(name):
    tokenizer = pretrained(name)
    expected = tokenizer("hello world")["input_ids"]
    rendered = (tokenizer.cls_token or "") + "hello world" + tokenizer.decode(expected[-1:])
    assert ids_of(tokenizer, "hello world", rendered) == [expected] * 2
    assert ids_of(tokenizer.backend_tokenizer, "hello world") == [expected]
    plain = tokenizer("hello world", add_special_tokens=False)["input_ids"]
    assert ids_of(tokenizer, "hello world", bos=False, eos=False) == [plain]


def test_one_token_for_both_ends_and_a_line_break_after_it():
    tokenizer = pretrained("distilbert/distilgpt2")
    end, (word, line) = tokenizer.eos_token_id, tokenizer("a\n")["input_ids"]
    assert ids_of(tokenizer, "a", "a<|endoftext|>\n", "<|endoftext|>a") == [
        [word, end],
        [word, end, line],
        [end, word, end],
    ]
    assert ids_of(tokenizer, "", "<|endoftext|>", bos=True) == [[end, end]] * 2
    tokenizer.add_bos_token = True
    assert ids_of(tokenizer, "a") == [[end, word, end]]


def test_only_whitespace_may_follow_a_texts_own_eos():
    gpt2, t5 = pretrained("distilbert/distilgpt2"), pretrained("google-t5/t5-small")
    for ending in ("\r\n", " \n", "\n\n\n", "\t \n"):
        text = "a<|endoftext|>" + ending
        assert ids_of(gpt2, text) == [gpt2(text)["input_ids"]]
    for text in ("a </s> >\n", "a </s> b c\n\n"):
        assert ids_of(t5, text) == [t5(text)["input_ids"]]


def test_an_eos_that_starts_a_text_does_not_stop_its_decoding():
    bart = pipeline.as_tokenizer(pretrained("FacebookAI/roberta-base"))  # BART's vocabulary.
    gpt2 = pipeline.as_tokenizer(pretrained("distilbert/distilgpt2"))
    for tokenizer, start in ((bart, [bart.eos_id, bart.bos_id]), (gpt2, [gpt2.bos_id] * 2)):
        words, eos = tokenizer.encode("Good night").tolist(), tokenizer.eos_id
        rows = [[*start, *words, eos, *words], [eos, eos], [eos, -100]]
        assert tokenizer.decode_batch(rows, stop_at_eos=True) == ["Good night", "", ""]
        with pytest.raises(ValueError, match="cannot decode id -100: ids lie in 0 to"):
            tokenizer.decode([-100, *words])


def test_each_column_and_a_prompt_follow_their_own_tokenizer(tmp_path, testdata):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\na\n")
    bert, by_byte = pipeline.WordPieceTokenizer(tmp_path / "vocab.txt"), pipeline.ByteTokenizer()
    source = pipeline.from_arrays({"prompt": ["a"], "completion": ["a"]})
    (example,) = source.tokenize({"prompt": bert, "completion": by_byte})
    assert (example["prompt"].tolist(), len(example["completion"])) == ([2, 4, 3], 2)
    (example,) = source.tokenize_completion(bert)
    assert example["ids"].tolist() == [2, 4, 4, 3]

    library = pytest.importorskip("sentencepiece").SentencePieceProcessor
    for adds in (False, True):
        model = library(model_file=str(testdata / "sample.spm.model"), add_bos=adds)
        assert ids_of(model, "a", eos=False) == [model.encode("a")]
