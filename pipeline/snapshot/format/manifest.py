"""The manifest: what a snapshot holds, and where its index lies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import msgpack
import numpy as np
from xxhash import xxh3_64_digest

from pipeline.columns.spans import offsets_of
from pipeline.engine.block import Counts, add_counts
from pipeline.errors import DataError
from pipeline.snapshot.format.blocks import Layout, merge_layouts
from pipeline.snapshot.format.pages import PAGE_ENTRY, check_shard_names, numbered_pages
from pipeline.snapshot.format.shards import REMEDY

FORMAT_VERSION = 2
_MAGIC = b"PIPESNAP"
FORMAT_1_ENTRY = np.dtype([("rows", "<u4"), ("size", "<u8"), ("checksum", "<u8")])


class Directory(NamedTuple):
    """The file that lists a large snapshot's pages and shards, which its manifest then does not."""

    name: str
    size: int
    shards_checksum: int
    borders_digest: str
    rows: int
    chunks: int
    blocks: int
    pages: int
    shards: int
    shard_bytes: int


@dataclass(frozen=True)
class Manifest:
    """The receipt for one part of a snapshot is a manifest too, without `about`."""

    compression: str
    level: str
    schema: list[Layout]
    counts: Counts  # What happened upstream.
    value_bytes: int  # About the size of the rows in memory.
    shards: list[list[Any]]  # The name and the size of each. Empty if there is a directory.
    index: bytes  # A `PAGE_ENTRY` for each page, or a `FORMAT_1_ENTRY` for each block. Likewise.
    watched: dict[str, str] = field(default_factory=dict)  # Stamps of files that functions name.
    about: dict[str, Any] = field(default_factory=dict)
    directory: Directory | None = None
    version: int = FORMAT_VERSION

    @classmethod
    def joined(cls, parts: Sequence[Manifest]) -> Manifest:
        schema: list[Layout] = []
        for part in parts:
            schema = merge_layouts(schema, part.schema)
        return cls(
            parts[0].compression,
            parts[0].level,
            schema,
            dict(add_counts(*(part.counts for part in parts))),
            sum(part.value_bytes for part in parts),
            [shard for part in parts for shard in part.shards],
            numbered_pages(part.index for part in parts),
        )

    def to_bytes(self) -> bytes:
        content = {each.name: getattr(self, each.name) for each in fields(self)}
        content |= {"rows": self.rows, "directory": self.directory and self.directory._asdict()}
        body = _MAGIC + msgpack.packb(content, unicode_errors="surrogateescape")
        return body + xxh3_64_digest(body)

    @classmethod
    def from_bytes(cls, data: bytes, path: str) -> Manifest:
        if not data.startswith(_MAGIC) or xxh3_64_digest(data[:-8]) != data[-8:]:
            raise DataError(f"{path}: the snapshot's manifest is cut or altered; {REMEDY}")
        content = msgpack.unpackb(data[len(_MAGIC) : -8], unicode_errors="surrogateescape")
        if content["version"] not in (1, FORMAT_VERSION):
            raise DataError(
                f"{path}: the snapshot has format version {content['version']!r}, and this"
                f" release reads 1 and {FORMAT_VERSION}; upgrade input-pipeline"
            )
        check_shard_names((name for name, _ in content["shards"]), path)
        if content["version"] == 1:
            content["shards"] = _with_sizes(content["shards"], content["index"])
        elif content["directory"]:
            content["directory"] = Directory(**content["directory"])
            check_shard_names([content["directory"].name], path)
        manifest = cls(**{f.name: content[f.name] for f in fields(cls) if f.name in content})
        vars(manifest)["checksum"] = data[-8:]
        return manifest

    @cached_property
    def checksum(self) -> bytes:
        return self.to_bytes()[-8:]

    @property
    def entries(self) -> np.ndarray:
        return np.frombuffer(self.index, FORMAT_1_ENTRY if self.version == 1 else PAGE_ENTRY)

    @cached_property
    def rows(self) -> int:
        return self.directory.rows if self.directory else int(self.entries["rows"].sum())

    @cached_property
    def num_blocks(self) -> int:
        if self.directory:
            return self.directory.blocks
        return len(self.entries) if self.version == 1 else int(self.entries["blocks"].sum())

    @property
    def num_shards(self) -> int:
        return self.directory.shards if self.directory else len(self.shards)

    @property
    def shard_bytes(self) -> int:
        return self.directory.shard_bytes if self.directory else sum(n for _, n in self.shards)

    @cached_property
    def loaded(self) -> dict[str, Any]:
        """What readers have loaded of the index, which lasts from one pass to the next."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loaded"}


def _with_sizes(shards: list[list[Any]], index: bytes) -> list[list[Any]]:
    """Format 1 gives each shard's number of blocks instead of its size."""
    ends = offsets_of(np.frombuffer(index, FORMAT_1_ENTRY)["size"].astype(np.int64))
    borders = ends[offsets_of(np.array([blocks for _, blocks in shards], np.int64))].tolist()
    return [[name, b - a] for (name, _), (a, b) in zip(shards, pairwise(borders), strict=True)]
