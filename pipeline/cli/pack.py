"""`pipeline pack`: files to packed or bucketed batches."""

import argparse
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from pipeline.cli.files import positive
from pipeline.cli.inputs import add_input_arguments, tokenized_dataset
from pipeline.cli.lengths import add_length_argument, round_length, row_lengths
from pipeline.cli.terminal import Progress, listed, note, print_fields, printable
from pipeline.columns.gather import SEGMENT_IDS
from pipeline.dataset import Dataset
from pipeline.stages.shape.overlong import OVERLONG

Batch = dict[str, np.ndarray]

_BATCH_SLOTS = 1 << 20


def add_commands(commands: Any) -> None:
    summary = "tokenize files and pack them into batches"
    parser = commands.add_parser("pack", help=summary, description=summary)
    add_input_arguments(parser)
    add_length_argument(parser, "the row length; by default, one that fits every example")
    add = parser.add_argument
    add(
        "--batch-size",
        type=positive,
        metavar="N",
        help="rows a batch (default: 64, or fewer long ones)",
    )
    add(
        "--strategy",
        choices=("dense", "ordered", "concat", "bucket"),
        default="dense",
        help="how to pack (default: dense); or bucket, with as many slots a batch",
    )
    add("--overlong", choices=OVERLONG, default="error", help="for examples longer than a row")
    add("--shuffle", type=int, nargs="?", const=0, metavar="SEED", help="shuffle the examples")
    add(
        "--show",
        type=positive,
        nargs="?",
        const=1,
        default=0,
        metavar="N",
        help="print the first batch, or the first N",
    )
    add("--output", type=Path, metavar="FOLDER", help="save each batch there as an .npz file")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    examples = tokenized_dataset(args)
    columns = list(examples.spec)
    with _saver(args.output) as save:
        lengths = row_lengths(args.length or {"": _fitting_length(examples)}, columns)
        batches = Progress(_recipe(examples, lengths, args), "packing")
        tokens, slots = Counter[str](), Counter[str]()
        started, number, rows = perf_counter(), 0, 0
        for number, batch in enumerate(batches, 1):
            rows += len(batch[columns[0]])
            for name in columns:
                tokens[name] += int(np.count_nonzero(batch[name + SEGMENT_IDS]))
                slots[name] += batch[name + SEGMENT_IDS].size
            if number <= args.show:
                _show(number, batch)
            save(batch)
    seconds, stats = perf_counter() - started, batches.stats
    summary = {
        "examples": f"{stats['examples_read']:,} read",
        "filtered": listed(stats["filtered"]) or "none",
        "truncated": listed(stats.get("truncated_tokens", {})),
        "tokens": listed(tokens) or "none",
        "batches": f"{number:,}, with {rows:,} rows",
        "fill": listed({name: tokens[name] / max(slots[name], 1) for name in slots}, ".2%"),
        "speed": f"{stats.get('bytes_read', 0) / seconds / 1e6:.1f} MB/s, "
        * ("bytes_read" in stats)
        + f"{tokens.total() / seconds:,.0f} tokens/s, {seconds:.2f} s",
        "saved": args.output,
    }
    print_fields({name: value for name, value in summary.items() if value})


def _fitting_length(examples: Dataset) -> int:
    longest = max(int(ids.lengths.max()) for block in examples.blocks() for ids in block.values())
    length = round_length(longest)
    note(f"Rows of {length:,} fit every example (the longest is {longest:,}); set with --length.")
    return length


def _recipe(examples: Dataset, lengths: dict[str, int], args: argparse.Namespace) -> Dataset:
    size = args.batch_size or min(64, max(1, _BATCH_SLOTS // max(lengths.values())))
    if args.shuffle is not None:
        examples = examples.shuffle(seed=args.shuffle)
    if args.strategy == "concat" and len(lengths) > 1:
        raise ValueError("--strategy concat cuts one column; choose it with --columns")
    if args.strategy != "bucket":
        rows = examples.pack(lengths, strategy=args.strategy, overlong=args.overlong)
        return rows.batch(size)
    if len(set(lengths.values())) > 1:
        raise ValueError("--strategy bucket takes one --length for all the columns")
    (length,) = set(lengths.values())
    bounds = sorted({max(1, round(length * 0.75**step)) for step in range(12)})
    return examples.bucket(bounds, max_tokens=size * length, overlong=args.overlong)


def _show(number: int, batch: Batch) -> None:
    for name, array in batch.items():
        print(f"batch {number}, {printable(name)}: {array.dtype} {list(array.shape)}")
        print(np.array2string(array, max_line_width=100, edgeitems=8, threshold=2000))


@contextmanager
def _saver(folder: Path | None) -> Iterator[Callable[[Batch], None]]:
    """Saves batches in a folder that appears only once it is whole."""
    if folder is None:
        yield lambda batch: None
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder; choose another --output")
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    numbers = count()
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        (draft := Path(scratch, "batches")).mkdir()

        def save(batch: Batch) -> None:
            # As `np.savez` does it, which takes names as keywords and so refuses "file".
            with zipfile.ZipFile(draft / f"batch-{next(numbers):08}.npz", "w") as archive:
                for name, array in batch.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)

        yield save
        draft.replace(folder)
