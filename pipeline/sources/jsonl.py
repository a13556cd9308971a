"""One JSON object a line."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat
from typing import Any, NamedTuple, TypedDict

import numpy as np

from pipeline.columns import Ragged, Text
from pipeline.columns.spans import offsets_of
from pipeline.engine.block import Counts
from pipeline.engine.stage import Kinds
from pipeline.engine.table import Columns
from pipeline.engine.values import Column, Kind, object_column
from pipeline.errors import DataError
from pipeline.sources.bad_records import BadLine, shown
from pipeline.sources.flat_json import flat_columns
from pipeline.sources.line_blocks import CR_ONLY
from pipeline.sources.lines import LineFormat
from pipeline.sources.numbers import misfits

_SAMPLE_RECORDS, _SAMPLE_BYTES = 256, 256 << 10


class _Missing:
    """The value of a key that a record lacks."""


_MISSING = _Missing()


class ColumnType(NamedTuple):
    kind: Kind
    dtype: str  # "str", "object", or that of the numbers.


@dataclass(frozen=True, repr=False)
class JsonLines(LineFormat):
    name = "read_jsonl"
    types: Mapping[str, ColumnType]
    all_keys: bool  # The user named no columns, so a further key would be lost.

    def __repr__(self) -> str:
        return repr(list(self.types))

    def identity(self) -> dict[str, Any]:
        return {"types": list(self.types.items()), "all_keys": self.all_keys}

    @property
    def kinds(self) -> Kinds | None:
        return {name: each.kind for name, each in self.types.items()} or None

    def parse(self, lines: Text, keys: np.ndarray) -> tuple[Columns, Counts]:
        rows, columns = np.flatnonzero(lines.lengths), None
        if all(each.kind in ("text", "fixed") for each in self.types.values()):
            dtypes = {name: each.dtype for name, each in self.types.items()}
            columns = flat_columns(lines[rows], dtypes, self.all_keys)
        if columns is None:
            data = lines.buffer.tobytes()
            spans = map(slice, lines.starts.tolist(), (lines.starts + lines.lengths).tolist())
            texts = list(map(data.__getitem__, spans))
            rows = np.flatnonzero(
                ~np.fromiter(map(bytes.isspace, texts), bool) & (lines.lengths > 0)
            )
            try:
                columns = self._columns(list(map(texts.__getitem__, rows.tolist())))
            except BadLine as bad:
                bad.rows = rows[bad.rows]
                raise
        return Columns(columns, keys[rows]), {"filtered/blank_line": len(lines) - len(rows)}

    def _columns(self, texts: list[bytes]) -> dict[str, Column]:
        known = self.types.keys()
        records = _records(texts, None if self.all_keys else tuple(known))
        if self.all_keys and not set(chain.from_iterable(records)) <= known:
            bad = [row for row, record in enumerate(records) if not record.keys() <= known]
            new = [key for key in records[bad[0]] if key not in known]
            raise BadLine(
                bad,
                f"the record has {shown(new)}, and the first records have not. Pass columns= with"
                " the keys to read",
            )
        columns = {}
        for name, wanted in self.types.items():
            absent = None if wanted.kind == "object" else _MISSING
            values = list(map(dict.get, records, repeat(name), repeat(absent)))
            column = _column(values, wanted)
            if column is None:
                bad = [row for row, value in enumerate(values) if _column([value], wanted) is None]
                record = records[bad[0]]
                with suppress(BadLine):  # With all its keys, for the message.
                    record = _records([texts[bad[0]]], None)[0]
                raise BadLine(bad, _misfit(name, record, wanted))
            columns[name] = column
        return columns


@lru_cache
def _decoder(keys: tuple[str, ...] | None) -> Callable[[bytes], dict[str, Any]]:
    """Given `keys`, it makes no objects for the values of the others."""
    from msgspec.json import Decoder

    if not keys or not "".join(keys).isascii():  # msgspec does not match such keys of a TypedDict.
        return Decoder(dict).decode
    typed_dict: Any = TypedDict
    return Decoder(typed_dict("Record", dict.fromkeys(keys, Any), total=False)).decode


def _records(texts: list[bytes], keys: tuple[str, ...] | None) -> list[dict[str, Any]]:
    from msgspec import DecodeError

    decode = _decoder(keys)
    with suppress(DecodeError, RecursionError):
        return list(map(decode, texts))
    records, faults = [], {}
    for row, text in enumerate(texts):
        try:
            try:
                records.append(decode(text))
            except DecodeError:
                records.append(_lenient_record(text))
        except RecursionError:
            faults[row] = "the JSON is nested too deeply"
        except ValueError as error:
            faults[row] = str(error)
    if faults:
        raise BadLine(list(faults), next(iter(faults.values())))
    return records


def _lenient_record(line: bytes) -> dict[str, Any]:
    """Takes what Python's `json` writes beyond the standard, such as NaN."""
    text = line.decode()
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"not JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
        if "}\r" in text:
            raise ValueError(CR_ONLY) from None
    else:
        if isinstance(record, dict):
            return record
        problem = "not a JSON object"
    if text.lstrip().startswith("[") or text.strip() == "{":
        problem += ". If the file is one JSON document, write it again with one object a line"
    raise ValueError(f"{shown(text)} is {problem}")


