"""Reads the files, and settles which of their columns a command works on."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.cli.files import flag, reader_options
from pipeline.cli.reading.columns import Sample
from pipeline.cli.reading.detection import format_of
from pipeline.cli.reading.formats import read_any
from pipeline.cli.terminal import note
from pipeline.dataset import Dataset
from pipeline.errors import DataError
from pipeline.sources.files.finding import Files
from pipeline.stages.chat.records import columns_read

_SAMPLE_RECORDS = 100


class Chosen(NamedTuple):
    """The examples, and which of their columns a command works on."""

    examples: Dataset
    columns: list[str]
    sample: Sample
    #: Whether the columns together make one conversation. The examples then keep their others too.
    is_chat: bool = False


def chosen_examples(args: argparse.Namespace, has_template: bool = True) -> Chosen:
    """The columns that the user named, or else those that evidently hold the text.

    Without a chat template, a column `text` is preferred to a conversation beside it.
    """
    options = reader_options(args)
    format = args.format or format_of(args.files, options)

    def read(columns: Sequence[str] | None) -> Dataset:
        try:
            return read_any(args.files, format, columns, **options)
        except TypeError as error:
            if odd := next((name for name in options if f"argument {name!r}" in str(error)), None):
                raise ValueError(f"{flag(odd)} does not apply to {args.files[0]}") from None
            raise

    examples, place = read(args.columns), args.files[0]
    records = list(examples.take(_SAMPLE_RECORDS).prefetch(threads=0))
    if not records:
        raise DataError(f"{', '.join(args.files)}: there are no examples")
    sample = Sample(records, nested=format in ("jsonl", "parquet"))
    if chat := _chat_columns(args, sample, has_template):
        if args.columns and not args.chat:
            examples = read(None)  # The conversation's tools and system prompt belong to it.
        elif any(name not in records[0] for name in chat) and set(chat) <= sample.values.keys():
            examples = read(chat)  # They are nested keys.
        if not (args.chat or args.columns):
            names = [name for name in columns_read(chat, sample.values) if name in sample.values]
            used = ", ".join(names)
            others = ", ".join(name for name in records[0] if name not in names)
            without = f", without {others}" * bool(others)
            note(f"Using {used} as a conversation{without}; choose with --chat or --columns.")
        return Chosen(examples, list(chat), sample, is_chat=True)

    names = args.columns or _evident_columns(args.files, format, sample)
    if odd := [name for name in names if name not in (*sample.texts, *sample.sequences)]:
        # A column that starts with nulls may yet hold text, and its reader knows its type.
        kinds = examples._stage.facts.kinds or {}
        if any(kinds.get(name) not in ("text", "sequence") for name in odd):
            raise DataError(
                f"{place}: there is no column {odd[0]!r} of text or token ids; choose among"
                f" {sample.described(list(sample.values))}"
            )
    if not args.columns and len(names) < len(sample.values):
        found = ", ".join(sample.values)
        note(f"Using {', '.join(names)} of the columns {found}; choose with --columns.")
    if not args.columns and set(names) != records[0].keys():
        # The others then cost no time and cannot fail, and nested keys become columns.
        examples = read([*dict.fromkeys([*names, *(args.dtypes or ())])])
    return Chosen(examples.select(names), names, sample)


def _chat_columns(args: argparse.Namespace, sample: Sample, has_template: bool) -> tuple[str, ...]:
    if args.chat:
        if len(args.chat) > 2 or not set(args.chat) <= sample.values.keys():
            raise ValueError(
                "--chat takes a conversation's column, or a prompt's and an answer's, among"
                f" {', '.join(sample.values)}"
            )
        return tuple(args.chat)
    if args.columns:
        return tuple(args.columns) if set(args.columns) & set(sample.chats) else ()
    return sample.usual_chat() if has_template or "text" not in sample.texts else ()


def _evident_columns(files: Sequence[str], format: str, sample: Sample) -> list[str]:
    place = files[0]
    if sample.chats and "text" not in sample.texts:
        raise DataError(
            f"{place}: there are conversations in {', '.join(sample.chats)}. Name the one to learn"
            f" with --chat {sample.chats[0]}, or a prompt and its answer with --chat A,B"
        )
    if format == "jsonl" and "text" not in sample.texts and (key := sample.array_of_records()):
        raise DataError(
            f"{place}: this is one record, with a list of others under {key!r}. Pass --field {key}"
            " to read those, or choose among its own keys with --columns"
        )
    # Folders such as lang=de give columns too, which only describe the examples.
    has_folders = format != "snapshot" and len(sample.values) > 1
    partitions = Files.find(files).partitions if has_folders else ()
    if not (names := sample.likeliest(without=set().union(*partitions))):
        raise DataError(
            f"{place}: no column seems to hold text or token ids. Choose with --columns among"
            f" {sample.described(list(sample.values))}"
        )
    if len(names) - len(sample.aligned(names)) > 2:
        raise DataError(
            f"{place}: several columns may be meant: {sample.described(names)}. Choose with"
            " --columns, or name a prompt and its answer with --chat A,B"
        )
    return names
