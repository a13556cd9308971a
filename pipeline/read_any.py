"""Reads files with the reader that their names call for, as the command line does."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from statistics import median_high
from typing import Any

from pipeline import readers
from pipeline.dataset import Dataset
from pipeline.engine.checks import one_of
from pipeline.sources.bad_records import shown
from pipeline.sources.files import Files, Patterns
from pipeline.sources.streams import MAX_RECORD_BYTES, compression_of
from pipeline.sources.table_head import Head, Row, TableOptions, first_head

FORMATS = ("text", "tsv", "csv", "jsonl", "parquet", "parallel")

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
_USUAL_NAMES = {"src", "tgt", "source", "target", "text", "sentence", "label", "id", "input"}


def format_of(path: str) -> str:
    """The format that the extension names, under any compression suffix or shard number."""
    name = PurePath(path).stem if compression_of(path) else PurePath(path).name
    return _EXTENSIONS.get(PurePath(re.sub(r"-\d+-of-\d+$", "", name)).suffix.lower(), "text")


def read_any(
    files: Patterns,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    *,
    encoding: str = "utf-8",
    bad_records: str = "error",
    **options: Any,
) -> Dataset:
    """Reads one of `FORMATS`. Further `options` go to that format's reader.

    `columns` picks among named columns, and names those that have no names: a text file's one,
    the fields of a TSV without a header, or, for "parallel", each of `files`. Left out, two such
    columns are `src` and `tgt`.
    """
    one_of("format", format, (None, *FORMATS))
    options["bad_records"] = bad_records
    if format == "parallel":
        sides = [files] if isinstance(files, str | os.PathLike) else list(files)
        names = columns or _default_names(len(sides))
        if len(names) != len(sides):
            raise ValueError(f"{len(sides)} parallel files need as many columns, not {list(names)}")
        by_column = dict(zip(names, sides, strict=True))
        return readers.read_parallel(by_column, encoding=encoding, **options)
    found = Files.find(files)
    paths, format = [file.path for file in found], format or _common_format(found)
    if format == "parquet":
        if encoding != "utf-8":
            raise ValueError("Parquet holds UTF-8 text, so it takes no encoding")
        return readers.read_parquet(paths, columns, **options)
    options["encoding"] = encoding
    if format == "tsv":
        return _read_tsv(found, columns, options)
    if format != "text":
        reader = readers.read_csv if format == "csv" else readers.read_jsonl
        return reader(paths, columns, **options)
    if columns and len(columns) > 1:
        raise ValueError(
            f"{paths[0]} is read as text, which has one column, not {list(columns)}; give the"
            " format, such as tsv or parallel"
        )
    lines = readers.read_text(paths, **options)
    return lines.rename(text=columns[0]) if columns else lines


def _common_format(files: Files) -> str:
    formats = {format_of(file.path): file.path for file in files}
    if len(formats) > 1:
        raise ValueError(f"the files have several formats, {formats}; read one at a time")
    return next(iter(formats))


def _default_names(count: int) -> list[str]:
    usual = {1: ["text"], 2: ["src", "tgt"]}
    return usual.get(count) or [f"column{number}" for number in range(1, count + 1)]


def _read_tsv(files: Files, columns: Sequence[str] | None, options: dict[str, Any]) -> Dataset:
    paths, header = [file.path for file in files], options.get("header")
    separator, skipped = options.get("separator", "\t"), options.get("skip_lines", 0)
    limit = options.get("max_record_bytes", MAX_RECORD_BYTES)
    table = TableOptions(None, separator, False, None, skipped)
    head = first_head(files, table, options["encoding"], limit)
    rows = [row.fields for row in head.rows]
    if not rows or header or (header is None and _starts_with_header(head, bool(columns))):
        return readers.read_tsv(paths, columns, **options)
    names = _default_names(median_high(map(len, rows)))
    if len(names) == 1 and "separator" not in options:
        head.check_separator()
    if columns and not set(columns) < set(names):
        return readers.read_tsv(paths, columns, **options)
    table_rows = readers.read_tsv(paths, names, **options)
    return table_rows.select(columns) if columns else table_rows


def _starts_with_header(head: Head, has_columns: bool) -> bool:
    """Names are single words: usual ones, or lower-case ones above fields of another sort.

    Other single words could as well be a short record, and then the user has to say.
    """

    def all_match(pattern: str, row: Row) -> bool:
        return all(re.fullmatch(f'"?({pattern})?"?', field.strip()) for field in row.fields)

    first, *rest = head.rows
    if not all_match(r"[^\W\d][\w.#-]*", first):
        return False
    words = [field.strip(' "').lower() for field in first.fields]
    are_words = [all_match(r"[^\W\d][\w-]*", row) for row in rest]
    is_unlike = len(words) > 1 and bool(rest) and not any(are_words)
    if not _USUAL_NAMES.isdisjoint(words):
        is_header, is_open = True, all(are_words) and not _USUAL_NAMES.issuperset(words)
    else:
        is_header = is_unlike and all_match(r"[a-z_][a-z\d_]*", first)
        is_open = is_unlike and not is_header and all(words)
    if is_open and len(rest) >= _TELLING_ROWS and not has_columns:
        raise head.fault(
            first.line,
            f"{shown(first.fields)} may be a header or a record. Pass header=True or header=False",
        )
    return is_header
