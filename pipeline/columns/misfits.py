"""Values that their column's array cannot hold: nulls, other types, and keys that have no column.

If a null turned its block's column into Python objects, the types and sizes of the neighbouring
rows would depend on where blocks end. So the column keeps its type and has a blank in that row, and
the true value travels in one extra column, `MISFITS`, which only some tables have:

    text:    ["a",  "",              "c"]
    MISFITS: [None, {"text": None},  {"lang": "en"}]

`Columns` hides that column and hands out the true values. Its dicts are shared and never changed.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.values import Column, object_column

MISFITS = "\0misfits"


def no_misfits(count: int) -> np.ndarray:
    return np.full(count, None, object)


def add_misfits(misfits: np.ndarray, rows: Any, entries: Sequence[dict[str, Any]]) -> None:
    """Adds each entry to what its row has already."""
    pairs = zip(misfits[rows].tolist(), entries, strict=True)
    misfits[rows] = object_column({**old, **new} if old else new for old, new in pairs)


def rows_with(misfits: np.ndarray, names: Collection[str]) -> np.ndarray:
    """The rows that have a misfit under any of these names."""
    rows = np.flatnonzero(misfits)
    return rows[[not entry.keys().isdisjoint(names) for entry in misfits[rows].tolist()]]


def with_true_values(name: str, column: Column, misfits: np.ndarray) -> Column:
    """The column as it is if all its values fit, and otherwise as Python objects."""
    if not len(rows := rows_with(misfits, [name])):
        return column
    values = object_column(column)
    values[rows] = object_column(entry[name] for entry in misfits[rows].tolist())
    return values


def late_columns(known: Collection[str], misfits: np.ndarray | None) -> dict[str, Column]:
    """A column of objects for each key that is not `known`, with None where a row lacks it."""
    entries = [] if misfits is None else [entry or {} for entry in misfits.tolist()]
    names = dict.fromkeys(name for entry in entries for name in entry if name not in known)
    return {name: object_column(entry.get(name) for entry in entries) for name in names}


def renamed_misfits(misfits: np.ndarray, rename: Callable[[str], str | None]) -> np.ndarray:
    """`rename` gives the new name of a column, or None to leave its misfits out."""
    renamed, rows = no_misfits(len(misfits)), np.flatnonzero(misfits)
    renamed[rows] = object_column(
        {new: value for old, value in entry.items() if (new := rename(old)) is not None} or None
        for entry in misfits[rows].tolist()
    )
    return renamed


def with_blanks(column: Column, is_blank: np.ndarray) -> Column:
    """Spreads the column's rows over the places where `is_blank` is false."""
    if isinstance(column, Ragged):
        lengths = np.zeros(len(is_blank), np.int64)
        lengths[~is_blank] = column.lengths
        return type(column)(column.values, np.concatenate([[0], np.cumsum(lengths)]))
    spread = np.zeros((len(is_blank), *column.shape[1:]), column.dtype)
    spread[~is_blank] = column
    return spread


def grouped_misfits(columns: dict[str, Column], mask: str) -> dict[str, Column]:
    """Turns the misfits of examples into those of the packed rows or batches that hold them.

    `MISFITS` comes laid out like any column with one value an example. A row or batch that has a
    misfit gets an object array for that column, and the others keep their dtype. A late key becomes
    such an array too, with None for the examples that lack it. It has the shape of the column
    `mask`, if there is one.
    """
    if MISFITS not in columns:
        return columns
    grouped = no_misfits(len(columns[MISFITS]))
    for group, entries in enumerate(columns[MISFITS]):
        arrays: dict[str, np.ndarray] = {}
        for place in zip(*np.nonzero(entries), strict=True):
            for name, value in entries[place].items():
                if name not in arrays and name in columns:
                    arrays[name] = columns[name][group].astype(object)
                elif name not in arrays:
                    arrays[name] = np.full(columns.get(mask, columns[MISFITS])[group].shape, None)
                if arrays[name].ndim > entries.ndim and isinstance(value, np.ndarray):
                    arrays[name][place][: len(value)] = value  # A packed row, padded in a batch.
                elif arrays[name].ndim > entries.ndim:
                    arrays[name][place].fill(value)
                else:
                    arrays[name][place] = value
        grouped[group] = arrays or None
    return {**columns, MISFITS: grouped}


def passed_through(
    given: dict[str, Column],
    results: list[dict[str, Any]],
    misfits: np.ndarray,
    made: Collection[str],
) -> np.ndarray:
    """Takes the misfits that a function returned unchanged out of its results, and returns them.

    `given` are the columns that it was called on. A blank takes the place of a value, so that the
    column keeps its type. A late key is removed, unless the function returns it for other rows too,
    or has `made` a column of it in an earlier block.
    """
    passed = no_misfits(len(results))
    places: dict[str, list[int]] = {}
    for row in np.flatnonzero(misfits[: len(results)]).tolist():
        for name, value in misfits[row].items():
            returned = results[row].get(name, passed)
            if type(returned) is type(value) and repr(returned) == repr(value):
                places.setdefault(name, []).append(row)
    for name, rows in places.items():
        taken = set(rows)
        others = (own for row, own in enumerate(results) if row not in taken and name in own)
        other = next(others, None)
        if name not in given and (other is not None or name in made):
            continue
        add_misfits(passed, rows, [{name: results[row][name]} for row in rows])
        for row in rows:
            if name not in given:
                del results[row][name]
            elif other is None or isinstance(results[row][name], np.ndarray):
                # An array is a packed row's values, and its stand-in must be as long.
                results[row][name] = given[name][row]
            else:
                results[row][name] = _blank(given[name], other[name])
    return passed


def _blank(column: Column, like: Any) -> Any:
    """A stand-in that has the type of what the function returned for another row."""
    has_one_shape = isinstance(column, np.ndarray) and column.ndim > 1
    is_sequence = isinstance(like, str | bytes | list | tuple) or getattr(like, "ndim", 0) > 0
    return like[:0] if is_sequence and not has_one_shape else like
