"""The types of the columns of JSON lines, which the first records settle."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from pipeline.columns.values import Kind
from pipeline.errors import DataError
from pipeline.sources.bad_records import shown
from pipeline.sources.text.line_blocks import CR_ONLY

_SAMPLE_RECORDS, _SAMPLE_BYTES = 256, 256 << 10


class ColumnType(NamedTuple):
    kind: Kind
    dtype: str  # "str", "object", or that of the numbers.


def lenient_record(line: bytes) -> dict[str, Any]:
    """Takes what Python's `json` writes beyond the standard, such as NaN. Raises `ValueError`."""
    text = line.decode()
    try:
        record = json.loads(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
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


def sample_records(lines: Iterator[bytes]) -> list[dict[str, Any]]:
    """The sound records among a file's first lines. The reader reports the others in their turn."""
    records: list[dict[str, Any]] = []
    size = 0
    with suppress(DataError):
        for line in lines:
            with suppress(ValueError):
                records.append(lenient_record(line))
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
