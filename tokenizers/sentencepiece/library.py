"""The `sentencepiece` library, taking and giving columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns import Ragged
from pipeline.tokenizers.threads import default_threads

# The binding's arguments for no BOS, no EOS and no reversing, and before them for no sampling.
_BARE = (False, False, False)
_PLAIN = (False, 0, 0.0, *_BARE)
# The library starts threads for every list, which takes as long as encoding a few sentences.
_FEW_TEXTS, _FEW_BYTES = 32, 2000
_MOST_THREADS = 1024  # Its own limit. It holds no GIL, so it can use every CPU.


def library_threads() -> int:
    return default_threads(_MOST_THREADS)


class _Calls(NamedTuple):
    """Ways to encode that give buffers of int32: one text, a list, and the n best of one text."""

    one: Callable[..., Any]
    many: Callable[..., Any]
    best: Callable[..., Any]


class SpmLibrary:
    """A loaded model. Texts are `str` or `bytes`."""

    def __init__(self, content: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self.processor: Any = SentencePieceProcessor(return_type="numpy")
        self.processor.load_from_serialized_proto(content)
        self.normalize = self.processor.normalize
        self._one, self._many, self._best = _calls_of(self.processor)

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._one(text, *_PLAIN))

    def encode_list(self, texts: list[Any], *, in_parallel: bool = False) -> Ragged:
        if len(texts) < 2 or (len(texts) < _FEW_TEXTS and sum(map(len, texts)) < _FEW_BYTES):
            return _joined([self._one(text, *_PLAIN) for text in texts])
        threads = library_threads() if in_parallel else 1
        return _joined(self._many(texts, threads, None, *_PLAIN))

    def best_paths(self, texts: list[Any], most: int) -> tuple[Ragged, np.ndarray]:
        """The `most` best ways to cut each text, and how many each text has."""
        paths = [self._best(text, most, *_BARE) for text in texts]
        counts = np.fromiter(map(len, paths), np.int64, len(paths))
        return _joined(list(chain.from_iterable(paths))), counts


def _calls_of(processor: Any) -> _Calls:
    """The Python wrapper adds a fifth to a sentence's time, so these go round it if they can."""
    with suppress(AttributeError, TypeError):  # The binding is private, and may change.
        binding = processor._processor
        calls = _Calls(
            binding._EncodeAsBuffer, binding._EncodeAsBufferBatch, binding._NBestEncodeAsBuffer
        )
        calls.many([], 1, None, *_PLAIN)
        if bytes(calls.one("a test", *_PLAIN)) == processor.encode("a test").tobytes():
            return calls
    return _Calls(
        lambda text, *_: processor.encode(text),
        lambda texts, threads, *_: processor.encode(texts, num_threads=threads),
        lambda text, most, *_: processor.nbest_encode(text, nbest_size=most),
    )


def _joined(buffers: list[Any]) -> Ragged:
    # The binding's buffers do not tell their lengths. A view does, far sooner than an array.
    views: Iterator[Any] = map(memoryview, buffers)
    lengths = np.fromiter(map(len, views), np.int64, len(buffers))
    values = np.frombuffer(bytearray().join(buffers), np.int32)
    return Ragged.from_spans(values, lengths.cumsum() - lengths, lengths)
