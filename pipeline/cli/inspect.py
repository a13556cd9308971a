"""`pipeline inspect`: what to know about a corpus before training on it."""

import argparse
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import pipeline
from pipeline.cli import pictures
from pipeline.cli.files import file_arguments, positive
from pipeline.cli.inputs import Tokenized, add_input_arguments, tokenized_input, tokenizer_arguments
from pipeline.cli.lengths import add_length_argument, round_length, row_lengths
from pipeline.cli.terminal import listed, print_fields, printable
from pipeline.columns.layout.gather import SEGMENT_IDS
from pipeline.errors import DataError

Lengths = dict[str, np.ndarray]

_BATCH_ROWS = 64
_DRAWN_ROWS = 12
_SUGGESTED_QUANTILE = 0.999
_MOST_UNKNOWN = 0.05  # A vocabulary that suits its text leaves well under 1% unknown.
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
    # Tokenizing comes after the cut, so that only the sample pays for it.
    data = tokenized_input(args, lambda each: each.shuffle().take(args.max_examples + 1))
    lengths, unknown, learned, sampled = _measure(data, args.max_examples)
    print(f"{'A random sample of ' * sampled}{len(lengths[data.columns[0]]):,} examples")
    if data.decoded:
        print_fields({"tokenizer": data.tokenizer_summary})
    print()

    for name, each in lengths.items():
        quantiles = np.quantile(each, [0, 0.5, 0.9, 0.99, 1], method="higher").tolist()
        fields = {
            name: f"{each.sum():,} tokens",
            "lengths": listed(
                dict(zip(("min", "median", "p90", "p99", "max"), quantiles, strict=True))
            ),
        }
        if name in learned:
            fields["learned"] = f"{learned[name]:.1%} of tokens"
        if name in unknown:
            fields["unknown"] = f"{unknown[name]:.3%} of tokens"
        print_fields(fields)
        print(*pictures.histogram_lines(each), "", sep="\n")

    longest = np.maximum.reduce(list(lengths.values()))
    suggested = round_length(int(np.quantile(longest, _SUGGESTED_QUANTILE, method="higher")))
    documents = suggested > _LONG_DOCUMENT and len(lengths) == 1 and not learned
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
    if max(unknown.values(), default=0) > _MOST_UNKNOWN:
        worst = max(unknown, key=unknown.__getitem__)
        print(
            f"\nThis vocabulary does not suit the text: {unknown[worst]:.0%} of the tokens of"
            f" {printable(worst)} are unknown. Choose another --tokenizer, or train one."
        )
        command = ["pipeline", "vocab", *file_arguments(args)]
    else:
        print()
        command = _pack_command(args, suggested, documents, int(longest.max()))
    print("Suggested:", printable(shlex.join(command)))
    if args.image:
        pictures.save_image(args.image, lengths, widths, batch)


def _measure(
    data: Tokenized, most: int
) -> tuple[Lengths, dict[str, float], dict[str, float], bool]:
    """Of the first examples: lengths, shares of unknown and learned tokens, and if more follow."""
    parts: dict[str, list[np.ndarray]] = {name: [] for name in data.columns}
    unknown, learned, seen = Counter[str](), Counter[str](), 0
    for block in data.examples.blocks():
        kept = {name: column[: most - seen] for name, column in block.items()}
        values = {name: column.values for name, column in kept.items()}
        for name in data.columns:
            parts[name].append(kept[name].lengths)
            if (unknown_id := data.unknown_id(name)) is not None:
                unknown[name] += int(np.count_nonzero(values[name] == unknown_id))
            if (is_learned := data.learned(values, name)) is not None:
                learned[name] += int(np.count_nonzero(is_learned))
        seen += len(block[name])
    if not seen:
        raise DataError("every example was skipped; run without --bad-records skip to see why")
    lengths = {name: np.concatenate(each) for name, each in parts.items()}

    def shares(counts: Counter[str]) -> dict[str, float]:
        return {name: count / max(lengths[name].sum(), 1) for name, count in counts.items()}

    return lengths, shares(unknown), shares(learned), seen > most


def _fills(lengths: Lengths, widths: dict[str, int]) -> tuple[dict[str, dict[str, float]], Lengths]:
    """The share of slots that hold tokens, by way and column, and some packed rows' segment ids.

    The real stages run on sequences of the same lengths, truncated to the rows.
    """
    blank = np.zeros(max(widths.values()), np.uint8)
    # The sample's own order depends on where its records lie in the file, and the fill must not.
    order = np.random.default_rng(0).permutation(np.lexsort(list(lengths.values())))
    kept = {name: np.minimum(each[order], widths[name]) for name, each in lengths.items()}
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


def _pack_command(
    args: argparse.Namespace, length: int, documents: bool, longest: int
) -> list[str]:
    words = ["pipeline", "pack", *file_arguments(args), *tokenizer_arguments(args)]
    words += ["--length", str(length)]
    if documents:
        words += ["--strategy", "concat"]
    elif longest > length:
        words += ["--overlong", "drop"]
    return [*words, "--shuffle"]
