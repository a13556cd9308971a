"""The `--length` option."""

import argparse
from collections.abc import Sequence

from pipeline.cli.files import positive


def add_length_argument(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--length", type=_parse, metavar="N|A=N,B=N", help=help)


def _parse(text: str) -> dict[str, int]:
    parts = [part.rpartition("=") for part in text.split(",")]
    lengths = {name: positive(number) for name, _, number in parts}
    if len(lengths) < len(parts):
        raise argparse.ArgumentTypeError("name each column once, as in src=128,tgt=256")
    return lengths


def row_lengths(given: dict[str, int], columns: Sequence[str]) -> dict[str, int]:
    """A length for each column: its own, or the one given without a name."""
    if given.keys() - {"", *columns} or ("" not in given and set(columns) - given.keys()):
        raise ValueError(f"--length needs one number, or one for each of {', '.join(columns)}")
    return {name: given.get(name) or given[""] for name in columns}


def round_length(length: int) -> int:
    """The next power of two, which accelerators like."""
    return 1 << (max(length, 32) - 1).bit_length()
