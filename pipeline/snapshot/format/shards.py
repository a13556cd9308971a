"""Reads blocks from the shards, checks them and decodes them."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.columns.values import LazyColumn
from pipeline.errors import DataError
from pipeline.snapshot.format.blocks import decode_blocks
from pipeline.snapshot.format.compression import decompressor
from pipeline.snapshot.format.manifest import REMEDY, Manifest
from pipeline.snapshot.store.folders import Folder, ReadRanges
from pipeline.snapshot.store.store import check_size

_OPEN_SHARDS = 64


class ShardReader:
    """For one pass, on any threads. Its files close when it is dropped."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._opened = lru_cache(_OPEN_SHARDS)(partial(_open_shard, folder, manifest))

    def decode(
        self, numbers: np.ndarray, lazily: bool = False
    ) -> Iterator[tuple[int, dict[str, LazyColumn]]]:
        """The rows of these blocks, in one table unless their columns' types differ."""
        decompress = decompressor(self._manifest.compression)
        return decode_blocks([decompress(block) for block in self.checked(numbers)], lazily)

    def checked(self, numbers: np.ndarray) -> Iterator[memoryview]:
        """The blocks as they are stored, in the order given."""
        manifest, blocks = self._manifest, dict[int, memoryview]()
        ordered = np.sort(numbers)
        shards = np.searchsorted(manifest.first_blocks, ordered, "right") - 1
        for shard in dict.fromkeys(shards.tolist()):
            own = ordered[shards == shard]
            blocks.update(zip(own.tolist(), self._in_shard(shard, own), strict=True))
        return map(blocks.__getitem__, numbers.tolist())

    def _in_shard(self, shard: int, numbers: np.ndarray) -> Iterator[memoryview]:
        manifest, name = self._manifest, self._manifest.shards[shard][0]
        origin = manifest.first_bytes[manifest.first_blocks[shard]]
        starts = (manifest.first_bytes[numbers] - origin).tolist()
        stops = (manifest.first_bytes[numbers + 1] - origin).tolist()
        checksums = manifest.blocks["checksum"][numbers].tolist()
        # Neighbours are fetched as one range.
        breaks = np.flatnonzero(np.diff(numbers) != 1) + 1
        runs = list(pairwise([0, *breaks.tolist(), len(numbers)]))
        try:
            read = self._opened(name)
            fetched = read(
                [starts[first] for first, _ in runs], [stops[end - 1] for _, end in runs]
            )
        except FileNotFoundError:
            check_size(self._folder, name, manifest.shard_sizes[name])
            raise
        for (first, end), data in zip(runs, fetched, strict=True):
            view = memoryview(data)
            for i in range(first, end):
                block = view[starts[i] - starts[first] : stops[i] - starts[first]]
                if xxh3_64_intdigest(block) != checksums[i]:
                    raise DataError(
                        f"{self._folder.path_of(name)}: the block at byte {starts[i]} is cut or"
                        f" altered (its checksum differs); {REMEDY}"
                    )
                yield block


def _open_shard(folder: Folder, manifest: Manifest, name: str) -> ReadRanges:
    check_size(folder, name, manifest.shard_sizes[name])
    return folder.range_reader(name)
