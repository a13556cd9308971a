"""Keeps a column's dtype the same from one block to the next."""

from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.values import Column

_NUMBERS = "biufc"


class DtypeChange(Exception):
    """A value does not fit the dtype of the rows before it."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def with_settled_dtype(dtypes: dict[str, str], name: str, column: Column) -> Column:
    """The column in the dtype that `dtypes` has for it, which the first values to arrive set."""
    values = column.values if isinstance(column, Ragged) else column
    if isinstance(column, Bytes) or values.dtype.kind not in _NUMBERS:
        return column
    if name not in dtypes and not values.size:  # Empty sequences say nothing of their dtype.
        return column
    wanted = np.dtype(dtypes.setdefault(name, values.dtype.name))
    if values.dtype.name == wanted.name:
        return column
    with np.errstate(all="ignore"):
        cast = values.real.astype(wanted) if wanted.kind != "c" else values.astype(wanted)
        changed = np.argwhere((cast != values) & ((cast == cast) | (values == values)))
    if not len(changed):
        return Ragged(cast, column.offsets) if isinstance(column, Ragged) else cast
    row = int(changed[0][0])
    if isinstance(column, Ragged):
        row = int(np.searchsorted(column.offsets, row, "right")) - 1
    raise DtypeChange(
        row,
        f"column {name!r} began as {wanted}, which cannot hold {values[tuple(changed[0])]}. Give it"
        " one dtype in every example, for example with float(...) or np.float32(...)",
    )


def batches_with_settled_dtype(dtypes: dict[str, str], name: str, values: list[Any]) -> list[Any]:
    """As `with_settled_dtype`, for a column that has an array of its own in each batch."""
    found = {each.dtype for each in values if type(each) is np.ndarray and each.size}
    if not found or any(dtype.kind not in _NUMBERS for dtype in found):
        return values
    if {dtype.name for dtype in found} == {dtypes.setdefault(name, np.result_type(*found).name)}:
        return values
    settled = []
    for row, value in enumerate(values):
        if type(value) is np.ndarray:
            try:
                flat: Any = with_settled_dtype(dtypes, name, value.reshape(-1))
            except DtypeChange as change:
                raise DtypeChange(row, str(change)) from None
            value = flat.reshape(value.shape)
        settled.append(value)
    return settled
