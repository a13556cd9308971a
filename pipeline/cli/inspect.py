"""`pipeline inspect`: what to know about a corpus before training on it."""

import argparse
import shlex
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import pipeline
from pipeline.cli import pictures
from pipeline.cli.files import chosen_examples, file_arguments, positive
from pipeline.cli.inputs import add_input_arguments, chosen_tokenizer, tokenized
from pipeline.cli.lengths import add_length_argument, round_length, row_lengths
from pipeline.cli.terminal import listed, note, print_fields, printable
from pipeline.columns.gather import SEGMENT_IDS
from pipeline.dataset import Dataset

Lengths = dict[str, np.ndarray]

_BATCH_ROWS = 64
_DRAWN_ROWS = 12
_SUGGESTED_QUANTILE = 0.999
_LONG_DOCUMENT = 8192  # Past this, cutting documents into rows beats rows that fit them.


def add_commands(commands: Any) -> None:
    summary = "show lengths, unknown tokens and fill, and suggest settings"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    add_input_arguments(parser)
    add_length_argument(parser, "the row length to try; by default, the suggested one")
    parser.add_argument(
        "--max-examples",
        type=positive,
        default=200_000,
        metavar="N",
        help="the size of the random sample to read (default: 200000)",
    )
    parser.add_argument(
        "--image", type=Path, metavar="FILE", help="draw the pictures there too, as PNG, SVG or PDF"
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    tokenizer = chosen_tokenizer(args)
    examples = chosen_examples(args)
    from_text = [name for name, (dtype, _) in examples.spec.items() if dtype is str]
    # A shuffle warns if it cannot reach all the examples, which matters only to a sample.
    with warnings.catch_warnings(record=True) as doubts:
        # Tokenizing comes after the cut, so that only the sample pays for it.
        sample = tokenized(examples.shuffle().take(args.max_examples + 1), tokenizer)
        lengths, unknown, sampled = _measure(sample, tokenizer.unk_id, args.max_examples)
    for doubt in doubts:
        if sampled or "shuffle" not in str(doubt.message):
            note(f"warning: {doubt.message}")
    what = "A sample of " if doubts else "A random sample of "
    print(f"{what * sampled}{len(next(iter(lengths.values()))):,} examples\n")

    for name, each in lengths.items():
        quantiles = np.quantile(each, [0, 0.5, 0.9, 0.99, 1], method="higher").tolist()
        fields = {
            name: f"{each.sum():,} tokens",
            "lengths": listed(
                dict(zip(("min", "median", "p90", "p99", "max"), quantiles, strict=True))
            ),
        }
        if name in from_text and tokenizer.unk_id is not None:
            fields["unknown"] = f"{unknown[name] / max(each.sum(), 1):.3%} of tokens"
        print_fields(fields)
        print(*pictures.histogram_lines(each), "", sep="\n")

    longest = np.maximum.reduce(list(lengths.values()))
    suggested = round_length(int(np.quantile(longest, _SUGGESTED_QUANTILE, method="higher")))
    documents = suggested > _LONG_DOCUMENT and len(lengths) == 1
    suggested = _LONG_DOCUMENT if documents else suggested
    widths = row_lengths(args.length or {"": suggested}, list(lengths))
    over = np.logical_or.reduce([each > widths[name] for name, each in lengths.items()])
    cut = sum(int(np.maximum(each - widths[name], 0).sum()) for name, each in lengths.items())
    total = max(1, sum(int(each.sum()) for each in lengths.values()))
    fills, batch = _fills(lengths, widths)
    print_fields(
        {
            "rows of": listed(widths),
            "too long": f"{over.sum():,} examples ({over.mean():.2%})",
            "truncating cuts": f"{cut:,} tokens ({cut / total:.2%})",
            **{f"fill, {way}": listed(fill, ".1%") for way, fill in fills.items()},
        }
    )
    for name, segment_ids in batch.items():
        print(
            f"\nPacked rows of {printable(name)}, a segment an example",
            *pictures.row_lines(segment_ids),
            sep="\n",
        )
    print("\nSuggested:", printable(_suggestion(args, suggested, documents, int(longest.max()))))
    if args.image:
        pictures.save_image(args.image, lengths, widths, batch)


def _measure(
    examples: Dataset, unk_id: int | None, most: int
) -> tuple[Lengths, dict[str, int], bool]:
    """Of the first examples: their lengths, their unknown tokens, and whether more follow."""
    parts: dict[str, list[np.ndarray]] = {}
    unknown, seen = Counter[str](), 0
    for block in examples.blocks():
        for name, column in block.items():
            ids = column[: most - seen]
            parts.setdefault(name, []).append(ids.lengths)
            unknown[name] += 0 if unk_id is None else int(np.count_nonzero(ids.values == unk_id))
        seen += len(column)
    return {name: np.concatenate(each) for name, each in parts.items()}, unknown, seen > most


def _fills(lengths: Lengths, widths: dict[str, int]) -> tuple[dict[str, dict[str, float]], Lengths]:
    """The share of slots that hold tokens, by way and column, and some packed rows' segment ids.

    The real stages run on sequences of the same lengths, truncated to the rows.
    """
    blank = np.zeros(max(widths.values()), np.uint8)
    kept = {name: np.minimum(each, widths[name]) for name, each in lengths.items()}
    examples = pipeline.from_arrays(
        {
            name: pipeline.Ragged.from_spans(blank, np.zeros_like(each), each)
            for name, each in kept.items()
        }
    )
    packed = examples.pack(widths)
    fills = {"padded": {name: each.mean() / widths[name] for name, each in kept.items()}}
    budget = _BATCH_ROWS * max(widths.values())
    for way, batches in (
        ("bucketed", examples.bucket(max_tokens=budget)),
        ("packed", packed.batch(_BATCH_ROWS)),
    ):
        slots = np.sum([[batch[name].size for name in kept] for batch in batches], axis=0)
        fills[way] = {name: kept[name].sum() / size for name, size in zip(kept, slots, strict=True)}
    batch = next(iter(packed.batch(_DRAWN_ROWS)))
    return fills, {name: batch[name + SEGMENT_IDS] for name in kept}


def _suggestion(args: argparse.Namespace, length: int, documents: bool, longest: int) -> str:
    words = ["pipeline", "pack", *file_arguments(args), "--tokenizer", args.tokenizer]
    words += ["--length", str(length)]
    if documents:
        words += ["--strategy", "concat"]
    elif longest > length:
        words += ["--overlong", "drop"]
    return shlex.join([*words, "--shuffle"])
