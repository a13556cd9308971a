"""Finds the records in a run of bytes.

A record is its length (8 bytes), the length's checksum (4), the payload and its checksum (4).
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.errors import DataError
from pipeline.records.checksums import length_checksum, length_checksums
from pipeline.records.wire import items_at
from pipeline.sources.streams import Stream

HEADER_BYTES, FRAME_BYTES = 12, 16
LARGEST_RECORD = (1 << 31) - 1  # Protobuf's own limit.

# Larger than other blocks: parsing makes hundreds of NumPy calls a block, and on several threads
# each of them hands over the GIL.
READ_BYTES = 2 << 20

_HEADER = struct.Struct("<QI")
_SLAB = 256 << 10  # Bytes searched at once, so that the temporaries stay in the cache.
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
    """The borders of the leading records that are whole, within the limit and soundly headed."""
    starts = _walk(data, _WALKED)
    if len(starts) == _WALKED:
        starts = _walk(data, len(data)) if starts[-1] > _WALKED * _LONG_RECORD else _search(data)
    if not len(starts):
        return np.zeros(1, np.int64)
    words = items_at(np.frombuffer(data, np.uint8), "<u4")
    lengths = words[starts].astype(np.int64)
    ends = starts + FRAME_BYTES + lengths
    sound = (length_checksums(lengths) == words[starts + 8]) & (words[starts + 4] == 0)
    sound &= (lengths <= limit) & (ends <= len(data))
    return np.concatenate([[0], ends[: len(ends) if sound.all() else sound.argmin()]])


def _walk(data: bytes, most: int) -> np.ndarray:
    """Where the first lengths lead, unchecked."""
    starts, at, last, unpack = [], 0, len(data) - FRAME_BYTES, _HEADER.unpack_from
    for _ in range(most):
        if at > last:
            break
        starts.append(at)
        at += FRAME_BYTES + unpack(data, at)[0]
    return np.array(starts, np.int64)


def _search(data: bytes) -> np.ndarray:
    """As `_walk`, without a step for each record: a header has four zeros, then its checksum."""
    buffer = np.frombuffer(data, np.uint8)
    found = np.concatenate(
        [at + _four_zeros(buffer[at : at + _SLAB + 15]) for at in range(0, len(data), _SLAB)]
    )
    words = items_at(buffer, "<u4")
    lengths = words[found].astype(np.int64)
    sound = np.flatnonzero(length_checksums(lengths) == words[found + 8])
    starts = found[sound]
    ends = starts + FRAME_BYTES + lengths[sound]
    # A payload may hold headers too. Only a chain from the first byte is believed.
    chained = len(starts) and starts[0] == 0 and np.array_equal(starts[1:], ends[:-1])
    if chained and not is_header(data[ends[-1] : ends[-1] + HEADER_BYTES]):
        return starts
    return _walk(data, len(data))


def _four_zeros(buffer: np.ndarray) -> np.ndarray:
    zeros = buffer[4:] == 0
    pairs = zeros[:-1] & zeros[1:]
    fours = pairs[:-10] & pairs[2:-8]
    # Two more zeros are taken for data. The rare checksum that starts so is left to the walk.
    return (fours > pairs[4:-6]).nonzero()[0]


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
