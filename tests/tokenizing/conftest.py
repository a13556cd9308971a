import io
import re

import pytest
import sentencepiece

from pipeline.tokenizers.bert.wordpiece import WordPieceTokenizer
from pipeline.tokenizers.cache.by_word import WordTokenizer
from pipeline.tokenizers.sentencepiece import tokenizer as spm_tokenizer
from pipeline.tokenizers.sentencepiece import words as spm_words

_KEEP = {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
_LLAMA = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
_SYMBOLS = {"user_defined_symbols": ["<sep>", "ab", "▁the", "ﬁ"]}
_MODELS = {
    "unigram": {},
    "bpe": {"model_type": "bpe"},
    "byte fallback": {"byte_fallback": True},
    "kept whitespace": _KEEP,
    "bpe with bytes and whitespace": _LLAMA | _KEEP,
    "folded case": {"normalization_rule_name": "nfkc_cf"},
    "unigram with symbols": _SYMBOLS,
    "bpe with symbols": {"model_type": "bpe"} | _SYMBOLS,
    "pieces across words": {"split_by_whitespace": False},
    "no dummy prefix": {"add_dummy_prefix": False},
    "space as suffix": {"treat_whitespace_as_suffix": True},
    "characters": {"model_type": "char"},
}


@pytest.fixture(scope="session")
def sample_texts(testdata):
    return re.split("[\t\n]", (testdata / "sample.tsv").read_text("utf-8").strip())


@pytest.fixture(scope="session")
def train(sample_texts):
    """Trains a SentencePiece model, on text with the runs of a character that cause near-ties."""
    runs = [f"{char * size}   {char * size}" for char in "x-0é" for size in range(1, 9)]

    def train(**options):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample_texts + 3 * runs),
            model_writer=model,
            vocab_size=700 + 256 * options.get("byte_fallback", False),
            hard_vocab_limit=False,
            num_threads=1,
            minloglevel=2,
            **options,
        )
        return model.getvalue()

    return train


@pytest.fixture(scope="session", params=_MODELS)
def any_model(request, train):
    return train(**_MODELS[request.param])


@pytest.fixture(scope="session")
def bert_vocab(tmp_path_factory, testdata):
    pieces = (testdata / "sample.wpm.voc").read_text("utf-8").split()[4:]
    pieces = [piece[1:] if piece[0] == "▁" else f"##{piece}" for piece in pieces]
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    path = tmp_path_factory.mktemp("bert") / "vocab.txt"
    path.write_text("\n".join(dict.fromkeys([*names, *pieces, *".,!?-[]#x語σ", "##σ"])), "utf-8")
    return path


@pytest.fixture
def always_cache(monkeypatch):
    """Sends even the smallest block the vectorised way."""
    monkeypatch.setattr(spm_tokenizer, "_LEAST_BLOCK", 0)
    monkeypatch.setattr(spm_tokenizer, "_WORK_BEFORE_CACHE", 0)
    monkeypatch.setattr(spm_tokenizer, "_MOST_LIBRARY_THREADS", 1 << 60)
    monkeypatch.setattr(spm_words, "_MOST_DEBT", 1 << 60)
    for kind in (WordTokenizer, WordPieceTokenizer):
        monkeypatch.setattr(kind, "_least_for_cache", 0)
