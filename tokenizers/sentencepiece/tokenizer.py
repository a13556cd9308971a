"""SentencePiece models, unigram and BPE alike."""

from __future__ import annotations

import math
import operator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.engine.pool import default_threads, run_all
from pipeline.errors import DataError
from pipeline.tokenizers.base import Texts, Tokenizer
from pipeline.tokenizers.files import FilePath, digest
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.lists import sample_of, utf8_of
from pipeline.tokenizers.rows import Room
from pipeline.tokenizers.search.unigram import Unigram
from pipeline.tokenizers.sentencepiece.library import SpmLibrary, library_threads
from pipeline.tokenizers.sentencepiece.model import BPE, UNIGRAM, SpmModel, with_extra_ids
from pipeline.tokenizers.sentencepiece.search import Bpe, draw_paths, sample, search_of
from pipeline.tokenizers.sentencepiece.words import SpmWords

# The library is quicker on a block of fewer bytes than this, even if the cache is full.
_LEAST_BLOCK = 1 << 16
# An empty cache is slower than the library, so lists go to the library until it has had this much
# work for each of its threads. A dataset is taken to be large, and uses the cache at once.
_WORK_BEFORE_CACHE = 25_000_000
# Work is counted in characters. The cache also saves the library's price for each text, and far
# more on a character for a BPE model than for a unigram model.
_WORK_A_TEXT, _WORK_A_BPE_CHARACTER = 1000, 10
# Prose is at least three quarters letters, and source code about half. A unigram model's library
# passes quickly over indentation and symbols, and so stays ahead of the cache on code.
_LEAST_LETTERS = 2 / 3
# The cache gains from a few threads only, so the library is always quicker with more than these.
_MOST_LIBRARY_THREADS = 8
# The bytes of a model whose tables take long enough to be worth a thread.
_LARGE_MODEL = 2 << 20
_MOST_NBEST = 512
_PATHS_AT_ONCE = 4096
_LEAST_FOR_NBEST_THREAD = 2048  # The library lists paths at some 2 MB a second.


def _share_of_letters(texts: list[Any]) -> float:
    """Roughly, from the bytes of a sample."""
    sample = np.frombuffer(sample_of(texts)[0], np.uint8)
    return np.count_nonzero(sample >= ord("A")) / max(len(sample), 1)


