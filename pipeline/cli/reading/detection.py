"""Finds the format of files from their names or, where those say nothing, from their first lines.

Any file of lines can be read as plain text without an error, so that is the last resort.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

from pipeline.cli.reading.formats import head_of
from pipeline.cli.terminal import note
from pipeline.errors import DataError
from pipeline.snapshot.store.catalog import stores_at
from pipeline.sources.files.file import File
from pipeline.sources.files.finding import Files
from pipeline.sources.files.paths import compression_of, is_http, is_url
from pipeline.sources.files.streams import MAX_RECORD_BYTES, open_bytes
from pipeline.sources.tables.head import USUAL_NAMES
from pipeline.sources.text.line_blocks import first_lines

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
_PROBED_FILES, _PROBED_LINES = 8, 100
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_MARKUP_START = re.compile(rb"\s*<(\?xml|!doctype|html|tmx|srcset|refset|doc)\b", re.IGNORECASE)
_IDS = re.compile(rb"\[?\d+((, ?| )\d+){2,}\]?\s*")
_NUMBERS = re.compile(rb"-?\d[\d.]*([,;] ?-?\d[\d.]*)+\s*")
# What tells the sides of a parallel corpus apart, as in train.de, train.de_DE or src-train.txt.
_SIDE = re.compile(
    r"(?<![a-z])(src|tgt|trg|source|target|inputs?|outputs?|targets|english|german|french|spanish"
    r"|ar|bg|bn|ca|cs|da|de|el|en|es|et|fa|fi|fr|gu|he|hi|hr|hu|id|is|it|ja|kk|ko|lt|lv|ne|nl|no"
    r"|pl|pt|ro|ru|sk|sl|sr|sv|sw|ta|th|tr|uk|ur|vi|zh|[a-z]{3}_(?-i:[A-Z][a-z]{3})|deu|eng|fra|spa)"
    r"(_[a-z]{2})?(?![a-z])",
    re.IGNORECASE,
)
# Names of parts of one corpus, which often are equally long. `split` counts aa, ab and so on.
_PART = re.compile(r".|x?a*[a-z]|train(ing)?|dev(test)?|val(id(ation)?)?|eval|test", re.IGNORECASE)
_COUNTED_PAIRS, _COUNTED_BYTES, _LEAST_LINES = 4, 2 << 30, 20


def format_of(patterns: Sequence[str], options: Mapping[str, Any]) -> str:
    """One of `FORMATS`, for files that are to be read with these options of a reader."""
    if _is_snapshot(patterns[0]):
        return "snapshot"
    files = Files.find(patterns)
    formats = {format: f.path for f in files if (format := _format_in_name(f.path))}
    unnamed = [file for file in files if file.size and not _format_in_name(file.path)]
    by_content = {_format_in_content(f, options): f.path for f in unnamed[:_PROBED_FILES]}
    formats |= by_content
    if len(formats) > 1:
        raise ValueError(f"the files have several formats, {formats}; read one at a time")
    format, path = next(iter(formats.items()), ("text", ""))
    if format == "text":
        _check_are_not_parallel(files)
    elif by_content and format in ("tsv", "csv", "jsonl"):
        note(f"Reading {path} as {format}; to keep its lines whole, pass --format text.")
    return format


def _is_snapshot(path: str) -> bool:
    if is_url(path):  # A store is asked only if the name may be a folder's.
        may_be_folder = not (is_http(path) or _format_in_name(path) or "*" in path)
    else:
        may_be_folder = os.path.isdir(os.path.expanduser(path))
    return may_be_folder and bool(stores_at(path))


def _format_in_name(path: str) -> str | None:
    """By the extension, under any compression suffix or shard number."""
    plain = PurePath(path)
    name = (plain.stem if compression_of(plain.name) else plain.name).lower()
    suffix = PurePath(re.sub(r"([-_.]\d+(-of-\d+)?)+$", "", name)).suffix
    return _EXTENSIONS.get(suffix, "tfrecord" if ".tfrec" in name else None)


def _format_in_content(file: File, options: Mapping[str, Any]) -> str:
    with open_bytes(file) as stream:
        start = stream.read(8)
    # A TFRecord starts with a length below 4 GiB, and gzip data may have a time of 0 in that place.
    if start[4:] == bytes(4) and not start.startswith(b"\x1f\x8b\x08"):
        return "tfrecord"
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if "separator" in options:
        return "tsv"
    lines = _first_lines(file, options)
    if _JSON_START.match(b"".join(lines[:3])):
        return "jsonl"
    if lines and _MARKUP_START.match(lines[0]):
        raise _doubt(file, "it holds XML or HTML. Extract its text first")
    if lines and all(map(_IDS.fullmatch, lines)):
        raise _doubt(
            file, 'its lines look like token ids. Save each as JSON, as in {"ids": [1, 2]}'
        )
    if lines and all(map(_NUMBERS.fullmatch, lines)):
        raise _doubt(file, "its lines are rows of numbers. Pass --format csv if it is a table")
    # Tabs that only indent a line, as in source code, separate nothing.
    tabbed = sum(b"\t" in line.strip() for line in lines)
    if 2 * tabbed > len(lines):
        if len({line.count(b"\t") for line in lines}) == 1:
            return "tsv"
        raise _doubt(file, "most of its lines have tabs. Pass --format tsv if it is a table")
    if len(lines) > 1 and _has_csv_header(file, options):
        return "csv"
    if lines and all(b" ||| " in line for line in lines):
        raise _doubt(file, "its lines have fields between ' ||| '. Replace those by tabs")
    if len(lines) > 1 and all(b"|" in line.strip(b"| \r\n") for line in lines):
        raise _doubt(file, "every line has a '|'. Pass --separator '|' if it is a table")
    return "text"


def _first_lines(file: File, options: Mapping[str, Any]) -> list[bytes]:
    """Some lines that are not blank. A fault in them is left for the reader to report."""
    encoding = options.get("encoding", "utf-8")
    limit = options.get("max_record_bytes", MAX_RECORD_BYTES)
    found = []
    with suppress(DataError), closing(first_lines(file, encoding, limit)) as lines:
        for line in filter(bytes.strip, islice(lines, options.get("skip_lines", 0), None)):
            found.append(line)
            if len(found) == _PROBED_LINES or len(line) > 1 << 20:
                break
    return found


def _has_csv_header(file: File, options: Mapping[str, Any]) -> bool:
    """Prose has commas too, so the rows must be even, below a row with a column's usual name."""
    rows = head_of(Files([file]), "csv", None, {**options, "header": False}).rows
    names = [field.strip().lower() for field in rows[0].fields] if rows else []
    is_even = len(names) > 1 and all(len(row.fields) == len(names) for row in rows)
    return is_even and not USUAL_NAMES.isdisjoint(names)


