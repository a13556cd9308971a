"""Digests of a few rows, by which saved state notices data that is not in files and has changed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.table import Table
from pipeline.engine.threads import Workers

Sample = dict[str, str]  # Such as {"the number of rows": "9", "row 4": "<a digest>"}.

_MOST_OBJECTS = 64  # Python objects are slow to go through.


class Sampled(ABC):
    """A stage that brings in data which its parameters do not identify."""

    @abstractmethod
    def sample(self, workers: Workers, like: Sample | None) -> Sample:
        """A description of the data. Given one that was saved, it describes the same places."""


def digest_of_parts(parts: Iterable[bytes]) -> str:
    from xxhash import xxh3_64

    digest = xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:12]


def digest_of_rows(table: Table) -> str:
    return digest_of_values(column for _, column in sorted(table.gather().columns.items()))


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
