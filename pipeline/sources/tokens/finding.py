"""Finding token files, and pairing each `.bin` file with its `.idx`."""

import os
from collections.abc import Iterator

import numpy as np

from pipeline.errors import DataError
from pipeline.sources.files.file import File, read_starts
from pipeline.sources.files.finding import Files, Patterns, files_at
from pipeline.sources.files.paths import with_ending
from pipeline.sources.tokens.arrays import PageCache, fetch_ahead
from pipeline.sources.tokens.flat import HEAD_BYTES, Flat
from pipeline.sources.tokens.megatron import Index

_INDEX_PAGE_BYTES = 32 << 10


def find_token_files(patterns: Patterns) -> Files:
    """Each file of ids, followed by its index if it has one."""
    listed = [patterns] if isinstance(patterns, str | os.PathLike) else list(patterns)
    paths = [os.fspath(each) for each in listed]
    # Megatron names a pair of files by what comes before their endings.
    prefixed = {path: with_ending(path, "", ".bin") for path in paths if not _is_paired(path)}
    existing = files_at([*prefixed, *prefixed.values()])
    is_prefix = {
        path for path, data in prefixed.items() if data in existing and path not in existing
    }
    found = Files.find([prefixed[path] if path in is_prefix else path for path in paths], (".idx",))
    known = {file.path: file for file in found}
    others = (_partner(file.path) for file in found if _is_paired(file.path))
    partners = known | files_at([path for path in others if path not in known])

    def paired() -> Iterator[File]:
        for file in found:
            partner = partners.get(_partner(file.path)) if _is_paired(file.path) else None
            if not _is_index(file):
                yield from (file, partner) if partner else (file,)
            elif not partner:
                raise DataError(f"{file.path}: its tokens, {_partner(file.path)}, are missing")
            elif partner.path not in known:
                yield from (partner, file)

    return Files(paired())


def _is_paired(path: str) -> bool:
    return path.endswith((".bin", ".idx"))


def _is_index(file: File) -> bool:
    return file.path.endswith(".idx")


def _partner(path: str) -> str:
    return with_ending(path, path[-4:], ".idx" if path.endswith(".bin") else ".bin")


def has_indexes(files: Files) -> bool:
    return any(map(_is_index, files))


def open_parts(files: Files, dtype: str | None) -> list[Index | Flat]:
    """Reads the headers of what `find_token_files` found, and checks them against the sizes."""
    pairs = [
        (file, after if after and _is_index(after) else None)
        for file, after in zip(files, [*files[1:], None], strict=True)
        if not _is_index(file)
    ]
    heads = read_starts([index or data for data, index in pairs], HEAD_BYTES)
    given, cache = None if dtype is None else np.dtype(dtype), PageCache(_INDEX_PAGE_BYTES)
    parts = [
        Index.parse(data, index, head, cache) if index else Flat.parse(data, head, given)
        for (data, index), head in zip(pairs, heads, strict=True)
    ]
    for part in parts:
        if given is not None and part.tokens.stored != given:
            raise DataError(
                f"{part.tokens.file.path}: its header or index says that it holds"
                f" {part.tokens.stored.name}, but dtype is {given.name}; leave dtype out"
            )
    indexes = [part for part in parts if isinstance(part, Index)]
    for first in range(0, len(indexes), 512):  # In groups that the cache can hold.
        group = indexes[first : first + 512]
        fetch_ahead(span for index in group for span in index.ends())
        for index in group:
            index.check()
            _ = index.count
    return parts
