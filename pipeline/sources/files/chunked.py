"""Seekable sources whose chunks are numbered through their files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.columns.table import make_keys
from pipeline.sources.base import SeekableSource, chunk_size
from pipeline.sources.files.file import LocalReader
from pipeline.sources.files.finding import Files
from pipeline.sources.files.paths import is_url
from pipeline.sources.files.version import FileReader

Span = tuple[int, int, int]  # A file's number, a start and a stop.

_NEAR_BYTES, _SMALL_INPUT_BYTES = 128 << 10, 16 << 20
_FIRST_WINDOW_BYTES = 256 << 20  # A shuffle's first window touches most pages of so small an input.
_LARGE_PAGE_BYTES, _PAGE_BYTES = 2 << 20, 256 << 10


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

    def keys_in(self, ranges: Sequence[Span], starts: np.ndarray) -> np.ndarray:
        """The keys of the records at `starts` in the joined bytes of some ranges.

        A record's `PLACE` is its offset in its file.
        """
        files, firsts, stops = np.array(ranges, np.int64).reshape(-1, 3).T
        bases = offsets_of(stops - firsts)
        counts = np.diff(np.searchsorted(starts, bases))
        places = starts + np.repeat(firsts - bases[:-1], counts)
        chunks = np.repeat(self.first_chunks[files], counts) + places // self.chunk_bytes
        return make_keys(chunks, places)

    def opener(self, chunks: np.ndarray, ranges: Iterable[Span]) -> Callable[[int], FileReader]:
        """What opens a file by its number, for reading these chunks inside a `with` block.

        `ranges` are those that will probably be read. In remote files they are all fetched now.
        """
        if not self._has_remote_files:
            return lambda number: LocalReader(self.files[number], check_at_exit=True)
        from pipeline.sources.files.remote.pages import pages_of
        from pipeline.sources.files.remote.reading import RemoteReader, fetch

        fetch_ranges: Callable[..., list[bytes]] = fetch
        if self._returns_for_neighbours(chunks):
            is_small = self.total_bytes <= _FIRST_WINDOW_BYTES
            pages = pages_of(self, _LARGE_PAGE_BYTES if is_small else _PAGE_BYTES)
            fetch_ranges = pages.fetch
        wanted = [
            (file, start, min(stop, file.size))
            for number, start, stop in ranges
            if is_url((file := self.files[number]).path) and start < file.size
        ]
        pieces = defaultdict(list)
        for (file, start, _), data in zip(wanted, fetch_ranges(wanted), strict=True):
            pieces[file].append((start, data))
        if fetch_ranges is not fetch:
            pages.check_one_file()

        def open_file(number: int) -> FileReader:
            file = self.files[number]
            return RemoteReader(file, pieces[file], fetch_ranges) if file in pieces else file.open()

        return open_file

    @cached_property
    def _has_remote_files(self) -> bool:
        return any(is_url(file.path) for file in self.files)

    def _returns_for_neighbours(self, chunks: np.ndarray) -> bool:
        """Whether these chunks are scattered, and much of what lies between them is read later."""
        steps = np.diff(chunks)
        if (steps == 1).all():
            return False
        # One of n ranks reads every n-th chunk.
        stride = int(np.gcd.reduce(steps)) * self.total_bytes // self.num_chunks
        return stride <= _NEAR_BYTES or self.total_bytes <= _SMALL_INPUT_BYTES

    def read_ranges(self, chunks: np.ndarray, ranges: Sequence[Span]) -> list[bytes]:
        """The bytes of each range of these chunks. Each file is opened once."""
        found, open_file = {}, self.opener(chunks, ranges)
        for number, in_file in groupby(sorted(ranges), itemgetter(0)):
            with open_file(number) as reader:
                for each in in_file:
                    found[each] = reader.read_range(*each[1:])
        return list(map(found.__getitem__, ranges))
