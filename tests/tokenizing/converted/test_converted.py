"""Tokenizers converted from SentencePiece give the ids that Hugging Face's own object gives."""

import pickle
import random
from functools import cache

import pytest

from pipeline import as_tokenizer
from pipeline.columns import Text
from pipeline.tokenizers import parts
from pipeline.tokenizers.converted import encoder

pytest.importorskip("google.protobuf")
pytest.importorskip("tokenizers.models")  # Not the folder of that name in a checkout.
from tokenizers import AddedToken, Tokenizer, normalizers
from tokenizing.converted import models
from tokenizing.converted.models import SPLIT_AT_SPACES, WHOLE_SEGMENTS, converted

TEXTS = models.generated_texts(0, 1500)
STEPS = SPLIT_AT_SPACES | WHOLE_SEGMENTS
_VOCABULARIES = {
    "unigram": {},
    "unigram with bytes": {"byte_fallback": True, "normalization_rule_name": "nfkc_cf"},
    "bpe": {"model_type": "bpe"},
    "bpe with bytes": {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    },
    "bpe across words": {"model_type": "bpe", "split_by_whitespace": False},
}


@pytest.fixture(scope="module")
def vocabulary(train):
    return cache(lambda name: train(**_VOCABULARIES[name]))


def check(theirs, texts, method="numpy"):
    ours = as_tokenizer(theirs, bos_id=1, eos_id=2)
    assert ours.method == method
    backend = getattr(theirs, "backend_tokenizer", theirs)
    expected = [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
    for special in (False, True):  # The second call finds the words in the cache.
        rows = ours.encode_column(Text.from_rows(texts), bos=special, eos=special).tolist()
        for text, row, ids in zip(texts, rows, expected, strict=True):
            assert row == [1] * special + ids + [2] * special, text
    return ours


@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        *(("unigram", name) for name in SPLIT_AT_SPACES),
        *(("bpe with bytes", name) for name in STEPS),
        ("unigram with bytes", "t5"),
        ("bpe", "flan-t5"),
        ("bpe", "bare model"),
        ("bpe", "mistral"),
        ("bpe across words", "gemma"),
    ],
)
def test_published_settings(vocabulary, sample_texts, kind, steps):
    check(converted(vocabulary(kind), *STEPS[steps]), TEXTS + sample_texts)


def test_the_classes_of_transformers(vocabulary, sample_texts):
    transformers = pytest.importorskip("transformers")
    unigram, bpe = (models.parsed(vocabulary(kind)) for kind in ("unigram", "bpe with bytes"))
    scored = [(each.piece, each.score) for each in unigram.pieces[3:]]
    rules = {"_spm_precompiled_charsmap": unigram.normalizer_spec.precompiled_charsmap}
    vocab = {each.piece: id for id, each in enumerate(bpe.pieces)}
    merged = {"vocab": vocab, "merges": models.merges_of(vocab)}

    def after(*specials):
        return [(name, 0.0) for name in specials] + scored

    for theirs in [
        transformers.T5Tokenizer(vocab=after("<pad>", "</s>", "<unk>"), **rules),
        transformers.XLMRobertaTokenizer(vocab=after("<s>", "<pad>", "</s>", "<unk>"), **rules),
        transformers.LlamaTokenizer(**merged, legacy=True),
        transformers.LlamaTokenizer(**merged, legacy=False),
        transformers.GemmaTokenizer(**merged),
    ]:
        check(theirs, TEXTS + sample_texts)


@pytest.mark.parametrize("steps", ["t5", "flan-t5", "llama 2, legacy", "gemma"])
def test_ordinary_text_never_reaches_the_library(vocabulary, sample_texts, steps):
    kind = "unigram" if steps in SPLIT_AT_SPACES else "bpe with bytes"
    texts = [f" {text}\n\tЖи，語の？ e\u0301\xa0a<s>b…  </s>\r\n" for text in sample_texts]
    assert "backend" not in vars(check(converted(vocabulary(kind), *STEPS[steps]), texts))


