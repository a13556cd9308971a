"""Verifying and removing snapshots."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from pipeline.columns.values import collected
from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.snapshot.format.directory import shard_sizes
from pipeline.snapshot.format.index import BlockReader, Index
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.format.shards import check_size
from pipeline.snapshot.store.store import LATEST, MANIFEST, Store, latest_in

_BLOCKS_A_TASK = 32


def faults_in(
    store: Store, manifest: Manifest, workers: Workers, advance: Callable[[int], None]
) -> list[DataError]:
    """Checks and decodes everything. Returns the first fault in each damaged file.

    `advance` is told of every few blocks that have been checked.
    """
    folder, faults = store.shards_read, dict[str, DataError]()

    def attempt(check: Callable[[], int | None]) -> int:
        try:
            return check() or 0
        except DataError as error:
            faults.setdefault(str(error).partition(".shard: ")[0], error)
            return 0

    def check_page(number: int) -> int:
        blocks = index.blocks_of(index.pages(np.array([number])))
        return _check_blocks(index.reader(blocks), np.arange(len(blocks.entries)), folder.path)

    def checks() -> Iterator[Callable[[], int]]:
        if manifest.version > 1:
            yield from (partial(check_page, number) for number in range(index.num_pages))
            return
        reader, numbers = index.reader(index.all_blocks()), np.arange(manifest.num_blocks)
        for start in range(0, len(numbers), _BLOCKS_A_TASK):
            yield partial(_check_blocks, reader, numbers[start:][:_BLOCKS_A_TASK], folder.path)

    index = Index(folder, manifest)
    for name, size in shard_sizes(folder, manifest).items():
        attempt(partial(check_size, folder, name, size))
    for blocks in workers.map(attempt, checks(), "verify"):
        advance(blocks)
    return list(faults.values())


def _check_blocks(reader: BlockReader, numbers: np.ndarray, path: str) -> int:
    rows = 0
    for count, columns in reader.decode(numbers):
        rows += count
        for column in columns.values():
            collected(column)
    if rows != reader.blocks.entries["rows"][numbers].sum():
        raise DataError(f"{path}: the blocks do not hold the rows that the index lists")
    return len(numbers)


def withdraw(store: Store) -> None:
    """Removes the manifest, which leaves the shards for a sweep."""
    store.folder.remove(MANIFEST)
    if latest_in(store.root) == store.fingerprint:
        store.root.remove(LATEST)