def _doubt(file: File, cause: str) -> DataError:
    return DataError(f"{file.path}: {cause}, or pass --format text to keep its lines whole")


def _check_are_not_parallel(files: Files) -> None:
    named = _twins_by_name([file.path for file in files])
    for first, second in chain(named, _twins_by_length(files)):
        raise DataError(
            f"{first} and {second} look like two sides of a parallel corpus. Pass --format parallel"
            " to pair their lines, or --format text to read one file after the other"
        )


def _twins_by_name(paths: Sequence[str]) -> Iterator[Sequence[str]]:
    """Two of the files, if each has a twin whose name differs only in a language or a side."""
    masked = [_SIDE.sub("*", path) for path in paths]
    if len(paths) == 2 and not paths[0].endswith(".aa"):  # That is how `split` names its parts.
        masked = [re.sub(r"\.([a-z]{2,3}|\*)$", ".*", name) for name in masked]
    if min(Counter(dict(zip(paths, masked, strict=True)).values()).values()) > 1:
        yield [path for path, name in zip(paths, masked, strict=True) if name == masked[0]][:2]


def _twins_by_length(files: Files) -> Iterator[Sequence[str]]:
    """No list has every language, so files also count if one word of their names tells them apart
    and they have equally many lines."""
    firsts: dict[tuple[str, str], File] = {}
    pairs = []
    for file in (f for f in files if f.size <= _COUNTED_BYTES and not is_url(f.path)):
        for word in re.finditer(r"[^\W\d_]+", file.path):
            if not _PART.fullmatch(word[0]):
                first = firsts.setdefault(
                    (file.path[: word.start()], file.path[word.end() :]), file
                )
                pairs += [(first, file)] * (first.path != file.path)
    for first, second in pairs[:_COUNTED_PAIRS]:
        if _LEAST_LINES <= _count_lines(first) == _count_lines(second):
            yield first.path, second.path


def _count_lines(file: File) -> int:
    with open_bytes(file) as stream:
        return sum(piece.count(b"\n") for piece in iter(partial(stream.read, 1 << 20), b""))
