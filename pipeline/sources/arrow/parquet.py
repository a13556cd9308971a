"""Parquet files."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of, span_indices
from pipeline.columns.table import CHUNK, EMPTY, PLACE, make_keys
from pipeline.engine.block import BLOCK_BYTES, Steps
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.stage import Request
from pipeline.errors import DataError
from pipeline.sources.arrow.columns import joined_batches, piece_of
from pipeline.sources.arrow.types import (
    chosen_names,
    column_kinds,
    common_type,
    field_at,
    import_arrow,
    is_decoded,
    path_to,
    plain_type,
)
from pipeline.sources.base import Joinable, Parser, Piece, SequentialSource
from pipeline.sources.files.finding import File, Files, is_url
from pipeline.sources.files.overlap import map_overlapped
from pipeline.sources.files.version import StoreError

# Part of the order of a shuffle, and so of saved state.
_PIECE_BYTES, _PIECE_ROWS = 1 << 20, 16_384
_WHOLE_GROUP_BYTES = 4 << 20
# This many pieces are decoded at once. Arrow's threads gain nothing on fewer, and more would cost
# memory in a shuffle, which has many row groups open.
_PIECES_DECODED = 4


@contextmanager
def _complaints(place: str) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except (import_arrow().ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{place}: cannot be read as Parquet: {str(error).strip()!r}") from None


@contextmanager
def _opened(file: File, footer: Any = None) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`, whose complaints become `DataError`s."""
    import_arrow()
    from pyarrow.parquet import ParquetFile

    # Given a path, Arrow reads without the GIL. A buffer keeps it from loading a whole row group at
    # once, and pages that are larger than the buffer are not copied through it.
    with (
        file.open() as stream,
        _complaints(file.path),
        ParquetFile(
            stream if is_url(file.path) else file.path,
            metadata=footer,
            buffer_size=BLOCK_BYTES if is_url(file.path) else 64 << 10,
            pre_buffer=False,
            page_checksum_verification=True,
        ) as reader,
    ):
        yield reader


def _footer_and_schema(file: File) -> tuple[Any, Any]:
    with _opened(file) as reader:
        return reader.metadata, reader.schema_arrow


