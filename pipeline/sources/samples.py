"""Digests of a few rows, by which saved state notices data that is not in files and has changed."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64

from pipeline.columns import Ragged
from pipeline.columns.misfits import MISFITS
from pipeline.columns.table import Columns, Table
from pipeline.engine.threads import Workers

Sample = dict[str, str]  # Such as {"the number of rows": "9", "row 4": "<a digest>"}.

_MOST_OBJECTS = 64  # Python objects are slow to go through.
_OBJECT_STEP = 16


class Sampled(ABC):
    """A stage that brings in data which its parameters do not identify."""

    @abstractmethod
    def sample(self, workers: Workers, like: Sample | None) -> Sample:
        """A description of the data. Given one that was saved, it describes the same places."""


def digest_of_parts(parts: Iterable[bytes]) -> str:
    digest = xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:12]


def digest_of_rows(table: Table) -> str:
    return digest_of_values(column for _, column in sorted(table.gather().columns.items()))


class RunningDigest:
    """A digest of a stream of rows, which does not depend on how it was cut into tables."""

    def __init__(self) -> None:
        self.rows = 0
        self._columns: dict[tuple[str, int], xxh3_64] = defaultdict(xxh3_64)

    def add(self, table: Columns) -> None:
        for name, column in table.stored.items() if len(table) else ():
            arrays = [column.lengths, column.values] if isinstance(column, Ragged) else [column]
            if arrays[-1].dtype.kind in "OSTU":  # These have no bytes of a fixed form.
                if name != MISFITS:
                    for row in range(-self.rows % _OBJECT_STEP, len(column), _OBJECT_STEP):
                        self._columns[name, 0].update(b"".join(_parts(column[row])))
                continue
            for number, array in enumerate(arrays[::-1]):
                array = np.ascontiguousarray(array, np.int64 if number else None)
                self._columns[name, number].update(array.reshape(-1).view(np.uint8).data)
        self.rows += len(table)

    @property
    def text(self) -> str:
        return digest_of_parts(each.digest() for _, each in sorted(self._columns.items()))


def digest_of_values(values: Iterable[Any]) -> str:
    return digest_of_parts(part for value in values for part in _parts(value))


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, Ragged):
        yield from _parts([value.lengths.astype(np.int64), value.values])
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, np.ndarray):
        yield from _parts(value.reshape(-1)[:_MOST_OBJECTS].tolist())
    elif isinstance(value, Mapping):
        yield from _parts([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        for each in value[:_MOST_OBJECTS]:
            yield from _parts(each)
    elif isinstance(value, str | bytes | int | float):  # Other objects may print their address.
        yield ascii(value).encode()
