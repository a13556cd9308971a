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
from pipeline.cli.inputs import Tokenized, add_input_arguments, tokenized_input
from pipeline.cli.lengths import add_length_argument, round_length, row_lengths
from pipeline.cli.show import Preview
from pipeline.cli.terminal import Progress, listed, note, print_fields
from pipeline.columns.layout.gather import SEGMENT_IDS
from pipeline.columns.layout.losses import IGNORED, LABELS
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
        const=0,
        metavar="N",
        help="print a screenful of decoded rows, or the first N rows in full",
    )
    add("--output", type=Path, metavar="FOLDER", help="save each batch there as an .npz file")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    data = tokenized_input(args)
    columns, preview = data.columns, Preview(data, args.show)
    with _saver(args.output) as save:
        lengths = row_lengths(args.length or {"": _fitting_length(data)}, columns)
        batches = Progress(_recipe(data, lengths, args), "packing")
        tokens, slots, learned, unknown = (Counter[str]() for _ in range(4))
        started, number, rows = perf_counter(), 0, 0
        for batch in batches:
            number, rows = number + 1, rows + len(batch[columns[0]])
            for name in columns:
                is_token = batch[name + SEGMENT_IDS] != 0
                tokens[name] += int(np.count_nonzero(is_token))
                slots[name] += is_token.size
                if (is_learned := data.learned(batch, name)) is not None:
                    learned[name] += int(np.count_nonzero(is_learned & is_token))
                if (unknown_id := data.unknown_id(name)) is not None:
                    unknown[name] += int(np.count_nonzero((batch[name] == unknown_id) & is_token))
            preview.add(batch)
            save(batch)
    seconds, stats = perf_counter() - started, batches.stats
    preview.print()
    summary = {
        "tokenizer": data.tokenizer_summary,
        "examples": f"{stats['examples_read']:,} read",
        "filtered": listed(stats["filtered"]) or "none",
        "truncated": listed(stats.get("truncated_tokens", {})),
        "tokens": listed(tokens) or "none",
        "learned": listed(learned),
        "unknown": listed(
            {name: count / tokens[name] for name, count in (+unknown).items()}, ".2%"
        ),
        "batches": f"{number:,}, with {rows:,} rows",
        "fill": listed({name: tokens[name] / max(slots[name], 1) for name in slots}, ".2%"),
        "speed": f"{stats.get('bytes_read', 0) / seconds / 1e6:.1f} MB/s, "
        * ("bytes_read" in stats)
        + f"{tokens.total() / seconds:,.0f} tokens/s, {seconds:.2f} s",
        "saved": args.output,
    }
    print_fields({name: value for name, value in summary.items() if value})


def _fitting_length(data: Tokenized) -> int:
    blocks = data.examples.blocks()
    longest = max((int(b[name].lengths.max()) for b in blocks for name in data.columns), default=0)
    length = round_length(longest)
    note(f"Rows of {length:,} fit every example (the longest is {longest:,}); set with --length.")
    return length


def _recipe(data: Tokenized, lengths: dict[str, int], args: argparse.Namespace) -> Dataset:
    size = args.batch_size or min(64, max(1, _BATCH_SLOTS // max(lengths.values())))
    examples = data.examples if args.shuffle is None else data.examples.shuffle(seed=args.shuffle)
    fills = {LABELS: IGNORED} if LABELS in data.aligned else None
    options = {"overlong": args.overlong, "pad_values": fills}
    if args.strategy == "concat" and len(lengths) > 1:
        raise ValueError("--strategy concat cuts one column; choose it with --columns")
    if args.strategy != "bucket":
        rows = examples.pack(lengths, strategy=args.strategy, aligned=data.aligned, **options)
        return rows.batch(size)
    if len(set(lengths.values())) > 1:
        raise ValueError("--strategy bucket takes one --length for all the columns")
    (length,) = set(lengths.values())
    bounds = sorted({max(1, round(length * 0.75**step)) for step in range(12)})
    return examples.bucket(bounds, max_tokens=size * length, **options)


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
