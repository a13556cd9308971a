"""A Hugging Face tokenizer converted from SentencePiece, beside ours on the original model.

The two libraries disagree about some texts, so our ids are not compared with each other. The tests
compare each with its own library.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import recipes
from benchmarks.harness import FIRST, Job, Result, Run
from benchmarks.inputs import DOCUMENTS, SPM_JSON, SPM_MODEL

job = Job(
    "converted-to-packed",
    "Documents to packed rows of 2,048, with a converted tokenizer",
    "MB/s",
    [DOCUMENTS, SPM_JSON, SPM_MODEL],
)


def _packed(run: Run, load: Callable[[], Any]) -> Result:
    import pipeline

    recipes.import_ours()
    run.start()
    ids = pipeline.read_jsonl(run.path(DOCUMENTS), ["text"]).tokenize(load()).shuffle()
    batches = ids.pack({"text": 2048}, overlong="split").batch(run.batch_size)
    return run.passes(lambda: batches, run.megabytes(DOCUMENTS))


@job.ours
def converted(run: Run) -> Result:
    from tokenizers import Tokenizer

    return _packed(run, partial(Tokenizer.from_file, run.path(SPM_JSON)))


@job.peer("pipeline, with the .model file", targets={FIRST: 0.7})
def original(run: Run) -> Result:
    from pipeline import SentencePieceTokenizer

    return _packed(run, partial(SentencePieceTokenizer, run.path(SPM_MODEL)))
