"""Verifying and removing snapshots."""

from collections.abc import Iterator

import numpy as np

from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.format.shards import ShardReader
from pipeline.snapshot.store.store import LATEST, MANIFEST, Store, latest_in

_BLOCKS_A_TASK = 32


def verify_shard(store: Store, manifest: Manifest, shard: int, workers: Workers) -> Iterator[int]:
    """Checks and decodes every block, and yields the bytes read. Raises `DataError` at a fault."""
    reader = ShardReader(store.shards_read, manifest)
    first, stop = manifest.first_blocks[shard : shard + 2].tolist()

    def verify(start: int) -> int:
        end = min(start + _BLOCKS_A_TASK, stop)
        rows = sum(count for count, _ in reader.decode(np.arange(start, end)))
        if rows != manifest.first_rows[end] - manifest.first_rows[start]:
            path = store.shards_read.path_of(manifest.shards[shard][0])
            raise DataError(f"{path}: its blocks do not hold the rows that the manifest lists")
        return int(manifest.first_bytes[end] - manifest.first_bytes[start])

    return workers.map(verify, range(first, stop, _BLOCKS_A_TASK), "verify")


def withdraw(store: Store) -> None:
    """Removes the manifest, which leaves the shards for a sweep."""
    store.folder.remove(MANIFEST)
    if latest_in(store.root) == store.fingerprint:
        store.root.remove(LATEST)
