"""A slow reader that follows docs/snapshot-format.md and shares no code with the library."""

import gzip
import struct

import cramjam
import msgpack
import numpy as np
import xxhash
import zstandard

DECOMPRESS = {
    "none": bytes,
    "gzip": gzip.decompress,
    "zstd": zstandard.decompress,
    "snappy": lambda data: bytes(cramjam.snappy.decompress_raw(data)),
}


def read_rows(path):
    """The rows as lists and scalars. Object columns may hold msgpack's own types only."""
    folder = path / (path / "latest").read_text()
    data = (folder / "manifest").read_bytes()
    assert data[:8] == b"PIPESNAP"
    assert data[-8:] == xxhash.xxh3_64_intdigest(data[:-8]).to_bytes(8, "big")
    manifest = msgpack.unpackb(data[8:-8])
    assert manifest["version"] == 1
    index, rows = struct.iter_unpack("<IQQ", manifest["index"]), []
    for name, blocks in manifest["shards"]:
        with open(folder / name, "rb") as shard:
            for _ in range(blocks):
                count, size, checksum = next(index)
                block = shard.read(size)
                assert xxhash.xxh3_64_intdigest(block) == checksum
                rows += rows_of(DECOMPRESS[manifest["compression"]](block), count)
            assert not shard.read()
    assert len(rows) == manifest["rows"]
    return rows


def rows_of(payload, expected_count):
    at = 4 + int.from_bytes(payload[:4], "little")
    count, layouts, sizes = msgpack.unpackb(payload[4:at])
    assert count == expected_count
    planes = [[] for _ in sizes]
    for level in range(8):
        for own, (_, width, size) in zip(planes, sizes, strict=True):
            if level < width:
                own.append(payload[at : at + size])
                at += size
    assert at == len(payload)
    vectors = zip([base for base, _, _ in sizes], planes, strict=True)
    rows = [{} for _ in range(count)]
    for name, kind, dtype, shape in msgpack.unpackb(layouts):
        if kind in ("fixed", "object"):
            shapes = [shape] * count
        elif kind == "arrays":
            flat, rank = vector("<i8", *next(vectors)), len(shape)
            shapes = [flat[i * rank : (i + 1) * rank] for i in range(count)]
        else:
            shapes = [[length, *shape[1:]] for length in vector("<i8", *next(vectors))]
        values = iter(vector(dtype, *next(vectors)))
        for row, own in zip(rows, shapes, strict=True):
            row[name] = nested(values, own)
            if kind in ("text", "bytes"):
                row[name] = bytes(row[name]).decode() if kind == "text" else bytes(row[name])
    return rows


def vector(description, base, planes):
    dtype = np.dtype(description)
    if dtype.hasobject:
        return msgpack.unpackb(planes[0])
    if dtype.kind in "iu" and dtype.itemsize > 1:
        return [base + int.from_bytes(bytes(each), "little") for each in zip(*planes, strict=True)]
    return np.frombuffer(planes[0], dtype).tolist()


def nested(values, shape):
    return [nested(values, shape[1:]) for _ in range(shape[0])] if shape else next(values)
