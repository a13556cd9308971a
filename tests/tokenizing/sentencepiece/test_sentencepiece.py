"""The `sentencepiece` library is the slow and obvious version."""

import pickle
import random
import struct
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from tokenizing.awkward_text import batches

from pipeline import DataError, SentencePieceTokenizer
from pipeline.columns import Bytes, Text
from pipeline.tokenizers.search import merging, unigram
from pipeline.tokenizers.sentencepiece import library, long_texts
from pipeline.tokenizers.sentencepiece import tokenizer as our_sentencepiece
from pipeline.tokenizers.sentencepiece import words as spm_words
from pipeline.tokenizers.sentencepiece.model import SpmModel


def both(model, **options):
    return SentencePieceTokenizer(model, **options), SentencePieceProcessor(model_proto=model)


def test_ids_equal_the_librarys(any_model, sample_texts, always_cache):
    ours, library = both(any_model)
    assert ours.encode_batch(sample_texts).tolist() == library.encode(sample_texts)

    @given(batches)
    def check(texts):
        assert ours.encode_batch(texts).tolist() == library.encode(texts)

    check()


def test_small_calls_equal_the_librarys(any_model, sample_texts):
    ours, library = both(any_model)
    assert ours.encode_batch(sample_texts).tolist() == library.encode(sample_texts)
    ids = ours.encode(sample_texts[2])
    assert ids.tolist() == library.encode(sample_texts[2])
    assert ids.dtype == np.int32
    assert ids.flags.writeable
    assert ours.decode(ids) == library.decode(ids.tolist())


def piece(text, score):
    """A field that adds one piece to the end of a model."""
    fields = b"\x0a%c%s\x15%s" % (len(text), text, struct.pack("<f", score))
    return b"\x0a%c%s" % (len(fields), fields)


def rows_left_to_the_library(tokenizer, texts):
    left, by_library = [], tokenizer._words._without_cache
    tokenizer._words._without_cache = lambda *job: (left.extend(job[0]), by_library(*job))[1]
    tokenizer.encode_batch(texts)
    return left


@pytest.mark.parametrize(
    "options", [{}, {"byte_fallback": True}, {"remove_extra_whitespaces": False}]
)
def test_near_ties_fall_as_in_the_library(train, sample_texts, always_cache, options):
    ours, library = both(train(**options))
    chance = random.Random(0)
    words = " ".join(sample_texts).split()
    runs = [f"a{char * size}" for char in "x-0é語" for size in range(3, 30)]
    words += runs + ["/".join(chance.choices(runs, k=size)) for size in range(4, 12)]
    sizes = [20] * 300 + [2000] * 20 + [4000] * 8
    texts = [" ".join(chance.choices(words, k=size)) for size in sizes]
    texts += [f"{word} a" for word in words[-8:]]
    expected = library.encode(texts)
    alone = dict(zip(words, library.encode(words), strict=True))
    word_by_word = [[id for word in text.split() for id in alone[word]] for text in texts]
    assert word_by_word[300:320] != expected[300:320], "context must decide some ties"
    assert ours.encode_batch(texts).tolist() == expected
    with_specials = ours.encode_column(Text.from_rows(texts), bos=True, eos=True)
    assert with_specials.tolist() == [[1, *ids, 2] for ids in expected]
    left = set(rows_left_to_the_library(ours, texts))
    assert not left.issuperset(texts[300:320])


@pytest.mark.parametrize("huge_row", [1000, 1 << 20])
def test_a_total_that_restarts_upwards(train, always_cache, monkeypatch, huge_row):
    monkeypatch.setattr(spm_words, "PART_BYTES", huge_row)
    ours, library = both(train() + piece(b"qz", 250.3))
    texts = [" ".join(f"{'qz' * size} a{'x' * (n % 23)}" for n in range(999)) for size in (1, 2, 9)]
    assert ours.encode_batch(texts).tolist() == library.encode(texts)


@pytest.mark.parametrize("options", [{}, {"byte_fallback": True}])
def test_one_word_is_searched_as_many_are(train, options):
    ours, library = both(train(**options))

    @given(batches, st.floats(-90_000, 0, width=32))
    def check(texts, total):
        words = [ours._model.shorten(library.normalize(text.encode())) for text in texts]
        ids = ours._search.best(Bytes.from_rows(words), np.full(len(words), total, np.float32))[0]
        assert [ours._search.best_of_one(w, np.float32(total))[0] for w in words] == ids.tolist()

    check()


