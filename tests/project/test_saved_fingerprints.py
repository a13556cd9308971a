"""Snapshots that users stored must be found by every later release, under the same fingerprint.

Run this file with a release on the path to record what that release gives for new recipes. Never
record an old one again, unless its examples have changed and its snapshots must be written anew.
"""

import json
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import xxhash

import pipeline

TESTDATA = Path(__file__).parents[2] / "testdata"
RECORDED = TESTDATA / "fingerprints.json"
INPUTS = TESTDATA / "fingerprint-inputs"
TSV, MODEL, PIECES = (TESTDATA / f"sample.{end}" for end in ("tsv", "spm.model", "wpm.voc"))
CALLABLES = ["NestedMap", "Ragged", "unpack", "apply_packing", "pack_sequences"]
CALLABLES += ["pack_single_sequence", "causal_mask", "cross_attention_mask", "self_attention_mask"]
FEATURES = {
    "n": pipeline.FixedLenFeature((), "int64", 0),
    "ids": pipeline.VarLenFeature("int64"),
}


def pairs():
    return pipeline.read_tsv(TSV, ["src", "tgt"])


def ids():
    return pairs().tokenize(pipeline.ByteTokenizer())


def batches():
    return ids().pack({"src": 512, "tgt": 512}).batch(2)


def lingvo(pattern=f"text:{TSV}", **params):
    return pipeline.TextPackedInput(pattern, repeat_count=1, **params)


def arrow():
    return pytest.importorskip("pyarrow").table({"n": [1, 2], "text": ["a", "b"]})


def foreign():
    tokenizers = pytest.importorskip("tokenizers", minversion="0.1")
    return tokenizers.Tokenizer.from_file(str(INPUTS / "tokenizer.json"))


def sentencepiece():
    return pytest.importorskip("sentencepiece").SentencePieceProcessor(str(MODEL))


def chat():
    tokenizer = pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_object=foreign(),
        eos_token="b",
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}b{% endfor %}",
    )
    # Its attributes count too, but they differ between versions of its library.
    tokenizer.__reduce_ex__ = lambda protocol: (str, ())
    return pipeline.from_iterable(list).tokenize_chat(tokenizer)


