"""Works out a reading spec from the first records."""

import re
from collections.abc import Callable
from contextlib import closing

import numpy as np

from pipeline.columns import Bytes
from pipeline.columns.table import EMPTY, Columns, join_tables
from pipeline.engine.stage import Request, Stage
from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.records.proto.example import ReadingSpec, check_message_type
from pipeline.records.proto.features import (
    INT_LIST,
    LIST_NAMES,
    NO_LIST,
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
)
from pipeline.records.proto.lists import (
    CONTEXT,
    FEATURE_LISTS,
    Entries,
    Named,
    context_lists,
    step_lists,
)
from pipeline.records.proto.wire import Records, as_text

_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 4 << 20
_MAX_FEATURES = 10_000  # Names that are data, a few to a record, would each become a column.
# Small numbers that were stored as raw bytes are valid UTF-8 too, but full of these.
_CONTROL_BYTES = re.compile(rb"[\x00-\x08]")


def first_records(source: Stage) -> Columns:
    """Those before any damage, which is reported when reading gets there."""
    tables, rows, size = [], 0, 0
    with Workers(0) as workers, closing(source.open(Request(workers))) as blocks:
        try:
            for block in blocks:
                tables.append(block.table)
                rows, size = rows + len(block.table), size + block.table.row_bytes().sum()
                if rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES:
                    break
        except DataError:
            if not rows:
                raise
    table = join_tables(tables).gather()
    fitting = int(np.cumsum(table.row_bytes()).searchsorted(_SAMPLE_BYTES)) + 1
    return table.take(slice(0, min(fitting, _SAMPLE_ROWS))) if rows else EMPTY


def infer_spec(source: Stage, sample: Columns, fixed_lengths: bool = False) -> ReadingSpec:
    """With `fixed_lengths`, lists that all have one length are taken to keep it."""
    if not len(sample):
        return ReadingSpec({}, inferred=True)
    try:
        records = Records(sample["record"])
        found = _infer(records, fixed_lengths)
        if records.bad.any():  # What the bad ones seemed to hold must not count.
            found = _infer(Records(sample["record"][~records.bad]), fixed_lengths)
        spec = ReadingSpec(*found, inferred=True)
    except ValueError as error:
        raise source.bad_row(sample, 0, str(error)) from None
    if records.first_fault and not spec.kinds:
        raise source.bad_row(sample, *records.first_fault)
    return spec


def _infer(records: Records, fixed_lengths: bool) -> tuple[dict[str, Feature], dict[str, Feature]]:
    top = records.fields(records.whole)
    features: dict[str, Feature] = {}
    sequences: dict[str, Feature] = {}
    check_message_type(records, top, entries := Entries.of(records, top, CONTEXT))
    for name, dtype, size in _contents(records, entries, context_lists):
        if size == 1 or (size and fixed_lengths):
            features[name] = FixedLenFeature(() if size == 1 else size, dtype)
        else:
            features[name] = VarLenFeature(dtype)
    entries = Entries.of(records, top, FEATURE_LISTS)
    for name, dtype, size in _contents(records, entries, step_lists):
        if size is None:
            sequences[name] = VarLenFeature(dtype)
        else:
            sequences[name] = FixedLenSequenceFeature(size if size > 1 else (), dtype, True)
    return features, sequences


def _contents(
    records: Records, entries: Entries, decode: Callable[..., list[Named]]
) -> list[tuple[str, str, int | None]]:
    """The name, dtype and length of every feature among the entries."""
    keys, invalid = as_text(entries.keys)
    records.malformed(entries.rows[invalid])
    names = sorted(map(bytes.decode, set(Bytes.tolist(keys))))
    if len(names) > _MAX_FEATURES:
        raise ValueError(f"there are {len(names)} features; pass those to read as features=")
    found = decode(records, entries, entries.numbers(names), len(names))
    return [(name, *_form(named)) for name, named in zip(names, found, strict=True)]


def _form(named: Named) -> tuple[str, int | None]:
    """The dtype of some lists, and their length if they share one that is not 0."""
    kinds = named.kinds
    kind = int(next(iter(kinds[kinds != NO_LIST]), INT_LIST))
    values, counts = named.values(kind)
    dtype = LIST_NAMES[kind]
    if isinstance(values, Bytes) and not _CONTROL_BYTES.search(values.values.tobytes()):
        dtype = dtype if len(as_text(values)[1]) else "str"
    if not len(counts):
        return dtype, 1
    return dtype, int(counts[0]) if counts[0] and (counts == counts[0]).all() else None
