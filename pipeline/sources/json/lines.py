"""One JSON object a line."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Text
from pipeline.columns.table import Columns, Index
from pipeline.columns.values import Column
from pipeline.engine.block import Counts
from pipeline.engine.facts import Kinds
from pipeline.sources.bad_records import BadRows, shown
from pipeline.sources.json.flat import flat_columns
from pipeline.sources.json.types import ColumnType, lenient_record
from pipeline.sources.json.values import column_of, misfit_rows, stays_json
from pipeline.sources.text.line_blocks import LF, lines_of
from pipeline.sources.text.line_format import LineFormat, Records

_OPEN, _CLOSE = b"{}"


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

    def records(self, buffer: np.ndarray) -> Records:
        controls = np.flatnonzero(buffer < 0x20)
        lines = lines_of(buffer, controls[buffer.take(controls) == LF])
        return Records(lines, partial(self._parse, lines, len(buffer) - len(controls)))

    def _parse(
        self, every_line: Text, printable_bytes: int, chosen: Index, keys: np.ndarray
    ) -> tuple[Columns, Counts]:
        lines, columns = every_line[chosen], None
        rows = np.flatnonzero(lines.lengths)
        is_flat = all(each.kind in ("text", "fixed") for each in self.types.values())
        # No row is left out, and the only control characters are line ends.
        if is_flat and len(lines) == len(every_line) and lines.lengths.sum() == printable_bytes:
            dtypes = {name: each.dtype for name, each in self.types.items()}
            columns = flat_columns(lines[rows], dtypes, self.all_keys)
        if columns is None:
            if len(odd := np.flatnonzero(lines.buffer.take(lines.starts[rows]) != _OPEN)):
                blank = [line.isspace() for line in Bytes.tolist(lines[rows[odd]])]
                rows = np.delete(rows, odd[blank])
            try:
                columns = self._columns(lines[rows])
            except BadRows as bad:
                bad.rows = rows[bad.rows]
                raise
        return Columns(columns, keys[rows]), {"filtered/blank_line": len(lines) - len(rows)}

    def _columns(self, lines: Text) -> dict[str, Column]:
        records, columns = self._decoded(lines), {}
        for place, (name, wanted) in enumerate(self.types.items()):
            values = list(map(attrgetter(f"_{place}"), records))
            if (column := column_of(values, wanted)) is None:
                bad = misfit_rows(values, wanted)
                raise BadRows(bad, _misfit(name, lines[bad[0]], wanted))
            columns[name] = column
        return columns

    def _decoded(self, lines: Text) -> list[Any]:
        """A struct for each line, with the values that `column_of` takes."""
        from msgspec import DecodeError

        struct, decode = _decoder(tuple(self.types.items()), self.all_keys)
        buffer, starts, lengths = lines.buffer, lines.starts, lines.lengths
        # The decoder pays no heed to line ends, but inside a record no "{" can follow a "}".
        if (buffer.take(starts) == _OPEN).all() and (buffer[starts + lengths - 1] == _CLOSE).all():
            with suppress(DecodeError, RecursionError):
                records = decode(Bytes.from_spans(buffer, starts, lengths + 1).values.data)
                if len(records) == len(lines):
                    return records
        records, faults = [], {}
        for row, line in enumerate(Bytes.tolist(lines)):
            try:
                found = []
                with suppress(DecodeError, RecursionError):
                    found = decode(line)
                records.append(found[0] if len(found) == 1 else struct(*self._values(line)))
            except (ValueError, RecursionError) as error:
                faults[row] = str(error)
        if faults:
            raise BadRows(list(faults), next(iter(faults.values())))
        return records

    def _values(self, line: bytes) -> list[Any]:
        """A struct's values for a line that msgspec refuses, or else a `ValueError` with why."""
        record = lenient_record(line)
        if self.all_keys and (new := [key for key in record if key not in self.types]):
            raise ValueError(
                f"the record has {shown(new)}, and the first records have not. Pass columns= with"
                " the keys to read"
            )
        return [
            json.dumps(record.get(name)).encode() if stays_json(wanted) else record.get(name)
            for name, wanted in self.types.items()
        ]


@lru_cache
def _decoder(
    types: tuple[tuple[str, ColumnType], ...], all_keys: bool
) -> tuple[Any, Callable[[Any], list[Any]]]:
    """A struct with a field for each column, and what decodes records into a list of them."""
    from msgspec import Raw, defstruct
    from msgspec.json import Decoder

    fields: list[Any] = [
        (f"_{place}", Raw, Raw(b"null")) if stays_json(wanted) else (f"_{place}", Any, None)
        for place, (_, wanted) in enumerate(types)
    ]
    keys = {field[0]: name for field, (name, _) in zip(fields, types, strict=True)}
    try:
        struct = defstruct("Record", fields, rename=keys, forbid_unknown_fields=all_keys, gc=False)
    except ValueError:  # It cannot match a key that needs an escape.
        return defstruct("Record", fields), lambda data: []
    return struct, Decoder(struct).decode_lines


def _misfit(name: str, line: str, wanted: ColumnType) -> str:
    try:
        record = lenient_record(line.encode())
    except ValueError as error:
        return str(error)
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