def test_a_long_word_does_not_send_its_document_to_the_library(train, sample_texts, always_cache):
    ours, library = both(train())
    document = " ".join(sample_texts[:99])
    texts = [f"{document} {word}" for word in ("/".join(document.split()[:40]), "x" * 200)]
    assert ours.encode_batch(texts).tolist() == library.encode(texts)
    assert texts[0] not in rows_left_to_the_library(ours, texts)


def test_a_model_with_huge_scores_is_left_to_the_library(train):
    assert not SpmModel(train() + piece(b"qz", -1e9)).is_separable


def test_a_nul_piece_has_no_say_in_the_score_of_unknowns(train, always_cache):
    extra = piece(b"\0", -200) + piece("語の".encode(), -30) + piece("の".encode(), 20)
    ours, library = both(train(byte_fallback=True) + extra)
    assert ours.encode_batch(["語の"]).tolist() == library.encode(["語の"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"model_type": "bpe", "remove_extra_whitespaces": False}, True),
        ({"user_defined_symbols": ["<sep>"]}, True),
        ({"user_defined_symbols": ["a▁b"]}, False),
        ({"user_defined_symbols": ["a\nb"]}, False),
        ({"split_by_whitespace": False}, False),
    ],
)
def test_which_models_go_through_the_cache(train, options, expected):
    assert SpmModel(train(**options)).is_separable is expected


@pytest.mark.parametrize("most_debt", [10_000, 150_000])
def test_words_that_never_recur_are_left_to_the_library(
    train, sample_texts, monkeypatch, most_debt
):
    monkeypatch.setattr(spm_words, "_MOST_DEBT", most_debt)
    ours, library = both(train())
    tries, through_cache = [], ours._words._through_cache
    ours._words._through_cache = lambda *block: (tries.append(1), through_cache(*block))[1]

    def tries_on(blocks):
        tries.clear()
        for texts in blocks:
            assert ours.encode_column(Text.from_rows(texts)).tolist() == library.encode(texts)
        return len(tries)

    numbers = np.random.default_rng(0).integers(10**9, size=(8, 800, 10))
    assert tries_on([sample_texts * 4] * 3) == 3
    assert tries_on([[" ".join(map(str, row)) for row in block] for block in numbers]) < 4
    monkeypatch.setattr(spm_words, "_DEBT_RELIEF", 1)
    assert tries_on([sample_texts * 4] * 6) > 3


@pytest.mark.parametrize(("cpus", "calls_before_cache"), [(1, 0), (3, 2), (64, None)])
def test_lists_start_the_cache_once_they_add_up(
    train, sample_texts, monkeypatch, cpus, calls_before_cache
):
    texts = sample_texts * 4
    monkeypatch.setenv("PIPELINE_THREADS", str(cpus))
    size = sum(len(text) + 1000 for text in texts) if calls_before_cache is not None else 0
    monkeypatch.setattr(our_sentencepiece, "_WORK_BEFORE_CACHE", size)
    ours, library = both(train())
    for call in range(3):
        assert ours.encode_batch(texts).tolist() == library.encode(texts)
        assert ("_words" in vars(ours)) is (size > 0 and call >= calls_before_cache)


def test_a_huge_text_is_encoded_in_stretches(any_model, sample_texts, always_cache, monkeypatch):
    monkeypatch.setattr(spm_words, "PART_BYTES", 20_000)
    monkeypatch.setattr(long_texts, "_STRETCH_BYTES", 3000)
    ours, library = both(any_model)
    chance = random.Random(0)
    words = " ".join(sample_texts).split() + ["", "\n", "a▁", "\xa0", "\0", "語の", "ﬁ"] * 99
    words += [f"a{char * size}" for char in "x-0é" for size in (*range(3, 30), 200)] * 2
    texts = [
        "a",
        " ".join(chance.choices(words, k=30_000)),
        "the " * 6000,
        "".join(chance.choices(words, k=30_000)).replace("\n", ""),
        "語の" * 20_000,
        "-" * 30_000,
        "-" * 17_000,
    ]
    assert ours.encode_batch(texts).tolist() == library.encode(texts)


def test_normalisation_rule_across_a_space(train, tmp_path, always_cache):
    (tmp_path / "rules.tsv").write_text("61 20 62\t65\n")
    ours, library = both(train(normalization_rule_tsv=str(tmp_path / "rules.tsv")))
    assert ours.encode_batch(["a b"]).tolist() == [library.encode("e")]


