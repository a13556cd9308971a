"""A file as a stream of bytes: decompressed, and for text turned into UTF-8."""

import codecs
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import PurePath
from typing import IO

from pipeline.errors import DataError
from pipeline.sources.files import File

_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstandard"}


def is_compressed(file: File) -> bool:
    return PurePath(file.path).suffix.lower() in _MODULES


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


@contextmanager
def open_utf8(file: File, encoding: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        stream = stack.enter_context(file.open())
        if module := _MODULES.get(PurePath(file.path).suffix.lower()):
            stream = stack.enter_context(import_module(module).open(stream, "rb"))
        try:
            if not is_utf8(encoding):
                stream = codecs.EncodedFile(stream, "utf-8", encoding)  # type: ignore[assignment]
            else:
                stream = io.BufferedReader(stream)
            yield stream
        except (OSError, EOFError, UnicodeError) as error:
            raise DataError(f"{file.path}: {error}") from error
