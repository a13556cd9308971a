"""The options that say which files to read, and how."""

import argparse
import re
from pathlib import Path
from typing import Any

import pipeline
from pipeline.cli.terminal import note
from pipeline.dataset import Dataset
from pipeline.errors import DataError
from pipeline.read_any import FORMATS, read_any
from pipeline.sources.files import Files
from pipeline.sources.streams import compression_of


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


# The readers' parameters of these names.
_READER_OPTIONS: dict[str, dict[str, Any]] = {
    "encoding": {"help": "of text files (default: utf-8)"},
    "bad_records": {"choices": ("error", "skip"), "help": "skip counts them and goes on"},
    "max_record_bytes": {"type": positive, "metavar": "N", "help": "the limit on one record"},
    "header": {"action": argparse.BooleanOptionalAction, "help": "whether a table has one"},
    "quoted": {
        "action": argparse.BooleanOptionalAction,
        "help": "whether a TSV quotes as CSV does",
    },
    "separator": {"metavar": "CHARACTER", "help": "between a table's fields"},
    "skip_lines": {"type": positive, "metavar": "N", "help": "title lines above a table"},
    "extra_fields": {"action": argparse.BooleanOptionalAction, "help": "ignore surplus fields"},
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_file_arguments(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    parser.add_argument(
        "files", nargs=nargs, metavar="FILES", help="paths, globs, name@N, or a snapshot's folder"
    )
    add = parser.add_argument_group("reading").add_argument
    add("--format", choices=(*FORMATS, "tfrecord", "snapshot"), help="by default, from the files")
    add(
        "--columns",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="the columns to use; for a table without a header, its columns' names",
    )
    for name, options in _READER_OPTIONS.items():
        add(_flag(name), **options)


def file_arguments(args: argparse.Namespace) -> list[str]:
    """The words of a command line that reads the files as `args` do."""
    given = {
        "format": args.format,
        "columns": ",".join(args.columns or ()) or None,
        **_reader_options(args),
    }
    words = list(args.files)
    for name, value in given.items():
        if isinstance(value, bool):
            words.append(_flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [_flag(name), str(value)]
    return words


def with_flags(message: str) -> str:
    """A reader's message, with its advice spelled as the command line's options."""

    def spell(match: re.Match[str]) -> str:
        name, value = match.groups()
        if value in ("True", "False"):
            return _flag(name if value == "True" else f"no_{name}")
        return f"{_flag(name)} {value}".strip()

    names = "|".join([*_READER_OPTIONS, "columns"])
    return re.sub(rf"\b({names})=(True|False|\d+|'[^']*'|\"[^\"]*\"|)", spell, message)


def _reader_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _READER_OPTIONS if (value := getattr(args, name)) is not None}


def _read(args: argparse.Namespace) -> Dataset:
    format, options = args.format or _binary_format(args.files), _reader_options(args)
    try:
        if format == "tfrecord":
            return pipeline.read_tfrecord(args.files, **options)
        if format != "snapshot":
            return read_any(args.files, format, args.columns, **options)
        if len(args.files) > 1:
            raise ValueError("give one snapshot's folder, or files")
        return pipeline.read_snapshot(args.files[0], **options)
    except TypeError as error:
        if unknown := next((name for name in options if f"argument {name!r}" in str(error)), None):
            raise ValueError(f"{_flag(unknown)} does not apply to {args.files[0]}") from None
        raise


def _binary_format(patterns: list[str]) -> str | None:
    if Path(patterns[0]).is_dir():
        return "snapshot"
    first = Files.find(patterns[0])[0]
    with first.open() as stream:
        # TFRecord shards often have no extension. They start with a length below 4 GiB.
        framed = stream.read(8)[4:] == bytes(4) and not compression_of(first.path)
    return "tfrecord" if framed or ".tfrec" in Path(first.path).name.lower() else None


def chosen_examples(args: argparse.Namespace) -> Dataset:
    """The files' columns of text and of ids."""
    examples = _read(args)
    if next(iter(examples.take(1).prefetch(threads=0)), None) is None:
        raise DataError(f"{', '.join(args.files)}: there are no examples")
    spec = examples.spec
    usable = [name for name, (dtype, shape) in spec.items() if dtype is str or shape[:1] == (None,)]
    names = args.columns or (["text"] if "text" in usable else usable)
    if not names or set(names) - set(usable):
        raise DataError(f"{args.files[0]}: the columns that hold text or ids are {usable}")
    if not args.columns and len(names) < len(spec):
        note(f"Using {', '.join(names)} of the columns {', '.join(spec)}; choose with --columns.")
    return examples.select(names)
