"""Lingvo's `file_pattern`, and the sources that read it."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline.engine.stage import Stage
from pipeline.readers import read_text, read_tsv
from pipeline.records.proto.sentence_pairs import SentencePairs
from pipeline.records.readers import read_tfrecord
from pipeline.sources.files.finding import Files

_SAMPLED_LINES = 100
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


def read_protos(files: Files, options: Mapping[str, Any]) -> Stage:
    records = read_tfrecord([file.path for file in files], raw=True, **options)
    return SentencePairs(records._stage, skip_bad=options.get("bad_records") == "skip")


def read_columns(files: Files, names: Sequence[str], options: Mapping[str, Any]) -> Stage:
    """The first columns of a TSV. Further ones are allowed if every line has them, so that a tab
    inside a sentence is an error and shifts nothing."""
    paths = [file.path for file in files]
    fields = 0 if options.get("extra_fields") else _usual_fields(paths, len(names), options)
    columns = [*names, *(f"column {i + 1}" for i in range(len(names), fields))]
    dtypes = {"score": "float32"} if "score" in names else {}
    return read_tsv(
        paths, columns, dtypes=dtypes, header=False, **{"quoted": False, **options}
    )._stage


def _usual_fields(paths: Sequence[str], least: int, options: Mapping[str, Any]) -> int:
    """The number of fields that most of the first lines have."""
    reading = {name: options[name] for name in options.keys() & {"encoding", "max_record_bytes"}}
    lines = read_text(paths, bad_records="skip", **reading).take(_SAMPLED_LINES).prefetch(threads=0)
    counts = [row["text"].count("\t") + 1 for row in lines if row["text"].strip()]
    return int(np.bincount([count for count in counts if count >= least] or [least]).argmax())