@pytest.mark.parametrize("steps", ["t5", "flan-t5", "llama 2, legacy"])
def test_blocks_with_few_new_words(vocabulary, steps):
    kind = "unigram" if steps in SPLIT_AT_SPACES else "bpe with bytes"
    theirs = converted(vocabulary(kind), *STEPS[steps])
    ours, known = as_tokenizer(theirs), "the " * 5000
    for text in ["", " ", "\x01", " \x01", "<s>", "\xa0", *TEXTS[:60]]:
        assert ours.encode_batch([text, known])[0].tolist() == theirs.encode(text).ids


def test_near_ties_fall_as_in_the_library(vocabulary):
    theirs = converted(vocabulary("unigram"), *STEPS["t5"])
    # Reading a file moves some scores by their last bit, after which rounding decides exact ties.
    reread = Tokenizer.from_str(theirs.to_str())
    runs = [f"a{char * size}" for char in "x-0é" for size in (*range(3, 40), 300)]
    texts = ["/".join(random.Random(seed).choices(runs, k=seed % 5 + 1)) for seed in range(500)]
    texts.append("/".join(runs))
    check(theirs, texts)
    check(reread, texts)


def test_special_tokens_can_stay_text(vocabulary):
    for kind, steps in [("unigram", "t5"), ("bpe with bytes", "mistral")]:
        theirs = converted(vocabulary(kind), *STEPS[steps])
        theirs.encode_special_tokens = True
        check(theirs, TEXTS)


def test_unknown_characters_that_are_not_fused(vocabulary):
    check(converted(vocabulary("bpe"), *STEPS["mistral"], fuse_unk=False), TEXTS)


@pytest.mark.parametrize("steps", ["t5", "flan-t5", "llama 2, legacy", "gemma"])
def test_a_long_text_is_encoded_in_parts(vocabulary, sample_texts, monkeypatch, steps):
    for name, size in (("PART_BYTES", 9000), ("_CUT_BYTES", 30), ("_STRETCH_BYTES", 8)):
        monkeypatch.setattr(parts, name, size)
    monkeypatch.setattr(encoder, "PART_BYTES", 4000)
    kind = "unigram" if steps in SPLIT_AT_SPACES else "bpe with bytes"
    theirs = converted(vocabulary(kind), *STEPS[steps])
    texts = ["<s>" + "  \n ".join(sample_texts) + " ", " ".join(sample_texts)]
    assert "backend" not in vars(check(theirs, texts))
    check(theirs, ["".join(TEXTS), "▁" + "▁ ▁".join(sample_texts)])


@pytest.mark.parametrize(("kind", "steps"), [("unigram", "t5"), ("bpe with bytes", "mistral")])
def test_a_huge_run_of_one_character(vocabulary, kind, steps):
    check(converted(vocabulary(kind), *STEPS[steps]), ["the", f"<s>a {'-' * 20_000} b", "die"])


def test_other_settings_go_to_the_library(vocabulary):
    lowered = converted(vocabulary("unigram"), [normalizers.Lowercase()], STEPS["flan-t5"][1])
    whole_word = converted(vocabulary("unigram"), *STEPS["t5"])
    whole_word.add_tokens([AddedToken("the", single_word=True, normalized=False)])
    for theirs in [
        lowered,
        whole_word,
        converted(vocabulary("unigram"), *STEPS["mistral"]),
        converted(vocabulary("bpe across words"), *STEPS["bare model"]),
        converted(vocabulary("bpe"), *STEPS["mistral"], ignore_merges=True),
    ]:
        check(theirs, TEXTS[:900], method="library")


def test_a_used_tokenizer_pickles(vocabulary):
    ours = check(converted(vocabulary("unigram"), *STEPS["t5"]), TEXTS)
    copied = pickle.loads(pickle.dumps(ours))
    assert copied.encode_batch(TEXTS).tolist() == ours.encode_batch(TEXTS).tolist()
