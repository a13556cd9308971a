"""Reads files of each format with the public reader for it."""

from collections.abc import Sequence
from statistics import median_high
from typing import Any

import pipeline
from pipeline.dataset import Dataset
from pipeline.sources.files.finding import Files
from pipeline.sources.files.streams import MAX_RECORD_BYTES
from pipeline.sources.tables.guessing import starts_with_header
from pipeline.sources.tables.head import Head, TableOptions, first_head

FORMATS = ("text", "tsv", "csv", "jsonl", "parquet", "parallel", "tfrecord", "snapshot")


def read_any(
    files: Sequence[str], format: str, columns: Sequence[str] | None = None, **options: Any
) -> Dataset:
    """Reads one of `FORMATS`. The `options` go to that format's reader.

    `columns` picks among named columns, and names those that have no names: a text file's one,
    the fields of a table without a header, or, for "parallel", each of `files`. Left out, two such
    columns are `src` and `tgt`. TFRecord files and snapshots come with all their columns.
    """
    if format == "snapshot":
        if len(files) > 1:
            raise ValueError("give one snapshot's folder, or files")
        return pipeline.read_snapshot(files[0], **options)
    if format == "tfrecord":
        return pipeline.read_tfrecord(files, **options)
    if format == "parallel":
        # One pattern, such as 'train.*', stands for all the sides.
        sides = files if len(files) > 1 else [file.path for file in Files.find(files)]
        names = columns or _default_names(len(sides))
        if len(names) != len(sides):
            raise ValueError(f"{len(sides)} parallel files need as many columns, not {list(names)}")
        return pipeline.read_parallel(dict(zip(names, sides, strict=True)), **options)
    if format in ("tsv", "csv"):
        return _read_table(files, format, columns, options)
    if format != "text":
        return getattr(pipeline, f"read_{format}")(files, columns, **options)
    if columns and len(columns) > 1:
        raise ValueError(
            f"{files[0]} is read as text, which has one column, not {list(columns)}; pass the"
            " --format, such as tsv or parallel"
        )
    lines = pipeline.read_text(files, **options)
    return lines.rename(text=columns[0]) if columns and columns[0] != "text" else lines


def head_of(files: Files, format: str, columns: Sequence[str] | None, options: Any) -> Head:
    """The first rows of a "tsv" or a "csv", as its reader splits them with these options."""
    table = TableOptions(
        tuple(columns) if columns else None,
        options.get("separator", "\t" if format == "tsv" else None),
        options.get("quoted", format == "csv"),
        options.get("header"),
        options.get("skip_lines", 0),
    )
    limit = options.get("max_record_bytes", MAX_RECORD_BYTES)
    return first_head(files, table, options.get("encoding", "utf-8"), limit)


def _default_names(count: int) -> list[str]:
    usual = {1: ["text"], 2: ["src", "tgt"]}
    return usual.get(count) or [f"column{number}" for number in range(1, count + 1)]


def _read_table(
    files: Sequence[str], format: str, columns: Sequence[str] | None, options: dict[str, Any]
) -> Dataset:
    """As the reader, except that it names the columns of a table without a header itself."""
    read, header = getattr(pipeline, f"read_{format}"), options.get("header")
    head = head_of(Files.find(files), format, columns, options)
    if not head.rows or header or (header is None and head.is_header(head.rows[0])):
        return read(files, columns, **options)
    width = median_high(len(row.fields) for row in head.rows)
    # Spreadsheets leave empty columns at the right.
    while width > 2 and not any("".join(row.fields[width - 1 :]).strip() for row in head.rows):
        width -= 1
    names = _default_names(width)
    if columns and not set(columns) < set(names):
        return read(files, columns, **options)
    if header is None and starts_with_header(head):
        return read(files, columns, **options)
    if len(names) == 1 and format == "tsv" and "separator" not in options:
        head.check_separator()
    # A CSV is taken to have a header unless its reader is told otherwise.
    table = read(files, names, **({**options, "header": False} if format == "csv" else options))
    return table.select(columns) if columns else table
