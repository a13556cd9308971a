"""How a snapshot is written and read. None of it changes the rows or their order."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from pipeline.engine.checks import whole
from pipeline.sources.files.finding import PathLike, is_url

DEFAULT_SHARD_BYTES = 1 << 30
DEFAULT_EXPIRY_SECONDS = 300.0


class WriteOptions(NamedTuple):
    compression: str = "zstd"
    shard_size_bytes: int = DEFAULT_SHARD_BYTES
    threads: int | None = None  # None shares the iterator's.
    buffer_size: int | None = None


class ReadOptions(NamedTuple):
    threads: int | None = None
    buffer_size: int | None = None


def setting(name: str, value: Any, least: int = 1) -> int | None:
    """None for the default, which TensorFlow spells -1."""
    return None if value is None or value == -1 else whole(name, value, least)


def pinned(path: PathLike) -> str:
    """A URL or an absolute path, so that a later change of directory does not matter."""
    if not (path := os.fspath(path).removeprefix("file://")):
        raise ValueError("a snapshot's path must not be empty")
    return path.rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def pinned_prefix(prefix: PathLike) -> str:
    return pinned(prefix) if os.fspath(prefix) else ""


def read_options(num_reader_threads: int | None, reader_buffer_size: int | None) -> ReadOptions:
    return ReadOptions(
        setting("num_reader_threads", num_reader_threads, 0),
        setting("reader_buffer_size", reader_buffer_size),
    )


def buffered(buffer_size: int | None, rows: Callable[[Any], int]) -> Callable[[Any], float] | None:
    """The `share` for `Workers.map` that keeps about `buffer_size` rows in flight."""
    return (lambda item: max(rows(item), 1) / buffer_size) if buffer_size else None
