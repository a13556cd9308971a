"""Seekable sources whose chunks are numbered through their files."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.columns.table import make_keys
from pipeline.errors import DataError
from pipeline.sources.base import SeekableSource, chunk_size
from pipeline.sources.files.finding import File, Files


class ChunkedFiles(SeekableSource):
    """A part is a file, or files that are read side by side.

    Unless `chunks_by_part` says otherwise, a part is a file, and a chunk is the records that start
    in a range of `chunk_bytes`.
    """

    files: Files  # A field of each subclass.

    @cached_property
    def total_bytes(self) -> int:
        return sum(self.files.identity())

    @cached_property
    def chunk_bytes(self) -> int:
        return chunk_size(self.total_bytes, 64, 32 << 10)

    def chunks_by_part(self) -> np.ndarray:
        """How many chunks each part has."""
        return -(-np.array(self.files.identity()) // self.chunk_bytes)

    @cached_property
    def first_chunks(self) -> np.ndarray:
        return offsets_of(self.chunks_by_part())

    @property
    def num_chunks(self) -> int:
        return int(self.first_chunks[-1])

    def chunks_in(self, size: int) -> int:
        """How many chunks make about `size` bytes."""
        return max(1, size * self.num_chunks // max(1, self.total_bytes))

    def part_of(self, chunks: Any) -> Any:
        return np.searchsorted(self.first_chunks, chunks, "right") - 1

    def runs_in(self, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Neighbouring chunks, to read in one go: their part, and their start and stop in it."""
        parts = self.part_of(chunks)
        runs = np.flatnonzero(np.r_[True, (np.diff(chunks) != 1) | (np.diff(parts) != 0)])
        starts = chunks[runs] - self.first_chunks[parts[runs]]
        return parts[runs], starts, starts + np.diff(runs, append=len(chunks))

    def keys_in(self, ranges: Sequence[tuple[int, int, int]], starts: np.ndarray) -> np.ndarray:
        """The keys of the records at `starts` in the joined bytes of some ranges.

        A range is a file's number, a start and a stop. A record's `PLACE` is its offset there.
        """
        files, firsts, stops = np.array(ranges, np.int64).reshape(-1, 3).T
        bases = offsets_of(stops - firsts)
        counts = np.diff(np.searchsorted(starts, bases))
        places = starts + np.repeat(firsts - bases[:-1], counts)
        chunks = np.repeat(self.first_chunks[files], counts) + places // self.chunk_bytes
        return make_keys(chunks, places)


def read_ranges(files: Sequence[File], ranges: Sequence[tuple[int, int, int]]) -> list[bytes]:
    """The bytes of each range: a file's number, a start and a stop. Each file is opened once."""
    found = {}
    for number, in_file in groupby(sorted(ranges), itemgetter(0)):
        with files[number].open() as stream:
            for each in in_file:
                _, start, stop = each
                stream.seek(start)
                found[each] = stream.read(stop - start)
                if len(found[each]) < stop - start:
                    raise DataError(f"{files[number].path}: changed while being read")
    return list(map(found.__getitem__, ranges))