@dataclass(frozen=True, eq=False, repr=False)
class Parquet(SequentialSource):
    """A chunk is a row group. A row's `PLACE` is its number in the file, from 0."""

    name = "read_parquet"
    files: Files
    names: tuple[str, ...] | None = None
    dtypes: Mapping[str, str] = field(default_factory=dict)
    skip_bad: bool = False

    def __post_init__(self) -> None:
        _ = self.kinds

    @cached_property
    def _opened_files(self) -> tuple[list[Any], list[Any]]:
        """The footer of each file, and the different schemas among them."""
        footers, schemas = [], []
        each = map_overlapped if any(is_url(file.path) for file in self.files) else map
        for footer, schema in each(_footer_and_schema, self.files):
            footers.append(footer)
            if schema not in schemas:
                schemas.append(schema)
        return footers, schemas

    @property
    def _footers(self) -> list[Any]:
        return self._opened_files[0]

    @cached_property
    def _fields(self) -> dict[str, list[Any]]:
        """For each column, its field in each of the schemas that has it."""
        schemas = self._opened_files[1]
        return {
            name: [field_at(each, path) for each in schemas if (path := path_to(each, name))]
            for name in chosen_names(self.files[0].path, schemas, self.names, self.dtypes)
        }

    @cached_property
    def _types(self) -> dict[str, Any]:
        return {name: common_type(map(plain_type, own)) for name, own in self._fields.items()}

    @cached_property
    def kinds(self) -> Kinds:
        return column_kinds(self._types, self.dtypes)

    def describe(self) -> Facts:
        return super().describe()._replace(from_arrow=True)

    def parameters(self) -> dict[str, Any]:
        # The key is there only for files that earlier releases read in another way.
        decoded = [name for name, own in self._fields.items() if any(map(is_decoded, own))]
        return ({"decoded": decoded} if decoded else {}) | super().parameters()

    @cached_property
    def _groups(self) -> list[tuple[int, int, int]]:
        """For each row group: its file, its number there, and the number of its first row."""
        groups = []
        for number, footer in enumerate(self._footers):
            rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
            firsts = offsets_of(np.array(rows, np.int64)).tolist()
            groups += [(number, group, firsts[group]) for group in range(len(rows)) if rows[group]]
        return groups

    @property
    def num_chunks(self) -> int:
        return len(self._groups)

    @property
    def length(self) -> int | None:
        return self.count_rows(self.chunks)

    def count_rows(self, chunks: range) -> int | None:
        groups = (self._groups[chunk] for chunk in chunks)
        sizes = (self._footers[number].row_group(group).num_rows for number, group, _ in groups)
        return None if self.skip_bad else sum(sizes)

    def stream(self, request: Request, chunk: int) -> Generator[Parser, None, None]:
        number, group, row = self._groups[chunk]
        sizes = self._footers[number].row_group(group)
        # Encoded, a column of few distinct values is far smaller than in memory.
        size = max(1, sizes.total_byte_size, sizes.num_rows * _PIECE_BYTES // _PIECE_ROWS)
        if size <= _WHOLE_GROUP_BYTES:  # Then any thread can decode it, and resuming need not.
            yield Joinable(self._whole_groups, number, chunk, size)
            return
        rows = max(1, _PIECE_BYTES * sizes.num_rows // size)
        # A large row group is decoded as one stream, so Arrow's threads share out its columns.
        threads = request.workers.size > 1
        pieces = _PIECES_DECODED * (2 if request.shuffle_seed is None else 1)
        with _opened(self.files[number], self._footers[number]) as reader:
            for batch in self._batches(reader, chunk, pieces * rows, threads):
                for start in range(0, len(batch), rows):
                    part = start, start + rows
                    yield Joinable(self._slices, (chunk, row, batch), part, _PIECE_BYTES // 2)
                row += len(batch)

    def steps(self, request: Request, state: Any) -> Steps:
        yield from super().steps(request, state)
        # Arrow's allocator keeps what it has freed, which may be far more than the last blocks
        # hold. After a shuffle or a snapshot has copied the input, nothing would use that again.
        import_arrow().default_memory_pool().release_unused()

    def _batches(self, reader: Any, chunk: int, rows: int, threads: bool) -> Iterator[Any]:
        number, group, _ = self._groups[chunk]
        with _complaints(f"{self.files[number].path}, row group {group}"):
            for batch in reader.iter_batches(rows, [group], list(self.kinds), use_threads=threads):
                self.files[number].check()
                yield batch

    def _whole_groups(self, number: int, chunks: list[int]) -> Piece:
        parts, error = [], None
        with _opened(self.files[number], self._footers[number]) as reader:
            try:
                for chunk in chunks:
                    row = self._groups[chunk][2]
                    for batch in self._batches(reader, chunk, 1 << 20, False):
                        parts.append((batch, chunk, row))
                        row += len(batch)
            except DataError as damage:
                error = damage
        piece = self._piece(parts) if parts else Piece(EMPTY)
        return piece._replace(error=piece.error or error)

    def _slices(self, whole: tuple[int, int, Any], slices: list[tuple[int, int]]) -> Piece:
        (chunk, row, batch), start, stop = whole, slices[0][0], slices[-1][1]
        return self._piece([(batch[start:stop], chunk, row + start)])

    def _piece(self, parts: list[tuple[Any, int, int]]) -> Piece:
        """Each part is a batch of one file, its chunk, and the number of its first row."""
        chunks, rows, sizes = np.array([(chunk, row, len(batch)) for batch, chunk, row in parts]).T
        keys = make_keys(np.repeat(chunks, sizes), span_indices(rows, sizes))
        batch = joined_batches([part[0] for part in parts])
        return piece_of(batch, self._types, self.dtypes, keys, self.locate, self.skip_bad)

    @cached_property
    def _file_numbers(self) -> np.ndarray:
        return np.array([number for number, _, _ in self._groups], np.int64)

    def file_of(self, chunks: Any) -> Any:
        return self._file_numbers[chunks]

    def locate(self, key: np.ndarray) -> str:
        return f"{self.files[self._groups[key[CHUNK]][0]].path}, row {key[PLACE]}"
