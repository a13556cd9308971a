"""Finds the records in a run of bytes.

A record is its length (8 bytes), the length's checksum (4), the payload and its checksum (4).
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.errors import DataError
from pipeline.records.proto.wire import items_at
from pipeline.records.tfrecord.checksums import length_checksum, length_checksums
from pipeline.sources.files.streams import Stream

HEADER_BYTES, FRAME_BYTES = 12, 16
LARGEST_RECORD = (1 << 31) - 1  # Protobuf's own limit.

# Larger than other blocks: parsing makes hundreds of NumPy calls a block, and on several threads
# each of them hands over the GIL.
READ_BYTES = 2 << 20

_HEADER = struct.Struct("<QI")
_LOWEST_BIT = np.array([(byte & -byte).bit_length() - 1 for byte in range(256)])
_WALKED = 16  # Records that are stepped over one by one, to see how long they are.
_LONG_RECORD = 1024  # From this mean size, stepping costs less than searching.


class Damage(Exception):
    """A header that cannot be believed, so that nothing after it can be found."""

    def __init__(self, offset: int, cause: str) -> None:
        super().__init__(offset, cause)
        self.offset, self.cause = offset, cause


class Run(NamedTuple):
    """Whole records: number i is `data[borders[i] : borders[i + 1]]`."""

    offset: int  # Of `data` in its file.
    data: bytes
    borders: np.ndarray


def is_header(data: bytes) -> bool:
    if len(data) < HEADER_BYTES:
        return False
    length, checksum = _HEADER.unpack_from(data)
    return length_checksum(length) == checksum


def find_borders(data: bytes, limit: int) -> np.ndarray:
    """The borders of the records before the first that is cut, too long or has a bad header."""
    borders = _search(data) if _suits_search(data) else None
    if borders is None:
        ends, sound = _headers_at(data, _walk(data, len(data)))
        borders = np.append(0, ends[: _leading(sound)])
    fits = (borders[1:] - borders[:-1] <= limit + FRAME_BYTES) & (borders[1:] <= len(data))
    return borders[: _leading(fits) + 1]


def _leading(mask: np.ndarray) -> int:
    return len(mask) if mask.all() else int(mask.argmin())


def _headers_at(data: bytes, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the record at each place would end, and whether its header is sound."""
    headers = items_at(np.frombuffer(data, np.uint8), f"V{HEADER_BYTES}")[starts]
    low, high, checksums = headers.view("<u4").reshape(-1, 3).T
    lengths = low.astype(np.int64)
    return starts + FRAME_BYTES + lengths, (length_checksums(lengths) == checksums) & (high == 0)


def _walk(data: bytes, most: int) -> np.ndarray:
    """The starts of the first `most` records, found by trusting each one's length."""
    starts, at, last, unpack = [], 0, len(data) - FRAME_BYTES, _HEADER.unpack_from
    for _ in range(most):
        if at > last:
            break
        starts.append(at)
        at += FRAME_BYTES + unpack(data, at)[0]
    return np.array(starts, np.int64)


def _suits_search(data: bytes) -> bool:
    """Whether the first records are short, and hold few zeros that could be taken for headers."""
    starts = _walk(data, _WALKED)
    if len(starts) < _WALKED or starts[-1] > _WALKED * _LONG_RECORD:
        return False
    return len(_four_zeros(np.frombuffer(data, np.uint8, starts[-1]))) <= 4 * _WALKED


def _search(data: bytes) -> np.ndarray | None:
    """Finds the borders with no Python loop, by the four zeros that end each record's length."""
    starts = _four_zeros(np.frombuffer(data, np.uint8)[4:-3])
    ends, sound = _headers_at(data, starts)
    # One checksum in 256 starts with a zero. One that starts with two is left to the walk.
    again = np.flatnonzero(~sound & (starts > 0))
    starts[again] -= 1
    ends[again], sound[again] = _headers_at(data, starts[again])
    borders = np.append(0, ends[sound])
    # A payload may hold headers too. Only a chain from the first byte to the last is believed.
    chained = np.array_equal(starts[sound], borders[:-1])
    following = data[borders[-1] : borders[-1] + HEADER_BYTES]
    return borders if chained and not is_header(following) else None


def _four_zeros(buffer: np.ndarray) -> np.ndarray:
    """Places that hold four zeros and then something else: the first such among each eight."""
    bits = np.packbits(buffer, bitorder="little")  # An eighth of the work for all that follows.
    window = bits.astype(np.uint16)
    window[:-1] |= window[1:] << 8
    filled = window | window >> 1
    filled |= filled >> 2
    found = (window >> 4 & ~filled).astype(np.uint8)
    groups = (found != 0).nonzero()[0]
    return groups * 8 + _LOWEST_BIT.take(found.take(groups))


def read_runs(stream: Stream, offset: int, size: int, limit: int) -> Iterator[Run]:
    """The stream's records, from one at `offset`, about `size` bytes at a time."""
    limit = min(limit, LARGEST_RECORD)
    while data := stream.read(size):
        borders = find_borders(data, limit)
        if (end := int(borders[-1])) < len(data):
            try:
                data += _rest_of_record(stream, data[end:], offset + end, limit)
            except (Damage, DataError):
                if end:
                    yield Run(offset, data, borders)
                raise
            borders = np.append(borders, len(data))
        yield Run(offset, data, borders)
        offset += len(data)


def _rest_of_record(stream: Stream, begun: bytes, offset: int, limit: int) -> bytes:
    def read(size: int, part: str) -> bytes:
        if len(data := stream.read(max(size, 0))) < size:
            stream.read(1)  # Raises if it is the compression that is damaged.
            raise Damage(offset, f"the file ends inside {part}")
        return data

    rest = read(HEADER_BYTES - len(begun), "a record's header")
    header = begun[:HEADER_BYTES] + rest
    if not is_header(header):
        verdict = "damaged" if offset else "not a TFRecord file, or is damaged"
        raise Damage(offset, f"the record's length fails its CRC check, so the file is {verdict}")
    if (length := _HEADER.unpack(header)[0]) > limit:
        raise Damage(
            offset,
            f"a record of {length} bytes is longer than max_record_bytes ({limit}); raise that if"
            " the file is sound",
        )
    missing = FRAME_BYTES + length - len(begun) - len(rest)
    return rest + read(missing, f"a record of {length} bytes")
