"""A slow reader that follows docs/snapshot-format.md and shares no code with the library."""

import gzip
import itertools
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
BLOCK_IN_MANIFEST, BLOCK_IN_TABLE, PAGE = "<IQQ", "<IIQHQ", "<64sqqQqqIIII"


def read_rows(path):
    """The rows as lists and scalars. Object columns may hold msgpack's own types only."""
    folder = path / (path / "latest").read_text()
    data = (folder / "manifest").read_bytes()
    assert data[:8] == b"PIPESNAP"
    assert data[-8:] == xxhash.xxh3_64_intdigest(data[:-8]).to_bytes(8, "big")
    manifest, rows = msgpack.unpackb(data[8:-8]), []
    decompress = DECOMPRESS[manifest["compression"]]
    blocks = {1: blocks_of_version_1, 2: blocks_of_version_2}[manifest["version"]]
    for count, record, checksum, values in blocks(folder, manifest):
        assert xxhash.xxh3_64_intdigest(record) == checksum
        rows += rows_of(decompress(record), count, values, decompress)
    assert len(rows) == manifest["rows"]
    return rows


def blocks_of_version_1(folder, manifest):
    index = struct.iter_unpack(BLOCK_IN_MANIFEST, manifest["index"])
    for name, blocks in manifest["shards"]:
        with open(folder / name, "rb") as shard:
            for count, size, checksum in itertools.islice(index, blocks):
                yield count, shard.read(size), checksum, None
            assert not shard.read()


def pages_and_shards(folder, manifest):
    if not (directory := manifest["directory"]):
        return struct.iter_unpack(PAGE, manifest["index"]), manifest["shards"]
    data, pages = (folder / directory["name"]).read_bytes(), []
    assert len(data) == directory["size"]
    seed = xxhash.xxh3_64_intdigest(directory["name"].encode()) % 2**32
    for number in range(directory["pages"]):
        entry, checksum = struct.unpack_from("<120sQ", data, 128 * number)
        assert xxhash.xxh3_64_intdigest(entry, seed + number) == checksum
        pages.append(struct.unpack(PAGE, entry))
    shards = data[128 * len(pages) :]
    assert xxhash.xxh3_64_intdigest(shards) == directory["shards_checksum"]
    return pages, msgpack.unpackb(shards)


def blocks_of_version_2(folder, manifest):
    pages, sizes = pages_and_shards(folder, manifest)
    shards = {name: memoryview((folder / name).read_bytes()) for name, _ in sizes}
    assert [[name, len(data)] for name, data in shards.items()] == sizes
    before = [0, 0]
    for name, offset, size, checksum, *firsts, table_size, blocks, rows, chunks in pages:
        page = shards[name.rstrip(b"\0").decode()][offset : offset + size]
        assert xxhash.xxh3_64_intdigest(page[-table_size:]) == checksum
        names, entries = msgpack.unpackb(page[-table_size:])
        entries = list(struct.iter_unpack(BLOCK_IN_TABLE, entries))
        counts = [entry[0] for entry in entries]
        assert (blocks, rows) == (len(counts), sum(counts))
        assert (firsts, chunks) == (before, sum(-(-count // 64) for count in counts))
        before = [before[0] + rows, before[1] + chunks]
        for count, record_size, record_checksum, shard, start in entries:
            yield count, bytes(page[:record_size]), record_checksum, shards[names[shard]][start:]
            page = page[record_size:]
        assert len(page) == table_size


def units_of(values, width, in_planes, offset, listed, decompress):
    """The planes of each unit."""
    salt, counts, sizes = msgpack.unpackb(listed)
    for number, (count, size) in enumerate(zip(counts, sizes, strict=True)):
        unit, checksum = struct.unpack_from(f">{size}sQ", values, offset)
        assert xxhash.xxh3_64_intdigest(unit, salt + number) == checksum
        offset, data = offset + size + 8, decompress(unit)
        if width == 1:
            yield [data]
        else:
            yield [data[k * count :][:count] if in_planes else data[k::width] for k in range(width)]


def rows_of(record, expected_count, block_values, decompress):
    at = 4 + int.from_bytes(record[:4], "little")
    count, layouts, described = msgpack.unpackb(record[4:at])
    assert count == expected_count
    planes = [[] for _ in described]
    for level in range(8):
        for own, (_, width, size, *units) in zip(planes, described, strict=True):
            if level < width and not units:
                own.append(record[at : at + size])
                at += size
    assert at == len(record)
    vectors = (
        (base, [own] if own else units_of(block_values, *rest, decompress))
        for own, (base, *rest) in zip(planes, described, strict=True)
    )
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


def vector(description, base, pieces):
    return [value for planes in pieces for value in values_of(description, base, planes)]


def values_of(description, base, planes):
    dtype = np.dtype(description)
    if dtype.hasobject:
        return msgpack.unpackb(planes[0])
    if dtype.kind in "iu" and dtype.itemsize > 1:
        return [base + int.from_bytes(bytes(each), "little") for each in zip(*planes, strict=True)]
    return np.frombuffer(planes[0], dtype).tolist()


def nested(values, shape):
    return [nested(values, shape[1:]) for _ in range(shape[0])] if shape else next(values)
