"""The `sentencepiece` library, taking and giving columns."""

from __future__ import annotations

from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.spans import offsets_of
from pipeline.engine.pool import default_threads, run_all

# The library starts threads for every list, which takes as long as encoding a few sentences.
_FEW_TEXTS, _FEW_BYTES = 16, 2000
# NumPy pays more for each row than `bytes.join`, but copies without the GIL and into huge pages.
_MANY_IDS, _LONG_ROW = 1 << 20, 500
_MOST_THREADS = 1024  # This is the library's own limit. It holds no GIL, so it can use every CPU.


def library_threads() -> int:
    return max(default_threads(_MOST_THREADS), 1)


class SpmLibrary:
    """A loaded model. Texts are `str` or `bytes`."""

    def __init__(self, content: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self.processor: Any = SentencePieceProcessor(return_type="numpy")
        self.processor.load_from_serialized_proto(content)
        self.normalize = self.processor.normalize

    def encode(self, text: str | bytes) -> np.ndarray:
        return self.processor.encode(text).copy()  # The library's own array is read-only.

    def encode_list(self, texts: list[Any], threads: int = 1) -> Ragged:
        if len(texts) < _FEW_TEXTS and sum(map(len, texts)) < _FEW_BYTES:
            return _joined(list(map(self.processor.encode, texts)))
        return _joined(self.processor.encode(texts, num_threads=threads), threads)

    def best_paths(self, texts: list[Any], most: int) -> tuple[Ragged, np.ndarray]:
        """The `most` best ways to cut each text, and how many each text has."""
        paths = self.processor.nbest_encode(texts, nbest_size=most)
        counts = np.fromiter(map(len, paths), np.int64, len(paths))
        return _joined(list(chain.from_iterable(paths))), counts


def _joined(rows: list[Any], threads: int = 1) -> Ragged:
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    if offsets[-1] < max(_MANY_IDS, _LONG_ROW * len(rows)):
        return Ragged(np.frombuffer(bytearray().join(rows), np.int32), offsets)
    values = np.empty(offsets[-1], np.int32)
    borders = sorted({len(rows) * part // threads for part in range(threads + 1)})
    copies = [
        partial(np.concatenate, rows[a:b], out=values[offsets[a] : offsets[b]])
        for a, b in pairwise(borders)
    ]
    run_all(copies, threads)
    return Ragged(values, offsets)
