"""Examples from the user's own iterable."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.conversion import REUSABLE, as_column, detached
from pipeline.columns.table import EMPTY, PLACE, Columns, make_keys
from pipeline.columns.values import Column, kind_of, object_column, spec_of
from pipeline.engine.block import BLOCK_BYTES, HeldError
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Request, Stage
from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.sources.bad_records import shown
from pipeline.sources.base import Parser, Piece, SequentialSource
from pipeline.sources.samples import Sample, Sampled, digest_of_values

_PIECE_ROWS = 256  # Few enough that a slow generator's first example comes soon.


@dataclass(frozen=True, eq=False, repr=False)
class FromIterable(SequentialSource, Sampled):
    """One chunk. Its first examples settle each column's kind and dtype."""

    name = "from_iterable"
    factory: Callable[[], Iterable[Mapping[str, Any]]]

    @property
    def num_chunks(self) -> int:
        return 1

    def describe(self) -> Facts:
        return super().describe()._replace(may_be_endless=True)

    def refreshed(self) -> Stage:
        return replace(self)  # Each iterator has a `_seen` of its own.

    @cached_property
    def _seen(self) -> dict[int, str]:
        """The digest of the most examples read so far, under their number."""
        return {}

    def sample(self, workers: Workers, like: Sample | None) -> Sample:
        # Calling the factory may have side effects, so saving a state uses what was read already.
        for name in like or ():
            self._seen.clear()
            with closing(self._pieces(int(name.split()[-2]))) as pieces:
                for _ in pieces:
                    workers.check()
        return {f"the digest of its first {n} examples": d for n, d in self._seen.copy().items()}

    def locate(self, key: np.ndarray) -> str:
        return f"from_iterable, example {key[PLACE]}"

    def stream(self, request: Request, chunk: int) -> Generator[Parser, None, None]:
        return self._pieces(None)

    def _pieces(self, limit: int | None) -> Generator[Parser, None, None]:
        examples = iter(self.factory())
        try:
            model, done, digest = None, 0, ""
            for rows in self._groups(islice(examples, limit)):
                model = model or self._model(rows)
                piece = self._piece(rows, done, model)
                # Python objects are slow to digest, so one example stands for them in each group.
                arrays = [c for c in piece.table.gather().stored.values() if kind_of(c) != "object"]
                digest = digest_of_values([digest, *(rows[:1] if done else rows), *arrays])
                if done + len(rows) > max(self._seen, default=0):
                    self._seen.clear()
                    self._seen[done + len(rows)] = digest
                yield partial(Piece, *piece)
                done += len(rows)
        finally:
            if isinstance(examples, Generator):
                examples.close()

    def _groups(self, examples: Iterator[Any]) -> Iterator[list[dict[str, Any]]]:
        """Copies of the examples, since a generator may fill one dict or array again and again."""
        if not (first := list(islice(examples, 1))):
            return
        names = self._checked(first[0], 0).keys()
        size = sum(getattr(value, "nbytes", 0) for value in first[0].values())
        size += sum(len(value) for value in first[0].values() if isinstance(value, str | bytes))
        count, rows = max(1, min(_PIECE_ROWS, 4 * BLOCK_BYTES // max(size, 1))), []
        with HeldError() as error:
            for index, example in enumerate(chain(first, examples)):
                row = dict(example if type(example) is dict else self._checked(example, index))
                if row.keys() != names:
                    raise DataError(
                        f"from_iterable, example {index}: it has the columns {list(row)}, after"
                        f" {list(names)}"
                    )
                rows.append(row if REUSABLE.isdisjoint(map(type, row.values())) else detached(row))
                if len(rows) == count:
                    full, rows = rows, []
                    yield full
        if rows:
            yield rows
        error.release()

    def _checked(self, example: Any, index: int) -> dict[str, Any]:
        if not isinstance(example, Mapping):
            raise DataError(
                f"from_iterable, example {index}: it is a {type(example).__name__}, not a dict"
                " of columns such as {'text': ...}"
            )
        return dict(example)

    def _model(self, rows: list[dict[str, Any]]) -> dict[str, Column]:
        """Each column of the first rows, or of the very first if the others do not go with it."""
        model = {}
        for name in rows[0]:
            values = [row[name] for row in rows]
            if isinstance(values[0], str | bytes):
                values = [values[0][:0]]
            try:
                model[name] = as_column(name, values)
            except DataError:
                model[name] = as_column(name, values[:1])
        return model

    def _piece(self, rows: list[dict[str, Any]], first: int, model: dict[str, Column]) -> Piece:
        if not rows:
            return Piece(EMPTY)
        columns = {}
        for name, like in model.items():
            values = [row[name] for row in rows]
            if (column := _column_like(name, values, like)) is None:
                fits = (_column_like(name, [value], like) is not None for value in values)
                bad = next((row for row, fit in enumerate(fits) if not fit), 0)
                before = self._piece(rows[:bad], first, model)
                dtype, shape = spec_of(like)
                error = DataError(
                    f"from_iterable, example {first + bad}: {name!r} is {shown(values[bad])}, but"
                    f" the first examples hold {getattr(dtype, '__name__', dtype)} of shape"
                    f" {shape}; give them all one type"
                )
                return before._replace(error=before.error or error)
            columns[name] = column
        return Piece(Columns(columns, make_keys(0, first + np.arange(len(rows)))))


def _column_like(name: str, values: list[Any], like: Column) -> Column | None:
    """The values in a column of the same kind and dtype, if that changes none of them."""
    if kind_of(like) == "object":
        return object_column(values)
    try:
        column = as_column(name, values)
    except (DataError, UnicodeEncodeError):
        return None
    if kind_of(column) != kind_of(like):
        return None
    if spec_of(column) == spec_of(like):
        return column
    flat = column.values if isinstance(column, Ragged) else column
    shape = spec_of(like).shape[isinstance(like, Ragged) :]
    if (len(flat) and flat.shape[1:] != shape) or not np.can_cast(flat.dtype, np.float64):
        return None
    with np.errstate(all="ignore"):
        cast = flat.astype(like.dtype).reshape(-1, *shape)
    if len(flat) and not np.array_equal(cast, flat, equal_nan=True):
        return None
    return Ragged(cast, column.offsets) if isinstance(column, Ragged) else cast
