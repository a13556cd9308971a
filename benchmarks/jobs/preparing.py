"""Preparing a corpus: the stages that work by content, and a Python function on two processes."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

from benchmarks.harness import FIRST, Job, Result, Run
from benchmarks.inputs import PAIRS
from benchmarks.recipes import COLUMNS, grain_stream, import_ours

_FRACTIONS = {"train": 0.99, "dev": 0.01}
_BATCH = 64


def _pairs(run: Run) -> Any:
    import pipeline

    import_ours()
    return pipeline.read_tsv(run.path(PAIRS), columns=list(COLUMNS))


def _timed(run: Run, outputs: Callable[[], Iterable[Any]]) -> Result:
    run.start()
    return run.passes(outputs, run.megabytes(PAIRS), later=False)


deduplicate = Job("deduplicate", "Dropping repeated source sentences", "MB/s", [PAIRS])


@deduplicate.ours
def deduplicated(run: Run) -> Result:
    return _timed(run, _pairs(run).deduplicate(by="src").blocks)


@deduplicate.peer("a Python set in filter")
def set_in_filter(run: Run) -> Result:
    seen: set[str] = set()
    return _timed(
        run, _pairs(run).filter(lambda e: not (e["src"] in seen or seen.add(e["src"]))).blocks
    )


@deduplicate.peer("a Python set in a plain loop")
def set_in_loop(run: Run) -> Result:
    def kept() -> Iterator[list[str]]:
        seen, block = set(), []
        with open(run.path(PAIRS), encoding="utf-8", newline="\n") as lines:
            for line in lines:
                fields = line.rstrip("\n").split("\t")
                if fields[0] not in seen:
                    seen.add(fields[0])
                    block.append(fields)
                if len(block) == 256:  # The harness reads the clock at every output.
                    yield block
                    block = []
        yield block

    return _timed(run, kept)


stages = Job("preparing", "Each stage, between reading and `blocks`", "MB/s", [PAIRS])


@stages.ours
def each_stage(run: Run) -> Result:
    import pipeline

    pairs, figures = _pairs(run), {}
    datasets = {
        "reading alone": pairs,
        "split": pairs.split(_FRACTIONS, by="src")["train"],
        "concatenate": pipeline.concatenate([pairs, pairs]),
        "flat_map": pairs.flat_map(lambda e: [{"text": e["src"]}, {"text": e["tgt"]}]),
        "batch and unbatch": pairs.batch(_BATCH).unbatch(),
    }
    list(pairs.blocks())  # Otherwise the first figure would pay for warming up.
    for name, dataset in datasets.items():
        started = perf_counter()
        for _ in dataset.blocks():
            pass
        readings = 2 if name == "concatenate" else 1
        figures[name] = readings * run.megabytes(PAIRS) / (perf_counter() - started)
    return Result(figures)


processes = Job("map-processes", "A pure-Python `map` on 2 processes", "examples/s", [PAIRS])
_EXAMPLES = 30_000


def with_signature(example: dict[str, Any]) -> dict[str, Any]:
    """Adds what a search for near duplicates needs: the least hashes of the character 5-grams."""
    text = re.sub(r"\W+", " ", f"{example['src']} {example['tgt']}".lower())
    grams = Counter(text[at : at + 5] for at in range(len(text) - 4))
    hashes = [zlib.crc32(gram.encode()) for gram in grams]
    least = [min(((each * odd) % 2**32 for each in hashes), default=0) for odd in range(3, 19, 2)]
    return {**example, "signature": least}


def _examples(run: Run) -> list[dict[str, str]]:
    lines = run.lines(PAIRS)[:_EXAMPLES]
    return [dict(zip(COLUMNS, line.split("\t"), strict=True)) for line in lines]


def _mapped(run: Run, count: int | None) -> Result:
    """Starting the processes is on the clock, as it is for Grain."""
    import pipeline

    import_ours()
    examples = _examples(run)
    dataset = pipeline.from_arrays({name: [each[name] for each in examples] for name in COLUMNS})
    run.start()
    mapped = dataset.map(with_signature, processes=count)
    return run.passes(lambda: mapped, len(examples), later=False)


processes.ours(partial(_mapped, count=2))
processes.peer("the same `map` on one", targets={FIRST: 1.7})(partial(_mapped, count=None))


@processes.peer("Grain's `mp_prefetch`", "others", targets={FIRST: 1})
def grain_processes(run: Run) -> Result:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain's workers read its flags.
    examples = _examples(run)
    run.start()
    stream = grain_stream(grain.MapDataset.source(examples).map(with_signature))
    # Grain sends each output on its own, so it is at its best with batches.
    batches = stream.batch(_BATCH, batch_fn=list)
    options = grain.MultiprocessingOptions(num_workers=2, per_worker_buffer_size=8)
    return run.passes(lambda: batches.mp_prefetch(options), len(examples), later=False)