class SentencePieceTokenizer(Tokenizer):
    """Gives the ids that the `sentencepiece` library gives.

    `spm_model` is the model's path, or its bytes. An `nbest_size` above 1 samples among that many
    best ways to cut a text, and a negative one among all; `alpha` sharpens the odds. For a BPE
    model either samples by dropout, and `alpha` is its rate. `extra_ids` adds that many sentinels
    to the end of the vocabulary as seqio does, so that `<extra_id_0>` has the highest id.

    `target_sos_id` starts the rows of `strings_to_ids` and `target_unk_id` fills them, as in
    Lingvo. Also takes Lingvo's `vocab_size`, `append_eos`, `pad_to_max_length` and `target_eos_id`.
    """

    def __init__(
        self,
        spm_model: FilePath | bytes,
        nbest_size: int = 0,
        alpha: float = 1.0,
        *,
        seed: int = 0,
        extra_ids: int = 0,
        target_sos_id: int = 1,
        target_unk_id: int = 0,
        **lingvo_params: Any,
    ) -> None:
        if nbest_size > _MOST_NBEST:
            raise ValueError(f"nbest_size must be at most {_MOST_NBEST}, or -1 to sample from all")
        if not 0 <= alpha < math.inf:
            raise ValueError(f"alpha must be a number that is not negative, not {alpha}")
        if operator.index(extra_ids) < 0:
            raise ValueError(f"extra_ids must not be negative, but is {extra_ids}")
        self.extra_ids = int(extra_ids)
        self.nbest_size, self.alpha, self.seed = int(nbest_size), float(alpha), operator.index(seed)
        self.samples = nbest_size not in (0, 1)
        content = spm_model if isinstance(spm_model, bytes) else Path(spm_model).read_bytes()
        name = "spm_model" if isinstance(spm_model, bytes) else spm_model
        if extra_ids and "▁<extra_id_0>".encode() in content:
            raise ValueError(
                f"{name} has sentinels such as <extra_id_0> already; leave extra_ids out"
            )
        self._content = with_extra_ids(content, extra_ids)
        try:
            library = self._load().processor
        except (RuntimeError, ValueError, OSError) as error:
            raise DataError(
                f"{name}: not a SentencePiece model; give the binary .model file, not the .vocab "
                "or tokenizer.json"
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
        self.pad_to_max_length = True  # Lingvo ignores the parameter for SentencePiece.
        self._work_listed = 0
        if self.samples:
            kind = self._model.kind
            if kind != UNIGRAM and (kind != BPE or self._model.has_unused):
                raise ValueError("this model cannot sample; leave nbest_size at 0")
            if kind == UNIGRAM and nbest_size > 1:
                self._least_for_thread = _LEAST_FOR_NBEST_THREAD

    def encode(self, text: str) -> np.ndarray:
        if type(text) is not str or self.samples or len(text) >= _LEAST_BLOCK:
            return super().encode(text)
        try:
            return self._library.encode(text)
        except (TypeError, RuntimeError, UnicodeError):
            utf8_of(text)  # This raises an error that names the cause.
            raise

    def encode_batch(self, texts: Texts) -> Ragged:
        if isinstance(texts, list) and not self.samples:
            with suppress(TypeError, RuntimeError, UnicodeError):  # The base class names the cause.
                # The library would take `bytes` that are not UTF-8.
                if not self._is_for_cache(texts) and bytes not in set(map(type, texts)):
                    return self._library.encode_list(texts, library_threads())
        return super().encode_batch(texts)

    @property
    def sos_id(self) -> int:
        return self._target_sos_id

    def _encode(self, texts: Text, room: Room) -> Ragged:
        if texts.lengths.sum() >= _LEAST_BLOCK and self._words:
            return self._words.encode(texts, room)
        return room.around(self._library.encode_list(Bytes.tolist(texts)))

    def _is_for_cache(self, texts: list[Any]) -> bool:
        if (size := sum(map(len, texts))) < _LEAST_BLOCK:
            return False
        is_bpe = self._model.kind == BPE
        if not is_bpe and _share_of_letters(texts) < _LEAST_LETTERS:
            return False
        weight = _WORK_A_BPE_CHARACTER if is_bpe else 1
        self._work_listed += weight * size + _WORK_A_TEXT * len(texts)
        threads = library_threads()
        is_worth_it = self._work_listed >= _WORK_BEFORE_CACHE * threads
        return is_worth_it and threads <= _MOST_LIBRARY_THREADS and self._words is not None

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
            paths, counts = self._library.best_paths(texts[part], self.nbest_size)
            drawn.append(draw_paths(self._model, paths, counts, keys[part], self.alpha))
        return Ragged.concatenate(drawn)

    def _load(self) -> SpmLibrary:
        """Loading a unigram model takes the library longer than building our own tables takes us,
        and it does so without the GIL. So a second CPU gives those tables at no cost in time.
        """
        if len(self._content) >= _LARGE_MODEL and default_threads() > 1:
            jobs = [lambda: SpmLibrary(self._content), self._build_unigram_tables]
            self._library = run_all(jobs, threads=2)[0]
        return self._library

    def _build_unigram_tables(self) -> Any:
        return self._model.kind == UNIGRAM and self._search

    @lazy
    def _library(self) -> SpmLibrary:
        return SpmLibrary(self._content)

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
        return self._library.processor.decode(ids, return_type=str) if ids else ""

    def _identity(self) -> dict[str, Any]:
        sampling = {"nbest_size": self.nbest_size, "alpha": self.alpha} if self.samples else {}
        return {"vocabulary": digest(self._content), **sampling}

    @property
    def _fill_id(self) -> int:
        return self._target_unk_id
