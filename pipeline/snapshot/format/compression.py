"""The compressors of a block."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

COMPRESSIONS = ("zstd", "gzip", "snappy", "none")
_TENSORFLOW_SPELLINGS = {"": "none", "auto": "zstd"}
_OWN_TABLE_BYTES = 2048  # A shorter section does not repay a Huffman table of its own.

Compress = Callable[[Sequence[Any]], Any]


def compression_named(name: str | None) -> str:
    given = "" if name is None else str(name).lower()
    if (known := _TENSORFLOW_SPELLINGS.get(given, given)) not in COMPRESSIONS:
        raise ValueError(f"compression must be one of {', '.join(COMPRESSIONS)}, not {name!r}")
    return known


def compressor(compression: str, repetitive: bool) -> Compress:
    """A function, for one thread, that compresses some vectors of bytes as one."""
    if compression == "zstd":
        return _zstd_compressor(repetitive)
    if compression == "gzip":
        import gzip

        return lambda sections: gzip.compress(b"".join(sections), 1, mtime=0)
    if compression == "snappy":
        import cramjam

        return lambda sections: bytes(cramjam.snappy.compress_raw(b"".join(sections)))
    return b"".join


def _zstd_compressor(repetitive: bool) -> Compress:
    import zstandard

    # Token ids hardly repeat, so the search for matches is cut to the least that zstd allows.
    search: dict[str, Any] = {} if repetitive else {"hash_log": 6, "min_match": 7}
    parameters = zstandard.ZstdCompressionParameters.from_level(1, **search)
    context = zstandard.ZstdCompressor(compression_params=parameters)

    def compress(sections: Sequence[Any]) -> bytes:
        frame, parts = context.compressobj(sum(map(len, sections))), []
        for section in sections[:-1]:
            parts.append(frame.compress(section))
            if len(section) >= _OWN_TABLE_BYTES:  # Low and high bytes have unlike statistics.
                parts.append(frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        return b"".join([*parts, frame.compress(sections[-1]), frame.flush()])

    return compress


def decompressor(compression: str) -> Callable[[Any], Any]:
    """A function for one thread."""
    if compression == "zstd":
        import zstandard

        return zstandard.ZstdDecompressor().decompress
    if compression == "gzip":
        return lambda data: zlib.decompress(data, 16 + zlib.MAX_WBITS)
    if compression == "snappy":
        import cramjam

        return lambda data: bytes(cramjam.snappy.decompress_raw(bytes(data)))
    return lambda data: data
