"""Reads a snapshot's index: the tables of some pages, and then the records of some blocks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import msgpack
import numpy as np
from xxhash import xxh3_64_hexdigest

from pipeline.columns.spans import offsets_of
from pipeline.columns.values import LazyColumn
from pipeline.snapshot.format.compression import decompress
from pipeline.snapshot.format.directory import DirectoryReader
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.format.pages import CHUNK_ROWS, TABLE_ENTRY, check_shard_names
from pipeline.snapshot.format.records import decode_records
from pipeline.snapshot.format.shards import ShardFiles
from pipeline.snapshot.format.units import UnitSource
from pipeline.snapshot.store.folders import Folder, RemoteFolder
from pipeline.sources.base import chunk_size

# From an object store, pages are fetched with their records, unless they are larger than this
# in all. That is one request a page instead of one a block.
_MOST_HELD_BYTES = 32 << 20

_BLOCK = np.dtype(
    [
        ("first_row", "i8"),
        ("first_chunk", "i8"),
        ("rows", "i4"),
        ("record_shard", "i4"),
        ("record_offset", "i8"),
        ("record_size", "i8"),
        ("checksum", "u8"),
        ("values_shard", "i4"),
        ("values_offset", "i8"),
    ]
)


@dataclass(frozen=True)
class Blocks:
    """The blocks of some pages."""

    entries: np.ndarray  # A `_BLOCK` for each.
    shards: list[str]  # The entries refer to shards by their place in this list.
    records: list[bytes] | None = None  # Not yet checked. None if they are read when needed.


class Index:
    """A snapshot's rows are in blocks, and its blocks are in pages.

    Each block is also divided into chunks of `chunk_rows` rows, which a shuffle permutes and which
    `shard` may divide among ranks.
    """

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        directory = manifest.directory
        self._directory = directory and DirectoryReader(folder, directory)
        self.is_large = directory is not None
        self.chunk_rows = CHUNK_ROWS if directory else chunk_size(manifest.rows, 1, CHUNK_ROWS)

    @property
    def num_chunks(self) -> int:
        if self._manifest.directory:
            return self._manifest.directory.chunks
        return int(self.chunks_in(self.all_blocks().entries["rows"]).sum())

    def chunks_in(self, rows: np.ndarray) -> np.ndarray:
        return -(-rows.astype(np.int64) // self.chunk_rows)

    @property
    def borders_digest(self) -> str:
        """Snapshots that agree in this are shuffled alike."""
        if self._manifest.directory:
            return self._manifest.directory.borders_digest
        borders = offsets_of(self.all_blocks().entries["rows"]).astype("<i8")
        return xxh3_64_hexdigest(borders.tobytes(), self._manifest.value_bytes)

    def pages(self, numbers: np.ndarray) -> np.ndarray:
        """The `PAGE_ENTRY` of each of these pages."""
        if self._directory:
            return self._directory.pages(numbers)
        return self._manifest.entries[numbers]

    @property
    def num_pages(self) -> int:
        directory = self._manifest.directory
        return directory.pages if directory else len(self._manifest.entries)

    def page_with(self, field: str, number: int) -> int:
        """The page that holds a row, if `field` is "first_row", or a chunk, for "first_chunk"."""
        pages = range(self.num_pages)
        return bisect_right(pages, number, key=lambda n: self.pages(np.array([n]))[field][0]) - 1

    def all_blocks(self) -> Blocks:
        """Only for a snapshot without a directory, which is small or in format 1."""
        manifest = self._manifest
        if "blocks" not in manifest.loaded:
            is_paged = manifest.version > 1
            blocks = self._read_pages(manifest.entries) if is_paged else _format_1_blocks(manifest)
            entries = blocks.entries
            entries["first_row"] = offsets_of(entries["rows"])[:-1]
            entries["first_chunk"] = offsets_of(self.chunks_in(entries["rows"]))[:-1]
            manifest.loaded["blocks"] = blocks
        return manifest.loaded["blocks"]

    def blocks_of(self, pages: np.ndarray) -> Blocks:
        """The blocks of these pages of a snapshot that has a directory."""
        blocks, counts = self._read_pages(pages), pages["blocks"].astype(np.int64)
        rows = blocks.entries["rows"]
        for field, sizes in (("first_row", rows), ("first_chunk", self.chunks_in(rows))):
            blocks.entries[field] = _starts_within(pages[field], counts, sizes)
        return blocks

    def blocks_with_rows(self, start: int, stop: int) -> Blocks:
        """Some consecutive blocks, among which are those that hold these rows."""
        if not self.is_large:
            return self.all_blocks()
        first, last = (self.page_with("first_row", row) for row in (start, stop - 1))
        return self.blocks_of(self.pages(np.arange(first, last + 1)))

    def _read_pages(self, pages: np.ndarray) -> Blocks:
        unique, homes = np.unique(pages["shard"], return_inverse=True)
        shards = {name.decode(): number for number, name in enumerate(unique.tolist())}
        check_shard_names(shards, self._folder.path)
        files = self._files(list(shards))
        whole = isinstance(self._folder, RemoteFolder) and pages["size"].sum() <= _MOST_HELD_BYTES
        ends, sizes = pages["offset"] + pages["size"], pages["size" if whole else "table_size"]
        contents = files.read(homes, ends - sizes, sizes)
        packed = [c[-n:] for c, n in zip(contents, pages["table_size"].tolist(), strict=True)]
        files.check(packed, homes, ends - pages["table_size"], pages["checksum"])

        tables = list(map(msgpack.unpackb, packed))
        listed = np.frombuffer(b"".join(entries for _, entries in tables), TABLE_ENTRY)
        counts = pages["blocks"].astype(np.int64)
        numbers = [shards.setdefault(name, len(shards)) for names, _ in tables for name in names]
        check_shard_names(shards, self._folder.path)
        first_names = offsets_of(np.array([len(names) for names, _ in tables], np.int64))[:-1]

        entries = np.zeros(len(listed), _BLOCK)
        entries["rows"], entries["checksum"] = listed["rows"], listed["checksum"]
        entries["record_shard"], entries["record_size"] = homes.repeat(counts), listed["size"]
        entries["record_offset"] = _starts_within(pages["offset"], counts, listed["size"])
        entries["values_shard"] = np.take(numbers, first_names.repeat(counts) + listed["shard"])
        entries["values_offset"] = listed["offset"]
        if not whole:
            return Blocks(entries, list(shards))
        starts = entries["record_offset"] - pages["offset"].repeat(counts)
        spans = np.stack([np.arange(len(pages)).repeat(counts), starts, starts + listed["size"]], 1)
        records = [bytes(contents[page][start:stop]) for page, start, stop in spans.tolist()]
        return Blocks(entries, list(shards), records)

    def _files(self, shards: list[str]) -> ShardFiles:
        return ShardFiles(self._folder, shards, dict(self._manifest.shards))

    def reader(self, blocks: Blocks, *, all_wanted: bool = True) -> BlockReader:
        return BlockReader(
            blocks, self._files(blocks.shards), self._manifest.compression, all_wanted
        )


@dataclass(frozen=True)
class BlockReader:
    """Any thread may use it. Its files close when it and the columns that it made are dropped."""

    blocks: Blocks
    files: ShardFiles
    compression: str
    all_wanted: bool  # See `UnitSource`.

    def decode(self, numbers: np.ndarray) -> Iterator[tuple[int, dict[str, LazyColumn]]]:
        """The rows of these blocks, in one table unless their columns' types differ."""
        entries, held = self.blocks.entries[numbers], self.blocks.records
        place = entries["record_shard"], entries["record_offset"]
        if held is None:
            records = self.files.read(*place, entries["record_size"])
        else:
            records = [memoryview(held[number]) for number in numbers.tolist()]
        self.files.check(records, *place, entries["checksum"])
        values = entries["values_shard"].copy(), entries["values_offset"].copy()
        source = UnitSource(self.files, self.compression, *values, self.all_wanted)
        return decode_records(decompress(self.compression, records), source)


def _starts_within(firsts: np.ndarray, counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Where each item starts, if the next `counts[i]` items lie end to end from `firsts[i]`."""
    offsets = offsets_of(sizes)
    return offsets[:-1] + (firsts - offsets[offsets_of(counts)[:-1]]).repeat(counts)


def _format_1_blocks(manifest: Manifest) -> Blocks:
    """In format 1 the records lie end to end, and fill the shards."""
    listed, entries = manifest.entries, np.zeros(manifest.num_blocks, _BLOCK)
    entries["rows"], entries["checksum"] = listed["rows"], listed["checksum"]
    entries["record_size"] = listed["size"]
    starts = offsets_of(entries["record_size"])[:-1]
    shard_starts = offsets_of(np.array([size for _, size in manifest.shards], np.int64))
    entries["record_shard"] = shard_starts.searchsorted(starts, "right") - 1
    entries["record_offset"] = starts - shard_starts[entries["record_shard"]]
    return Blocks(entries, [name for name, _ in manifest.shards])
