"""Reads ranges of bytes from a snapshot's shards."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.columns.scattered import Location
from pipeline.columns.spans import merged_spans
from pipeline.errors import DataError
from pipeline.snapshot.store.folders import Folder, ReadRanges, RemoteFolder
from pipeline.sources.files.version import OutageError

REMEDY = 'write it again with mode="write", or remove it with `pipeline snapshot clean --all`'

# Ranges that lie this near are read as one. A request costs far more than a system call.
_GAP_BYTES = {"disk": 1 << 10, "remote": 8 << 10}
_OFFSET_BITS = 44  # With its shard's number above these bits, an offset is one integer.


class Allowance:
    """An amount of something that all the readers in a process share.

    It takes no lock, since the garbage collector gives shares back and a fork may come at any time.
    """

    def __init__(self, amount: int) -> None:
        self._amount, self._shares = amount, dict[int, int]()

    def grant(self, owner: object, share: int) -> bool:
        """If that much is left, gives it to `owner` for as long as that lives."""
        if allowed := sum(self._shares.copy().values()) + share <= self._amount:
            self._shares[id(owner)] = share
            weakref.finalize(owner, self._shares.pop, id(owner), None).atexit = False
        return allowed


_OPEN_FILES = Allowance(400)  # The usual limit for a process is 1,024.


class ShardFiles:
    """Some shards, by number, for any threads. Its files close when it is dropped."""

    def __init__(self, folder: Folder, names: Sequence[str], sizes: Mapping[str, int]) -> None:
        self._folder, self._names, self._sizes = folder, names, sizes
        self._open: dict[str, ReadRanges] = {}
        self.location: Location = "remote" if isinstance(folder, RemoteFolder) else "disk"

    def read(self, shards: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> list[memoryview]:
        """The bytes of each range, unchecked. Those that the file does not reach come short."""
        if not len(shards):
            return []
        origins = shards.astype(np.int64) << _OFFSET_BITS
        wanted, sizes = origins + offsets.astype(np.int64), sizes.astype(np.int64)
        starts, stops, which = merged_spans(wanted, wanted + sizes, _GAP_BYTES[self.location])
        names = [self._names[number] for number in (starts >> _OFFSET_BITS).tolist()]
        within = ((each % (1 << _OFFSET_BITS)).tolist() for each in (starts, stops))
        try:
            fetched = [memoryview(data) for data in self._fetch(names, *within)]
        except OutageError:
            raise
        except OSError:
            for name in dict.fromkeys(names):
                self._check_size(name)
            raise
        ranges = zip(which.tolist(), (wanted - starts[which]).tolist(), sizes.tolist(), strict=True)
        return [fetched[number][start : start + size] for number, start, size in ranges]

    def check(
        self,
        pieces: list[memoryview],
        shards: np.ndarray,
        offsets: np.ndarray,
        checksums: np.ndarray,
    ) -> None:
        wrong = np.fromiter(map(xxh3_64_intdigest, pieces), np.uint64) != checksums
        if wrong.any():
            raise self.damaged(shards[wrong.argmax()], offsets[wrong.argmax()])

    def damaged(self, shard: int, offset: int) -> DataError:
        self._check_size(name := self._names[shard])  # A wrong size says more about the cause.
        return DataError(
            f"{self._folder.path_of(name)}: the data at byte {offset} is cut or altered (its"
            f" checksum differs); {REMEDY}"
        )

    def _fetch(self, names: list[str], starts: list[int], stops: list[int]) -> list[bytes]:
        if isinstance(self._folder, RemoteFolder):
            return self._folder.read_ranges(names, starts, stops)
        fetched = []
        for name, ranges in groupby(zip(names, starts, stops, strict=True), itemgetter(0)):
            _, own_starts, own_stops = map(list, zip(*ranges, strict=True))
            fetched += self._reader(name)(own_starts, own_stops)
        return fetched

    def _reader(self, name: str) -> ReadRanges:
        if (read := self._open.get(name)) is None:
            self._check_size(name)
            read = self._folder.range_reader(name)
            if _OPEN_FILES.grant(read, 1):
                self._open[name] = read
        return read

    def _check_size(self, name: str) -> None:
        check_size(self._folder, name, self._sizes.get(name))


def check_size(folder: Folder, name: str, expected: int | None) -> None:
    """Raises `DataError` if the shard is missing, or if a size is expected and it has another."""
    try:
        size = folder.size(name)
    except FileNotFoundError:
        raise DataError(f"{folder.path_of(name)}: this shard is missing; {REMEDY}") from None
    if expected not in (None, size):
        raise DataError(
            f"{folder.path_of(name)}: this shard has {size} bytes, and was written with"
            f" {expected}; {REMEDY}"
        )
