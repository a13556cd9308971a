"""TFRecord's masked CRC-32C, for whole blocks of records at a time."""

from collections.abc import Callable
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np

from pipeline.columns import Bytes
from pipeline.records.proto.wire import items_at

_MASK = np.uint32(0xA282EAD8)
# Twelve bytes that take the CRC's register from zero to all ones, where every CRC starts.
_RESTART = np.void(bytes(8) + bytes.fromhex("54641f64"))


@cache
def _library() -> Callable[[Any], int]:
    from google_crc32c import value

    return value


def _masked(crcs: np.ndarray) -> np.ndarray:
    return (crcs >> 15 | crcs << 17) + _MASK


def payload_checksums(payloads: Bytes) -> np.ndarray:
    # A stream cuts the rows in half the time that slicing takes.
    rows = map(BytesIO(payloads.values.data).read, payloads.lengths.tolist())
    return _masked(np.fromiter(map(_library(), rows), np.uint32, len(payloads)))


@cache
def _length_tables() -> tuple[np.ndarray, np.ndarray]:
    """The CRC is affine, so that of a length is the XOR of one entry for each of its halves."""
    zero, *bits = (_library()(n.to_bytes(8, "little")) for n in [0, *(1 << i for i in range(32))])
    low, high = np.full(1 << 16, zero, np.uint32), np.zeros(1 << 16, np.uint32)
    for bit, crc in enumerate(bits):
        table, size = high if bit >= 16 else low, 1 << bit % 16
        table[size : 2 * size] = table[:size] ^ np.uint32(crc ^ zero)
    return low, high


def length_checksums(lengths: np.ndarray) -> np.ndarray:
    """For lengths under 2**32."""
    low, high = _length_tables()
    return _masked(low.take(lengths & 0xFFFF) ^ high.take(lengths >> 16))


def length_checksum(length: int) -> int:
    crc = _library()(length.to_bytes(8, "little"))
    return ((crc >> 15 | crc << 17) + int(_MASK)) & 0xFFFFFFFF


def damaged_payloads(buffer: np.ndarray, borders: np.ndarray) -> np.ndarray:
    """Which of the records between these borders fail their payload's CRC."""
    starts, ends = borders[:-1] + 12, borders[1:] - 4
    if not len(starts):
        return starts
    stored = items_at(buffer, "<u4")[ends]
    # One call checks them all. The register after a payload is the complement of its CRC, and
    # feeding a register its own value clears it. With that value in place of each stored CRC, and
    # `_RESTART` in place of each header, a sound block ends cleared and a damaged one does not.
    rotated, chain = stored - _MASK, buffer[: borders[-1]].copy()
    items_at(chain, "<u4")[ends] = ~(rotated << 15 | rotated >> 17)
    items_at(chain, "V12")[borders[:-1]] = _RESTART
    if _library()(chain[starts[0] :]) == 0xFFFFFFFF:
        return starts[:0]
    return np.flatnonzero(
        payload_checksums(Bytes.from_spans(buffer, starts, ends - starts)) != stored
    )
