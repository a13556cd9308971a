"""Other libraries' tokenizers give their own ids through the word cache, or do not use it."""

from functools import cache
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizing.awkward_text import texts
from tokenizing.bpe.models import TIKTOKEN_PATTERNS

from pipeline import as_tokenizer
from pipeline.columns import Text
from pipeline.tokenizers.foreign import compiled
from pipeline.tokenizers.foreign import words as foreign_words

PATTERNS = {name: TIKTOKEN_PATTERNS[name] for name in ("r50k", "cl100k", "o200k", "Qwen 3.5")}
_PARTS = [*"   \n\n\r\ta1./'sé\u0301\xa0\x85\u2003\u3000、\x1c", "<mask>", "<|endoftext|>", "<|end"]
blocks = st.lists(st.lists(st.sampled_from(_PARTS)).map("".join) | texts, min_size=1, max_size=6)


def without_numpy(theirs):
    """Wraps a tokenizer as if it had a setting that byte-level BPE in NumPy does not support."""
    ours = as_tokenizer(theirs, eos_id=0)
    ours._numpy_encoder = lambda: None
    return ours


def check(ours, encode, block):
    with (
        mock.patch.object(compiled, "_LEAST_FOR_CACHE", 0),
        mock.patch.object(compiled, "_WORDS_A_TEXT", 3),
        mock.patch.object(foreign_words, "_MOST_NEW", 1),
    ):
        ids = ours.encode_column(Text.from_rows(block), eos=True)
    assert ids.tolist() == [[*encode(text), 0] for text in block]


@cache
def pairs_of_bytes(pattern):
    """Any two bytes merge, so the ids show nearly every border between pieces."""
    tokens = [bytes([a]) for a in range(256)] + [bytes(divmod(n, 256)) for n in range(1 << 16)]
    encoding = pytest.importorskip("tiktoken").Encoding(
        "pairs",
        pat_str=pattern,
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={"<|endoftext|>": len(tokens)},
    )
    return without_numpy(encoding), encoding.encode_ordinary


@pytest.mark.parametrize("name", PATTERNS)
@given(blocks)
def test_tiktoken(name, block):
    ours, encode = pairs_of_bytes(PATTERNS[name])
    assert ours.method == "cache"
    check(ours, encode, block)


@pytest.mark.parametrize(
    "pattern", [r"\S+ ?|\s+", r" ?\p{L}+", r" ?\p{L}+ \p{L}+|\s+", r"[\p{L} ]+|\s+", r"^\p{L}+|\s+"]
)
def test_a_pattern_that_may_cross_a_space_is_not_cached(pattern):
    assert not foreign_words.splits_before_spaces(pattern)


@cache
def hugging_face(name):
    hf = pytest.importorskip("tokenizers")
    pytest.importorskip("tokenizers.models")  # Not the folder of that name in a checkout.
    cuts, cleans = hf.pre_tokenizers, hf.normalizers
    as_bytes = cuts.ByteLevel(add_prefix_space=False, use_regex=name not in PATTERNS)
    letters = sorted(cuts.ByteLevel.alphabet())
    merges = [(a, b) for a in letters for b in letters]
    vocab = {token: id for id, token in enumerate([*letters, *map("".join, merges)])}
    theirs = hf.Tokenizer(hf.models.BPE(vocab, merges, dropout=1.0 if name == "dropout" else None))
    theirs.add_special_tokens([hf.AddedToken("<mask>", lstrip=True, rstrip=name == "rstrip")])
    theirs.add_tokens([hf.AddedToken("a s" if name == "spaced token" else "a1", single_word=True)])
    before = {
        "digits": [cuts.Digits(individual_digits=True)],
        "BERT": [cuts.BertPreTokenizer()],
        "Metaspace": [cuts.Metaspace()],
        "prefix space": [cuts.ByteLevel(add_prefix_space=True)],
    }.get(name, [cuts.Split(hf.Regex(PATTERNS[name]), "isolated")] if name in PATTERNS else [])
    theirs.pre_tokenizer = cuts.Sequence([*before, as_bytes])
    normalizers = {"BERT": cleans.BertNormalizer(), "Qwen 3.5": cleans.NFC(), "NFKC": cleans.NFKC()}
    theirs.normalizer = normalizers.get(name)
    return without_numpy(theirs), lambda text: theirs.encode(text).ids


@pytest.mark.parametrize("name", ["plain", "digits", "BERT", *PATTERNS])
@given(blocks)
def test_hugging_face(name, block):
    ours, encode = hugging_face(name)
    assert ours.method == "cache"
    check(ours, encode, block)


@pytest.mark.parametrize(
    "name", ["dropout", "rstrip", "spaced token", "Metaspace", "prefix space", "NFKC"]
)
def test_what_may_depend_on_the_next_word_is_not_cached(name):
    ours, encode = hugging_face(name)
    assert ours.method == "library"
    check(ours, encode, ["a s <mask> a\nb \xa8 a"])


def test_the_library_sees_only_new_words_or_text_whose_words_do_not_recur():
    ours, encode = pairs_of_bytes.__wrapped__(PATTERNS["r50k"])
    recurring, noise = "to be or not " * 9000, " ".join(map(str, range(10**6, 10**6 + 9000)))
    with mock.patch.object(ours, "_encode_list", wraps=ours._encode_list) as whole:
        for text, calls in [(recurring, 0), (noise, 1)]:
            assert ours.encode(text).tolist() == encode(text)
            assert whole.call_count == calls
