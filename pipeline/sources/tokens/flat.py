"""Files that hold one run of ids: bare, after llm.c's header, or as a `.npy` array."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass
from math import prod

import numpy as np

from pipeline.errors import DataError
from pipeline.sources.files.file import File
from pipeline.sources.files.paths import compression_of
from pipeline.sources.tokens.arrays import FileArray
from pipeline.sources.tokens.megatron import MAGIC

HEAD_BYTES = 1024
PIECE_TOKENS = 16_384  # A multiple of the usual row lengths, so that few rows span two pieces.
_LLM_C_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # By magic number and version.


@dataclass(frozen=True, eq=False)
class Flat:
    """Its documents are pieces of `width` tokens. The last may be shorter."""

    tokens: FileArray
    width: int = PIECE_TOKENS

    @classmethod
    def parse(cls, file: File, head: bytes, dtype: np.dtype | None) -> Flat:
        """`head` is the start of the file, and `dtype` that of a file that has no header."""
        magic, version, count = struct.unpack("<iiI", head[:12].ljust(12, b"\0"))
        shape: tuple[int, ...]
        if compression_of(file.path):
            raise DataError(f"{file.path}: token files are read in place, so decompress it first")
        if head.startswith(MAGIC):
            raise DataError(f"{file.path}: it is an index of Megatron, whose name must end in .idx")
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            offset, shape, dtype = _npy_header(file, head)
        elif (magic, version) in _LLM_C_DTYPES:
            offset, shape, dtype = HEAD_BYTES, (count,), np.dtype(_LLM_C_DTYPES[magic, version])
        elif any(magic == known for known, _ in _LLM_C_DTYPES):
            raise DataError(f"{file.path}: its llm.c header has the unknown version {version}")
        elif dtype is None:
            raise DataError(
                f"{file.path}: it has no header and no .idx file beside it, so its dtype is"
                " unknown; pass it, as in dtype='uint16' for nanoGPT's files"
            )
        else:
            offset, shape = 0, (-(-file.size // dtype.itemsize),)
        if file.size != (size := offset + prod(shape) * dtype.itemsize):
            raise DataError(
                f"{file.path}: has {file.size} bytes, but {prod(shape)} ids of {dtype.name} need"
                f" {size}, so it is cut short or holds something else"
            )
        width = shape[1] if len(shape) == 2 and shape[1] else PIECE_TOKENS
        return cls(FileArray(file, offset, prod(shape), dtype), width)

    @property
    def count(self) -> int:
        return -(-self.tokens.count // self.width)

    def spans(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = documents * self.width
        return starts, np.minimum(self.width, self.tokens.count - starts)


def _npy_header(file: File, head: bytes) -> tuple[int, tuple[int, ...], np.dtype]:
    stream, format = io.BytesIO(head), np.lib.format
    try:
        is_first = format.read_magic(stream) == (1, 0)
        read = format.read_array_header_1_0 if is_first else format.read_array_header_2_0
        shape, is_by_column, dtype = read(stream)
    except Exception as error:  # NumPy parses the header as Python, which can fail in many ways.
        raise DataError(f"{file.path}: its .npy header is damaged ({error!r})") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (is_by_column and len(shape) == 2):
        order = " in Fortran order" * is_by_column
        raise DataError(
            f"{file.path}: holds {dtype.name} of shape {shape}{order}, but token ids are integers"
            " in one dimension, or in two with a row for each example"
        )
    return stream.tell(), shape, dtype
