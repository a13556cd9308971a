"""From JSON lines to shuffled, packed rows with a byte-level BPE, beside tokenizers alone.

The peers are given the texts in memory, so they neither read nor parse, shuffle or pack.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import recipes
from benchmarks.harness import FIRST, Input, Job, Result, Run, Sequences, from_packed
from benchmarks.inputs import CODE, DOCUMENTS
from benchmarks.jobs.footprint import peak_memory

BPE_JSON = Input("bpe-json", "the tokenizer.json of GPT-2, or of a model that splits as it does")
_ROW = 2048
# The peers get this much text at a call, so that their ids do not pile up in memory.
_CALL_BYTES = 16 << 20


def _hugging_face() -> Callable[[str], Any]:
    from tokenizers import Tokenizer

    return Tokenizer.from_file


def _gigatoken() -> Callable[[str], Any]:
    import awkward  # noqa: F401 (Imports are off the clock for every side.)
    from gigatoken import Tokenizer

    return Tokenizer


def _batches(run: Run, path: str | Path, tokenizer: Any) -> Any:
    import pipeline

    read = pipeline.read_parquet if Path(path).suffix == ".parquet" else pipeline.read_jsonl
    examples = read(path).select("text").tokenize(tokenizer, bos=False, eos=False).shuffle(seed=0)
    return examples.pack({"text": _ROW}, overlong="split").batch(run.batch_size)


def _ours(library: Callable[[], Callable[[str], Any]], corpus: Input, run: Run) -> Result:
    load = library()
    recipes.import_ours()
    run.start()
    batches = _batches(run, run.path(corpus), load(run.path(BPE_JSON)))
    return run.passes(
        lambda: batches,
        run.megabytes(corpus),
        lambda batch: [from_packed(batch["text"], batch["text_segment_ids"])],
        later=False,
    )


def _alone(
    load: Callable[[], Callable[[list[str]], Any]],
    read: Callable[[Any], Sequences],
    corpus: Input,
    run: Run,
    convert: Callable[[str], Any] = str,
) -> Result:
    calls, size = [[]], 0
    for line in run.lines(corpus):
        if size > _CALL_BYTES:
            calls, size = [*calls, []], 0
        calls[-1].append(convert(json.loads(line)["text"]))
        size += len(line)
    run.start()
    encode = load()
    return run.passes(
        lambda: map(encode, calls),
        run.megabytes(corpus),
        lambda ids: [_split_like_rows(read(ids))],
        later=False,
    )


def _split_like_rows(documents: Sequences) -> Sequences:
    """The parts that `overlong="split"` makes of the documents."""
    lengths = documents.lengths.tolist()
    parts = [min(_ROW, size - start) for size in lengths for start in range(0, size, _ROW)]
    return Sequences(documents.values, np.array(parts, np.int64))


def _tiktoken_alone(corpus: Input, run: Run) -> Result:
    """It is quickest with arrays and an `Encoding` for each thread. Threads that share one wait for
    each other, and on some CPUs are then slower than a single thread.
    """
    from tiktoken import Encoding
    from tiktoken_ext.openai_public import r50k_pat_str
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    # Converting the vocabulary is off the clock, since tiktoken has a file of its own.
    settings = json.loads(Path(run.path(BPE_JSON)).read_text("utf-8"))
    specials = {token["content"]: token["id"] for token in settings["added_tokens"]}
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocab = settings["model"]["vocab"].items()
    ranks = {bytes(map(byte_of.get, token)): id for token, id in vocab if token not in specials}

    def load() -> Callable[[list[str]], Any]:
        own = threading.local()

        def make_encoding() -> None:
            own.encoding = Encoding(
                "peer", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=specials
            )

        def encode(text: str) -> np.ndarray:
            return own.encoding.encode_to_numpy(text, allowed_special="all")

        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), initializer=make_encoding)
        return lambda texts: list(pool.map(encode, texts))

    def read(rows: list[np.ndarray]) -> Sequences:
        return Sequences(np.concatenate(rows), np.array(list(map(len, rows))))

    return _alone(load, read, corpus, run)


def _tokie_alone(corpus: Input, run: Run) -> Result:
    from tokie import Tokenizer

    def load() -> Callable[[list[str]], Any]:
        tokenizer = Tokenizer.from_json(run.path(BPE_JSON))
        return partial(tokenizer.encode_batch_flat, add_special_tokens=False)

    return _alone(load, lambda output: Sequences(*output), corpus, run)


def _gigatoken_alone(corpus: Input, run: Run) -> Result:
    import awkward

    def read(rows: Any) -> Sequences:
        return Sequences(awkward.flatten(rows).to_numpy(), awkward.num(rows).to_numpy())

    load = _gigatoken()  # It is quickest when it is given bytes.
    return _alone(lambda: load(run.path(BPE_JSON)).encode_batch, read, corpus, run, str.encode)


for _name, _corpus, _times_tiktoken in [("documents", DOCUMENTS, 3), ("code", CODE, 6)]:
    _title, _inputs = f"JSON lines to packed rows, {_name}", [_corpus, BPE_JSON]
    _job = Job(f"bpe-{_name}", _title, "MB/s", _inputs)
    _job.ours(partial(_ours, _hugging_face, _corpus))
    _job.peer("tiktoken alone", "others", {FIRST: _times_tiktoken})(
        partial(_tiktoken_alone, _corpus)
    )
    _job.peer("tokie alone", "others")(partial(_tokie_alone, _corpus))
    _job.peer("gigatoken alone", "others")(partial(_gigatoken_alone, _corpus))

    _job = Job(f"gigatoken-{_name}", f"{_title}, with gigatoken plugged in", "MB/s", _inputs)
    _job.ours(partial(_ours, _gigatoken, _corpus))
    _job.peer("gigatoken alone", "others", {FIRST: 0.6})(partial(_gigatoken_alone, _corpus))

memory = Job(
    "bpe-memory",
    "Memory for JSON lines to packed rows, code",
    "MB",
    [CODE, BPE_JSON],
    lower_is_better=True,
    goal=500,
)


@memory.ours
def _peak_memory(run: Run) -> Result:
    for _ in _batches(run, run.path(CODE), _hugging_face()(run.path(BPE_JSON))):
        pass
    return peak_memory()


interfaces = Job(
    "bpe-interfaces",
    "Packed rows of code from other files, and as tensors",
    "MB/s",
    [CODE, BPE_JSON],
)


@interfaces.prepare
def _convert(run: Run) -> None:
    import pyarrow
    import pyarrow.parquet
    import zstandard

    content = Path(run.path(CODE)).read_bytes()
    (run.scratch / "code.jsonl.zst").write_bytes(zstandard.compress(content))
    table = pyarrow.Table.from_pylist(list(map(json.loads, content.splitlines())))
    pyarrow.parquet.write_table(table, run.scratch / "code.parquet", row_group_size=1000)


def _through(name: str | None, to_torch: bool, run: Run) -> Result:
    """MB/s counts the bytes of the plain JSON lines, whichever file is read."""
    import pyarrow.parquet  # noqa: F401

    if to_torch:
        import pipeline.training.pytorch  # noqa: F401
    load = _hugging_face()
    recipes.import_ours()
    run.start()
    batches = _batches(
        run, run.scratch / name if name else run.path(CODE), load(run.path(BPE_JSON))
    )
    outputs = batches.to_torch() if to_torch else batches
    return run.passes(lambda: outputs, run.megabytes(CODE), later=False)


interfaces.ours(partial(_through, None, False))
interfaces.peer("pipeline, with to_torch")(partial(_through, None, True))
interfaces.peer("pipeline, from one .jsonl.zst")(partial(_through, "code.jsonl.zst", False))
interfaces.peer("pipeline, from Parquet")(partial(_through, "code.parquet", False))
