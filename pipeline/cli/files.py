"""The options that say which files to read, and how."""

import argparse
import re
import shlex
from typing import Any

from pipeline.cli.reading.formats import FORMATS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def comma_separated(text: str) -> list[str]:
    if not all(names := [name.strip() for name in text.split(",")]):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty item")
    return names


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
    "field": {"metavar": "KEY", "help": "where a JSON object has its array of records"},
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


# Advice in the library's messages that takes other words on the command line.
_ADVICE = {
    "Allow more, or set overlong": "Raise --length, or set --overlong",
    "with filter() or the reader's": "with",
    "name the columns to tokenize": "choose others with --columns",
    "; give it a name that": "; decompress it, or give it a name that",  # A pipe has no name.
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_file_arguments(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    parser.add_argument(
        "files",
        nargs=nargs,
        metavar="FILES",
        help="files, folders, globs, name@N, a snapshot's folder, or - for standard input",
    )
    add = parser.add_argument_group("reading").add_argument
    add("--format", choices=FORMATS, help="by default, from the files")
    add(
        "--columns",
        type=comma_separated,
        metavar="A,B",
        help="the columns to use, such as text or translation.en; for a table without a header,"
        " its columns' names",
    )
    add(
        "--chat",
        type=comma_separated,
        metavar="A[,B]",
        help="the column of a conversation, or those of a prompt and of its answer",
    )
    for name, options in _READER_OPTIONS.items():
        add(flag(name), **options)


def file_arguments(args: argparse.Namespace) -> list[str]:
    """The words of a command line that reads the files as `args` do."""
    given = {
        "format": args.format,
        "columns": ",".join(args.columns or ()) or None,
        "chat": ",".join(args.chat or ()) or None,
        **reader_options(args),
        "dtypes": ",".join(map("=".join, (args.dtypes or {}).items())) or None,
    }
    words = list(args.typed_files)
    for name, value in given.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [flag(name), str(value)]
    return words


def with_flags(message: str) -> str:
    """A reader's message, with its advice spelled as the command line's options."""

    def spell(match: re.Match[str]) -> str:
        name, value = match.groups()
        if value in ("True", "False"):
            return flag(name if value == "True" else f"no_{name}")
        return f"{flag(name)} {value}".strip()

    message = re.sub(
        r"\bdtypes={'([^']*)': (\w+)}",
        lambda match: shlex.join(["--dtypes", "=".join(match.groups())]),
        message,
    )
    message = re.sub(r"\bmay_omit=\['(\w+)'\]", r"--may-omit \1", message)
    message = re.sub(r"\buse read_(\w+)", r"use --format \1", message)
    for advice, own in _ADVICE.items():
        message = message.replace(advice, own)
    names = "|".join([*_READER_OPTIONS, "columns", "overlong", "chat_template", "may_omit"])
    return re.sub(rf"\b({names})=(True|False|\d+|'[^']*'|\"[^\"]*\"|)", spell, message)


def reader_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _READER_OPTIONS if (value := getattr(args, name)) is not None}
