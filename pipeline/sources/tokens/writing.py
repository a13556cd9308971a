"""Writing Megatron's pair of files, in memory that does not grow with the corpus."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.errors import DataError
from pipeline.sources.tokens.megatron import DTYPES, HEADER, LENGTH, MAGIC, NUMBER, VERSION

CODES = {np.dtype(name): code for code, name in DTYPES.items()}
_NARROW, _WIDE = np.dtype("<u2"), np.dtype("<i4")
_STEP = 1 << 20


def write_pair(
    blocks: Iterable[tuple[np.ndarray, np.ndarray]], data: Path, index: Path, dtype: np.dtype | None
) -> int:
    """Writes blocks of ids and their documents' lengths, and returns the number of documents.

    Without a `dtype`, the ids are uint16 if they all fit, and otherwise int32.
    """
    stored, count = _NARROW if dtype is None else dtype, 0
    limit = min(np.iinfo(_WIDE if dtype is None else dtype).max, np.iinfo(_WIDE).max)
    with data.open("w+b") as tokens, tempfile.TemporaryFile(dir=index.parent) as all_lengths:
        for ids, lengths in blocks:
            least, most = (int(ids.min()), int(ids.max())) if len(ids) else (0, 0)
            if least < 0 or most > limit:
                place = int(ids.argmin() if least < 0 else ids.argmax())
                row = count + np.searchsorted(lengths.cumsum(), place, "right")
                raise DataError(
                    f"write_tokens: example {row} holds {ids[place]}, but the file can hold ids"
                    f" from 0 to {limit} only"
                )
            if most > np.iinfo(stored).max:
                _widen(tokens)
                stored = _WIDE
            tokens.write(np.ascontiguousarray(ids, stored).data)
            all_lengths.write(lengths.astype(LENGTH).data)
            count += len(lengths)
        _sync(tokens)
        _write_index(index, all_lengths, count, stored)
    return count


def _widen(tokens: IO[bytes]) -> None:
    """Widens the ids in place. It starts at the end, so that none is overwritten unread."""
    count = tokens.tell() // _NARROW.itemsize
    for start in reversed(range(0, count, _STEP)):
        tokens.seek(start * _NARROW.itemsize)
        ids = np.frombuffer(tokens.read(min(_STEP, count - start) * _NARROW.itemsize), _NARROW)
        tokens.seek(start * _WIDE.itemsize)
        tokens.write(ids.astype(_WIDE).data)
    tokens.seek(count * _WIDE.itemsize)


def _write_index(path: Path, all_lengths: IO[bytes], count: int, stored: np.dtype) -> None:
    def lengths() -> Iterator[np.ndarray]:
        all_lengths.seek(0)
        while data := all_lengths.read(_STEP * LENGTH.itemsize):
            yield np.frombuffer(data, LENGTH)

    with path.open("wb") as index:
        index.write(HEADER.pack(MAGIC, VERSION, CODES[stored], count, count + 1))
        for part in lengths():
            index.write(part.data)
        end = 0
        for part in lengths():
            offsets = end + offsets_of(part.astype(np.int64)) * stored.itemsize
            index.write(offsets[:-1].astype(NUMBER).data)
            end = offsets[-1]
        for start in range(0, count + 1, _STEP):
            index.write(np.arange(start, min(start + _STEP, count + 1), dtype=NUMBER).data)
        _sync(index)


def _sync(stream: IO[bytes]) -> None:
    stream.flush()
    os.fsync(stream.fileno())
