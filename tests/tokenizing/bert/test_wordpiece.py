import pytest
from hypothesis import given
from tokenizing.awkward_text import batches

from pipeline import WordPieceTokenizer
from pipeline.tokenizers.bert.text import BertCharacters

PIECES = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "un",
    "##aff",
    "##a",
    "##able",
    "a",
    "!",
    "語",
    "[",
    "]",
]


@pytest.fixture
def vocab(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(PIECES), "utf-8")
    return tmp_path / "vocab.txt"


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Unáffable!", "un ##aff ##able !"),
        ("unaffx a", "[UNK] a"),
        ("a語語a", "a 語 語 a"),
        ("u\u200bn\xa0a\0", "un a"),
        ("a[SEP]a [sep]", "a [SEP] a [ [UNK] ]"),
        ("á" * 100, "a" + " ##a" * 99),
        ("a" * 101, "[UNK]"),
    ],
)
def test_pieces(vocab, request, cached, text, expected):
    if cached:
        request.getfixturevalue("always_cache")
    assert [PIECES[id] for id in WordPieceTokenizer(vocab).encode(text)] == expected.split()


def test_options(vocab, bert_vocab):
    tokenizer = WordPieceTokenizer(vocab)
    assert (tokenizer.pad_id, tokenizer.bos_id, tokenizer.eos_id) == (0, 2, 3)
    assert tokenizer.decode([2, 4, 5, 7, 8, 3, 0]) == "unaffable a"
    assert tokenizer.lowercase
    assert not WordPieceTokenizer(bert_vocab).lowercase
    assert WordPieceTokenizer(vocab, lowercase=False).encode("A á a").tolist() == [1, 1, 8]
    assert WordPieceTokenizer(vocab, strip_accents=False).encode("A á").tolist() == [8, 1]
    as_text = WordPieceTokenizer(vocab, split_special_tokens=True)
    assert as_text.encode("[SEP]").tolist() == [11, 1, 12]


@pytest.mark.parametrize("lowercase", [False, True])
def test_blocks_equal_the_plain_version(bert_vocab, always_cache, lowercase):
    tokenizer = WordPieceTokenizer(bert_vocab, lowercase)

    @given(batches)
    def check(texts):
        expected = [tokenizer._encode_text(text.encode()) for text in texts]
        assert tokenizer.encode_batch(texts).tolist() == expected

    check()


@pytest.mark.parametrize("lowercase", [False, True])
def test_ids_equal_hugging_faces(bert_vocab, sample_texts, lowercase):
    kind = pytest.importorskip("tokenizers.implementations").BertWordPieceTokenizer
    theirs = kind(str(bert_vocab), lowercase=lowercase)
    ours = WordPieceTokenizer(bert_vocab, lowercase)

    @given(batches)
    def check(texts):
        encodings = theirs.encode_batch(texts + sample_texts[:9], add_special_tokens=False)
        expected = [encoding.ids for encoding in encodings]
        assert ours.encode_batch(texts + sample_texts[:9]).tolist() == expected

    check()


def test_every_character_is_classed_as_by_hugging_face():
    pytest.importorskip("tokenizers.normalizers")
    from tokenizers import normalizers, pre_tokenizers

    codes = [*range(0xD800), *range(0xE000, 0x30000), *range(0xE0000, 0xE0200)]
    codes.remove(0x11938)  # Its decomposition is newer than Hugging Face's tables.
    text = "a".join(map(chr, codes))
    normalized = normalizers.BertNormalizer(strip_accents=True, lowercase=False).normalize_str(text)
    expected = [word for word, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(normalized)]
    assert text.translate(BertCharacters(lowercase=False, strip_accents=True)).split() == expected
