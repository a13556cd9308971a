"""Reading remote files: ranges in overlapped requests, and streams that fetch ahead."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from operator import itemgetter

from pipeline.engine.stopping import stop_check, stopped_by
from pipeline.sources.files.remote.listing import store_of
from pipeline.sources.files.remote.requests import begin, overlapped, result_of
from pipeline.sources.files.version import FileReader, Version

Range = tuple[Version, int, int]  # A file, a start and a stop.
Piece = tuple[int, bytes]  # An offset in a file, and the bytes there.

_REQUEST_BYTES = 8 << 20  # Ranges are joined up to this size.
_GAP_BYTES = 8 << 10  # Reading through so small a gap costs less than another request.
_STREAM_REQUEST_BYTES, _STREAM_REQUESTS = 4 << 20, 2


def fetch(ranges: Sequence[Range], gap: int = _GAP_BYTES) -> list[bytes]:
    """The bytes of each range. Those with at most `gap` bytes between them share a request."""
    requests: list[Range] = []
    request_of = {}
    for each in sorted(set(ranges)):
        file, first, stop = each
        last = requests[-1] if requests else None
        if last and last[0] == file and first <= last[2] + gap and stop <= last[1] + _REQUEST_BYTES:
            requests[-1] = file, last[1], max(stop, last[2])
        else:
            requests.append(each)
        request_of[each] = len(requests) - 1
    answers = result_of(_start_reading(requests))
    found = []
    for each in ranges:
        number = request_of[each]
        origin = requests[number][1]
        found.append(answers[number][each[1] - origin : each[2] - origin])
    return found


def check_unchanged(file: Version) -> None:
    result_of(_start_reading([], also_check=file))


def _start_reading(
    ranges: Sequence[Range], also_check: Version | None = None
) -> Future[list[bytes]]:
    """Starts one request for each range, and makes sure that the files were still as listed."""
    files = dict.fromkeys([file for file, _, _ in ranges] + ([also_check] if also_check else []))
    stores = {file: store_of(file.path) for file in files}
    unchecked = [f for f, store in stores.items() if f == also_check or not store.checks_reads(f)]

    async def read(each: Range) -> bytes:
        file, first, stop = each
        try:
            data = await stores[file].read(file, first, stop) if first < stop else b""
        except FileNotFoundError:
            raise file.vanished() from None
        if len(data) != stop - first:
            raise file.changed()
        return data

    async def check(file: Version) -> None:
        try:
            await stores[file].check(file)
        except FileNotFoundError:
            raise file.vanished() from None

    async def read_all() -> list[bytes]:
        found = await overlapped(read, ranges)
        await overlapped(check, unchecked)
        return found

    return begin(read_all())


class RemoteReader(FileReader):
    """Serves a read from the `pieces` that were fetched for it, or else with `fetch_more`."""

    def __init__(
        self,
        file: Version,
        pieces: Sequence[Piece] = (),
        fetch_more: Callable[[Sequence[Range]], list[bytes]] = fetch,
    ) -> None:
        super().__init__(file)
        self._pieces, self._fetch_more = sorted(pieces, key=itemgetter(0)), fetch_more
        self._stop_check = stop_check.get()  # Arrow calls `read` from threads of its own.

    def read_range(self, start: int, stop: int) -> bytes:
        data = b""
        if after := bisect_right(self._pieces, start, key=itemgetter(0)):
            origin, piece = self._pieces[after - 1]
            data = piece[start - origin : stop - origin]
        if len(data) == stop - start:
            return data
        with stopped_by(self._stop_check):
            return data + self._fetch_more([(self.file, start + len(data), stop)])[0]

    def parts(self, size: int) -> Generator[bytes, None, None]:
        # Many callers want only a header, so nothing is fetched ahead until they come back.
        yield self.read(size)
        size, ahead = max(size, _STREAM_REQUEST_BYTES), deque[Future[list[bytes]]]()
        try:
            for first in range(self._position, self.file.size, size):
                ahead.append(
                    _start_reading([(self.file, first, min(first + size, self.file.size))])
                )
                if len(ahead) > _STREAM_REQUESTS:
                    yield result_of(ahead.popleft())[0]
            while ahead:
                yield result_of(ahead.popleft())[0]
            store_of(self.file.path).release(self.file)
        finally:
            for request in ahead:
                request.cancel()
