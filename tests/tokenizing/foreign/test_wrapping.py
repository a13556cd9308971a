import json
import pickle

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor

from pipeline import ByteTokenizer, Ragged, SentencePieceTokenizer, as_tokenizer, from_arrays
from pipeline.columns import Text

TEXTS = ["The bread is still warm.", "", "Gute Nacht. " * 5]


def check(tokenizer, expected, eos_id):
    identity = json.dumps(tokenizer.identity())
    for each in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        assert each.encode_batch(TEXTS).tolist() == expected
        ended = each.encode_column(Text.from_rows(TEXTS), eos=True)
        assert ended.tolist() == [[*ids, eos_id] for ids in expected]
        assert json.dumps(each.identity()) == identity


def word_lengths(text):
    return [len(word) for word in text.split()]


def test_ours_pass_through_and_are_never_changed():
    ours = ByteTokenizer()
    assert as_tokenizer(ours) is ours
    assert (ours.function, ours.thread_safe) == (None, True)
    other = as_tokenizer(ours, eos_id=0)
    assert (ours.eos_id, other.eos_id) == (2, 0)
    assert other.identity() != ours.identity()


def test_function():
    tokenizer = as_tokenizer(word_lengths, eos_id=99)
    check(tokenizer, list(map(word_lengths, TEXTS)), 99)
    assert (tokenizer.function, tokenizer.thread_safe) == (word_lengths, False)


@pytest.mark.parametrize("function", [str.split, len, lambda _: [0.5], lambda _: [2**31]])
def test_function_that_gives_no_ids(function):
    with pytest.raises(TypeError, match="sequence of 32-bit integers"):
        as_tokenizer(function).encode("a b")


@pytest.mark.parametrize("thing", ["spm.model", ByteTokenizer, None])
def test_not_a_tokenizer(thing):
    with pytest.raises(TypeError, match="give a"):
        as_tokenizer(thing)


def test_sentencepiece_processor(testdata):
    path = str(testdata / "sample.spm.model")
    processor = SentencePieceProcessor(path)
    check(as_tokenizer(processor), processor.encode(TEXTS), 2)
    assert as_tokenizer(processor).identity() == SentencePieceTokenizer(path).identity()
    assert as_tokenizer(SentencePieceProcessor(path, enable_sampling=True)).samples
    with pytest.raises(ValueError, match="reverse"):
        as_tokenizer(SentencePieceProcessor(path, reverse=True))


def test_hugging_face_neither_truncates_nor_pads(bert_vocab):
    theirs = pytest.importorskip("tokenizers.implementations").BertWordPieceTokenizer(
        str(bert_vocab)
    )
    expected = [theirs.encode(text, add_special_tokens=False).ids for text in TEXTS]
    identity = as_tokenizer(theirs).identity()
    theirs.enable_truncation(4)
    theirs.enable_padding(length=4)
    for each in (theirs, theirs._tokenizer):
        check(as_tokenizer(each), expected, 3)
        assert as_tokenizer(each).identity() == identity
    assert theirs.truncation["max_length"] == 4


def test_a_unigram_model_keeps_its_very_scores():
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    rules = [f"{start}{mark * n}" for start in ("", "+") for mark in "-=." for n in range(1, 60)]
    expected = theirs(rules, add_special_tokens=False)["input_ids"]
    ours = as_tokenizer(theirs)
    for each in (ours, pickle.loads(pickle.dumps(ours))):
        assert each.encode_batch(rules).tolist() == expected
        assert each.backend.to_str() == theirs.backend_tokenizer.to_str()


@pytest.mark.parametrize("nbest_size", [None, 0, 1, 8])
@pytest.mark.parametrize("alpha", [None, 0.0, 0.1])
def test_a_unigram_model_is_refused_if_it_samples(alpha, nbest_size):
    pytest.importorskip("tokenizers.models")  # Not the folder of that name in a checkout.
    import tokenizers as hf

    theirs = hf.Tokenizer(hf.models.Unigram([("<unk>", 0.0), ("a", -1.0), ("aa", -1.5)], 0))
    theirs.model.alpha, theirs.model.nbest_size = alpha, nbest_size
    drawn = {tuple(theirs.encode("a" * 8).ids) for _ in range(50)}
    if len(drawn) == 1:
        assert {tuple(as_tokenizer(theirs).encode("a" * 8))} == drawn
    else:
        with pytest.raises(ValueError, match=r"samples .* give SentencePieceTokenizer"):
            as_tokenizer(theirs)


def test_ranks_never_plan_their_rows_from_unseeded_dropout(tmp_path):
    pytest.importorskip("tokenizers.models")  # Not the folder of that name in a checkout.
    import tokenizers as hf

    theirs = hf.Tokenizer(hf.models.BPE({"a": 0, "aa": 1}, [("a", "a")], dropout=0.5))
    texts = from_arrays({"text": ["a" * 8] * 50, "line": np.arange(50)})
    ids = texts.tokenize(theirs, eos=False)
    for unstored in (ids, ids.snapshot(tmp_path, mode="passthrough")):
        with pytest.raises(ValueError, match=r"dropout follows no seed.*shard before tokenize"):
            unstored.pack({"text": 16}).batch(2).shard(2, 0)

    stored = [ids.snapshot(tmp_path).build().shard(2, rank) for rank in (0, 1)]
    divided = [texts.shard(2, rank).tokenize(theirs, eos=False) for rank in (0, 1)]
    for ranks in (stored, divided):
        assert sorted(example["line"] for rank in ranks for example in rank) == list(range(50))


