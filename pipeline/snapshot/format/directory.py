"""The directory: a large snapshot's list of pages, in a file from which single entries are read."""

from dataclasses import replace

import msgpack
import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from pipeline.snapshot.format.manifest import Directory, Manifest
from pipeline.snapshot.format.pages import PAGE_ENTRY, check_shard_names
from pipeline.snapshot.format.shards import ShardFiles
from pipeline.snapshot.store.folders import Folder

# A snapshot with more blocks than this (2 GiB of values) is large. That changes its shuffle.
MOST_SMALL_BLOCKS = 1 << 14

_CHECKED_ENTRY = np.dtype([("page", f"V{PAGE_ENTRY.itemsize}"), ("checksum", "<u8")])


def with_directory(manifest: Manifest, folder: Folder, run: str) -> Manifest:
    """If the snapshot is large, moves the manifest's lists to a new, durable file in `folder`."""
    if manifest.num_blocks <= MOST_SMALL_BLOCKS:
        return manifest
    pages, shards = manifest.entries, msgpack.packb(manifest.shards)
    entries = np.empty(len(pages), _CHECKED_ENTRY)
    entries["page"] = pages.view(_CHECKED_ENTRY["page"])
    entries["checksum"] = _checksums(entries, np.arange(len(pages)), name := f"{run}-d.shard")
    file = folder.create(name)
    try:
        file.write(entries.tobytes())
        file.write(shards)
        file.finish()
    except BaseException:
        file.discard()
        raise
    borders = np.stack([pages[each] for each in ("blocks", "rows", "chunks")], axis=1)
    directory = Directory(
        name=name,
        size=file.size,
        shards_checksum=xxh3_64_intdigest(shards),
        borders_digest=xxh3_64_hexdigest(borders.tobytes(), manifest.value_bytes),
        rows=manifest.rows,
        chunks=int(pages["chunks"].sum()),
        blocks=manifest.num_blocks,
        pages=len(pages),
        shards=manifest.num_shards,
        shard_bytes=manifest.shard_bytes,
    )
    return replace(manifest, shards=[], index=b"", directory=directory)


def _checksums(entries: np.ndarray, numbers: np.ndarray, name: str) -> np.ndarray:
    """The seeds tie each entry to its place in this directory."""
    seeds = numbers + xxh3_64_intdigest(name.encode()) % 2**32
    return np.fromiter(map(xxh3_64_intdigest, entries["page"].tolist(), seeds.tolist()), np.uint64)


class DirectoryReader:
    def __init__(self, folder: Folder, directory: Directory) -> None:
        self._directory, self._path = directory, folder.path_of(directory.name)
        self._file = ShardFiles(folder, [directory.name], {directory.name: directory.size})

    def pages(self, numbers: np.ndarray) -> np.ndarray:
        """The `PAGE_ENTRY` of each of these pages."""
        size, zeros = _CHECKED_ENTRY.itemsize, np.zeros_like(numbers)
        data = b"".join(self._file.read(zeros, numbers * size, zeros + size))
        entries = np.frombuffer(data.ljust(len(numbers) * size, b"\0"), _CHECKED_ENTRY)
        wrong = _checksums(entries, numbers, self._directory.name) != entries["checksum"]
        if wrong.any():
            raise self._file.damaged(0, numbers[wrong.argmax()] * size)
        return np.ascontiguousarray(entries["page"]).view(PAGE_ENTRY)

    def shards(self) -> list[list]:
        directory = self._directory
        offset = directory.pages * _CHECKED_ENTRY.itemsize
        span = np.array([[0], [offset], [directory.size - offset]])
        (data,) = self._file.read(*span)
        if xxh3_64_intdigest(data) != directory.shards_checksum:
            raise self._file.damaged(0, offset)
        shards = msgpack.unpackb(data)
        check_shard_names((name for name, _ in shards), self._path)
        return shards


def shard_sizes(folder: Folder, manifest: Manifest) -> dict[str, int]:
    """The size of every file in `folder` that the manifest needs. A pass has no use for this."""
    if not (directory := manifest.directory):
        return dict(manifest.shards)
    return dict([*DirectoryReader(folder, directory).shards(), [directory.name, directory.size]])
