"""Reads blocks from the shards, checks them and decodes them."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.engine.values import Column
from pipeline.errors import DataError
from pipeline.snapshot.blocks import decode_blocks
from pipeline.snapshot.compression import decompressor
from pipeline.snapshot.folders import Folder, ReadRange
from pipeline.snapshot.manifest import REMEDY, Manifest
from pipeline.snapshot.store import check_size

_OPEN_SHARDS = 64


class ShardReader:
    """For one pass, on any threads. Its files close when it is dropped."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._opened = lru_cache(_OPEN_SHARDS)(partial(_open_shard, folder, manifest))

    def decode(self, numbers: np.ndarray) -> Iterator[tuple[int, dict[str, Column]]]:
        """The rows of these blocks, in one table unless their columns' types differ."""
        decompress = decompressor(self._manifest.compression)
        return decode_blocks([decompress(block) for block in self.checked(numbers)])

    def checked(self, numbers: np.ndarray) -> Iterator[memoryview]:
        """The blocks as they are stored. Neighbours are fetched in one go."""
        manifest = self._manifest
        shards = np.searchsorted(manifest.first_blocks, numbers, "right") - 1
        origins = manifest.first_bytes[manifest.first_blocks[shards]]
        starts = (manifest.first_bytes[numbers] - origins).tolist()
        stops = (manifest.first_bytes[numbers + 1] - origins).tolist()
        checksums = manifest.blocks["checksum"][numbers].tolist()
        breaks = np.flatnonzero((np.diff(numbers) != 1) | (np.diff(shards) != 0)) + 1
        for first, end in pairwise([0, *breaks.tolist(), len(numbers)]):
            name, origin = manifest.shards[shards[first]][0], starts[first]
            try:
                data = memoryview(self._opened(name)(origin, stops[end - 1] - origin))
            except FileNotFoundError:
                check_size(self._folder, name, manifest.shard_sizes[name])
                raise
            for i in range(first, end):
                block = data[starts[i] - origin : stops[i] - origin]
                if xxh3_64_intdigest(block) != checksums[i]:
                    raise DataError(
                        f"{self._folder.path_of(name)}: the block at byte {starts[i]} is cut or"
                        f" altered (its checksum differs); {REMEDY}"
                    )
                yield block


def _open_shard(folder: Folder, manifest: Manifest, name: str) -> ReadRange:
    check_size(folder, name, manifest.shard_sizes[name])
    return folder.range_reader(name)
