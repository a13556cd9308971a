"""The types of the columns of JSON records.

The first records settle them once, so that no block decides its own.
"""

import json
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, NamedTuple

from msgspec.json import Decoder

from pipeline.columns.values import Kind
from pipeline.errors import DataError
from pipeline.sources.bad_records import shown
from pipeline.sources.text.line_blocks import CR_ONLY, ENCODING_ADVICE, HEAD_LINES

Record = dict[str, Any]

_SAMPLE_RECORDS, _SAMPLE_BYTES = 256, 256 << 10
_SEARCHED_BYTES = 1 << 20  # How much further to look for keys that have no value in the sample.
_MOST_RARE_KEYS = 64  # With more, the keys are probably data, and should not become columns.
_ABSENT = object()
_decode = Decoder(dict).decode


class ColumnType(NamedTuple):
    kind: Kind
    dtype: str  # "str", "object", or that of the numbers.


TEXT, OBJECT = ColumnType("text", "str"), ColumnType("object", "object")
# Text that is often null is read as Python objects, and `tokenize` converts it if it needs to.
OPTIONAL_TEXT = ColumnType("text", "object")


def lenient_record(line: bytes) -> Record:
    """Takes what Python's `json` writes beyond the standard, such as NaN. Raises `ValueError`."""
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        pass
    try:
        record = json.loads(text := line.decode().strip(" \t\r\n"))
    except UnicodeDecodeError:
        raise ValueError(f"the line is not valid UTF-8; {ENCODING_ADVICE}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        problem = f"not JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
        if error.msg == "Extra data" and "}\r{" in text:
            raise ValueError(CR_ONLY) from None
    else:
        if isinstance(record, dict):
            return record
        problem = "not a JSON object"
    if text.endswith("["):
        problem += ". If the records are an array under one key, pass that key as field="
    raise ValueError(f"{shown(text)} is {problem}")


def values_at(records: list[Record], name: str, default: Any = None) -> list[Any]:
    """Each record's value for a key, or else for a path of keys such as "translation.en"."""
    if "." not in name:
        return [record.get(name, default) for record in records]
    values: list[Any] = records
    for key in name.split("."):
        values = [value.get(key, default) if type(value) is dict else default for value in values]
    return list(map(dict.get, records, repeat(name), values))


class Sample:
    """The sound records among the first lines. The reader reports the others in their turn."""

    def __init__(self, lines: Iterator[bytes], names: Sequence[str] | None) -> None:
        self._lines, self.are_chosen, self._is_whole = lines, names is not None, False
        self.records = self._read(_SAMPLE_RECORDS, _SAMPLE_BYTES)
        self.searched = self.records
        if not (names and all(_values(self.records, name) for name in names)):
            self.searched = self.records + self._read(HEAD_LINES - _SAMPLE_RECORDS, _SEARCHED_BYTES)
        first, every = (list(dict.fromkeys(chain(*each))) for each in (self.records, self.searched))
        self.names = list(names or (every if len(every) <= len(first) + _MOST_RARE_KEYS else first))

    def _read(self, most_records: int, most_bytes: int) -> list[Record]:
        records: list[Record] = []
        size = 0
        with suppress(DataError):
            for line in self._lines:
                try:
                    records.append(lenient_record(line))
                except ValueError:
                    continue
                size += len(line)
                if len(records) >= most_records or size >= most_bytes:
                    return records
            self._is_whole = True
        return records

    def check_names(self, path: str, dtypes: Mapping[str, str]) -> None:
        """Keeps a misspelt name from quietly giving a column of None."""
        unseen = [
            name
            for name in self.names
            if name not in dtypes and not _count_with(self.searched, name)
        ]
        if not (unseen and self.records):
            return
        message = (
            f"{path}: the first {len(self.searched)} records have no {unseen[0]!r}, only"
            f" {shown(list(dict.fromkeys(chain(*self.searched))))}. If the name is right, pass"
            f" dtypes={{{unseen[0]!r}: object}}"
        )
        if self._is_whole or unseen == self.names:
            raise DataError(message)
        warnings.warn(message, stacklevel=5)

    def type_of(self, name: str, dtype: str | None = None) -> ColumnType:
        """`dtype` is the one that the user has given, if any."""
        first = _values(self.records, name)
        values = first or _values(self.searched, name)
        if dtype in ("str", "object"):
            return TEXT if dtype == "str" else OBJECT
        if dtype:
            is_list = any(isinstance(value, list) for value in values)
            return ColumnType("sequence" if is_list else "fixed", dtype)
        if self.are_chosen:
            return _type_of(values) if values else TEXT
        count = len(self.records)
        if self.records[0].get(name) is not None and 2 * len(first) >= count:
            return _type_of(values)
        is_usual = 2 * _count_with(self.records, name) >= count
        return OPTIONAL_TEXT if is_usual and values and _type_of(values) == TEXT else OBJECT


def _values(records: list[Record], name: str) -> list[Any]:
    return [value for value in values_at(records, name) if value is not None]


def _count_with(records: list[Record], name: str) -> int:
    return sum(value is not _ABSENT for value in values_at(records, name, _ABSENT))


def _type_of(values: list[Any]) -> ColumnType:
    """The type that most of the values have. Text wins a tie."""
    counts = Counter(int if type(value) is float else type(value) for value in values)
    usual = max(counts, key=lambda each: (counts[each], each is str))
    if dict in (usual, type(values[0])):
        return OBJECT
    if usual is str and type(values[0]) is not list:
        return TEXT
    types, kind = set(map(type, values)), "fixed"
    if list in (usual, type(values[0])):
        items = chain.from_iterable(value for value in values if type(value) is list)
        types, kind = set(map(type, items)), "sequence"
        if not (types == {bool} or (types and types <= {int, float})):
            return OBJECT
        usual = next(iter(types))
    dtype = "bool" if usual is bool else "float64" if float in types else "int64"
    return ColumnType(kind, dtype)  # type: ignore[arg-type]
