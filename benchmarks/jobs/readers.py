"""Each reader beside Hugging Face datasets: a file to columns of UTF-8 text, a block at a time."""

from __future__ import annotations

import csv
import gzip
import json
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Input, Job, Result, Run, Sequences, from_lists
from benchmarks.inputs import DOCUMENTS, PAIRS
from benchmarks.recipes import COLUMNS, import_ours, write_conversations

_BATCH_ROWS = 10_000
_TSV = {
    "sep": "\t",
    "column_names": list(COLUMNS),
    "quoting": csv.QUOTE_NONE,
    "keep_default_na": False,
}


def _pairs(run: Run) -> list[dict[str, str]]:
    return [dict(zip(COLUMNS, line.split("\t"), strict=True)) for line in run.lines(PAIRS)]


def _write_copy(source: Input, run: Run, path: Path) -> None:
    data = run.files[source.name].read_bytes()
    path.write_bytes(gzip.compress(data, 6) if path.suffix == ".gz" else data)


def _write_csv(run: Run, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        writer.writerows(_pairs(run))


def _write_jsonl(run: Run, path: Path) -> None:
    path.write_text("".join(json.dumps(pair) + "\n" for pair in _pairs(run)))


def _write_array(run: Run, path: Path) -> None:
    path.write_text(json.dumps(_pairs(run), indent=2))


def _write_nested(run: Run, path: Path) -> None:
    records = ({"text": pair["src"], "meta": pair} for pair in _pairs(run))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def _write_sides(run: Run, path: Path) -> None:
    pairs = _pairs(run)
    for name in COLUMNS:
        path.with_suffix(f".{name}").write_bytes("".join(f"{p[name]}\n" for p in pairs).encode())


def _write_parquet(run: Run, path: Path) -> None:
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.Table.from_pylist(_pairs(run)), path)


def _our_bytes(block: dict[str, Any]) -> list[Sequences]:
    return [Sequences(column.values, column.lengths) for column in block.values()]


def _their_bytes(table: Any) -> list[Sequences]:
    texts = [[text.encode() for text in column.to_pylist()] for column in table.columns]
    return [
        Sequences(np.frombuffer(b"".join(rows), np.uint8), np.array(list(map(len, rows))))
        for rows in texts
    ]


def _loaded(builder: str, only: str | None = None, **options: Any) -> Callable[..., Any]:
    def load(datasets: Any, path: str, **mode: Any) -> Any:
        loaded = datasets.load_dataset(builder, data_files=path, split="train", **options, **mode)
        return loaded.select_columns(only) if only else loaded

    return load


def _loaded_sides(datasets: Any, path: str, **mode: Any) -> Any:
    load = _loaded("text")
    sides = [load(datasets, f"{path}.{n}", **mode).rename_column("text", n) for n in COLUMNS]
    return datasets.concatenate_datasets(sides, axis=1)


def _add_job(
    name: str,
    title: str,
    source: Input,
    file: str,
    write: Callable[[Run, Path], None],
    read: Callable[[Any, str], Any],
    load: Callable[..., Any],
) -> None:
    """MB/s counts the bytes of `source`, whatever the format makes of them."""
    job = Job(f"read-{name}", f"Reading {title}", "MB/s", [source])
    job.prepare(lambda run: write(run, run.scratch / file))

    @job.ours
    def ours(run: Run) -> Result:
        import pipeline

        import_ours()
        if name.startswith("json"):
            import msgspec.json  # noqa: F401
        if name == "parquet":
            import pyarrow.parquet  # noqa: F401

        run.start()
        dataset = read(pipeline, str(run.scratch / file))
        return run.passes(dataset.blocks, run.megabytes(source), _our_bytes)

    def theirs(streaming: bool, run: Run) -> Result:
        import os
        import tempfile

        os.environ["HF_HUB_OFFLINE"] = "1"
        import datasets

        datasets.disable_progress_bars()
        with tempfile.TemporaryDirectory(dir=run.scratch) as cache:
            calls, kept = count(), []

            def tables() -> Iterable[Any]:
                # Without streaming, each pass fills a new cache: reading that back parses nothing.
                if not (streaming and kept):
                    mode = {"streaming": streaming, "cache_dir": f"{cache}/{next(calls)}"}
                    kept[:] = [load(datasets, str(run.scratch / file), **mode)]
                return kept[0].with_format("arrow").iter(_BATCH_ROWS)

            run.start()
            return run.passes(tables, run.megabytes(source), _their_bytes)

    job.peer("datasets, streaming", "others")(partial(theirs, True))
    job.peer("datasets, into its cache", "others")(partial(theirs, False))


