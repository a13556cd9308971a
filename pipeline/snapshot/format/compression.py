"""The compressors. Each call takes many small items, since every call may hand over the GIL."""

import threading
import zlib
from collections.abc import Sequence
from typing import Any

COMPRESSIONS = ("zstd", "gzip", "snappy", "none")
_TENSORFLOW_SPELLINGS = {"": "none", "auto": "zstd"}
OWN_TABLE_BYTES = 4096  # A shorter section gains too little from a Huffman table of its own.

_of_this_thread = threading.local()  # A context takes as long to make as a unit to decompress.


def compression_named(name: str | None) -> str:
    given = "" if name is None else str(name).lower()
    if (known := _TENSORFLOW_SPELLINGS.get(given, given)) not in COMPRESSIONS:
        raise ValueError(f"compression must be one of {', '.join(COMPRESSIONS)}, not {name!r}")
    return known


def compress(
    compression: str, items: Sequence[Sequence[Any]], *, token_ids: bool = False
) -> list[bytes]:
    """Compresses each item by itself. An item is some sections of bytes, and is not empty."""
    if compression == "zstd":
        return _zstd_frames(items, token_ids)
    joined = map(b"".join, items)
    if compression == "gzip":
        import gzip

        return [gzip.compress(item, 1, mtime=0) for item in joined]
    if compression == "snappy":
        import cramjam

        return [bytes(cramjam.snappy.compress_raw(item)) for item in joined]
    return list(joined)


def _zstd_frames(items: Sequence[Sequence[Any]], token_ids: bool) -> list[bytes]:
    import zstandard

    # Token ids hardly repeat, so the search for matches is cut to the least that zstd allows.
    search: dict[str, Any] = {"hash_log": 6, "min_match": 7} if token_ids else {}
    parameters = zstandard.ZstdCompressionParameters.from_level(1, **search)
    context = zstandard.ZstdCompressor(compression_params=parameters)

    def frame_of(sections: Sequence[Any]) -> bytes:
        frame, parts = context.compressobj(sum(map(len, sections))), []
        for section in sections[:-1]:
            parts.append(frame.compress(section))
            if len(section) >= OWN_TABLE_BYTES:  # Low and high bytes have unlike statistics.
                parts.append(frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        return b"".join([*parts, frame.compress(sections[-1]), frame.flush()])

    has_tables = any(len(item) > 1 and len(item[0]) >= OWN_TABLE_BYTES for item in items)
    if not items or has_tables or "multi_compress_to_buffer" not in zstandard.backend_features:
        return list(map(frame_of, items))
    frames: Any = context.multi_compress_to_buffer([b"".join(item) for item in items])
    return [frame.tobytes() for frame in frames]


def decompress(compression: str, items: list[Any]) -> list[memoryview]:
    results: Any = items
    if compression == "zstd" and items:
        import zstandard

        if (context := getattr(_of_this_thread, "decompressor", None)) is None:
            context = _of_this_thread.decompressor = zstandard.ZstdDecompressor()
        if "multi_decompress_to_buffer" in zstandard.backend_features:
            results = context.multi_decompress_to_buffer(items)
        else:
            results = map(context.decompress, items)
    elif compression == "gzip":
        results = (zlib.decompress(item, 16 + zlib.MAX_WBITS) for item in items)
    elif compression == "snappy":
        import cramjam

        results = (bytes(cramjam.snappy.decompress_raw(bytes(item))) for item in items)
    return [memoryview(result) for result in results]