# Functions are builtins or our own, because the bytecode of others differs between Pythons.
RECIPES = {
    "text": lambda: pipeline.read_text(TSV),
    "text, streamed": lambda: pipeline.read_text(INPUTS / "a.csv.gz", bad_records="skip"),
    "tsv": pairs,
    "tsv, header": lambda: pipeline.read_tsv(INPUTS / "a.csv", separator=",", dtypes={"n": int}),
    "csv": lambda: pipeline.read_csv(INPUTS / "a.csv"),
    "csv, streamed": lambda: pipeline.read_csv(INPUTS / "a.csv.gz", ["n"], encoding="latin-1"),
    "jsonl": lambda: pipeline.read_jsonl(INPUTS / "a.jsonl"),
    "jsonl, typed": lambda: pipeline.read_jsonl(INPUTS / "a.jsonl", ["ids"], dtypes={"ids": "i4"}),
    "parallel": lambda: pipeline.read_parallel({"a": TSV, "b": TSV}),
    "parallel, streamed": lambda: pipeline.read_parallel({"a": INPUTS / "a.csv.gz"}),
    "parquet": lambda: (arrow(), pipeline.read_parquet(INPUTS / "a.parquet"))[1],
    "arrow": lambda: pipeline.from_arrow(arrow()),
    "arrays": lambda: pipeline.from_arrays(
        {"n": np.arange(2, dtype="i4"), "ids": [[1], [2, 3]], "text": ["a", ""], "raw": [b"a", b""]}
    ),
    "iterable": lambda: pipeline.from_iterable(list),
    "tfrecord": lambda: pipeline.read_tfrecord(INPUTS / "a.tfrecord"),
    "tfrecord, features": lambda: pipeline.read_tfrecord(
        INPUTS / "a.tfrecord",
        FEATURES,
        sequence_features={"steps": pipeline.FixedLenSequenceFeature((), "float32", True)},
    ),
    "tfrecord, raw": lambda: pipeline.read_tfrecord(INPUTS / "a.tfrecord.gz", raw=True),
    "split": lambda: pipeline.read_split(INPUTS / "split", "train"),
    "clips": lambda: (pytest.importorskip("PIL"), pipeline.read_clips(INPUTS / "clips", "train"))[
        1
    ],
    "read_snapshot": lambda: pipeline.read_snapshot(TESTDATA / "snapshot-v1"),
    "nested snapshot": lambda: pairs().snapshot(INPUTS / "unwritten", snapshot_name="inner"),
    "bytes": ids,
    "ascii": lambda: pairs().tokenize(pipeline.AsciiTokenizer(), bos=True),
    "sentencepiece": lambda: pairs().tokenize(pipeline.SentencePieceTokenizer(MODEL)),
    "wpm": lambda: pairs().tokenize({"src": pipeline.WpmTokenizer(PIECES, 0.9, seed=2)}),
    "wordpiece": lambda: pairs().tokenize(
        pipeline.WordPieceTokenizer(INPUTS / "vocab.txt", True), bos=False
    ),
    "vocab file": lambda: pairs().tokenize(
        pipeline.VocabFileTokenizer(PIECES, load_token_ids_from_vocab=False)
    ),
    "tokenizers library": lambda: pairs().tokenize(foreign(), eos=False),
    "sentencepiece library": lambda: pairs().tokenize(sentencepiece()),
    "tokenizing function": lambda: pairs().tokenize(sorted, eos=False),
    "tokenizer's method": lambda: pairs().map(pipeline.ByteTokenizer().encode),
    "completion": lambda: pairs().tokenize_completion(pipeline.ByteTokenizer(), "src", "tgt"),
    "chat": chat,
    "functions": lambda: pairs().map(dict, seed=1).filter(bool).map_blocks(dict, threads=2),
    "columns": lambda: pairs().select("src").rename(src="text").enumerate(),
    "order": lambda: pairs().skip(2).shuffle(seed=1).batch(2).take(9).repeat(2),
    "mix": lambda: pipeline.mix([pairs(), pairs().skip(1)], [1, 2], source_column="from"),
    "shards": lambda: pairs().shard(2, 1).batch(2).shard(3, 0),
    "pack": batches,
    "concat": lambda: ids().select("src").pack({"src": 64}, strategy="concat"),
    "bucket": lambda: ids().bucket([64, 512], [4, 2], pad_values={"src": 1}),
    "with_decoder_inputs": lambda: batches().map(pipeline.with_decoder_inputs),
    "huggingface_inputs": lambda: batches().map(partial(pipeline.huggingface_inputs, column="src")),
    "t5x_inputs": lambda: batches().map(pipeline.t5x_inputs),
    "maxtext_inputs": lambda: batches().map(pipeline.maxtext_inputs),
    "lingvo": lambda: lingvo(quality_score_filter_fn=bool, keep_truncated=True),
    "lingvo, packed": lambda: lingvo(packing_factor=3),
    "lingvo, protos": lambda: lingvo(
        f"tfrecord:{INPUTS / 'a.tfrecord'}", input_file_type="sentence_proto"
    ),
    "lingvo, mass": lambda: lingvo(
        mass_layer=pipeline.Mass(vocab_size=70), single_column_input=True
    ),
    "lingvo, denoise": lambda: lingvo(denoise=pipeline.Denoise(task_ids=[0])),
    **{name: lambda name=name: pairs().map(getattr(pipeline, name)) for name in CALLABLES},
}

# What a fingerprint rightly depends on, but differs from one machine to the next.
LOCAL = [
    (re.escape(str(TESTDATA)), "testdata"),
    (r"'\d{10,}:\d{10,}'", "'times'"),
    (r"^\w+ \(3, \d+\)$", "python"),
    (r"'(numpy|pyarrow|tokenizers|sentencepiece) \d[^']*'", r"'\1'"),
    (r"'transformers \d.*", "transformers"),
    (r"numpy\.core", "numpy._core"),
]


def portable_fingerprint(dataset, monkeypatch):
    """The digest of all that goes into the dataset's fingerprint, less what is local."""
    digest = xxhash.xxh3_128()

    class Recorder:
        def __init__(self, data=b""):
            self.update(data)

        def update(self, data):
            text = bytes(data).decode("latin-1")
            for pattern, replacement in LOCAL:
                text = re.sub(pattern, replacement, text)
            digest.update(text.encode("latin-1"))

        def copy(self):
            return digest

    stage = dataset.snapshot(INPUTS / "unwritten")._planned()
    for name, module in list(sys.modules.items()):
        if name.startswith("pipeline.snapshot.fingerprint") and hasattr(module, "xxh3_128"):
            monkeypatch.setattr(module, "xxh3_128", Recorder)
    return stage._session.store.fingerprint


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_keeps_its_recorded_fingerprint(name, monkeypatch):
    recorded = json.loads(RECORDED.read_text())
    assert portable_fingerprint(RECIPES[name](), monkeypatch) == recorded[name]


if __name__ == "__main__":
    known = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    for name in [name for name in RECIPES if name not in known]:
        with pytest.MonkeyPatch.context() as patch:
            known[name] = portable_fingerprint(RECIPES[name](), patch)
    RECORDED.write_text(json.dumps(known, indent=1) + "\n")
