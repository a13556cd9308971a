"""An array of integers inside a file, of which only the wanted spans are read."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipeline.columns.scattered import Location
from pipeline.columns.spans import merged_spans, offsets_of
from pipeline.errors import DataError
from pipeline.sources.files.file import File, LocalReader
from pipeline.sources.files.paths import is_url

ID = np.dtype(np.int32)  # As tokenizers give them.
_GAP_BYTES = 2 << 10  # Reading through so small a gap costs less than another read.


@dataclass(frozen=True, eq=False)
class PageCache:
    """Names one cache of pages, which the remote arrays that hold this object share."""

    page_bytes: int

    def fetch(self, ranges: list[tuple[File, int, int]]) -> list[bytes]:
        from pipeline.sources.files.remote.pages import pages_of

        return pages_of(self, self.page_bytes).fetch(ranges)


@dataclass(frozen=True, eq=False)
class FileArray:
    """A store for `Scattered`, whose values lie at `offset` in the file, in the dtype `stored`.

    It is read and not mapped, since a mapped file that is cut short would kill the process.
    """

    file: File
    offset: int
    count: int
    stored: np.dtype
    dtype: np.dtype = ID
    cache: PageCache | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count,)

    @property
    def location(self) -> Location:
        return "remote" if is_url(self.file.path) else "disk"

    def read(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        firsts, stops, which = merged_spans(starts, starts + lengths, _GAP_BYTES // self._width)
        offsets = offsets_of(stops - firsts)
        if self.location == "remote":
            from pipeline.sources.files.remote.reading import fetch

            ranges = self._ranges(firsts, stops)
            parts = self.cache.fetch(ranges) if self.cache else fetch(ranges, gap=0)
            values = np.frombuffer(b"".join(parts), self.stored)
        else:
            values = self._read_local(firsts, offsets)
        return self._converted(values), starts + (offsets[:-1] - firsts)[which]

    def span(self, start: int, stop: int) -> np.ndarray:
        return self.read(np.array([start]), np.array([stop - start]))[0]

    def take(self, indices: np.ndarray) -> np.ndarray:
        values, places = self.read(indices, np.ones_like(indices))
        return values[places]

    @property
    def _width(self) -> int:
        return self.stored.itemsize

    def _ranges(self, starts: np.ndarray, stops: np.ndarray) -> list[tuple[File, int, int]]:
        spans = self.offset + self._width * np.stack([starts, stops], axis=1)
        return [(self.file, start, stop) for start, stop in spans.tolist()]

    def _read_local(self, firsts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        buffer = np.empty(offsets[-1] * self._width, np.uint8)
        view, borders = buffer.data, (offsets * self._width).tolist()
        places = (self.offset + firsts * self._width).tolist()
        with LocalReader(self.file, check_at_exit=True) as reader:
            descriptor = reader.fileno()
            for place, start, stop in zip(places, borders, borders[1:], strict=False):
                if os.preadv(descriptor, [view[start:stop]], place) < stop - start:
                    view[start:stop] = reader.read_range(place, place + stop - start)
        return buffer.view(self.stored)

    def _converted(self, values: np.ndarray) -> np.ndarray:
        if len(values) and not np.can_cast(self.stored, self.dtype):
            for value in (values.min(), values.max()):
                if not np.iinfo(self.dtype).min <= int(value) <= np.iinfo(self.dtype).max:
                    raise DataError(
                        f"{self.file.path}: read as {self.stored.name} it holds {value}, which is"
                        " no token id, so its dtype is probably another"
                    )
        return values.astype(self.dtype, copy=False)


def fetch_ahead(spans: Iterable[tuple[FileArray, np.ndarray, np.ndarray]]) -> None:
    """Fills the cache that some arrays share, so that the requests for different files overlap."""
    cache, ranges = None, []
    for array, starts, stops in spans:
        if array.cache and array.location == "remote":
            cache = array.cache
            ranges += array._ranges(*merged_spans(starts, np.minimum(stops, array.count), 0)[:2])
    if cache:
        cache.fetch(ranges)
