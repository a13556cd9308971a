"""Lingvo's `file_pattern`, and the sources that read it."""

import os
import re
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

from pipeline.engine.stage import Request, Stage
from pipeline.engine.threads import Workers
from pipeline.records.sentence_pairs import SentencePairs
from pipeline.records.tfrecord import read_records
from pipeline.sources.files import Files
from pipeline.sources.lines import read_lines
from pipeline.sources.text import PlainText, TabSeparated

_TYPES = {"tsv": ("text",), "sentence_proto": ("tfrecord", "tfrecord_gzip")}
_TYPED = re.compile(r"(\w{2,}):(?!//)(.*)", re.DOTALL)


class WeightedFiles(NamedTuple):
    files: Files
    weight: float


def find_sources(file_pattern: Any, input_file_type: str) -> list[WeightedFiles]:
    """One source for a pattern or a list of them; one for each `(pattern, weight)` of a list."""
    entries = [file_pattern] if _is_pattern(file_pattern) else list(file_pattern)
    if all(map(_is_pattern, entries)):
        paths = [path for entry in entries for path in _paths(entry, input_file_type)]
        return [WeightedFiles(Files.find(paths), 1.0)]
    if any(_is_pattern(entry) or len(entry) != 2 for entry in entries):
        raise ValueError(
            "file_pattern must be a pattern, a list of patterns or a list of (pattern, weight)"
            f" pairs, not {file_pattern!r}"
        )
    return [
        WeightedFiles(Files.find(_paths(pattern, input_file_type)), float(weight))
        for pattern, weight in entries
    ]


def _is_pattern(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _paths(pattern: Any, input_file_type: str) -> list[Any]:
    if not isinstance(pattern, str):
        return [pattern]
    if typed := _TYPED.fullmatch(pattern):
        given, pattern = typed.groups()
        if given not in _TYPES[input_file_type]:
            raise ValueError(
                f"file_pattern has the type {given!r}, but input_file_type={input_file_type!r}"
                f" reads {' or '.join(map(repr, _TYPES[input_file_type]))}"
            )
    if not (paths := [path for path in pattern.split(",") if path]):
        raise ValueError("file_pattern names no file; write it as 'text:train.tsv'")
    return paths


def mixing_groups(count: int, within_batch: bool, boundaries: Sequence[int] | None) -> list[range]:
    """The sources that may share a batch."""
    if boundaries is None:
        return [range(count)] if within_batch else [range(i, i + 1) for i in range(count)]
    groups = [range(*pair) for pair in pairwise([0, *boundaries, count])]
    if within_batch or not all(groups):
        raise ValueError(
            f"batch_mixing_partition_boundaries must rise within 1 to {count - 1}, and needs"
            " use_within_batch_mixing=False"
        )
    return groups


def read_protos(files: Files, max_record_bytes: int) -> Stage:
    return SentencePairs(read_records(files, None, max_record_bytes))


def read_columns(files: Files, names: Sequence[str], encoding: str, max_record_bytes: int) -> Stage:
    """The first columns of a TSV. Further ones are allowed if every line has as many as the
    first, so that a tab inside a sentence is an error and shifts nothing."""
    fields = _first_line(read_lines(files, PlainText(), encoding, max_record_bytes)).count("\t") + 1
    columns = (*names, *(f"column {i + 1}" for i in range(len(names), fields)))
    dtypes = {"score": "float32"} if "score" in names else {}
    layout = TabSeparated(columns, dtypes=dtypes, header=False)
    return read_lines(files, layout, encoding, max_record_bytes)


def _first_line(lines: Stage) -> str:
    with closing(lines.open(Request(Workers(0)))) as blocks:
        for block in blocks:
            table = block.table.gather()
            if len(table) and (filled := table.lengths("text") > 0).any():
                return table["text"][filled.argmax()]
    return ""