def _column(values: list[Any], wanted: ColumnType) -> Column | None:
    """None unless every value fits."""
    if wanted.kind == "object":
        return object_column(values)
    if wanted.kind == "fixed":
        return _numbers(values, np.dtype(wanted.dtype))
    try:
        if wanted.kind == "text":
            encoded = list(map(str.encode, values))
            lengths = np.fromiter(map(len, encoded), np.int64, len(values))
            return Text(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(lengths))
        lengths = np.fromiter(map(list.__len__, values), np.int64, len(values))
    except (TypeError, UnicodeEncodeError):
        return None
    flat = _numbers(list(chain.from_iterable(values)), np.dtype(wanted.dtype))
    return None if flat is None else Ragged(flat, offsets_of(lengths))


def _numbers(values: list[Any], dtype: np.dtype) -> np.ndarray | None:
    types = set(map(type, values))
    if not types <= ({bool} if dtype.kind == "b" else {int, float}):
        return None
    if types == ({float} if dtype.kind == "f" else {int}):
        with suppress(OverflowError), np.errstate(over="ignore"):
            wide = np.fromiter(values, np.float64 if dtype.kind == "f" else np.int64, len(values))
            column = wide.astype(dtype)
            exact = np.isfinite(column) if dtype.kind == "f" else column == wide
            if exact.all() and (dtype.kind != "u" or wide.min() >= 0):
                return column
    with suppress(OverflowError):
        return None if misfits(values, dtype) else np.array(values, dtype)
    return None


def _misfit(name: str, record: dict[str, Any], wanted: ColumnType) -> str:
    keep = f"Pass dtypes={{{name!r}: object}} to take any value or None"
    if name not in record:
        keep += ", or leave the key out with columns="
        return f"the record has no {name!r}, only {shown(list(record))}. {keep}"
    value = record[name]
    if isinstance(value, str) and wanted.kind == "text":
        return f"{name!r} holds half of a surrogate pair, which is not text"
    if type(value) is float and wanted.kind == "fixed" and np.dtype(wanted.dtype).kind in "iu":
        keep = f"Pass dtypes={{{name!r}: float}} if the column has fractions"
    what = {"text": "text", "sequence": f"a list of {wanted.dtype}"}.get(wanted.kind, wanted.dtype)
    return f"{name!r} is {'null' if value is None else shown(value)}, not {what}. {keep}"


def sample_records(lines: Iterator[bytes]) -> list[dict[str, Any]]:
    """The sound records among a file's first lines. The reader reports the others in their turn."""
    records: list[dict[str, Any]] = []
    size = 0
    with suppress(DataError):
        for line in lines:
            with suppress(ValueError, RecursionError):
                records.append(_lenient_record(line))
                size += len(line)
            if len(records) >= _SAMPLE_RECORDS or size >= _SAMPLE_BYTES:
                break
    return records


def column_types(
    sample: list[dict[str, Any]], names: Sequence[str] | None, dtypes: Mapping[str, str]
) -> dict[str, ColumnType]:
    """Types are settled once, from the first records, so that no block decides its own."""
    types = {}
    for name in names or dict.fromkeys(chain(*sample)):
        values = [value for record in sample if (value := record.get(name)) is not None]
        dtype = dtypes.get(name)
        if dtype in ("str", "object"):
            types[name] = ColumnType("text" if dtype == "str" else "object", dtype)
        elif dtype:
            is_list = bool(values) and isinstance(values[0], list)
            types[name] = ColumnType("sequence" if is_list else "fixed", dtype)
        elif names is None and (sample[0].get(name) is None or 2 * len(values) < len(sample)):
            types[name] = ColumnType("object", "object")  # An optional field.
        else:
            types[name] = _type_of(values) if values else ColumnType("text", "str")
    return types


def _type_of(values: list[Any]) -> ColumnType:
    first, kind = type(values[0]), "fixed"
    types = set(map(type, values))
    if first is str:
        return ColumnType("text", "str")
    if first is list:
        items = chain.from_iterable(value for value in values if isinstance(value, list))
        types, kind = set(map(type, items)), "sequence"
        first = next(iter(types)) if types == {bool} or (types and types <= {int, float}) else list
    if first not in (bool, int, float):
        return ColumnType("object", "object")
    dtype = "bool" if first is bool else "float64" if float in types else "int64"
    return ColumnType(kind, dtype)  # type: ignore[arg-type]