for _name, _title, _source, _file, _write, _read, _load in [
    (
        "text",
        "lines of text",
        PAIRS,
        "a.txt",
        partial(_write_copy, PAIRS),
        lambda pipeline, path: pipeline.read_text(path),
        _loaded("text"),
    ),
    (
        "tsv",
        "TSV",
        PAIRS,
        "a.tsv",
        partial(_write_copy, PAIRS),
        lambda pipeline, path: pipeline.read_tsv(path, COLUMNS),
        _loaded("csv", **_TSV),
    ),
    (
        "tsv-gz",
        "gzipped TSV",
        PAIRS,
        "a.tsv.gz",
        partial(_write_copy, PAIRS),
        lambda pipeline, path: pipeline.read_tsv(path, COLUMNS),
        _loaded("csv", **_TSV),
    ),
    (
        "csv",
        "quoted CSV",
        PAIRS,
        "a.csv",
        _write_csv,
        lambda pipeline, path: pipeline.read_csv(path),
        _loaded("csv", keep_default_na=False),
    ),
    (
        "parallel",
        "parallel text",
        PAIRS,
        "a",
        _write_sides,
        lambda pipeline, path: pipeline.read_parallel({n: f"{path}.{n}" for n in COLUMNS}),
        _loaded_sides,
    ),
    (
        "jsonl",
        "pairs as JSON lines",
        PAIRS,
        "a.jsonl",
        _write_jsonl,
        lambda pipeline, path: pipeline.read_jsonl(path),
        _loaded("json"),
    ),
    (
        "json-array",
        "pairs as one indented JSON array",
        PAIRS,
        "a.json",
        _write_array,
        lambda pipeline, path: pipeline.read_jsonl(path),
        _loaded("json"),
    ),
    (
        "jsonl-nested",
        "one key of nested JSON lines",
        PAIRS,
        "a.jsonl",
        _write_nested,
        lambda pipeline, path: pipeline.read_jsonl(path, ["text"]),
        _loaded("json", "text"),
    ),
    (
        "jsonl-documents",
        "documents as JSON lines",
        DOCUMENTS,
        "a.jsonl",
        partial(_write_copy, DOCUMENTS),
        lambda pipeline, path: pipeline.read_jsonl(path, ["text"]),
        _loaded("json", "text"),
    ),
    (
        "parquet",
        "Parquet",
        PAIRS,
        "a.parquet",
        _write_parquet,
        lambda pipeline, path: pipeline.read_parquet(path),
        _loaded("parquet"),
    ),
]:
    _add_job(_name, _title, _source, _file, _write, _read, _load)


objects = Job("read-jsonl-objects", "Reading conversations as Python objects", "MB/s", [PAIRS])
objects.prepare(lambda run: write_conversations(run, run.scratch / "a.jsonl"))


def _contents(block: Any) -> list[Sequences]:
    texts = ("".join(turn["content"] for turn in chat) for chat in block["messages"])
    return [from_lists([text.encode() for text in texts])]


@objects.ours
def our_objects(run: Run) -> Result:
    import msgspec.json  # noqa: F401

    import pipeline

    import_ours()
    run.start()
    chats = pipeline.read_jsonl(run.scratch / "a.jsonl")
    return run.passes(chats.blocks, run.megabytes(PAIRS), _contents)


@objects.peer("datasets, streaming", "others")
def their_objects(run: Run) -> Result:
    import os

    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    run.start()
    chats = _loaded("json")(datasets, str(run.scratch / "a.jsonl"), streaming=True)
    return run.passes(partial(chats.iter, _BATCH_ROWS // 10), run.megabytes(PAIRS), _contents)
