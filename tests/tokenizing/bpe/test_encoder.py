"""Byte-level BPE in NumPy gives the ids that the libraries give."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizing.bpe import models
from tokenizing.bpe.models import STEPS, TIKTOKEN_PATTERNS, awkward_texts

from pipeline import as_tokenizer
from pipeline.columns import Text
from pipeline.tokenizers import parts
from pipeline.tokenizers.bpe import added
from pipeline.tokenizers.cache import table, words

pytest.importorskip("tiktoken")
pytest.importorskip("tokenizers.models")  # Not the folder of that name in a checkout.
from tokenizers import AddedToken

TEXTS = awkward_texts(1, 2000)
MERGES = models.random_merges(TEXTS)
TOKENS = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("<s>a", normalized=False),
    AddedToken("s><", normalized=False),
    AddedToken("<mask>", lstrip=True, special=True, normalized=True),
    AddedToken("<end>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    *(AddedToken(content, normalized=True) for content in ["  ", "    ", "\n\n", "e ", "Z", "語"]),
]
TEXTS_WITH_TOKENS = awkward_texts(2, 2000, ["<s>", "<s>", "<mask>", "<end>", "<both>", "s>"])


def ids_of(theirs, texts):
    if hasattr(theirs, "encode_ordinary"):
        return list(map(theirs.encode_ordinary, texts))
    return [each.ids for each in theirs.encode_batch_fast(texts, add_special_tokens=False)]


def check(theirs, texts, method="numpy"):
    ours = as_tokenizer(theirs, bos_id=1, eos_id=2)
    assert ours.method == method
    expected = ids_of(theirs, texts)
    # The second call finds the words in the cache.
    for bos, eos in [(False, False), (False, True), (True, True)]:
        rows = ours.encode_column(Text.from_rows(texts), bos=bos, eos=eos).tolist()
        for text, row, ids in zip(texts, rows, expected, strict=True):
            assert row == [1] * bos + ids + [2] * eos, text


@pytest.fixture
def short_parts(monkeypatch):
    """Treats a text of a few kilobytes as a long one, and cuts it wherever that is allowed."""
    for name, size in (("PART_BYTES", 30_000), ("_CUT_BYTES", 3), ("_STRETCH_BYTES", 8)):
        monkeypatch.setattr(parts, name, size)
    monkeypatch.setattr(added, "PART_BYTES", 500)
    for module in (table, words):
        monkeypatch.setattr(module, "WORDS_AT_ONCE", 999)


@pytest.mark.parametrize("name", STEPS)
def test_hugging_face_patterns(name, short_parts):
    check(models.hugging_face(MERGES, STEPS[name]), [*TEXTS, "".join(TEXTS)])


@pytest.mark.parametrize("name", TIKTOKEN_PATTERNS)
def test_tiktoken_patterns(name, short_parts):
    check(models.tiktoken_encoding(MERGES, TIKTOKEN_PATTERNS[name]), [*TEXTS, "".join(TEXTS)])


def test_characters_are_classed_by_the_unicode_version_of_the_library():
    points = random.Random(0).sample([*range(0xD800), *range(0xE000, 0x20000)], 4000)
    texts = [f"a{char}1 {char}{char}. {char}" for char in map(chr, points)]
    merges = models.random_merges(texts)
    check(models.hugging_face(merges, STEPS["SmolLM2"]), texts)
    check(models.tiktoken_encoding(merges, TIKTOKEN_PATTERNS["o200k"]), texts)


def test_ignore_merges():
    plain, ignoring = (
        models.hugging_face(MERGES, STEPS["Llama 3"], ignore_merges=flag) for flag in (False, True)
    )
    assert ids_of(plain, TEXTS) != ids_of(ignoring, TEXTS)
    check(ignoring, TEXTS)


def test_bytes_that_the_vocabulary_lacks_are_left_out():
    check(models.hugging_face(MERGES, STEPS["GPT-2"], without=b"\0\x1c\xf0"), TEXTS)


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normalizers(form):
    check(models.hugging_face(MERGES, STEPS["Qwen 2"], form), [*TEXTS, "".join(TEXTS)])


@pytest.mark.parametrize("splits_specials", [False, True])
@pytest.mark.parametrize(("name", "form"), [("prefix space", None), ("Llama 3", "NFC")])
def test_added_tokens(name, form, splits_specials, short_parts):
    theirs = models.hugging_face(MERGES, STEPS[name], form)
    theirs.add_tokens(TOKENS)
    theirs.encode_special_tokens = splits_specials
    check(theirs, [*TEXTS_WITH_TOKENS, "".join(TEXTS_WITH_TOKENS), " " * 999])


def test_long_pieces():
    draw = random.Random(0)
    texts = ["".join(draw.choices("abst", k=size)) for size in [*range(100, 1100, 10), 5000]]
    texts += [char * size for char in " a語" for size in (127, 128, 129, 1024, 1025)]
    check(models.hugging_face(MERGES, STEPS["GPT-2"]), texts)
    check(models.tiktoken_encoding(MERGES, TIKTOKEN_PATTERNS["cl100k"]), texts)


@pytest.mark.parametrize(
    ("method", "steps", "options", "token"),
    [
        ("library", STEPS["GPT-2"], {"dropout": 1.0}, None),
        ("library", STEPS["GPT-2"], {"normalizer": "Lowercase"}, None),
        ("library", STEPS["GPT-2"], {"normalizer": "NFKC"}, AddedToken("²", normalized=True)),
        ("library", [models.split(r"\p{L}+ ?"), models.byte_level()], {}, None),
        ("library", [STEPS["SmolLM2"][0], *STEPS["prefix space"]], {}, None),
        ("cache", STEPS["GPT-2"], {"without": b"\0", "unk_token": "a"}, None),
        ("cache", STEPS["GPT-2"], {}, AddedToken("the", single_word=True)),
        ("cache", [models.split(TIKTOKEN_PATTERNS["cl100k"]), models.byte_level()], {}, None),
    ],
)
def test_other_settings_are_left_to_the_library(method, steps, options, token):
    theirs = models.hugging_face(MERGES, steps, **options)
    theirs.add_tokens([token] if token else [])
    check(theirs, TEXTS, method)


def test_threads_share_one_tokenizer_and_a_pickle_holds_no_tables():
    theirs = models.hugging_face(MERGES, STEPS["DeepSeek"])
    ours, blocks = as_tokenizer(theirs), [awkward_texts(seed, 1000) for seed in range(4)]
    fresh = pickle.dumps(ours)
    with ThreadPoolExecutor(4) as pool:
        encoded = list(pool.map(ours.encode_column, map(Text.from_rows, blocks)))
    assert [ids.tolist() for ids in encoded] == [ids_of(theirs, block) for block in blocks]
    assert pickle.dumps(ours) == fresh


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models(name, sample_texts):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    texts = sample_texts + awkward_texts(3, 1000, ["<|endoftext|>", "<|im_start|>"])
    ours = as_tokenizer(theirs)
    assert ours.method == "numpy"
    assert ours.encode_batch(texts).tolist() == theirs(texts, add_special_tokens=False)["input_ids"]
