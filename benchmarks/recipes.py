"""The recipes that more than one job measures."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages
from typing import Any

from benchmarks.harness import Input, Run, Sequences, from_packed
from benchmarks.inputs import PAIRS, SPM_MODEL

COLUMNS = ("src", "tgt")


def import_ours() -> None:
    """Imports are off the clock for every side, and `pipeline` makes some only on first use."""
    import sentencepiece  # noqa: F401

    for name in ("iteration", "planner", "sources", "stages", "tokenizers"):
        package = import_module(f"pipeline.{name}")
        for module in walk_packages(package.__path__, f"{package.__name__}."):
            with suppress(ModuleNotFoundError):  # It needs an extra that this job does not.
                import_module(module.name)


def sentences(run: Run, pairs: Input = PAIRS) -> list[str]:
    """Both sides of every pair, in turn."""
    return [side for line in run.lines(pairs) for side in line.split("\t")]


def shuffled_ids(run: Run, path: str | Path) -> Any:
    """Our dataset of tokenized, shuffled pairs."""
    import pipeline

    tokenizer = pipeline.SentencePieceTokenizer(run.path(SPM_MODEL))
    return pipeline.read_tsv(str(path), columns=list(COLUMNS)).tokenize(tokenizer).shuffle(seed=0)


def packed_batches(run: Run, examples: Any) -> Any:
    """Our packed batches of a dataset of pairs."""
    return examples.pack(dict.fromkeys(COLUMNS, run.length), overlong="drop").batch(run.batch_size)


def grain_stream(examples: Any) -> Any:
    import grain

    # Grain's reading threads only slow down a source that is in memory.
    return examples.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def grain_packed_batches(run: Run, examples: Any) -> Any:
    """Grain's packed batches of a dataset of pairs that all fit a row."""
    import grain

    stream = grain_stream(examples) if isinstance(examples, grain.MapDataset) else examples
    rows = grain.experimental.FirstFitPackIterDataset(
        stream, length_struct=dict.fromkeys(COLUMNS, run.length), num_packing_bins=128
    )
    return rows.batch(run.batch_size)


def batch_tokens(batch: dict[str, Any], columns: Iterable[str] = COLUMNS) -> list[Sequences]:
    """The examples of a batch of ours or of Grain's."""
    return [from_packed(batch[name], batch[f"{name}_segment_ids"]) for name in columns]


def write_conversations(run: Run, path: Path) -> None:
    """JSON lines, in which three pairs make the turns of one conversation."""
    turns = [
        {"role": ("user", "assistant")[number % 2], "content": side.strip() or "?"}
        for number, side in enumerate(sentences(run))
    ]
    chats = ({"messages": turns[start : start + 6]} for start in range(0, len(turns), 6))
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def write_ten_times(run: Run) -> None:
    """Writes the pairs ten times over. That suits memory and start-up, but never tokenizing."""
    text = Path(run.path(PAIRS)).read_bytes().removesuffix(b"\n") + b"\n"
    with ten_times(run).open("wb") as file:
        file.writelines([text] * 10)


def ten_times(run: Run) -> Path:
    return run.scratch / "ten-times.tsv"
