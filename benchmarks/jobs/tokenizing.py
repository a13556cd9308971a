"""Tokenizers alone: texts in a list, ids out, and how many texts' ids differ."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import FIRST, LATER, Input, Job, Result, Run, Sequences, from_lists
from benchmarks.inputs import (
    CHAT_TOKENIZER,
    CODE,
    DOCUMENTS,
    OTHER_PAIRS,
    PAIRS,
    SPM_JSON,
    SPM_MODEL,
)
from benchmarks.recipes import sentences

BERT_VOCAB = Input("bert-vocab", "BERT's vocab.txt; it is taken as uncased if it lacks 'A'")
_ONE_AT_A_TIME, _LONG_ROW = 20_000, 86_000

#: Sets a tokenizer up. Gives its ways to encode a list and one text, and to read the list's ids.
Loader = Callable[[Run], tuple[Callable, Callable, Callable[[Any], Sequences]]]


def _our_sentencepiece(run: Run) -> Any:
    import sentencepiece  # noqa: F401 (Imports are off the clock for every side.)

    from pipeline import SentencePieceTokenizer

    run.start()
    return _ours(SentencePieceTokenizer(run.path(SPM_MODEL)))


def _our_wordpiece(run: Run) -> Any:
    from pipeline import WordPieceTokenizer

    lowercase = _is_uncased(run)
    run.start()
    return _ours(WordPieceTokenizer(run.path(BERT_VOCAB), lowercase=lowercase))


def _our_byte_level(run: Run) -> Any:
    from tokenizers import Tokenizer

    from pipeline import as_tokenizer

    run.start()
    return _ours(as_tokenizer(Tokenizer.from_file(run.path(CHAT_TOKENIZER))))


def _ours(tokenizer: Any) -> Any:
    return tokenizer.encode_batch, tokenizer.encode, lambda ids: Sequences(ids.values, ids.lengths)


def _sentencepiece(run: Run) -> Any:
    from sentencepiece import SentencePieceProcessor

    run.start()
    model = SentencePieceProcessor(run.path(SPM_MODEL))
    # Arrays are its quicker output for a list, and a list of ids for one text.
    return partial(model.encode, return_type="numpy"), model.encode, from_lists


def _tokie(run: Run) -> Any:
    from tokie import Tokenizer

    run.start()
    tokenizer = Tokenizer.from_json(run.path(SPM_JSON))
    encode = partial(tokenizer.encode_batch_flat, add_special_tokens=False)
    return encode, None, lambda output: Sequences(output[0], output[1].astype(np.int64))


def _hugging_face(run: Run) -> Any:
    from tokenizers import BertWordPieceTokenizer

    lowercase = _is_uncased(run)
    run.start()
    return _theirs(BertWordPieceTokenizer(run.path(BERT_VOCAB), lowercase=lowercase)._tokenizer)


def _hugging_face_byte_level(run: Run) -> Any:
    from tokenizers import Tokenizer

    run.start()
    return _theirs(Tokenizer.from_file(run.path(CHAT_TOKENIZER)))


def _theirs(tokenizer: Any) -> Any:
    def encode_batch(texts: list[str]) -> list[list[int]]:
        # Its encodings are large, and it is quicker when they do not pile up.
        step = max(1, len(texts) * 2**20 // sum(map(len, texts)))
        parts = (texts[start : start + step] for start in range(0, len(texts), step))
        encode = partial(tokenizer.encode_batch_fast, add_special_tokens=False)
        return [encoding.ids for part in parts for encoding in encode(part)]

    return (
        encode_batch,
        lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        from_lists,
    )


def _nanotoken(run: Run) -> Any:
    from nanotoken import Tokenizer

    lowercase = _is_uncased(run)
    run.start()
    tokenizer = Tokenizer.from_vocab(run.path(BERT_VOCAB), lowercase=lowercase)
    encode = partial(tokenizer.encode_batch, add_special_tokens=False)
    return encode, None, lambda output: Sequences(output.ids, output.lengths)


def _is_uncased(run: Run) -> bool:
    return "A" not in run.lines(BERT_VOCAB)


def _texts(run: Run, corpus: Input) -> list[str]:
    if corpus in (DOCUMENTS, CODE):
        return [json.loads(line)["text"] for line in run.lines(corpus)]
    return sentences(run, corpus)


def _in_one_call(corpus: Input, load: Loader, run: Run) -> Result:
    texts, megabytes = _texts(run, corpus), run.megabytes(corpus)
    encode_batch, _, read = load(run)
    return run.passes(lambda: [encode_batch(texts)], megabytes, tokens=lambda ids: [read(ids)])


def _in_long_rows(corpus: Input, load: Loader, run: Run) -> Result:
    text = " ".join(_texts(run, corpus))
    rows = [text[start : start + _LONG_ROW] for start in range(0, len(text), _LONG_ROW)]
    encode_batch, _, read = load(run)
    return run.passes(lambda: [encode_batch(rows)], run.megabytes(corpus), lambda ids: [read(ids)])


def _one_at_a_time(corpus: Input, load: Loader, run: Run) -> Result:
    texts = _texts(run, corpus)[:_ONE_AT_A_TIME]
    megabytes = len("\n".join(texts).encode()) / 1e6
    encode = load(run)[1]
    return run.passes(
        lambda: [list(map(encode, texts))], megabytes, tokens=lambda ids: [from_lists(ids)]
    )


def _add(
    name: str,
    title: str,
    inputs: list[Input],
    measure: Callable[[Input, Loader, Run], Result],
    ours: Loader,
    *peers: tuple[str, Loader, dict[str, float]],
) -> None:
    job = Job(name, title, "MB/s", inputs)
    job.ours(partial(measure, inputs[0], ours))
    for peer, load, targets in peers:
        job.peer(peer, "others", targets)(partial(measure, inputs[0], load))


_NEVER_SLOWER = {FIRST: 0.9}

_add(
    "sentencepiece-pairs",
    "SentencePiece alone, sentences",
    [PAIRS, SPM_MODEL],
    _in_one_call,
    _our_sentencepiece,
    ("sentencepiece", _sentencepiece, {FIRST: 2}),
)
_add(
    "sentencepiece-other",
    "SentencePiece alone, sentences in other languages",
    [OTHER_PAIRS, SPM_MODEL],
    _in_one_call,
    _our_sentencepiece,
    ("sentencepiece", _sentencepiece, _NEVER_SLOWER),
)
_add(
    "sentencepiece-tokie",
    "SentencePiece alone, sentences",
    [PAIRS, SPM_MODEL, SPM_JSON],
    _in_one_call,
    _our_sentencepiece,
    ("tokie", _tokie, {}),
)
_add(
    "sentencepiece-documents",
    "SentencePiece alone, documents",
    [DOCUMENTS, SPM_MODEL],
    _in_one_call,
    _our_sentencepiece,
    ("sentencepiece", _sentencepiece, {FIRST: 2}),
)
_add(
    "sentencepiece-code",
    "SentencePiece alone, source code",
    [CODE, SPM_MODEL],
    _in_one_call,
    _our_sentencepiece,
    ("sentencepiece", _sentencepiece, _NEVER_SLOWER),
)
_add(
    "sentencepiece-long-rows",
    "SentencePiece alone, rows of 86,000 characters",
    [DOCUMENTS, SPM_MODEL],
    _in_long_rows,
    _our_sentencepiece,
    ("sentencepiece", _sentencepiece, _NEVER_SLOWER),
)
_add(
    "sentencepiece-calls",
    "SentencePiece alone, a sentence a call",
    [PAIRS, SPM_MODEL],
    _one_at_a_time,
    _our_sentencepiece,
    ("sentencepiece", _sentencepiece, _NEVER_SLOWER),
)
_add(
    "wordpiece-pairs",
    "WordPiece alone, sentences",
    [PAIRS, BERT_VOCAB],
    _in_one_call,
    _our_wordpiece,
    ("Hugging Face", _hugging_face, {FIRST: 10}),
    ("nanotoken", _nanotoken, {}),
)
_add(
    "wordpiece-documents",
    "WordPiece alone, documents",
    [DOCUMENTS, BERT_VOCAB],
    _in_one_call,
    _our_wordpiece,
    ("Hugging Face", _hugging_face, {}),
    ("nanotoken", _nanotoken, {}),
)
_add(
    "wordpiece-calls",
    "WordPiece alone, a sentence a call",
    [PAIRS, BERT_VOCAB],
    _one_at_a_time,
    _our_wordpiece,
    ("Hugging Face", _hugging_face, _NEVER_SLOWER),
)
for _name, _title, _corpus in [
    ("pairs", "sentences", PAIRS),
    ("documents", "documents", DOCUMENTS),
]:
    _add(
        f"byte-level-{_name}",
        f"Byte-level BPE alone, {_title}",
        [_corpus, CHAT_TOKENIZER],
        _in_one_call,
        _our_byte_level,
        ("Hugging Face", _hugging_face_byte_level, {FIRST: 1, LATER: 1}),
    )
