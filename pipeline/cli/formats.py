"""Reads files with the reader that their names call for."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from statistics import median_high
from typing import Any

import pipeline
from pipeline.dataset import Dataset
from pipeline.sources.bad_records import shown
from pipeline.sources.files.finding import Files
from pipeline.sources.files.paths import compression_of
from pipeline.sources.files.streams import MAX_RECORD_BYTES, open_bytes
from pipeline.sources.tables.head import Head, Row, TableOptions, first_head

FORMATS = ("text", "tsv", "csv", "jsonl", "parquet", "parallel", "tfrecord", "snapshot")

_EXTENSIONS = {
    ".tsv": "tsv",
    ".tab": "tsv",
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_TELLING_ROWS = 10
_NAME = r"[^\W\d][\w.#-]*"
_USUAL_NAMES = {"src", "tgt", "source", "target", "text", "sentence", "label", "id", "input"}


def read_any(
    files: Sequence[str],
    format: str | None = None,
    columns: Sequence[str] | None = None,
    **options: Any,
) -> Dataset:
    """Reads one of `FORMATS`. The `options` go to that format's reader.

    `columns` picks among named columns, and names those that have no names: a text file's one,
    the fields of a TSV without a header, or, for "parallel", each of `files`. Left out, two such
    columns are `src` and `tgt`. TFRecord files and snapshots come with all their columns.
    """
    format = format or _format_of(files)
    if format == "snapshot":
        if len(files) > 1:
            raise ValueError("give one snapshot's folder, or files")
        return pipeline.read_snapshot(files[0], **options)
    if format == "tfrecord":
        return pipeline.read_tfrecord(files, **options)
    if format == "parallel":
        names = columns or _default_names(len(files))
        if len(names) != len(files):
            raise ValueError(f"{len(files)} parallel files need as many columns, not {list(names)}")
        return pipeline.read_parallel(dict(zip(names, files, strict=True)), **options)
    if format == "tsv":
        return _read_tsv(files, columns, options)
    if format != "text":
        return getattr(pipeline, f"read_{format}")(files, columns, **options)
    if columns and len(columns) > 1:
        raise ValueError(
            f"{files[0]} is read as text, which has one column, not {list(columns)}; give the"
            " format, such as tsv or parallel"
        )
    lines = pipeline.read_text(files, **options)
    return lines.rename(text=columns[0]) if columns else lines


def _format_of(patterns: Sequence[str]) -> str:
    if Path(patterns[0]).is_dir():
        return "snapshot"
    files = Files.find(patterns)
    formats = {_format_in_name(file.path): file.path for file in files}
    if len(formats) > 1:
        raise ValueError(f"the files have several formats, {formats}; read one at a time")
    if format := next(iter(formats)):
        return format
    # TFRecord shards often have no extension. They start with a length below 4 GiB.
    with open_bytes(files[0]) as stream:
        return "tfrecord" if stream.read(8)[4:] == bytes(4) else "text"


def _format_in_name(path: str) -> str | None:
    """By the extension, under any compression suffix or shard number."""
    name = (PurePath(path).stem if compression_of(path) else PurePath(path).name).lower()
    suffix = PurePath(re.sub(r"-\d+-of-\d+$", "", name)).suffix
    return _EXTENSIONS.get(suffix, "tfrecord" if ".tfrec" in name else None)


def _default_names(count: int) -> list[str]:
    usual = {1: ["text"], 2: ["src", "tgt"]}
    return usual.get(count) or [f"column{number}" for number in range(1, count + 1)]


def _read_tsv(
    paths: Sequence[str], columns: Sequence[str] | None, options: dict[str, Any]
) -> Dataset:
    header, encoding = options.get("header"), options.get("encoding", "utf-8")
    separator, skipped = options.get("separator", "\t"), options.get("skip_lines", 0)
    limit = options.get("max_record_bytes", MAX_RECORD_BYTES)
    table = TableOptions(None, separator, False, None, skipped)
    head = first_head(Files.find(paths), table, encoding, limit)
    rows = [row.fields for row in head.rows]
    if not rows or header or (header is None and _starts_with_header(head, bool(columns))):
        return pipeline.read_tsv(paths, columns, **options)
    names = _default_names(median_high(map(len, rows)))
    if len(names) == 1 and "separator" not in options:
        head.check_separator()
    if columns and not set(columns) < set(names):
        return pipeline.read_tsv(paths, columns, **options)
    table_rows = pipeline.read_tsv(paths, names, **options)
    return table_rows.select(columns) if columns else table_rows


def _starts_with_header(head: Head, has_columns: bool) -> bool:
    """Names are single words: usual ones, or lower-case ones above fields of another sort.

    Other single words could as well be a short record, and then the user has to say.
    """
    first, *rest = head.rows
    _check_has_no_title(head)
    if not _all_match(_NAME, first):
        return False
    words, are_words = _words(first), [_all_match(r"[^\W\d][\w-]*", row) for row in rest]
    is_unlike = len(words) > 1 and bool(rest) and not any(are_words)
    if not _USUAL_NAMES.isdisjoint(words):
        is_header, is_open = True, all(are_words) and not _USUAL_NAMES.issuperset(words)
    else:
        is_header = is_unlike and _all_match(r"[a-z_][a-z\d_]*", first)
        is_open = is_unlike and not is_header and all(words)
    if is_open and len(rest) >= _TELLING_ROWS and not has_columns:
        raise head.fault(
            first.line,
            f"{shown(first.fields)} may be a header or a record. Pass header=True or header=False",
        )
    return is_header


def _check_has_no_title(head: Head) -> None:
    """Raises if only rows with empty fields stand above one that has a usual name."""
    row = next((row for row in head.rows if all(_words(row))), first := head.rows[0])
    is_header = _all_match(_NAME, row) and not _USUAL_NAMES.isdisjoint(_words(row))
    if is_header and _USUAL_NAMES.isdisjoint(_words(first)):
        raise head.fault_of_title(row)


def _words(row: Row) -> list[str]:
    return [field.strip(' "').lower() for field in row.fields]


def _all_match(pattern: str, row: Row) -> bool:
    return all(re.fullmatch(f'"?({pattern})?"?', field.strip()) for field in row.fields)
