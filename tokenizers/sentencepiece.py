"""SentencePiece models, unigram and BPE alike."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import offsets_of
from pipeline.errors import DataError
from pipeline.tokenizers.base import Texts, Tokenizer, sample_of, usable_cpus, utf8_of
from pipeline.tokenizers.files import FilePath, digest
from pipeline.tokenizers.lazy import WRITING, lazy
from pipeline.tokenizers.rows import Room, ids_from_lists, replace_rows
from pipeline.tokenizers.spm_model import BPE, UNIGRAM, SpmModel
from pipeline.tokenizers.spm_search import Bpe, draw_paths, sample, search_of
from pipeline.tokenizers.spm_words import SpmWords
from pipeline.tokenizers.unigram import Unigram

# The library is quicker on a block of fewer bytes than this.
_LEAST_FOR_CACHE = 1 << 16
# Building the tables behind the cache costs about as much as encoding this many bytes a piece.
_BYTES_A_PIECE = 20
# An empty cache overtakes the library after about this many bytes. Documents take longer, since
# the library is quicker on them and they have more near-ties.
_BREAK_EVEN, _DOCUMENT_FACTOR, _DOCUMENT_BYTES = 3_000_000, 10, 2000
# Text with spaces further apart than this is mostly in a script that does without them.
_BYTES_A_SPACE = 48
# Seconds to wait for tables that another thread is building.
_PATIENCE = 0.06
_MOST_NBEST = 512
_PATHS_AT_ONCE = 4096
# The binding's arguments for no sampling, no BOS or EOS and no reversing.
_PLAINLY = (False, 0, 0.0, False, False, False)


class SentencePieceTokenizer(Tokenizer):
    """Gives the ids that the `sentencepiece` library gives.

    `spm_model` is the model's path, or its bytes. An `nbest_size` above 1 samples among that many
    best ways to cut a text, and a negative one among all; `alpha` sharpens the odds. For a BPE
    model either samples by dropout, and `alpha` is its rate. `target_sos_id` starts the rows of
    `strings_to_ids` and `target_unk_id` fills them, as in Lingvo. Also takes Lingvo's
    `vocab_size`, `append_eos`, `pad_to_max_length` and `target_eos_id`.
    """

    def __init__(
        self,
        spm_model: FilePath | bytes,
        nbest_size: int = 0,
        alpha: float = 1.0,
        *,
        seed: int = 0,
        target_sos_id: int = 1,
        target_unk_id: int = 0,
        **lingvo_params: Any,
    ) -> None:
        if nbest_size > _MOST_NBEST:
            raise ValueError(f"nbest_size must be at most {_MOST_NBEST}, or -1 to sample from all")
        if not 0 <= alpha < math.inf:
            raise ValueError(f"alpha must be a number that is not negative, not {alpha}")
        self.nbest_size, self.alpha, self.seed = int(nbest_size), float(alpha), seed
        self.samples = nbest_size not in (0, 1)
        is_content = isinstance(spm_model, bytes)
        self._content = spm_model if isinstance(spm_model, bytes) else Path(spm_model).read_bytes()
        try:
            library = self._library
        except (RuntimeError, ValueError, OSError) as error:
            raise DataError(
                f"{'spm_model' if is_content else spm_model!s}: not a SentencePiece model; give "
                "the binary .model file, not the .vocab or tokenizer.json"
            ) from error
        self.vocab_size = len(library)
        specials = library.pad_id(), library.bos_id(), library.eos_id(), library.unk_id()
        self.pad_id, self.bos_id, self.eos_id, self.unk_id = (
            id if id >= 0 else None for id in specials
        )
        for name, id in (("target_sos_id", target_sos_id), ("target_unk_id", target_unk_id)):
            if not 0 <= id < self.vocab_size:
                raise ValueError(f"{name} must lie in 0 to {self.vocab_size - 1}, not {id}")
        self._target_sos_id, self._target_unk_id = target_sos_id, target_unk_id
        self._accept(**lingvo_params)
        self.pad_to_max_length = True  # Lingvo's pads whatever the parameter says.
        self._bytes_seen, self._uses_cache = 0, False
        if self.samples:
            kind = self._model.kind
            if kind != UNIGRAM and (kind != BPE or self._model.has_unused):
                raise ValueError("this model cannot sample; leave nbest_size at 0")

    def encode(self, text: str) -> np.ndarray:
        if type(text) is not str or self.samples or len(text) >= _LEAST_FOR_CACHE:
            return super().encode(text)
        try:
            return np.array(self._encode_to_buffer(text, *_PLAINLY))
        except (TypeError, RuntimeError, UnicodeError):
            utf8_of(text)  # Names the cause.
            raise

    def encode_batch(self, texts: Texts) -> Ragged:
        if isinstance(texts, list) and not self.samples:
            some, times = sample_of(texts)
            has_words = len(some) < _BYTES_A_SPACE * (some.count(b" ") + 1)
            size = times * len(some)
            least = max(_BREAK_EVEN, 2.5 * _BYTES_A_PIECE * self.vocab_size)
            least *= _DOCUMENT_FACTOR if size > _DOCUMENT_BYTES * len(texts) else 1
            # A list may be the whole job, so it has to repay the cache nearly by itself.
            if not (has_words and self._is_worth_caching(size, least, 4 * least)):
                # The general way names the cause of any error.
                with suppress(TypeError, RuntimeError, UnicodeError):
                    return self._by_library(texts, usable_cpus())
        return super().encode_batch(texts)

    @property
    def sos_id(self) -> int:
        return self._target_sos_id

    def _encode(self, texts: Text, room: Room) -> Ragged:
        least = _BYTES_A_PIECE * self.vocab_size
        is_worth = self._is_worth_caching(int(texts.lengths.sum()), least, least)
        words = self._words_unless_busy() if is_worth else None
        if words is None or not words.takes_block():
            return room.around(self._by_library(Bytes.tolist(texts)))
        ids, left = words.encode(texts, room)
        if len(left):
            ids = replace_rows(ids, left, room.around(self._by_library(Bytes.tolist(texts[left]))))
        return ids

    def _is_worth_caching(self, size: int, at_once: float, in_all: float) -> bool:
        """The cache starts once there are `at_once` bytes in one call, or `in_all` in all calls."""
        if size < _LEAST_FOR_CACHE:
            return False
        self._bytes_seen += size
        self._uses_cache |= size >= at_once or self._bytes_seen >= in_all
        return self._uses_cache

    def _words_unless_busy(self) -> SpmWords | None:
        """While one thread builds the tables of a large model, the others use the library."""
        if "_words" in vars(self):
            return self._words
        if not WRITING.acquire(timeout=_PATIENCE):
            return None
        try:
            return self._words
        finally:
            WRITING.release()

    def _by_library(self, texts: list[Any], threads: int = 1) -> Ragged:
        rows = self._library.encode(texts, num_threads=threads)
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        return Ragged(np.frombuffer(bytearray().join(rows), np.int32), offsets)

    def _sample(self, texts: Text, room: Room, keys: np.ndarray) -> Ragged:
        # The library's own samples differ from process to process, whatever its seed.
        rows, model = Bytes.tolist(texts), self._model
        if self.nbest_size > 1 and model.kind == UNIGRAM:
            return room.around(self._draw_among_best(rows, keys))
        normalized = Bytes.from_rows(map(model.shorten, self._library.normalize(rows)))
        return room.around(sample(model, self._search, normalized, keys, self.alpha))

    def _draw_among_best(self, texts: list[bytes], keys: np.ndarray) -> Ragged:
        drawn = []
        step = _PATHS_AT_ONCE // self.nbest_size
        for first in range(0, len(texts), step):
            part = slice(first, first + step)
            best = [
                self._library.nbest_encode(text, nbest_size=self.nbest_size, return_type=int)
                for text in texts[part]
            ]
            paths = ids_from_lists(list(chain.from_iterable(best)))
            counts = np.fromiter(map(len, best), np.int64, len(best))
            drawn.append(draw_paths(self._model, paths, counts, keys[part], self.alpha))
        return Ragged.concatenate(drawn)

    @lazy
    def _library(self) -> Any:
        from sentencepiece import SentencePieceProcessor

        library = SentencePieceProcessor(return_type="numpy")
        library.load_from_serialized_proto(self._content)
        return library

    @lazy
    def _encode_to_buffer(self) -> Callable[..., Any]:
        """The library's Python wrapper adds a fifth to a sentence's time, so this goes round it."""
        library = self._library
        with suppress(AttributeError, TypeError):  # The binding is private, and may change.
            encode = library._processor._EncodeAsBuffer
            if bytes(encode("a test", *_PLAINLY)) == library.encode("a test").tobytes():
                return encode
        return lambda text, *_: library.encode(text)

    @lazy
    def _model(self) -> SpmModel:
        return SpmModel(self._content)

    @lazy
    def _search(self) -> Unigram | Bpe:
        return search_of(self._model)

    @lazy
    def _words(self) -> SpmWords | None:
        model = self._model
        return SpmWords(model, self._search, self._library) if model.is_separable else None

    def _decode(self, ids: list[int]) -> str:
        self._check_ids(ids)
        return self._library.decode(ids, return_type=str) if ids else ""

    def _identity(self) -> dict[str, Any]:
        sampling = {"nbest_size": self.nbest_size, "alpha": self.alpha} if self.samples else {}
        return {"vocabulary": digest(self._content), **sampling}

    @property
    def _fill_id(self) -> int:
        return self._target_unk_id
