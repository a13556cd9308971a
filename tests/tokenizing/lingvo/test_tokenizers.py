"""The ASCII, WPM and word-level tokenizers, beside slow and obvious versions."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizing.awkward_text import batches

from pipeline import AsciiTokenizer, DataError, VocabFileTokenizer, WordPieceTokenizer, WpmTokenizer
from pipeline.columns import Text

SPECIALS = ["<unk>", "<s>", "</s>"]


def write(folder, lines):
    (folder / "vocab").write_text("\n".join(lines) + "\n", "utf-8")
    return folder / "vocab"


def arrays(tokenizer, *arguments):
    ids, labels, paddings = tokenizer.strings_to_ids(*arguments)
    assert (ids.dtype, labels.dtype, paddings.dtype) == (np.int32, np.int32, np.float32)
    return ids.tolist(), labels.tolist(), paddings.tolist()


def slow_ascii(symbols, text):
    rest, ids = text.encode().lower(), []
    while rest:
        fitting = [symbol for symbol in symbols if rest.startswith(symbol)]
        symbol = max(fitting, key=len, default=None)
        ids.append(symbols.index(symbol) if symbol else 0)
        rest = rest[len(symbol or "?") :]
    return ids


def slow_wpm(pieces, text):
    ids, result = {piece: id for id, piece in enumerate(pieces)}, []
    for word in re.findall("[^ \t-\r]+", text):
        parts = [letter if letter in ids else "<unk>" for letter in "▁" + word]
        while True:
            pairs = [parts[i] + parts[i + 1] for i in range(len(parts) - 1)]
            known = [(ids[pair], i) for i, pair in enumerate(pairs) if pair in ids]
            if not known:
                break
            i = min(known)[1]
            parts[i : i + 2] = [pairs[i]]
        result += [ids[part] for part in parts]
    return result


@given(batches)
def test_ascii_equals_slow_version(texts):
    tokenizer = AsciiTokenizer()
    symbols = [tokenizer.decode([id]).encode() for id in range(76)]
    expected = [slow_ascii(symbols, text) for text in texts]
    assert tokenizer.encode_batch(texts).tolist() == expected
    assert [tokenizer.encode(text).tolist() for text in texts] == expected


def test_ascii_ids():
    tokenizer = AsciiTokenizer()
    ids = tokenizer.encode('Az .;09"/<}é<NOISE><sorw>').tolist()
    assert ids == [5, 30, 3, 31, 38, 39, 48, 49, 59, 60, 72, 0, 0, 4, 75]
    assert tokenizer.ids_to_strings([[5, 99, 2, 6]], [3]) == ["a<unk></s>"]


def test_ascii_keeps_room_for_eos():
    assert arrays(AsciiTokenizer(), ["abcd", "a"], 3) == (
        [[1, 5, 6], [1, 5, 2]],
        [[5, 6, 2], [5, 2, 2]],
        [[0, 0, 0], [0, 0, 1]],
    )
    unpadded = AsciiTokenizer(append_eos=False, pad_to_max_length=False)
    assert arrays(unpadded, ["ab"], 9) == ([[1, 5, 6]], [[5, 6, 2]], [[0, 0, 1]])
    assert arrays(unpadded, ["abc"], 2) == ([[1, 5]], [[5, 2]], [[0, 1]])


@pytest.mark.parametrize("cached", [False, True])
def test_wpm_equals_slow_version(testdata, request, cached):
    if cached:
        request.getfixturevalue("always_cache")
    pieces = (testdata / "sample.wpm.voc").read_text("utf-8").split()
    tokenizer = WpmTokenizer(testdata / "sample.wpm.voc")

    @given(batches)
    def check(texts):
        assert tokenizer.encode_batch(texts).tolist() == [slow_wpm(pieces, t) for t in texts]

    check()


@given(
    pieces=st.lists(
        st.lists(st.sampled_from([*"▁▁aaabbé ", "<unk>"]), min_size=1, max_size=3).map("".join),
        max_size=25,
    ),
    texts=st.lists(st.text("aabbé?▁ ", max_size=12), max_size=6),
    has_mark=st.booleans(),
)
def test_wpm_with_any_vocabulary(tmp_path_factory, always_cache, pieces, texts, has_mark):
    pieces = [piece for piece in pieces if piece == piece.strip() and piece != "<unk>"]
    pieces = [*SPECIALS, "a", *"▁" * has_mark, *pieces]
    tokenizer = WpmTokenizer(write(tmp_path_factory.mktemp("wpm"), pieces))
    texts = [*texts, "".join(texts).replace(" ", "") * 9]
    assert tokenizer.encode_batch(texts).tolist() == [slow_wpm(pieces, text) for text in texts]


def test_wpm_cuts_without_eos(tmp_path):
    path = write(tmp_path, [*SPECIALS, "▁", "a", "▁a\t-1.5"])
    assert arrays(WpmTokenizer(path), ["aaaa", "a"], 3) == (
        [[1, 5, 4], [1, 5, 2]],
        [[5, 4, 4], [5, 2, 2]],
        [[0, 0, 0], [0, 0, 1]],
    )
    unpadded = WpmTokenizer(path, pad_to_max_length=False)
    assert arrays(unpadded, ["aa"], 9, False) == ([[1, 5]], [[5, 4]], [[0, 0]])
    assert unpadded.decode([5, 4, 5, 99, 2]) == "aa a<unk></s>"


def test_wpm_with_lingvos_vocabulary(lingvo_data):
    tokenizer = WpmTokenizer(lingvo_data / "tasks/mt/wpm-ende-2k.voc", vocab_size=2000)
    expected = [109, 251, 98, 595, 1009, 245, 326, 129, 4]
    assert tokenizer.encode("Too much has changed.").tolist() == expected


def test_merge_prob_is_the_chance_of_each_merge(tmp_path):
    path = write(tmp_path, [*SPECIALS, *"▁abc", "▁a", "▁ab", "▁abc"])
    lengths = WpmTokenizer(path, merge_prob=0.7).encode_batch(["abc"] * 20_000).lengths
    shares = np.bincount(4 - lengths) / len(lengths)
    assert shares == pytest.approx([0.3, 0.7 * 0.3, 0.7**2 * 0.3, 0.7**3], abs=0.012)
    assert WpmTokenizer(path, merge_prob=0).encode("ab  c").tolist() == [3, 4, 5, 3, 6]
    with pytest.raises(ValueError, match="merge_prob"):
        WpmTokenizer(path, merge_prob=1.5)


def test_wpm_samples_depend_on_keys_and_seed_alone(testdata, sample_texts):
    def make(seed=0):
        return WpmTokenizer(testdata / "sample.wpm.voc", merge_prob=0.8, seed=seed)

    texts = Text.from_rows([*sample_texts, "", "und" * 60])
    keys, tokenizer = np.arange(len(texts), dtype=np.uint64), make()
    whole = tokenizer.encode_column(texts, keys=keys).tolist()
    assert tokenizer.decode_batch(whole) == texts.tolist()
    assert make().encode_column(texts[::-7], keys=keys[::-7]).tolist() == whole[::-7]
    assert make(seed=1).encode_column(texts, keys=keys).tolist() != whole
    calls = [[each.encode(texts[6]).tolist() for _ in range(2)] for each in (make(), make())]
    assert calls[0] == calls[1]
    assert calls[0][0] != calls[0][1]


@pytest.mark.parametrize("delimiter", [" ", ",\t", "▁", ""])
def test_vocab_file_equals_slow_version(tmp_path, always_cache, delimiter):
    ids = {"<UNK>": 7, "<S>": 8, "</S>": 9, "the": 20, "a": 3, "Haus": 0, " ": 5, "a b": 4}
    path = write(tmp_path, [f"{token}\t{id}" for token, id in ids.items()])
    tokenizer = VocabFileTokenizer(path, tokens_delimiter=delimiter)

    def slow(text):
        words = [b""]
        for byte in text.encode():
            if not delimiter:
                words.append(bytes([byte]))
            elif byte in delimiter.encode():
                words.append(b"")
            else:
                words[-1] += bytes([byte])
        words = [word for word in words if (word.strip() if delimiter else word)]
        return [ids.get(word.decode(errors="replace"), 7) for word in words]

    @given(batches)
    def check(texts):
        expected = list(map(slow, texts))
        assert tokenizer.encode_batch(texts).tolist() == expected
        assert [tokenizer._encode_text(text.encode()) for text in texts] == expected

    check()
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (21, 8, 9)
    assert tokenizer.decode([20, 0, 1]) == delimiter.join(["the", "Haus", "<UNK>"])


def test_ngram_vocabulary_only_decodes(tmp_path):
    path = write(tmp_path, [*SPECIALS, "ab", "c"])
    tokenizer = VocabFileTokenizer(ngram_vocab_filepath=path, ngram_separator=".")
    assert tokenizer.decode([3, 4]) == "ab.c"
    with pytest.raises(ValueError, match="only decodes"):
        tokenizer.encode("ab")
    with pytest.raises(DataError, match=r"vocab, line 1: .*load_token_ids_from_vocab=False"):
        VocabFileTokenizer(path)


def by_line_order(path):
    return VocabFileTokenizer(path, load_token_ids_from_vocab=False)


@pytest.mark.parametrize("kind", [WpmTokenizer, WordPieceTokenizer, by_line_order])
def test_vocabularies_as_people_save_them(tmp_path, kind):
    path = write(tmp_path, [*SPECIALS, "[UNK]", "▁", "ä", "b\u2028c"])
    clean, identity = path.read_bytes(), kind(path).identity()
    variants = [b"\xef\xbb\xbf" + clean, clean.replace(b"\n", b"\r\n"), clean[:-1], clean + b"\n\n"]
    if kind is not WordPieceTokenizer:  # Hugging Face gives a blank line an id.
        variants.append(b"\n" + clean.replace(b"\n", b"\n\n"))
    for content in variants:
        path.write_bytes(content)
        assert kind(path).identity() == identity
    for content, message in [
        (clean.decode().encode("utf-16"), "line 1: not UTF-8"),
        (clean.replace("ä".encode(), b"\xe4"), "line 6: not UTF-8"),
        (b"", "no line holds"),
    ]:
        path.write_bytes(content)
        with pytest.raises(DataError, match=f"vocab.*{message}"):
            kind(path)
