"""A 64-bit hash of what an example holds, whichever reader or dtype it came in.

This is a stored format. Users' held-out sets are defined by it, so it must never change.

Every hash is XXH3-64 of some bytes, with a seed that tells the kinds of value apart:

    text, bytes    UTF-8
    one number     its decimal text, since a reader of TSV gives "17" where one of JSON gives 17
    numbers        8 little-endian bytes each: an int64 if it is whole, and otherwise a float64
                   (rows of frames, such as [length, 80], have the frame's shape in their seed)
    null           no bytes
    list, dict     the hashes of its items; for a dict, of its sorted keys and their values
"""

from collections.abc import Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from math import prod
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.columns import Bytes, Ragged
from pipeline.columns.hashing import scramble
from pipeline.columns.table import Columns
from pipeline.columns.values import Column, as_sequences
from pipeline.engine.checks import need_columns
from pipeline.engine.stage import Stage

_TEXT, _NUMBERS, _NULL, _LIST, _DICT = range(5)  # The seeds.
_KNOWN_BY_THEIR_TEXT = (date, time, timedelta, Decimal, UUID, np.datetime64, np.timedelta64)


class _NoContent(Exception):
    """A value has no form that would be the same in every process."""


def check_hashable(stage: Stage, by: Sequence[str] | None) -> None:
    """Raises unless the stage's input is examples with these columns."""
    given = stage.inputs[0].facts
    if given.level != "examples":
        raise ValueError(f"{stage.name} works on examples; call it before pack, bucket or batch")
    if by is not None and not by:
        raise ValueError(f"{stage.name}: by= must name at least one column")
    need_columns(stage.name, by or (), given.kinds)


def content_hashes(stage: Stage, table: Columns, by: Sequence[str] | None) -> np.ndarray:
    """A uint64 for each row, from the columns `by` or from all, in the order of their names."""
    kinds = table.kinds
    need_columns(stage.name, by or (), kinds)
    hashes = np.zeros(len(table), np.uint64)
    for name in sorted(by or kinds):
        hashes = scramble(hashes, _of_column(stage, table, name, table[name]))
    if by is None and (misfits := table.misfits) is not None:
        # Some rows have keys for which their reader made no column.
        for row in np.flatnonzero(misfits).tolist():
            late = {k: v for k, v in misfits[row].items() if k not in kinds and v is not None}
            if late:
                hashes[row] = scramble(hashes[row], _of_value(late))[0]
    return hashes


def _of_column(stage: Stage, table: Columns, name: str, column: Column) -> np.ndarray:
    if isinstance(column, Bytes):
        return _of_spans(column.buffer, column.starts, column.lengths, _TEXT)
    if column.dtype.kind in "biuf" and (isinstance(column, Ragged) or column.ndim > 1):
        return _of_sequences(as_sequences(column))
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu":
        return np.array([xxh3_64_intdigest(b"%d" % each) for each in column.tolist()], np.uint64)
    hashes: list[int] = []
    try:
        hashes.extend(map(_of_value, column))
    except _NoContent as error:
        cause = f"{stage.name} cannot compare the {error} in column {name!r}; pass by= without it"
        raise stage.bad_row(table, len(hashes), cause) from None
    return np.array(hashes, np.uint64)


def _of_spans(buffer: np.ndarray, starts: np.ndarray, lengths: np.ndarray, seed: int) -> np.ndarray:
    data, spans = buffer.data, zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    return np.array([xxh3_64_intdigest(data[start:stop], seed) for start, stop in spans], np.uint64)


def _of_sequences(column: Ragged) -> np.ndarray:
    value_bytes = 8 * prod(column.trailing)
    starts, lengths = column.offsets[:-1] * value_bytes, column.lengths * value_bytes
    hashes = _of_spans(_number_bytes(column.values), starts, lengths, _seed_of(column.trailing))
    hashes[column.lengths == 0] = _of_value([])  # A list without frames does not tell their shape.
    return hashes


def _seed_of(frame: tuple[int, ...]) -> int:
    return _of_value(frame) if frame else _NUMBERS


def _number_bytes(values: np.ndarray) -> np.ndarray:
    values = values.reshape(-1)
    if values.dtype.kind != "f":
        return values.astype("<i8").view(np.uint8)
    floats = values.astype("<f8")
    floats[np.isnan(floats)] = np.nan  # It has many patterns of bits.
    is_whole = (floats == np.floor(floats)) & (np.abs(floats) < 2.0**63)
    floats.view("<i8")[is_whole] = floats[is_whole]
    return floats.view(np.uint8)


def _of_value(value: Any) -> int:
    """The hash of a Python object, which equals that of the same value in a column of arrays."""
    if isinstance(value, str):
        return xxh3_64_intdigest(value.encode(errors="surrogatepass"), _TEXT)
    if isinstance(value, bytes | bytearray):
        return xxh3_64_intdigest(value, _TEXT)
    if value is None:
        return xxh3_64_intdigest(b"", _NULL)
    if isinstance(value, _KNOWN_BY_THEIR_TEXT):
        return _of_value(str(value))
    if isinstance(value, PurePath):
        return _of_value(value.as_posix())
    if isinstance(value, int | np.integer | np.bool_):
        return _of_value(str(int(value)))
    if isinstance(value, float | np.floating):
        return _of_value(int(value) if float(value).is_integer() else repr(float(value)))
    if isinstance(value, Mapping):
        # Parquet fills in with nulls the keys that JSON leaves out.
        keys = sorted((key for key in value if value[key] is not None), key=str)
        return _of_items([item for key in keys for item in (key, value[key])], _DICT)
    if isinstance(value, np.ndarray) and not value.ndim:
        return _of_value(value[()])
    if not isinstance(value, list | tuple | np.ndarray):
        raise _NoContent(type(value).__name__)
    if (numbers := _as_numbers(value)) is None:
        return _of_items(value, _LIST)
    frame = numbers.shape[1:] if len(numbers) else ()
    return xxh3_64_intdigest(_number_bytes(numbers).data, _seed_of(frame))


def _as_numbers(items: Any) -> np.ndarray | None:
    if len(items) and isinstance(items[0], str | bytes | Mapping):
        return None
    try:
        array = np.array(items.tolist() if getattr(items, "dtype", None) == "O" else items)
    except ValueError:  # Lists nested unevenly.
        return None
    return array if array.dtype.kind in "biuf" or not array.size else None


def _of_items(items: Any, seed: int) -> int:
    return xxh3_64_intdigest(np.array(list(map(_of_value, items)), "<u8").tobytes(), seed)
