"""The two containers in which TensorFlow compresses a whole file of records."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from pipeline.errors import DataError
from pipeline.records.framing import HEADER_BYTES, is_header
from pipeline.sources.files import File

WINDOW_BITS = {"gzip": 31, "zlib": 15}  # How zlib is told the container.
COMPRESSIONS = ("none", *WINDOW_BITS)


def compression_of(file: File) -> str:
    """Shards' names seldom say, but only a plain file starts with a length and its CRC."""
    with file.open() as stream:
        head = stream.read(HEADER_BYTES)
    if len(head) < 2 or is_header(head):
        return "none"
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    return "zlib" if head[0] & 0x8F == 8 and (head[0] << 8 | head[1]) % 31 == 0 else "none"


@contextmanager
def open_records(file: File, compression: str | None) -> Iterator[IO[bytes]]:
    compression = compression or compression_of(file)
    with file.open() as stream:
        try:
            yield stream if compression == "none" else _Inflater(stream, compression)  # type: ignore[misc]
        except (zlib.error, EOFError) as error:
            raise DataError(f"{file.path}: not a sound {compression} file: {error}") from error


class _Inflater(io.RawIOBase):
    """Reads streams laid end to end, never inflating more than is asked for."""

    def __init__(self, stream: IO[bytes], compression: str) -> None:
        self._stream, self._bits = stream, WINDOW_BITS[compression]
        self._inflater: Any = None
        self._pending = b""

    def read(self, size: int = -1) -> bytes:
        while True:
            data = self._pending or self._stream.read(256 << 10)
            if self._inflater is None:
                if not data:
                    return b""
                self._inflater = zlib.decompressobj(self._bits)
            inflated = self._inflater.decompress(data, size)
            self._pending = self._inflater.unconsumed_tail
            if self._inflater.eof:
                self._pending, self._inflater = self._inflater.unused_data, None
            elif not data and not inflated:
                raise EOFError("it ends before its compressed stream does")
            if inflated:
                return inflated
