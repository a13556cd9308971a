import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizing.awkward_text import texts

from pipeline.columns import Ragged, Text
from pipeline.tokenizers.cache import table as cache
from pipeline.tokenizers.cache.table import WordCache
from pipeline.tokenizers.cache.words import split_words
from pipeline.tokenizers.rows import Room, drop_values

blocks = st.lists(texts, min_size=1, max_size=8)


def spell(words):
    return Ragged(words.values.astype(np.int32), words.offsets), words.lengths


def check(word_cache, block):
    words = split_words(Text.from_rows(block), b" \n")
    ids, notes = word_cache.look_up(words.spans, spell)
    assert ids.tolist() == [list(word) for word in words.spans]
    assert notes.tolist() == [len(word) or np.inf for word in words.spans]
    expected = [list(text.encode().translate(None, b" \n")) for text in block]
    assert words.join(ids, Room())[0].tolist() == expected


@given(st.sampled_from([4, 16, 1024]), st.lists(blocks, max_size=6))
def test_any_capacity_gives_what_the_encoder_gives(capacity, stream):
    word_cache = WordCache(capacity)
    for block in stream + stream:
        check(word_cache, block)


def test_words_with_one_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(cache, "_MULTIPLIERS", np.zeros(16, np.uint64))
    word_cache = WordCache(1024)
    for _ in range(2):
        check(word_cache, [" ".join(map(str, range(99))), "a a\0 a\0\0"])


@pytest.mark.parametrize("length", [1, 16, 17, 32, 33, 128])
def test_a_word_is_encoded_once(length):
    word_cache, asked = WordCache(1024), []
    words = split_words(Text.from_rows(["x" * length] * 5), b" ").spans
    for _ in range(2):
        word_cache.look_up(words, lambda new: (asked.extend(new), spell(new))[1])
    assert asked == [b"x" * length]


def encoded_words(capacity, texts):
    """The words that the cache did not have, over a stream of texts."""
    word_cache, asked = WordCache(capacity), []
    for text in texts:
        words = split_words(Text.from_rows([text]), b" ").spans
        ids, _ = word_cache.look_up(words, lambda new: (asked.extend(new), spell(new))[1])
        assert ids.tolist() == [list(word) for word in words]
    return asked


@pytest.mark.parametrize("frequent", ["the", "x" * 20, "y" * 40])
def test_a_full_cache_keeps_its_frequent_words_and_drops_the_rest(frequent):
    asked = encoded_words(256, ["rare", *(f"{frequent} {n}" for n in range(1500)), "rare"])
    assert (asked.count(frequent.encode()), asked.count(b"rare")) == (1, 2)


def test_words_that_are_no_longer_frequent_fade():
    asked = encoded_words(64, ["early"] * 20 + [*map(str, range(1000)), "early"])
    assert asked.count(b"early") == 2


@given(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=6), st.sampled_from([0, 400]))
def test_dropping_values(rows, filler):
    rows = [[1]] * filler + rows
    column = Ragged.from_rows(rows)
    kept = drop_values(column, np.flatnonzero(column.values == 0))
    assert kept.tolist() == [[value for value in row if value] for row in rows]
