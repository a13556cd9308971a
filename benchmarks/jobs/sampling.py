"""SentencePiece drawing from all the ways to cut a text. Samples differ, so none is compared."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter

from benchmarks.harness import Job, Result, Run
from benchmarks.inputs import PAIRS, SPM_MODEL
from benchmarks.recipes import sentences

_ALPHA, _CALLS, _SIZES = 0.1, 200, {"32 sentences": 32, "1,024 sentences": 1024}

job = Job("sentencepiece-sampling", "SentencePiece sampling", "MB/s", [PAIRS, SPM_MODEL])


def _by_size(run: Run, encode: Callable[[list[str]], object]) -> Result:
    texts, figures = sentences(run), {}
    encode(texts[-1:])  # Set-up is left out.
    for name, size in _SIZES.items():
        calls = [texts[at : at + size] for at in range(0, len(texts), size)][:_CALLS]
        started = perf_counter()
        for call in calls:
            encode(call)
        seconds = perf_counter() - started
        megabytes = sum(len(text.encode()) for call in calls for text in call) / 1e6
        figures[f"{name} a call"] = megabytes / seconds
    return Result(figures)


@job.ours
def ours(run: Run) -> Result:
    from pipeline import SentencePieceTokenizer

    return _by_size(run, SentencePieceTokenizer(run.path(SPM_MODEL), -1, _ALPHA).encode_batch)


@job.peer("sentencepiece", "others")
def library(run: Run) -> Result:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(run.path(SPM_MODEL))
    return _by_size(run, partial(model.encode, enable_sampling=True, nbest_size=-1, alpha=_ALPHA))
