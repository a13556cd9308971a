"""Pages: the index is stored in pieces, so that no reader needs all of it.

A page has the records of some consecutive blocks, and a table of where those blocks lie.
"""

import re
from collections.abc import Iterable

import msgpack
import numpy as np
from xxhash import xxh3_64_intdigest

from pipeline.columns.spans import offsets_of
from pipeline.errors import DataError

# These are part of the order of a large snapshot's shuffle.
PAGE_BLOCKS = 128
CHUNK_ROWS = 64

_SHARD_NAME = re.compile(r"[0-9a-f]{16}(-[0-9a-f]+)+\.shard")

# What a page's table says of each block.
TABLE_ENTRY = np.dtype(
    [("rows", "<u4"), ("size", "<u4"), ("checksum", "<u8"), ("shard", "<u2"), ("offset", "<u8")]
)
# What the manifest or the directory says of each page.
PAGE_ENTRY = np.dtype(
    [
        ("shard", "S64"),
        ("offset", "<i8"),
        ("size", "<i8"),
        ("checksum", "<u8"),
        ("first_row", "<i8"),
        ("first_chunk", "<i8"),
        ("table_size", "<u4"),
        ("blocks", "<u4"),
        ("rows", "<u4"),
        ("chunks", "<u4"),
    ]
)


class NewPage:
    """A page that is being filled."""

    def __init__(self) -> None:
        self._records: list[bytes] = []
        self._entries: list[tuple[int, ...]] = []
        self._shards: dict[str, int] = {}

    @property
    def is_full(self) -> bool:
        return len(self._records) >= PAGE_BLOCKS

    def add(self, rows: int, record: bytes, shard: str, offset: int) -> None:
        """Adds a block whose units are placed from `offset` in `shard`."""
        number = self._shards.setdefault(shard, len(self._shards))
        self._entries.append((rows, len(record), xxh3_64_intdigest(record), number, offset))
        self._records.append(record)

    def _table(self) -> bytes:
        return msgpack.packb([list(self._shards), np.array(self._entries, TABLE_ENTRY).tobytes()])

    def content(self) -> bytes:
        return b"".join([*self._records, self._table()]) if self._records else b""

    def entry(self, shard: str, offset: int) -> bytes:
        """The `PAGE_ENTRY` for this page at that place. `numbered_pages` completes it."""
        table, rows = self._table(), [entry[0] for entry in self._entries]
        place = (shard, offset, sum(map(len, self._records)) + len(table))
        counts = (len(rows), sum(rows), sum(-(-count // CHUNK_ROWS) for count in rows))
        entry = (*place, xxh3_64_intdigest(table), 0, 0, len(table), *counts)
        return np.array(entry, PAGE_ENTRY).tobytes()


def numbered_pages(entries: Iterable[bytes]) -> bytes:
    """The entries end to end, each with the number of rows and of chunks before its page."""
    pages = np.frombuffer(bytearray().join(entries), PAGE_ENTRY)
    pages["first_row"] = offsets_of(pages["rows"])[:-1]
    pages["first_chunk"] = offsets_of(pages["chunks"])[:-1]
    return pages.tobytes()


def check_shard_names(names: Iterable[str], path: str) -> None:
    """A snapshot from elsewhere must not make us open or remove other files."""
    for name in names:
        if not _SHARD_NAME.fullmatch(name):
            raise DataError(f"{path}: {name!r} is not the name of a shard")
