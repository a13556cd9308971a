"""Turns the dicts that a user's function returns into columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from pipeline.columns.conversion import REUSABLE, as_column, detached
from pipeline.columns.misfits import (
    MISFITS,
    add_misfits,
    no_misfits,
    passed_through,
    renamed_misfits,
    with_blanks,
)
from pipeline.columns.table import Columns
from pipeline.columns.values import Column, kind_of, object_column
from pipeline.engine.stage import Stage
from pipeline.errors import DataError
from pipeline.stages.rowwise.dtypes import (
    DtypeChange,
    batches_with_settled_dtype,
    with_settled_dtype,
)

Row = dict[str, Any]
Function = Callable[[Row], Any]
Outcome = tuple[list[Any], Exception | None]  # The results up to the first error, and that error.

_MADE = "\0made "  # In `settled`, it starts the name of each column that the function has added.


def until_error(results: Iterable[Any]) -> Outcome:
    found: list[Any] = []
    try:
        found.extend(results)
    except Exception as error:
        return found, error
    return found, None


def named_columns(stage: Stage, result: Any) -> Mapping[str, Any]:
    if not isinstance(result, Mapping):
        raise TypeError(
            f"{stage.name}: the function must return a dict of columns, not {type(result).__name__}"
        )
    return result


def kept_result(stage: Stage, result: Any, given: Row) -> Row:
    """A copy, since the function may reuse a dict or a buffer before results are collected.

    The values that it was `given` are ours, and need none.
    """
    result = {**(result if type(result) is dict else named_columns(stage, result))}
    for name in result:
        value = result[name]
        if type(value) in REUSABLE and value is not given.get(name):
            result[name] = detached(value)
    return result


def tables_of(
    stage: Any, inputs: Columns, results: list[Row], keeps_shapes: bool = True
) -> Iterator[Columns]:
    """The table of the results, each of which came from that row of `inputs`.

    If one does not fit the others, it gives the table of those before it, and then raises. The
    stage keeps the dtypes of its columns in `settled`.
    """
    if (misfits := inputs.misfits) is not None:
        if stage.facts.level == "batches":  # A batch may have any dtype, so only late keys are odd.
            known = inputs.kinds
            misfits = renamed_misfits(misfits, lambda name: None if name in known else name)
        made = [key.removeprefix(_MADE) for key in list(stage.settled) if key.startswith(_MADE)]
        misfits = passed_through(inputs.stored, results, misfits, made)
    names = results[0].keys()
    if set(map(len, results)) != {len(names)} or set().union(*results) != names:
        odd = next(row for row, result in enumerate(results) if result.keys() != names)
        for result, own in zip(results, () if misfits is None else misfits, strict=False):
            result.update(own or ())
        yield from tables_of(stage, inputs.take(slice(0, odd)), results[:odd], keeps_shapes)
        cause = f"{stage.name} returned the columns {list(results[odd])}, after {list(names)}"
        raise stage.bad_row(inputs, odd, cause)
    # A column of fixed-shape arrays stays one; any other array is a sequence.
    shapes, kinds = inputs.spec(), inputs.kinds
    columns: dict[str, Column] = {}
    try:
        for name in names:
            values = [result[name] for result in results]
            if stage.facts.level == "batches":
                values = batches_with_settled_dtype(stage.settled, name, values)
                columns[name] = object_column(values)
            else:
                fixed = keeps_shapes and kinds.get(name) == "fixed" and shapes[name].shape != ()
                column = as_column(name, values, fixed=fixed)
                if stage.facts.level == "examples" and kind_of(column) == "object":
                    column, nulls = _numbers_apart_from_nulls(name, column, fixed)
                    if len(nulls):
                        misfits = no_misfits(len(results)) if misfits is None else misfits
                        add_misfits(misfits, nulls, [{name: None}] * len(nulls))
                columns[name] = with_settled_dtype(stage.settled, name, column)
    except DtypeChange as change:
        if odd := change.row:
            yield from tables_of(stage, inputs.take(slice(0, odd)), results[:odd], keeps_shapes)
        raise stage.bad_row(inputs, odd, f"in {stage.name}, {change}") from None
    stage.settled.update({_MADE + name: "" for name in columns if name not in kinds})
    if misfits is not None:
        columns[MISFITS] = misfits
    yield Columns(columns, inputs.keys).with_members(inputs.members)


def _numbers_apart_from_nulls(name: str, objects: Any, fixed: bool) -> tuple[Column, np.ndarray]:
    """The column with blanks for None, and their rows, if that makes it a column of numbers.

    Otherwise one None would turn its whole block into objects, even after a filter removed it.
    """
    is_null = np.array([value is None for value in objects])
    if is_null.any() and not is_null.all():
        with suppress(DataError):  # Arrays of different shapes.
            column = as_column(name, objects[~is_null].tolist(), fixed=fixed)
            if kind_of(column) in ("fixed", "sequence"):
                return with_blanks(column, is_null), np.flatnonzero(is_null)
    return objects, np.zeros(0, np.int64)