def test_pieces_in_any_protobuf_layout(train, always_cache):
    score = b"\x15" + struct.pack("<f", -1.0)
    reversed_fields = b"\x0a\x0a" + score + b"\x0a\x03qqq"
    no_score = b"\x0a\x04\x0a\x02qz"
    long = b"\x0a\x90\x01\x0a\x88\x01" + b"z" * 136 + score
    model = train() + reversed_fields + no_score + long
    ours, library = both(model)
    assert SpmModel(model).pieces.tolist()[-3:] == [b"qqq", b"qz", b"z" * 136]
    assert ours.encode_batch(["qqqqz aqz"]).tolist() == library.encode(["qqqqz aqz"])


def test_a_spec_that_comes_twice_is_merged(train, always_cache):
    escapes_spaces = b"\x1a\x02\x28\x01"
    ours, library = both(train(add_dummy_prefix=False) + escapes_spaces)
    assert ours.encode_batch(["the die"]).tolist() == library.encode(["the die"])


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_pieces_that_no_text_matches(train, always_cache, kind):
    extra = piece(b"\0", -1) + piece("zä".encode()[:-1], -1) + piece(b"qz", -1)
    ours, library = both(train(model_type=kind, byte_fallback=True) + extra)
    texts = ["qz zä the", "a\0b", "the " * 3000 + "und" * 50]
    assert ours.encode_batch(texts).tolist() == library.encode(texts)


def test_a_large_models_tables_are_built_while_it_loads(train, testdata, sample_texts, monkeypatch):
    monkeypatch.setattr(our_sentencepiece, "_LARGE_MODEL", 0)
    monkeypatch.setenv("PIPELINE_THREADS", "2")
    ours, library = both(train())
    assert "_search" in vars(ours)
    assert pickle.loads(pickle.dumps(ours)).encode("ab").tolist() == library.encode("ab")
    with pytest.raises(DataError, match="not a SentencePiece model"):
        SentencePieceTokenizer(testdata / "sample.tsv")


def test_bytes_must_be_utf8_in_a_list_for_the_library(testdata):
    with pytest.raises(DataError, match="not valid Unicode"):
        SentencePieceTokenizer(testdata / "sample.spm.model").encode_batch(["a", b"\xff"])


def test_special_ids_come_from_the_model(train):
    tokenizer = SentencePieceTokenizer(train(pad_id=0, eos_id=1, unk_id=2, bos_id=-1))
    specials = tokenizer.pad_id, tokenizer.eos_id, tokenizer.unk_id, tokenizer.bos_id
    assert specials == (0, 1, 2, None)
    with pytest.raises(ValueError, match="no BOS"):
        tokenizer.encode_column(Text.from_rows(["a"]), bos=True)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_extra_ids_count_down_from_the_end(train, sample_texts, always_cache, kind):
    model = train(model_type=kind)
    plain, ours = SentencePieceTokenizer(model), SentencePieceTokenizer(model, extra_ids=100)
    size, the = plain.vocab_size, plain.encode("the").tolist()
    assert (ours.vocab_size, ours.extra_ids) == (size + 100, 100)
    text, ids = "<extra_id_0> the <extra_id_99>", [size + 99, *the, size]
    assert ours.encode(text).tolist() == ours.encode_batch([text])[0].tolist() == ids
    assert ours.decode(ids) == text
    assert ours.encode_batch(sample_texts).tolist() == plain.encode_batch(sample_texts).tolist()
    assert ours.identity() != plain.identity()
    with pytest.raises(ValueError, match="already"):
        SentencePieceTokenizer(train(user_defined_symbols=["▁<extra_id_0>"]), extra_ids=1)
    with pytest.raises(ValueError, match="negative"):
        SentencePieceTokenizer(model, extra_ids=-1)


def test_strings_to_ids(testdata):
    tokenizer = SentencePieceTokenizer(testdata / "sample.spm.model")
    a, b = tokenizer.encode("the die").tolist()
    ids, labels, paddings = tokenizer.strings_to_ids(["the die", "the " * 6], 5)
    assert ids.tolist() == [[1, a, b, 2, 0], [1, a, a, a, a]]
    assert labels.tolist() == [[a, b, 2, 0, 0], [a] * 5]
    assert paddings.tolist() == [[0, 0, 0, 1, 1], [0] * 5]
    assert tokenizer.strings_to_ids(["the die"], None)[1].tolist() == [[a, b, 2]]
    assert tokenizer.ids_to_strings(ids, [4, 2]) == ["the die", "the"]


