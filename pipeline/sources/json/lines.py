"""One JSON object a line."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, TypedDict

import numpy as np
from msgspec import DecodeError, Raw, defstruct
from msgspec.json import Decoder

from pipeline.columns import Bytes, Text
from pipeline.columns.misfits import MISFITS, add_misfits, no_misfits
from pipeline.columns.table import PLACE, Columns, Index
from pipeline.columns.values import Column
from pipeline.engine.block import Counts
from pipeline.engine.facts import Kinds
from pipeline.engine.fields import ADDED, SETTING
from pipeline.sources.bad_records import BadRows, shown
from pipeline.sources.json.types import (
    OBJECT,
    OPTIONAL_TEXT,
    ColumnType,
    Record,
    lenient_record,
    values_at,
)
from pipeline.sources.json.values import column_of, integer_lists
from pipeline.sources.text.line_blocks import lines_of
from pipeline.sources.text.line_format import LineFormat, Records

_OPEN, _CLOSE = b"{}"
_REFUSALS = (DecodeError, RecursionError, UnicodeDecodeError)
_DOCUMENT = re.compile(rb"\s*(\[\s*(\{|$)|\{\s*$)")
_LATE_DOCUMENT = (
    "the file is a JSON array or indented, and the first files are JSON lines; list it first, or"
    " read it on its own"
)
_Decode = Callable[[Any], list[Any]]


@dataclass(frozen=True, repr=False)
class JsonLines(LineFormat):
    name = "read_jsonl"
    types: Mapping[str, ColumnType]
    all_keys: bool  # The user named no columns, so keys that come late are wanted too.
    # The columns named in `dtypes`. In those, a value that does not fit is a bad record.
    given: tuple[str, ...] = field(default=(), metadata=SETTING)
    # Where bad records are skipped, this tells apart recipes that `types` does not: it has the
    # columns whose given dtype is the one inferred.
    skips_by: tuple[str, ...] = field(default=(), metadata=ADDED)
    is_rewritten: bool = field(default=False, metadata=SETTING)  # See `documents.py`.

    def __repr__(self) -> str:
        return repr(list(self.types))

    def identity(self) -> dict[str, Any]:
        return {"types": list(self.unrevised().types.items()), "all_keys": self.all_keys}

    def unrevised(self) -> JsonLines:
        types = {name: OBJECT if t == OPTIONAL_TEXT else t for name, t in self.types.items()}
        return replace(self, types=types)

    @property
    def kinds(self) -> Kinds | None:
        return {name: each.kind for name, each in self.types.items()} or None

    def records(self, buffer: np.ndarray) -> Records:
        lines = lines_of(buffer)
        return Records(lines, partial(self._parse, lines), checks_encoding=True)

    def _parse(self, every_line: Text, chosen: Index, keys: np.ndarray) -> tuple[Columns, Counts]:
        lines = every_line[chosen]
        rows = np.flatnonzero(lines.lengths)
        last_bytes = lines.buffer.take((lines.starts + lines.lengths - 1)[rows])
        if len(odd := np.flatnonzero(last_bytes != _CLOSE)):
            blank = [line.isspace() for line in Bytes.tolist(lines[rows[odd]])]
            rows = np.delete(rows, odd[blank])
        try:
            table = Columns(self._columns(lines[rows]), keys[rows])
        except BadRows as bad:
            bad.rows = rows[bad.rows]
            # To skip the lines of a file in another form would lose nearly all of its records.
            for row in () if self.is_rewritten else bad.rows[keys[bad.rows, PLACE] == 0]:
                if _DOCUMENT.match(Bytes.tolist(lines[row : row + 1])[0]):
                    raise BadRows(row, _LATE_DOCUMENT, skippable=False) from None
            raise
        return table, {"filtered/blank_line": 0 if self.is_rewritten else len(lines) - len(rows)}

    def _columns(self, lines: Text) -> dict[str, Column]:
        decode = _struct_decoder(tuple(self.types.items()), self.all_keys)
        if decode is None or (structs := self._decoded_at_once(lines, decode)) is None:
            return self._columns_of(self._dicts(lines))
        values: dict[str, Any] = {}
        for place, (name, wanted) in enumerate(self.types.items()):
            values[name] = list(map(attrgetter(f"_{place}"), structs))
            if _holds_ids(wanted):
                values[name] = integer_lists(values[name], np.dtype(wanted.dtype))
                if values[name] is None:
                    return self._columns_of(self._dicts(lines))
        return self._typed(values, no_misfits(len(lines)))

    def _columns_of(self, records: list[Record]) -> dict[str, Column]:
        """The general way, which also serves nested keys and keys that come late."""
        misfits, known = no_misfits(len(records)), self.types.keys()
        for row, record in enumerate(records if self.all_keys else ()):
            if not record.keys() <= known:
                misfits[row] = {key: value for key, value in record.items() if key not in known}
        return self._typed({name: values_at(records, name) for name in known}, misfits)

    def _typed(self, values: Mapping[str, Any], misfits: np.ndarray) -> dict[str, Column]:
        """`values` has a list for each name, or a column that is finished."""
        columns = dict(values)
        for name, own in values.items():
            if isinstance(own, list):
                columns[name], bad = column_of(own, self.types[name], name in self.given)
                if len(bad) and name in self.given:
                    raise BadRows(bad, _cause_of_misfit(name, own[bad[0]], self.types[name]))
                add_misfits(misfits, bad, [{name: own[row]} for row in bad.tolist()])
        return {**columns, MISFITS: misfits} if np.count_nonzero(misfits) else columns

    def _decoded_at_once(self, lines: Text, decode: _Decode) -> list[Any] | None:
        buffer, starts, lengths = lines.buffer, lines.starts, lines.lengths
        # The decoder pays no heed to line ends, so a record could run over one. That cannot happen
        # if each line is in braces, since inside a record no "{" can follow a "}".
        in_braces = (buffer.take(starts) == _OPEN) & (buffer.take(starts + lengths - 1) == _CLOSE)
        if self.is_rewritten or in_braces.all():
            with suppress(*_REFUSALS):
                records = decode(Bytes.from_spans(buffer, starts, lengths + 1).values.data)
                if len(records) == len(lines):
                    return records
        return None

    def _dicts(self, lines: Text) -> list[Record]:
        decode = _dict_decoder(None if self.all_keys else tuple(self.types))
        if (records := self._decoded_at_once(lines, decode)) is not None:
            return records
        records, faults = [], {}
        for row, line in enumerate(Bytes.tolist(lines)):
            found = []
            with suppress(*_REFUSALS):
                found = decode(line)
            try:
                records.append(found[0] if len(found) == 1 else lenient_record(line))
            except ValueError as error:
                faults[row] = str(error)
        if faults:
            # In a document, one stray quote or bracket may have swallowed many records.
            bad, is_sound = list(faults), [f.endswith("not a JSON object") for f in faults.values()]
            if self.is_rewritten and not all(is_sound):
                bad = bad[: is_sound.index(False)] or bad[:1]
            raise BadRows(bad, faults[bad[0]], skippable=not self.is_rewritten or is_sound[0])
        return records


def _holds_ids(wanted: ColumnType) -> bool:
    return wanted.kind == "sequence" and np.dtype(wanted.dtype).kind in "iu"


@lru_cache
def _struct_decoder(types: tuple[tuple[str, ColumnType], ...], all_keys: bool) -> _Decode | None:
    """Decodes records to structs, which is quicker than to dicts. Lists of ids stay JSON."""
    fields: list[Any] = [
        (f"_{place}", Raw, Raw(b"null")) if _holds_ids(wanted) else (f"_{place}", Any, None)
        for place, (_, wanted) in enumerate(types)
    ]
    keys = {f"_{place}": name for place, (name, _) in enumerate(types)}
    if not any("." in name for name in keys.values()):
        with suppress(ValueError):  # msgspec cannot match a key that needs an escape.
            struct = defstruct("R", fields, rename=keys, forbid_unknown_fields=all_keys, gc=False)
            return Decoder(struct).decode_lines
    return None


@lru_cache
def _dict_decoder(names: tuple[str, ...] | None) -> _Decode:
    """Decodes records to dicts, passing over the keys that `names` do not lead to."""
    if names is None:
        return Decoder(dict).decode_lines
    keys = {key: Any for name in names for key in (name, name.partition(".")[0])}
    return Decoder(TypedDict("Record", keys, total=False)).decode_lines  # type: ignore[operator]


def _cause_of_misfit(name: str, value: Any, wanted: ColumnType) -> str:
    if isinstance(value, str) and wanted.kind == "text":
        return f"{name!r} holds half of a surrogate pair, which is not text"
    what = {"text": "text", "sequence": f"a list of {wanted.dtype}"}.get(wanted.kind, wanted.dtype)
    return (
        f"{name!r} is {'null or missing' if value is None else shown(value)}, not {what} as dtypes="
        f" asks. Pass dtypes={{{name!r}: object}} to take any value, or bad_records='skip'"
    )
