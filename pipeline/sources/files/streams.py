"""A file as a stream of bytes: decompressed, and for text turned into UTF-8.

The standard library's file objects are not used, because they take damage for a clean end:
junk after a bz2 or xz stream, or a zstd frame that is cut short.
"""

import codecs
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from typing import Any

from pipeline.engine.checks import one_of
from pipeline.errors import DataError
from pipeline.sources.files.file import File
from pipeline.sources.files.paths import compression_of

MAX_RECORD_BYTES = 64 << 20

_PART_BYTES = 1 << 20  # No step of decompression makes more, whatever its input claims.
_Parts = Generator[bytes, None, None]

# What cannot be decoded becomes a lone surrogate, and so invalid UTF-8 in the line that holds it.
_MARK = "pipeline.mark"
codecs.register_error(_MARK, lambda error: ("\udcff", error.end))


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


class Stream:
    """Reads forwards. Memory is taken as data arrives, never for the size that was asked."""

    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts, self._part, self._used = parts, b"", 0
        self._error: DataError | None = None

    def read(self, size: int) -> bytes:
        """`size` bytes; fewer at the end, or just before damage, which the next call raises."""
        taken = []
        while size and (self._used < len(self._part) or self._advance()):
            taken.append(self._part[self._used : self._used + size])
            self._used += len(taken[-1])
            size -= len(taken[-1])
        if self._error and not taken:
            raise self._error
        return b"".join(taken)

    def _advance(self) -> bool:
        try:
            self._part, self._used = next(filter(None, self._parts), b""), 0
        except DataError as error:
            self._part, self._error = b"", error
        return bool(self._part)


@contextmanager
def open_bytes(file: File, compression: str | None = "infer") -> Iterator[Stream]:
    """`compression` is None, "gzip", "zlib", "bz2", "xz", "zstd", or "infer" from the name."""
    one_of("compression", compression, ("infer", None, "gzip", "zlib", "bz2", "xz", "zstd"))
    with closing(_parts(file, compression)) as parts:
        yield Stream(parts)


@contextmanager
def open_utf8(file: File, encoding: str) -> Iterator[Stream]:
    """Bytes that are wrong in `encoding` come out as bytes that are wrong in UTF-8."""
    with closing(_parts(file, "infer")) as parts:
        yield Stream(parts if is_utf8(encoding) else _recoded(file, parts, encoding))


def _recoded(file: File, parts: Iterator[bytes], encoding: str) -> _Parts:
    try:
        for text in codecs.iterdecode(parts, encoding, _MARK):
            yield text.encode(errors="surrogatepass")
    except UnicodeError as error:
        raise DataError(f"{file.path}: cannot be read as {encoding}: {error}") from None


def _parts(file: File, compression: str | None) -> _Parts:
    if compression == "infer":
        compression = compression_of(file.path)
    with file.open() as raw, closing(raw.parts(_PART_BYTES)) as parts:
        if compression is None:
            yield from parts
            return
        try:
            if not file.size:
                raise EOFError
            if compression == "zstd":
                yield from _zstd_frames(Stream(parts))
            else:
                yield from _members(parts, *_decompressor(compression))
        except EOFError:
            raise DataError(f"{file.path}: the {compression} data is cut short") from None
        except _Damage as error:
            raise DataError(f"{file.path}: damaged, or not {compression} data ({error})") from None


class _Damage(Exception):
    """A decompressor's complaint. That of bz2 is an `OSError`, as a failing disk's is."""


def _decompressor(compression: str) -> tuple[Callable[[], Any], Any]:
    """What makes a decompressor, and what that raises."""
    if compression == "bz2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if compression == "xz":
        import lzma

        return lzma.LZMADecompressor, lzma.LZMAError
    from isal import igzip_lib

    flag = igzip_lib.DECOMP_GZIP if compression == "gzip" else igzip_lib.DECOMP_ZLIB
    return partial(igzip_lib.IgzipDecompressor, flag), igzip_lib.IsalError


def _members(parts: Iterator[bytes], start: Callable[[], Any], failure: type[Exception]) -> _Parts:
    """The contents of compressed streams that follow each other, as `cat` joins them."""
    data = next(parts, b"")
    while data:
        member = start()
        while not member.eof:
            if member.needs_input and not (data := data or next(parts, b"")):
                raise EOFError
            try:
                output, data = member.decompress(data, _PART_BYTES), b""
            except failure as error:
                raise _Damage(error) from None
            yield output
        # Zeros may pad a member.
        unpadded = (part.lstrip(b"\0") for part in chain([member.unused_data], parts))
        data = next(filter(None, unpadded), b"")


def _zstd_frames(stream: Stream) -> _Parts:
    """`zstandard` cannot both bound its output and notice a cut, so it gets a block at a time."""
    import zstandard

    def take(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise EOFError
        return data

    context = zstandard.ZstdDecompressor(max_window_size=1 << 31)  # As `zstd --long=31` needs.
    try:
        while magic := stream.read(4):
            if int.from_bytes(magic, "little") >> 4 == 0x184D2A5:  # A frame to skip.
                left = int.from_bytes(take(4), "little")
                while left:
                    left -= len(take(min(left, _PART_BYTES)))
                continue
            if not zstandard.FRAME_HEADER.startswith(magic):
                raise _Damage("no frame starts here")
            header, frame, last = magic + take(1), context.decompressobj(), 0
            frame.decompress(header + take(zstandard.frame_header_size(header) - len(header)))
            while not last:
                bits = int.from_bytes(header := take(3), "little")
                last, is_one_byte_repeated = bits & 1, bits >> 1 & 3 == 1
                yield frame.decompress(header + take(1 if is_one_byte_repeated else bits >> 3))
            if not frame.eof:
                yield frame.decompress(take(4))  # The checksum.
    except zstandard.ZstdError as error:
        raise _Damage(error) from None
