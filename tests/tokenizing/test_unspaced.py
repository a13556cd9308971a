"""A long text without spaces is encoded in parts too, and keeps its ids."""

import random

import pytest
from tokenizing.bpe import models

from pipeline import WordPieceTokenizer, as_tokenizer
from pipeline.tokenizers import parts

pytest.importorskip("tokenizers.models")  # Not the folder of that name in a checkout.
from tokenizers.implementations import BertWordPieceTokenizer

CHINESE = "".join(random.Random(0).choices([*"中文語のカ，。、「」…\u3099", "好。"], k=9000))
MIXED = "".join(random.Random(0).choices([*"ab中,,，。'1\u0301", "[SEP]", "'s"], k=9000))
MERGES = models.random_merges([CHINESE, MIXED], count=300)


@pytest.fixture
def longest_part(monkeypatch):
    """Cuts texts wherever that is allowed, and gives the size of the longest part so far."""
    for name, size in (("PART_BYTES", 4000), ("_CUT_BYTES", 3), ("_STRETCH_BYTES", 16)):
        monkeypatch.setattr(parts, name, size)
    sizes, cuts_of = [], parts._cuts_of

    def watched(text, find_cuts):
        cuts = cuts_of(text, find_cuts)
        sizes.append(max(b - a for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)))
        return cuts

    monkeypatch.setattr(parts, "_cuts_of", watched)
    return lambda: sizes[-1]


@pytest.mark.parametrize("name", models.STEPS)
def test_byte_level_bpe(name, longest_part):
    theirs = models.hugging_face(MERGES, models.STEPS[name])
    for text in (CHINESE, MIXED):
        assert as_tokenizer(theirs).encode(text).tolist() == theirs.encode(text).ids
        assert longest_part() < 1000


def test_bert(bert_vocab, longest_part):
    theirs = BertWordPieceTokenizer(str(bert_vocab), lowercase=True)
    for ours in (as_tokenizer(theirs), WordPieceTokenizer(bert_vocab, lowercase=True)):
        for text in (CHINESE, MIXED):
            assert ours.encode(text).tolist() == theirs.encode(text, add_special_tokens=False).ids
            assert longest_part() < 1000


@pytest.mark.parametrize("token", ["好。", "a,"])
def test_no_cut_falls_within_an_added_token(bert_vocab, longest_part, token):
    theirs = BertWordPieceTokenizer(str(bert_vocab))
    theirs.add_special_tokens([token])
    expected = theirs.encode(CHINESE + MIXED, add_special_tokens=False).ids
    assert as_tokenizer(theirs).encode(CHINESE + MIXED).tolist() == expected
