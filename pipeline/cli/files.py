"""The options that say which files to read, and how."""

import argparse
import re
import shlex
from typing import Any

from pipeline.cli.formats import FORMATS, read_any
from pipeline.cli.terminal import note
from pipeline.dataset import Dataset
from pipeline.errors import DataError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _dtypes(text: str) -> dict[str, str]:
    dtypes = {name: dtype for name, _, dtype in (part.rpartition("=") for part in text.split(","))}
    if "" in dtypes:
        raise argparse.ArgumentTypeError("give each column's type, as in ids=int32,note=object")
    return dtypes


# The readers' parameters of these names.
_READER_OPTIONS: dict[str, dict[str, Any]] = {
    "dtypes": {
        "type": _dtypes,
        "metavar": "A=TYPE,B=TYPE",
        "help": "columns' types, such as str, int32, float or object",
    },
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
    add("--format", choices=FORMATS, help="by default, from the files")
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
        "dtypes": ",".join(map("=".join, (args.dtypes or {}).items())) or None,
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

    message = re.sub(
        r"\bdtypes={'([^']*)': (\w+)}",
        lambda match: shlex.join(["--dtypes", "=".join(match.groups())]),
        message,
    )
    message = re.sub(r"\buse read_(\w+)", r"use --format \1", message)
    names = "|".join([*_READER_OPTIONS, "columns"])
    return re.sub(rf"\b({names})=(True|False|\d+|'[^']*'|\"[^\"]*\"|)", spell, message)


def _reader_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _READER_OPTIONS if (value := getattr(args, name)) is not None}


def _read(args: argparse.Namespace, columns: list[str] | None) -> Dataset:
    options = _reader_options(args)
    try:
        return read_any(args.files, args.format, columns, **options)
    except TypeError as error:
        if unknown := next((name for name in options if f"argument {name!r}" in str(error)), None):
            raise ValueError(f"{_flag(unknown)} does not apply to {args.files[0]}") from None
        raise


def chosen_examples(args: argparse.Namespace) -> Dataset:
    """The files' columns of text and of ids."""
    examples = _read(args, args.columns)
    kinds = examples._stage.facts.kinds or {}
    usable = [name for name, kind in kinds.items() if kind in ("text", "sequence")]
    names = args.columns or (["text"] if "text" in usable else usable)
    if names and not args.columns and len(names) < len(kinds):
        note(f"Using {', '.join(names)} of the columns {', '.join(kinds)}; choose with --columns.")
        if set(args.dtypes or ()) <= set(names):
            examples = _read(args, names)  # The others then cost no time, and cannot fail.
    if next(iter(examples.take(1).prefetch(threads=0)), None) is None:
        raise DataError(f"{', '.join(args.files)}: there are no examples")
    if not names or set(names) - set(usable):
        raise DataError(f"{args.files[0]}: the columns that hold text or ids are {usable}")
    return examples.select(names)
