"""Large runs from snapshots of documents: the cost of one rank of many, and a large mixture."""

from __future__ import annotations

import json
import logging
import os
import shutil
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from typing import Any

import numpy as np

from benchmarks.harness import Job, Result, Run
from benchmarks.inputs import DOCUMENTS, SPM_MODEL
from benchmarks.jobs.footprint import peak_memory
from benchmarks.recipes import import_ours

_RANKS, _SOURCES = 64, 300
_LEAST_BYTES = 100e6
_MIXED_BATCHES = 2000
# The large run has a snapshot that is shuffled in sections, as any of trillions of tokens is.
_MANY_RANKS, _LARGE_BYTES, _STEPS = 4096, 900e6, 200
_INPUTS = [DOCUMENTS, SPM_MODEL]
_RECIPES: dict[str, Callable[[Any], Any]] = {
    "dense": lambda ids: ids.pack({"text": 2048}, overlong="split").batch(8),
    "concat": lambda ids: ids.pack({"text": 4096}, strategy="concat").shuffle().batch(8),
}

cpu_time = Job("rank-cpu", f"CPU time of one of {_RANKS} ranks", "ms", _INPUTS, True)
reading = Job(
    "rank-bytes", f"Bytes read by one of {_RANKS} ranks", "MB", _INPUTS, True, timed=False
)
on_s3 = Job(
    "rank-s3", f"One of {_RANKS} ranks on S3 (moto)", "requests", _INPUTS, True, timed=False
)
mixture = Job(
    "mixture-memory", f"Memory for a mixture of {_SOURCES} snapshots", "MB", _INPUTS, True, 1000
)
large_run = Job(
    "large-run", f"One of {_MANY_RANKS:,} ranks, a row of 4,096 each", "ms", _INPUTS, True
)


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _build(
    run: Run, shard_size_bytes: int | None = None, least_bytes: float = _LEAST_BYTES
) -> None:
    """Repeats the documents' ids until their snapshot is large enough."""
    import pipeline

    tokenizer = pipeline.SentencePieceTokenizer(run.path(SPM_MODEL))
    ids = pipeline.read_jsonl(run.path(DOCUMENTS), ["text"]).tokenize(tokenizer)
    ids.snapshot(once := run.scratch / "once").build(progress=False)
    repeated = pipeline.read_snapshot(once).repeat(1 + int(least_bytes / _size_of(once)))
    repeated.snapshot(run.scratch / "ids", shard_size_bytes=shard_size_bytes).build(progress=False)


cpu_time.prepare(_build)
reading.prepare(_build)
large_run.prepare(partial(_build, least_bytes=_LARGE_BYTES))
# Moto reads a whole object for each range that it serves, so small shards keep this job short.
on_s3.prepare(partial(_build, shard_size_bytes=2 << 20, least_bytes=0))


def _one_pass(path: str | Path, recipe: str, ranks: int) -> None:
    import pipeline

    batches = _RECIPES[recipe](pipeline.read_snapshot(path).shuffle())
    for _ in batches.shard(ranks, 3) if ranks > 1 else batches:
        pass


def _costs(meter: Callable[[], float], ranks: int, run: Run) -> Result:
    """How far the meter moves in a pass. The median of three leaves out the first's imports."""

    def cost(recipe: str) -> float:
        before = meter()
        _one_pass(run.scratch / "ids", recipe, ranks)
        return meter() - before

    return Result({recipe: median(cost(recipe) for _ in range(3)) for recipe in _RECIPES})


def _milliseconds() -> float:
    return 1000 * process_time()


def _io_counter(name: str) -> int:
    return int(Path("/proc/self/io").read_text().partition(f"{name}:")[2].split()[0])


def _megabytes_read() -> float:
    return _io_counter("rchar") / 1e6


cpu_time.ours(partial(_costs, _milliseconds, _RANKS))
cpu_time.peer("pipeline, the whole job", targets=dict.fromkeys(_RECIPES, 6))(
    partial(_costs, _milliseconds, 1)
)
reading.ours(partial(_costs, _megabytes_read, _RANKS))