def test_lingvos_model(lingvo_data):
    tokenizer = SentencePieceTokenizer(lingvo_data / "core/testdata/en-1k.spm.model")
    ids, labels, _ = tokenizer.strings_to_ids(["Hello world!", "why"], 6)
    assert labels.tolist() == [[136, 263, 36, 779, 185, 2], [109, 534, 2, 0, 0, 0]]
    assert ids[1].tolist() == [1, 109, 534, 2, 0, 0]


@pytest.mark.parametrize("size", [0, 1000, None])
def test_a_file_that_is_no_model(testdata, tmp_path, size):
    source = "sample.wpm.voc" if size is None else "sample.spm.model"
    (tmp_path / "bad").write_bytes((testdata / source).read_bytes()[:size])
    with pytest.raises(DataError, match="bad: not a SentencePiece model"):
        SentencePieceTokenizer(tmp_path / "bad")


@pytest.mark.parametrize(
    ("options", "nbest_size", "alpha"),
    [
        ({}, -1, 0.3),
        ({}, 4, 0.2),
        ({"byte_fallback": True, "split_by_whitespace": False}, -1, 0.1),
        ({"model_type": "bpe"}, -1, 0.2),
        ({"model_type": "bpe", "user_defined_symbols": ["ür"]}, 5, 0.4),
    ],
)
def test_samples_follow_the_librarys_distribution(train, options, nbest_size, alpha):
    ours, library = both(train(**options), nbest_size=nbest_size, alpha=alpha)
    texts = ["für die 語語"] * 6000
    expected = library.encode(texts, enable_sampling=True, nbest_size=nbest_size, alpha=alpha)
    theirs, drawn = (Counter(map(tuple, rows)) for rows in (expected, ours.encode_batch(texts)))
    assert len(drawn) > 2
    for path in theirs | drawn:  # Six standard deviations, since the library's draws vary.
        assert abs(theirs[path] - drawn[path]) <= 6 * (theirs[path] + drawn[path]) ** 0.5, path


def test_samples_depend_on_their_keys_alone(any_model, sample_texts):
    library = SentencePieceProcessor(model_proto=any_model)
    if len(library) < 200:
        with pytest.raises(ValueError, match="cannot sample"):
            SentencePieceTokenizer(any_model, nbest_size=-1)
        return
    ours = SentencePieceTokenizer(any_model, nbest_size=-1, alpha=0.1)
    texts = [*sample_texts[:60], "", "  a<sep>ab  語語 ", "und" * 60]
    column, keys = Text.from_rows(texts), np.arange(len(texts), dtype=np.uint64)
    ids = ours.encode_column(column, keys=keys).tolist()
    assert ours.decode_batch(ids) == library.decode(library.encode(texts))
    assert ids != library.encode(texts)
    assert ours.encode_column(column[::-2], keys=keys[::-2]).tolist() == ids[::-2]
    assert ours.encode("").tolist() == []


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_long_words_are_drawn_alike_either_way(train, sample_texts, monkeypatch, kind):
    model = train(model_type=kind)
    texts = [text.replace(" ", "") * 3 + " a語語" for text in sample_texts[:150]]

    def drawn(limit):
        monkeypatch.setattr(unigram, "_BYTES_A_COLUMN", limit)
        monkeypatch.setattr(merging, "_MANY_WORDS", limit)
        return SentencePieceTokenizer(model, -1, 0.2).encode_batch(texts).tolist()

    assert drawn(0) == drawn(1 << 30)


def test_another_process_draws_the_same_samples(testdata, sample_texts):
    tokenizer = SentencePieceTokenizer(testdata / "sample.spm.model", -1, 0.1, seed=3)
    code = "import pickle, sys; t, s = pickle.load(sys.stdin.buffer); print(t.encode(s).tolist())"
    job = pickle.dumps((tokenizer, sample_texts[6]))
    output = subprocess.check_output([sys.executable, "-c", code], input=job, cwd=testdata.parent)
    assert output.decode().strip() == str(tokenizer.encode(sample_texts[6]).tolist())


@pytest.mark.parametrize("around", [[], ["", "x = 1"]])
def test_long_rows_of_source_code_equal_the_librarys(any_model, around, monkeypatch):
    monkeypatch.setattr(library, "_MANY_IDS", 1)
    ours, theirs = both(any_model)
    texts = [*around, "".join(f"a[{n}] += 1;\n" for n in range(600))] * 3
    assert ours.encode_batch(texts).tolist() == theirs.encode(texts)
