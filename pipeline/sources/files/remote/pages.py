"""A cache that turns the many small reads of a shuffle into few large requests.

A shuffle reads a little from each of some thousands of places, and then comes back for what
follows at each. So a read fetches the whole page around it, and keeps that for the later ones.
"""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence

from pipeline.engine.stopping import stop_check
from pipeline.sources.files.remote.reading import Range, check_unchanged, fetch
from pipeline.sources.files.version import Version

_MOST_PAGES = 6144  # One for each place that a shuffle reads from, and half as many again.
_BYTES_IN_MEMORY = 16 << 20

_caches: weakref.WeakKeyDictionary[object, Pages] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_caches.clear)


def pages_of(source: object, page_bytes: int) -> Pages:
    """The source's cache in this process. It lives as long as the source does."""
    return _caches.get(source) or _caches.setdefault(source, Pages(page_bytes))


class Pages:
    """The most recently used pages, in a temporary file once they outgrow a little memory."""

    def __init__(self, page_bytes: int) -> None:
        self._page_bytes, self._lock = page_bytes, threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Where in `_file` each page lies, by its file and its start. The oldest comes first.
        self._places: OrderedDict[tuple[Version, int], int] = OrderedDict()
        self._is_disk_full = False
        self._unchecked: OrderedDict[Version, None] = OrderedDict()

    def fetch(self, ranges: Sequence[Range]) -> list[bytes]:
        # One thread fetches at a time, so that no page is fetched twice. Its requests overlap.
        while not self._lock.acquire(timeout=0.25):
            stop_check.get()()
        try:
            if self._is_disk_full:
                return fetch(ranges)
            size = self._page_bytes
            starts = [range(start - start % size, stop, size) for _, start, stop in ranges]
            pages = {(each[0], at) for each, run in zip(ranges, starts, strict=True) for at in run}
            missing = [page for page in pages if page not in self._places]
            wanted = [(file, at, min(at + size, file.size)) for file, at in missing]
            fresh = dict(zip(missing, fetch(wanted) if wanted else [], strict=True))
            found = [
                b"".join(self._part(each, at, fresh) for at in run)
                for each, run in zip(ranges, starts, strict=True)
            ]
            self._keep(fresh)
            return found
        finally:
            self._lock.release()

    def check_one_file(self) -> None:
        """Notices a change to a file whose pages need no more requests. The files take turns."""
        try:
            file, _ = self._unchecked.popitem(last=False)
        except KeyError:
            return
        check_unchanged(file)

    def _part(
        self, wanted: Range, page_start: int, fresh: dict[tuple[Version, int], bytes]
    ) -> bytes:
        """The part of a range that lies in one page."""
        file, start, stop = wanted
        page = file, page_start
        start, stop = max(start - page_start, 0), min(stop - page_start, self._page_bytes)
        if page in fresh:
            return fresh[page][start:stop]
        self._places.move_to_end(page)
        self._unchecked.setdefault(file)
        self._file.seek(self._places[page] + start)
        return self._file.read(stop - start)

    def _keep(self, fresh: dict[tuple[Version, int], bytes]) -> None:
        try:
            for page, data in fresh.items():
                if len(self._places) < _MOST_PAGES:
                    place = len(self._places) * self._page_bytes
                else:
                    place = self._places.popitem(last=False)[1]
                self._file.seek(place)
                if self._file.write(data) < len(data):
                    raise OSError("the disk took only part of a page")
                self._places[page] = place
        except OSError:
            self._is_disk_full = True  # Reading goes on without the cache.
            self._file.close()