@reading.peer("its share of the snapshot", targets=dict.fromkeys(_RECIPES, 1 / 4))
def share(run: Run) -> Result:
    return Result(dict.fromkeys(_RECIPES, _size_of(run.scratch / "ids") / _RANKS / 1e6))


@on_s3.ours
def from_moto(run: Run) -> Result:
    import s3fs
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        no_proxy="127.0.0.1",
    )
    store, call, sizes = s3fs.S3FileSystem(), s3fs.S3FileSystem._call_s3, []
    store.mkdir("bucket")
    store.put(str(run.scratch / "ids"), "bucket/ids", recursive=True)

    async def counted(self: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        sizes.append(0)
        response = await call(self, method, *arguments, **keywords)
        sizes[-1] += response["ContentLength"] if method == "get_object" else 0
        return response

    s3fs.S3FileSystem._call_s3 = counted
    figures, notes = {}, []
    for recipe in _RECIPES:
        sizes.clear()
        _one_pass("s3://bucket/ids", recipe, _RANKS)
        figures[recipe] = len(sizes)
        notes.append(f"{sum(sizes) / 1e6:.2f} MB for {recipe}")
    server.stop()
    return Result(
        figures, f"{' and '.join(notes)}, of {_size_of(run.scratch / 'ids') / 1e6:.1f} MB"
    )


@mixture.prepare
def build_many(run: Run) -> None:
    _build(run)
    for number in range(_SOURCES):
        shutil.copytree(run.scratch / "ids", run.scratch / str(number), copy_function=os.link)


@mixture.ours
def mixed(run: Run) -> Result:
    import pipeline

    sources = [
        pipeline.read_snapshot(run.scratch / str(n)).shuffle(seed=n) for n in range(_SOURCES)
    ]
    for _ in islice(_RECIPES["dense"](pipeline.mix(sources)), _MIXED_BATCHES):
        pass
    return peak_memory()


@large_run.ours
def one_of_thousands(run: Run) -> Result:
    """`seek` reads lengths alone, so what the same steps read beyond that is their tokens."""
    import pipeline

    import_ours()

    def batches() -> Any:
        ids = pipeline.read_snapshot(run.scratch / "ids").shuffle().repeat()
        rows = ids.pack({"text": 4096}, strategy="concat").shuffle().batch(1).shard(_MANY_RANKS, 3)
        return iter(rows.prefetch(threads=0))  # Reading ahead would blur the counts.

    def meters() -> np.ndarray:
        return np.array([1000 * perf_counter(), _io_counter("rchar") / 1e3, _io_counter("syscr")])

    def cost(action: Callable[[], Any]) -> np.ndarray:
        before = meters()
        action()
        return meters() - before

    def resume() -> None:
        resumed = batches()
        resumed.load_state_dict(state)
        next(resumed)

    first = cost(lambda: next(batches()))
    stepping, seeking = batches(), batches()
    step = cost(lambda: deque(islice(stepping, _STEPS), 0)) / _STEPS
    plan = cost(lambda: seeking.seek(_STEPS)) / _STEPS
    state = stepping.state_dict()
    figures = {"first batch": first, "resume": cost(resume), "a step": step, "seek, a step": plan}
    (_, index_kb, index_reads), (_, token_kb, token_reads) = plan, step - plan
    return Result(
        {name: costs[0] for name, costs in figures.items()},
        f"a step reads {index_kb:.0f} kB of lengths in {index_reads:.1f} reads, and "
        f"{token_kb:.0f} kB of tokens in {token_reads:.1f}; the snapshot has "
        f"{_size_of(run.scratch / 'ids') / 1e6:.0f} MB, the state {len(json.dumps(state))} bytes, "
        f"and the process at most {peak_memory().figures['peak RSS']:.0f} MB",
    )
