"""Columns whose rows differ in length."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pipeline.columns.exact import exact_array, exactly_joined
from pipeline.columns.scattered import Scattered
from pipeline.columns.spans import are_end_to_end, copy_spans, offsets_of

R = TypeVar("R", bound="Ragged")


class Ragged:
    """Rows of any length: row i is `values[offsets[i] : offsets[i + 1]]`, as in Arrow.

    Inside, a row is a span (`starts`, `lengths`) of a shared `buffer`. Choosing, reordering or
    cutting rows therefore copies no values until somebody asks for `values`.
    """

    __slots__ = ("_values", "buffer", "lengths", "starts")
    buffer: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    _values: np.ndarray | None

    def __init__(self, values: ArrayLike, offsets: ArrayLike) -> None:
        self.buffer = np.ascontiguousarray(values)
        borders = np.asarray(offsets, np.int64)
        if borders.ndim != 1 or len(borders) == 0:
            raise ValueError("offsets must be a vector with one entry more than there are rows")
        self.starts, self.lengths = borders[:-1], np.diff(borders)
        if borders[0] < 0 or borders[-1] > len(self.buffer) or (self.lengths < 0).any():
            raise ValueError(f"offsets must not fall, and must lie in 0 to {len(self.buffer)}")
        self._values = self.buffer[borders[0] : borders[-1]]

    @classmethod
    def from_spans(cls: type[R], buffer: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> R:
        """Rows that are int64 spans of a C-contiguous buffer, in any order. Nothing is checked."""
        column = object.__new__(cls)
        column.buffer, column.starts, column.lengths, column._values = buffer, starts, lengths, None
        return column

    @classmethod
    def from_rows(cls: type[R], rows: Iterable[Any]) -> R:
        """Copies sequences into one column."""
        # An empty list has no dtype of its own, and NumPy's float64 would spread to the rest.
        arrays = [
            exact_array(row) if len(row) or hasattr(row, "dtype") else np.zeros(0, np.int64)
            for row in rows
        ]
        filled = [array for array in arrays if len(array)]
        if filled:
            values = exactly_joined(filled)
        else:
            values = arrays[0] if arrays else np.zeros(0, np.int32)
        return cls(values, offsets_of(np.fromiter(map(len, arrays), np.int64, len(arrays))))

    @classmethod
    def concatenate(cls: type[R], parts: Sequence[Ragged]) -> R:
        """The rows of all the parts. Parts that share one buffer are joined without a copy."""
        lengths = np.concatenate([part.lengths for part in parts])
        parts = [part for part in parts if len(part)] or parts[:1]
        if all(part.buffer is parts[0].buffer for part in parts):
            starts = np.concatenate([part.starts for part in parts])
            return cls.from_spans(parts[0].buffer, starts, lengths)
        if len({(part.dtype, part.trailing) for part in parts}) == 1:
            joined = Scattered.concatenate(
                [Scattered.of(p.buffer, p.starts, p.lengths) for p in parts]
            )
            return cls.from_spans(*joined.collect(), lengths)
        # A part without values has no say in the dtype or the trailing shape.
        filled = [part.values for part in parts if part.lengths.any()] or [parts[0].values]
        return cls(exactly_joined(filled), offsets_of(lengths))

    def cut(self, skipped: np.ndarray, lengths: np.ndarray) -> Ragged:
        """From each row, `lengths` values after the first `skipped`."""
        return Ragged.from_spans(self.buffer, self.starts + skipped, lengths)

    @property
    def offsets(self) -> np.ndarray:
        """The borders of the rows in `values`, from 0."""
        return offsets_of(self.lengths)

    @property
    def values(self) -> np.ndarray:
        """All the rows, end to end."""
        if self._values is None:
            offsets = self.offsets
            first = self.starts[0] if len(self) else 0
            if not len(self) or are_end_to_end(self.starts, self.lengths):
                self._values = self.buffer[first : first + offsets[-1]]
            else:
                values = np.empty((offsets[-1], *self.trailing), self.dtype)
                copy_spans(self.buffer, self.starts, values, offsets[:-1], self.lengths)
                self._values = values
        return self._values

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def trailing(self) -> tuple[int, ...]:
        """The shape of one value, such as (80,) for speech frames."""
        return self.buffer.shape[1:]

    def copy(self: R) -> R:
        """The same rows in a buffer of their own."""
        values = self.values
        shared = np.may_share_memory(values, self.buffer)
        self._values = values if shared else None  # A fresh gather is handed over, not kept.
        return type(self)(values.copy() if shared else values, self.offsets)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        """One row for an integer; a column of rows for a slice, a mask or indices."""
        if isinstance(index, int | np.integer):
            start = self.starts[index]
            return self._row(self.buffer[start : start + self.lengths[index]])
        return self.from_spans(self.buffer, self.starts[index], self.lengths[index])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cut(self.values))

    def tolist(self) -> list[Any]:
        """The rows as Python objects."""
        return self._cut(self.values.tolist())

    def _row(self, values: np.ndarray) -> Any:
        return values

    def _cut(self, flat: Any) -> list[Any]:
        borders = self.offsets.tolist()
        return [flat[start:end] for start, end in pairwise(borders)]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.values, self.offsets)

    def __repr__(self) -> str:
        more = f" and {len(self) - 3} more rows" if len(self) > 3 else ""
        return f"{type(self).__name__}({self[:3].tolist()}{more})"


class Bytes(Ragged):
    """Byte strings: a uint8 `Ragged` whose rows read as `bytes`."""

    __slots__ = ()

    @classmethod
    def from_rows(cls: type[R], rows: Iterable[Any]) -> R:
        """Copies `bytes`, or `str` as UTF-8, into one column."""
        encoded = [row.encode() if isinstance(row, str) else row for row in rows]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(lengths))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def tolist(self) -> list[Any]:
        return self._cut(self.values.tobytes())

    def _row(self, values: np.ndarray) -> Any:
        return values.tobytes()


class Text(Bytes):
    """Valid UTF-8 whose rows read as `str`. `Bytes.tolist(text)` gives them undecoded."""

    __slots__ = ()

    def tolist(self) -> list[Any]:
        flat = self.values.tobytes()
        return [flat[start:end].decode() for start, end in pairwise(self.offsets.tolist())]

    def _row(self, values: np.ndarray) -> Any:
        return values.tobytes().decode()
