"""The manifest: what a snapshot holds, and where each of its blocks lies."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import msgpack
import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from pipeline.columns.spans import offsets_of
from pipeline.engine.block import Counts, add_counts
from pipeline.errors import DataError
from pipeline.snapshot.format.blocks import Layout, merge_layouts

FORMAT_VERSION = 1
_MAGIC = b"PIPESNAP"
INDEX_ENTRY = np.dtype([("rows", "<u4"), ("size", "<u8"), ("checksum", "<u8")])
SHARD_NAME = re.compile(r"[0-9a-f]{16}(-[0-9a-f]+)+\.shard")
REMEDY = 'write it again with mode="write", or remove it with `pipeline snapshot clean --all`'


@dataclass(frozen=True)
class Manifest:
    """Also the receipt for a part of a snapshot, which then has no `about`."""

    compression: str
    level: str
    schema: list[Layout]
    counts: Counts  # What happened upstream.
    value_bytes: int  # About the size of the rows in memory.
    shards: list[list[Any]]  # The name and the number of blocks of each.
    index: bytes  # An `INDEX_ENTRY` for each block.
    watched: dict[str, str] = field(default_factory=dict)  # Stamps of files that functions name.
    about: dict[str, Any] = field(default_factory=dict)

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
            b"".join(part.index for part in parts),
        )

    def to_bytes(self) -> bytes:
        content = {each.name: getattr(self, each.name) for each in fields(self)}
        body = _MAGIC + msgpack.packb(
            {"version": FORMAT_VERSION, "rows": self.rows, **content},
            unicode_errors="surrogateescape",
        )
        return body + xxh3_64_digest(body)

    @classmethod
    def from_bytes(cls, data: bytes, path: str) -> Manifest:
        if not data.startswith(_MAGIC) or xxh3_64_digest(data[:-8]) != data[-8:]:
            raise DataError(f"{path}: the snapshot's manifest is cut or altered; {REMEDY}")
        content = msgpack.unpackb(data[len(_MAGIC) : -8], unicode_errors="surrogateescape")
        if content["version"] != FORMAT_VERSION:
            raise DataError(
                f"{path}: the snapshot has format version {content['version']!r}, and this"
                f" release reads {FORMAT_VERSION}; upgrade input-pipeline"
            )
        manifest = cls(**{each.name: content[each.name] for each in fields(cls)})
        vars(manifest)["checksum"] = data[-8:]
        for name, _ in manifest.shards:
            if not SHARD_NAME.fullmatch(name):
                raise DataError(f"{path}: {name!r} is not the name of a shard")
        return manifest

    @cached_property
    def checksum(self) -> bytes:
        return self.to_bytes()[-8:]

    @cached_property
    def blocks(self) -> np.ndarray:
        return np.frombuffer(self.index, INDEX_ENTRY)

    @cached_property
    def first_rows(self) -> np.ndarray:
        """The number of rows before each block, and in all."""
        return offsets_of(self.blocks["rows"])

    @cached_property
    def first_bytes(self) -> np.ndarray:
        """Where each block starts, were the shards laid end to end."""
        return offsets_of(self.blocks["size"].astype(np.int64))

    @cached_property
    def first_blocks(self) -> np.ndarray:
        """The number of blocks before each shard."""
        return offsets_of(np.array([blocks for _, blocks in self.shards], np.int64))

    @cached_property
    def shard_sizes(self) -> dict[str, int]:
        sizes = np.diff(self.first_bytes[self.first_blocks]).tolist()
        return {name: size for (name, _), size in zip(self.shards, sizes, strict=True)}

    @property
    def rows(self) -> int:
        return int(self.first_rows[-1])

    @cached_property
    def borders_digest(self) -> str:
        """Snapshots that agree in this are shuffled alike."""
        return xxh3_64_hexdigest(self.first_rows.astype("<i8").tobytes(), self.value_bytes)
