"""Megatron's `.idx` file, which says where each document lies in the `.bin` file beside it.

After its header come three arrays: each sequence's length in tokens (int32), each sequence's
offset in bytes (int64), and the number of each document's first sequence (int64), followed by the
number of sequences. Most files have one sequence for each document.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.errors import DataError
from pipeline.sources.files.file import File
from pipeline.sources.tokens.arrays import FileArray, PageCache

MAGIC, VERSION = b"MMIDIDX\0\0", 1
# The magic, the version, the dtype's code, and the lengths of the first and the third array.
HEADER = struct.Struct("<9sQBQQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LENGTH, NUMBER = np.dtype("<i4"), np.dtype("<i8")

_CHECKED_REMOTE_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Index:
    tokens: FileArray
    lengths: FileArray
    offsets: FileArray
    first_sequences: FileArray

    @classmethod
    def parse(cls, data: File, index: File, head: bytes, cache: PageCache) -> Index:
        """`head` is the start of the index. Nothing else is read."""
        if not head.startswith(MAGIC) or len(head) < HEADER.size:
            raise DataError(f"{index.path}: not an index of Megatron, or cut short in its header")
        _, version, code, sequences, borders = HEADER.unpack_from(head)
        if version != VERSION:
            raise DataError(f"{index.path}: has version {version}, and only {VERSION} can be read")
        if code not in DTYPES:
            raise DataError(f"{index.path}: its dtype has the code {code}, and is no integer type")
        arrays, offset = [], HEADER.size
        for count, dtype in ((sequences, LENGTH), (sequences, NUMBER), (borders, NUMBER)):
            arrays.append(FileArray(index, offset, count, dtype, np.dtype(np.int64), cache))
            offset += count * dtype.itemsize
        if index.size not in (offset, offset + sequences):  # Multimodal files add a byte for each.
            raise DataError(
                f"{index.path}: has {index.size} bytes, but its header calls for {offset}, so it is"
                " cut short or damaged"
            )
        stored = np.dtype(DTYPES[code])
        return cls(FileArray(data, 0, data.size // stored.itemsize, stored), *arrays)

    def ends(self) -> list[tuple[FileArray, np.ndarray, np.ndarray]]:
        """The spans that `check` and `count` read."""
        arrays = (self.lengths, self.offsets, self.first_sequences)
        return [(a, np.array([a.count - 1]), np.array([a.count])) for a in arrays if a.count]

    def check(self) -> None:
        """Raises unless the last sequence ends where the `.bin` file does."""
        data, size = self.tokens.file, 0
        if self.offsets.count:
            size = _last(self.offsets) + _last(self.lengths) * self.tokens.stored.itemsize
        if size != data.size:
            raise DataError(
                f"{data.path}: has {data.size} bytes, but {self.offsets.file.path} describes"
                f" {size}, so it is cut short or belongs to another index"
            )

    @cached_property
    def count(self) -> int:
        """The number of documents. If no writer marked their ends, each sequence is one."""
        borders = self.first_sequences
        is_marked = borders.count and _last(borders) == self.offsets.count
        return borders.count - 1 if is_marked else self.offsets.count

    def wanted(self, documents: np.ndarray) -> tuple[FileArray, np.ndarray, np.ndarray]:
        """The spans that `spans` reads first."""
        array = self.offsets if self.count == self.offsets.count else self.first_sequences
        return array, documents, documents + 2

    def spans(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each of these documents starts among the tokens, and its length."""
        borders = np.concatenate([documents, documents + 1])
        if self.count != self.offsets.count:
            borders = self.first_sequences.take(borders)
        inside = (borders >= 0) & (borders < self.offsets.count)
        places = np.where(borders == self.offsets.count, self.tokens.file.size, -1)
        places[inside] = self.offsets.take(borders[inside])
        (starts, stops), rest = np.divmod(places.reshape(2, -1), self.tokens.stored.itemsize)
        wrong = (starts < 0) | (stops < starts) | (stops > self.tokens.count) | rest.any(axis=0)
        wrong |= (documents == 0) & (starts != 0)
        # The lengths repeat what the offsets say, so a large remote index is spared those requests.
        is_cheap = self.lengths.location == "disk" or self.lengths.file.size < _CHECKED_REMOTE_BYTES
        if is_cheap and self.count == self.offsets.count:
            wrong |= self.lengths.take(documents) != stops - starts
        if wrong.any():
            raise DataError(
                f"{self.offsets.file.path}, document {documents[wrong.argmax()]}: its offset and"
                f" its length do not fit {self.tokens.file.path}, so the index is damaged"
            )
        return starts, stops - starts


def _last(array: FileArray) -> int:
    return int(array.span(array.count - 1, array.count)[0])