@pytest.mark.parametrize("splits", [False, True])
def test_special_tokens_are_split_as_a_plain_call_would(bert_vocab, splits):
    theirs = pytest.importorskip("transformers").BertTokenizer.from_pretrained(bert_vocab.parent)
    theirs.split_special_tokens = splits
    theirs("an earlier call", split_special_tokens=not splits)
    ids = as_tokenizer(theirs).encode("a [SEP]").tolist()
    assert ids == theirs("a [SEP]", add_special_tokens=False)["input_ids"]
    assert (theirs.sep_token_id in ids) is not splits


def test_transformers(bert_vocab):
    transformers = pytest.importorskip("transformers")
    bert = transformers.BertTokenizer.from_pretrained(bert_vocab.parent)
    for theirs, eos_id in [(bert, 3), (transformers.ByT5Tokenizer(), 1)]:
        expected = theirs(TEXTS, add_special_tokens=False)["input_ids"]
        tokenizer = as_tokenizer(theirs)
        check(tokenizer, expected, eos_id)
        assert (tokenizer.pad_id, tokenizer.vocab_size) == (0, len(theirs))
        assert tokenizer.decode(expected[0]) == theirs.decode(expected[0], skip_special_tokens=True)


def test_whisper_keeps_its_language_and_task():
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(
        "openai/whisper-tiny", language="german", task="transcribe"
    )
    expected = theirs(TEXTS)["input_ids"]
    assert len(expected[1]) == 5
    ours = as_tokenizer(theirs)
    for texts in (TEXTS, theirs.batch_decode(expected)):
        examples = from_arrays({"text": texts}).tokenize(ours)
        assert [example["text"].tolist() for example in examples] == expected
    bare = from_arrays({"text": TEXTS}).tokenize(ours, bos=False)
    assert [example["text"].tolist() for example in bare] == [ids[4:] for ids in expected]
    # Saved states of 0.3.0 know it by the BOS that its attribute names.
    earlier = ours.unrevised().identity()
    assert (earlier["bos_id"], "after_bos" in earlier) == (theirs.bos_token_id, False)


def test_a_word_after_an_inner_eos_is_no_line_break(bert_vocab):
    theirs = pytest.importorskip("transformers").BertTokenizer.from_pretrained(bert_vocab.parent)
    texts = ["a [SEP] a\n", "a [SEP] a "]
    examples = from_arrays({"text": texts}).tokenize(theirs)
    assert [example["text"].tolist() for example in examples] == theirs(texts)["input_ids"]


def test_tiktoken():
    encoding = pytest.importorskip("tiktoken").Encoding(
        "bytes",
        pat_str=r" ?\S+|\s+",
        mergeable_ranks={bytes([byte]): byte for byte in range(256)} | {b"he": 256},
        special_tokens={"<|endoftext|>": 257},
    )
    tokenizer = as_tokenizer(encoding)
    check(tokenizer, encoding.encode_batch(TEXTS), 257)
    assert tokenizer.decode(tokenizer.encode("he<|endoftext|>")) == "he<|endoftext|>"


@pytest.mark.parametrize("form", ["lists", "arrays", "ragged", "awkward"])
def test_a_batched_function_gets_whole_blocks(form):
    calls = []

    def encode(texts):
        calls.append(texts)
        rows = list(map(word_lengths, texts))
        if form == "awkward":
            return pytest.importorskip("awkward").Array(rows)
        arrays = [np.array(row, np.uint32) for row in rows]
        return {"lists": rows, "arrays": arrays, "ragged": Ragged.from_rows(arrays)}[form]

    tokenizer = as_tokenizer(encode, batched=True, eos_id=99)
    examples = from_arrays({"text": TEXTS}).tokenize(tokenizer)
    assert [row["text"].tolist() for row in examples] == [[*word_lengths(t), 99] for t in TEXTS]
    assert calls == [TEXTS]
    assert tokenizer.identity() != as_tokenizer(encode, eos_id=99).identity()


def test_a_batched_function_must_give_a_row_for_each_text():
    with pytest.raises(ValueError, match="given 3 texts, but returned 1 rows"):
        as_tokenizer(lambda texts: [[1]], batched=True).encode_batch(TEXTS)
    for wrong in ({"input_ids": [[1]]}, [1], None):
        with pytest.raises(TypeError, match="sequence of 32-bit integers"):
            as_tokenizer(lambda texts, wrong=wrong: wrong, batched=True).encode("a")
    with pytest.raises(TypeError, match="is for a function"):
        as_tokenizer(ByteTokenizer(), batched=True)


def test_stats_say_how_each_tokenizer_was_run(bert_vocab):
    transformers = pytest.importorskip("transformers")
    tokenizers = {
        "a": transformers.AutoTokenizer.from_pretrained("openai-community/gpt2"),
        "b": transformers.BertTokenizer.from_pretrained(bert_vocab.parent),
        "c": transformers.ByT5Tokenizer(),
        "d": ByteTokenizer(),
    }
    examples = iter(
        from_arrays({name: [name * n] * 2 for n, name in enumerate("abcd", 1)}).tokenize(tokenizers)
    )
    assert len(list(examples)) == 2
    assert examples.stats["bytes_tokenized"] == {"numpy": 2, "cache": 4, "library": 6}
