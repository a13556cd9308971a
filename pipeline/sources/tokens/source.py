"""Token files as sources. Their tables hold addresses and lengths, and no ids until the gather."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pipeline.columns.scattered import Scattered
from pipeline.columns.spans import offsets_of
from pipeline.columns.table import CHUNK, PLACE, Columns, make_keys
from pipeline.engine.block import BLOCK_BYTES
from pipeline.engine.facts import Kinds
from pipeline.errors import DataError
from pipeline.sources.arrays import ChunkedRows
from pipeline.sources.base import Piece, Source, chunk_size
from pipeline.sources.files.chunked import ChunkedFiles
from pipeline.sources.files.finding import Files
from pipeline.sources.tokens.arrays import ID, FileArray, PageCache, fetch_ahead
from pipeline.sources.tokens.finding import has_indexes, open_parts
from pipeline.sources.tokens.flat import Flat
from pipeline.sources.tokens.megatron import Index

_SCAN_TOKENS = 1 << 20
_SCAN_PAGE_BYTES = 256 << 10


def token_source(files: Files, dtype: str | None, eos_id: int | None) -> Source:
    is_split = eos_id is not None and not has_indexes(files)
    source = (SplitTokens if is_split else IndexedTokens)(files, dtype, eos_id)
    _ = source.parts  # A bad file is reported now.
    return source


@dataclass(frozen=True, eq=False, repr=False)
class _Tokens(Source):
    name = "read_tokens"
    files: Files
    dtype: str | None = None
    eos_id: int | None = None

    @property
    def kinds(self) -> Kinds:
        return {"ids": "sequence"}

    @cached_property
    def parts(self) -> list[Index | Flat]:
        parts = open_parts(self.files, self.dtype)
        if self.eos_id is not None:
            _check_eos(parts, self.eos_id)
        return parts

    @cached_property
    def num_tokens(self) -> int:
        return sum(part.tokens.count for part in self.parts)


def _check_eos(parts: Sequence[Index | Flat], eos_id: int) -> None:
    indexed = next((part for part in parts if isinstance(part, Index) and part.tokens.count), None)
    for part in parts:
        path, limits = part.tokens.file.path, np.iinfo(part.tokens.stored)
        if eos_id > limits.max:
            raise DataError(f"{path}: holds {limits.dtype.name}, in which {eos_id} does not fit")
        if indexed and isinstance(part, Flat):
            raise DataError(
                f"{path}: it has no .idx file, but {indexed.tokens.file.path} has; to split it at"
                " eos_id, read it with a read_tokens of its own"
            )
    tokens = indexed.tokens if indexed else None
    if tokens and (last := tokens.span(tokens.count - 1, tokens.count)[0]) != eos_id:
        raise DataError(
            f"{tokens.file.path}: its last document ends in {last}, but eos_id is {eos_id}; its"
            " index already says where documents end, so leave eos_id out"
        )


def _table(
    arrays: Sequence[FileArray], spans: Sequence[tuple[np.ndarray, np.ndarray]]
) -> Scattered:
    """The spans of each array in turn."""
    columns = [Scattered([array], *each) for array, each in zip(arrays, spans, strict=True)]
    return columns[0] if len(columns) == 1 else Scattered.concatenate(columns)


class IndexedTokens(_Tokens, ChunkedRows):
    """Its documents, numbered through the files, are found without reading any ids."""

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return offsets_of(np.array([part.count for part in self.parts]))

    @property
    def num_rows(self) -> int:
        return int(self._first_rows[-1])

    @property
    def length(self) -> int:
        return self.num_rows

    def rows_in(self, size: int) -> int:
        return size * self.num_rows // max(1, self.num_tokens * ID.itemsize + 32 * self.num_rows)

    @property
    def chunks_per_block(self) -> int:
        return max(1, self.rows_in(8 * BLOCK_BYTES) // self.chunk_rows)

    def read(self, chunks: np.ndarray) -> Piece:
        rows, keys = self.rows_and_keys(chunks)
        return Piece(Columns({"ids": self._ids(rows)}, keys))

    def slice(self, start: int, stop: int) -> Columns:
        rows = np.arange(start, stop)
        return Columns({"ids": self._ids(rows)}, make_keys(rows // self.chunk_rows, rows))

    def _ids(self, rows: np.ndarray) -> Scattered:
        if not len(rows):
            return Scattered([self.parts[0].tokens], rows, rows)
        numbers = np.searchsorted(self._first_rows, rows, "right") - 1
        order = np.argsort(numbers, kind="stable")
        used, firsts = np.unique(numbers[order], return_index=True)
        documents = np.split((rows - self._first_rows[numbers])[order], firsts[1:])
        wanted = list(zip([self.parts[number] for number in used], documents, strict=True))
        fetch_ahead(part.wanted(own) for part, own in wanted if isinstance(part, Index))
        ids = _table([part.tokens for part, _ in wanted], [part.spans(own) for part, own in wanted])
        return ids if len(used) == 1 else ids[np.argsort(order)]

    def locate(self, key: np.ndarray) -> str:
        number = np.searchsorted(self._first_rows, key[PLACE], "right") - 1
        document = key[PLACE] - self._first_rows[number]
        return f"{self.parts[number].tokens.file.path}, document {document}"


class SplitTokens(_Tokens, ChunkedFiles):
    """A document ends after `eos_id`, or with its file.

    A chunk is the documents that start in a range of tokens. A document's `PLACE` is its start.
    """

    @cached_property
    def _arrays(self) -> list[FileArray]:
        # Remote ids are fetched to find the documents, and the cache keeps them for the gather.
        cache = PageCache(_SCAN_PAGE_BYTES)
        return [replace(part.tokens, cache=cache) for part in self.parts]

    @cached_property
    def _chunk_tokens(self) -> int:
        return chunk_size(self.num_tokens, 64, 16 << 10)

    def chunks_by_part(self) -> np.ndarray:
        return -(-np.array([array.count for array in self._arrays]) // self._chunk_tokens)

    @property
    def chunks_per_block(self) -> int:
        return max(1, _SCAN_TOKENS // self._chunk_tokens)

    def read(self, chunks: np.ndarray) -> Piece:
        numbers, firsts, stops = self.runs_in(chunks)
        arrays = [self._arrays[number] for number in numbers]
        runs = list(
            zip(arrays, firsts * self._chunk_tokens, stops * self._chunk_tokens, strict=True)
        )
        fetch_ahead((array, np.array([first]), np.array([stop])) for array, first, stop in runs)
        spans = [self._documents(*run) for run in runs]
        starts = np.concatenate([each for each, _ in spans])
        first_chunks = np.repeat(self.first_chunks[numbers], [len(each) for each, _ in spans])
        keys = make_keys(first_chunks + starts // self._chunk_tokens, starts)
        ids = _table(arrays, spans) if len(starts) else Scattered(arrays[:1], starts, starts)
        return Piece(Columns({"ids": ids}, keys))

    def _documents(self, array: FileArray, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The starts and lengths of the documents that start in a range of tokens."""
        stop, origin = min(stop, array.count), max(first - 1, 0)
        seen, step = min(stop + 2048, array.count), 8192  # The last one most likely ends in these.
        borders = origin + 1 + np.flatnonzero(array.span(origin, seen) == self.eos_id)
        borders = borders if first else np.r_[0, borders]
        count = np.searchsorted(borders, stop)
        while count and len(borders) == count:
            if seen == array.count:
                borders = np.r_[borders, seen]
                break
            more = array.span(seen, min(seen + step, array.count))
            borders = np.r_[borders, seen + 1 + np.flatnonzero(more == self.eos_id)[:1]]
            seen, step = seen + len(more), min(4 * step, _SCAN_TOKENS)
        return borders[:count], np.diff(borders[: count + 1])

    @cached_property
    def _first_rows(self) -> np.ndarray:
        """The number of the first document of each block. Finding them reads every id once."""
        blocks = range(-(-self.num_chunks // self.chunks_per_block))
        return offsets_of(np.array([len(self._block(number)) for number in blocks], np.int64))

    def _block(self, first: int, last: int | None = None) -> Columns:
        size = self.chunks_per_block
        stop = min(((first if last is None else last) + 1) * size, self.num_chunks)
        return self.read(np.arange(first * size, stop)).table

    @property
    def length(self) -> int:
        return int(self._first_rows[-1])

    def slice(self, start: int, stop: int) -> Columns | None:
        if start >= stop:
            return None
        first, last = np.searchsorted(self._first_rows, [start, stop - 1], "right") - 1
        before = int(self._first_rows[first])
        return self._block(first, last).take(np.arange(start, stop) - before)

    def locate(self, key: np.ndarray) -> str:
        return f"{self.files[self.part_of(key[CHUNK])].path}, the document at token {key[PLACE]}"
