"""Reading vocabulary files."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from pipeline.errors import DataError

FilePath = str | os.PathLike[str]


def read_lines(path: FilePath) -> list[str]:
    """The lines of a UTF-8 file, without line ends, byte-order mark or blank lines at the end."""
    content = Path(path).read_bytes()
    try:
        text = content.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"{path}, line {line}: not UTF-8 ({error.reason}); save the vocabulary as UTF-8"
        ) from None
    # Pieces may be any other character that `splitlines` would take for the end of a line.
    return text.replace("\r\n", "\n").rstrip("\n").split("\n")


def require_tokens(path: FilePath, vocabulary: Iterable[str], tokens: Iterable[str]) -> None:
    missing = set(tokens).difference(vocabulary)
    if missing:
        raise DataError(
            f"{path}: no line holds {' or '.join(sorted(missing))}; "
            "a vocabulary is UTF-8 text with one token a line, and includes its special tokens"
        )


def digest(content: bytes | Iterable[str]) -> str:
    """A hash that tells one vocabulary from another."""
    if not isinstance(content, bytes):
        content = "\n".join(content).encode()
    return hashlib.sha256(content).hexdigest()
