"""What every tokenizer offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.hashing import scramble
from pipeline.columns.spans import span_indices
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.lists import as_text, compact, parts_of
from pipeline.tokenizers.rows import Room, slices_of_size
from pipeline.tokenizers.threads import default_threads, run_all

Texts = Iterable[str] | Bytes
# Enough text to hide the cost of a call into NumPy, and little enough to stay in the CPU's cache.
_PART_BYTES = 2 << 20


class Tokenizer(ABC):
    """Turns text into ids and back. A special id is None where the vocabulary has no such token."""

    vocab_size: int
    pad_id: int | None = None
    bos_id: int | None = None
    eos_id: int | None = None
    unk_id: int | None = None
    #: Whether the ids of a text are drawn at random.
    samples = False
    seed = 0
    #: Whether several threads may encode at once.
    thread_safe = True
    #: The plain function that does the encoding, if one does.
    function: Callable[[str], Any] | None = None
    #: Raised when a fix changes the ids, so that only this tokenizer's snapshots are rebuilt.
    revision = 0
    #: Lingvo's parameters for `strings_to_ids`.
    append_eos = True
    pad_to_max_length = True
    _texts_sampled = 0
    #: The fewest bytes that are worth a thread of their own.
    _least_for_thread = _PART_BYTES // 16

    def encode(self, text: str) -> np.ndarray:
        """The ids of one text, without special ids."""
        return self.encode_column(as_text([text])).values

    def encode_batch(self, texts: Texts) -> Ragged:
        """The ids of each text, without special ids. A large batch uses several CPUs."""
        if isinstance(texts, str | bytes):
            raise TypeError("encode_batch takes a list of texts; use encode for one text")
        rows = texts if isinstance(texts, Bytes | list) else list(texts)
        keys = self._next_keys(len(rows)) if self.samples else None
        threads = max(default_threads(), 1) if self.thread_safe else 1

        def encode(part: slice) -> Ragged:
            own_keys = None if keys is None else keys[part]
            return self.encode_column(as_text(rows[part]), keys=own_keys)

        parts = parts_of(rows, threads, self._least_for_thread, _PART_BYTES)
        return compact(run_all([partial(encode, part) for part in parts], threads), threads)

    def encode_column(
        self, texts: Text, *, bos: bool = False, eos: bool = False, keys: np.ndarray | None = None
    ) -> Ragged:
        """Encodes a block on the calling thread. With `keys`, a sample depends on its key alone."""
        for name, wanted, token in (("bos", bos, self.bos_id), ("eos", eos, self.eos_id)):
            if wanted and token is None:
                raise ValueError(f"this vocabulary has no {name.upper()} token; pass {name}=False")
        if len(texts) == 0:
            return Ragged(np.zeros(0, np.int32), [0])
        room = Room(int(bos), int(eos))
        if self.samples:
            keys = scramble(self._next_keys(len(texts)) if keys is None else keys, self.seed)
        parts = slices_of_size(texts.lengths, _PART_BYTES + _PART_BYTES // 2)
        encoded = [
            self._sample(texts[part], room, keys[part])
            if self.samples and keys is not None
            else self._encode(texts[part], room)
            for part in parts
        ]
        ids = encoded[0] if len(encoded) == 1 else Ragged.concatenate(encoded)
        room.fill(ids, self.bos_id, self.eos_id)
        return ids

    def decode(self, ids: ArrayLike, *, stop_at_eos: bool = False) -> str:
        """The text of one sequence of ids. `stop_at_eos` ends it before the first EOS."""
        if stop_at_eos and self.eos_id is None:
            raise ValueError("this vocabulary has no EOS token; pass stop_at_eos=False")
        array = np.asarray(ids)
        if array.ndim != 1:
            raise ValueError("decode takes one sequence of ids; use decode_batch for several")
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"ids must be integers, not {array.dtype}")
        listed = array.tolist()
        if stop_at_eos and self.eos_id in listed:
            del listed[listed.index(self.eos_id) :]
        return self._decode(listed)

    def decode_batch(self, rows: Iterable[ArrayLike], *, stop_at_eos: bool = False) -> list[str]:
        """The text of each sequence: the rows of a `Ragged`, a matrix or a list."""
        return [self.decode(row, stop_at_eos=stop_at_eos) for row in rows]

    def strings_to_ids(
        self, texts: Texts, max_length: int | None, append_eos: bool | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Lingvo's `(ids, labels, paddings)`: SOS + tokens, tokens + EOS, and 1 on padding."""
        if max_length is not None and max_length < 1:
            raise ValueError(f"max_length must be at least 1, not {max_length}")
        append_eos = self.append_eos if append_eos is None else append_eos
        if self.sos_id is None or self.eos_id is None:
            raise ValueError("strings_to_ids needs a vocabulary with start and end tokens")
        tokens = self.encode_batch(texts)
        longest = int(tokens.lengths.max(initial=0))
        width = longest + append_eos if max_length is None else max_length
        if not self.pad_to_max_length:
            width = min(width, self._unpadded_width(longest, append_eos))
        kept = np.minimum(tokens.lengths, self.most_tokens(max_length or longest + 1))
        labels = np.full((len(tokens), width), self._fill_id, np.int32)
        values = Ragged.from_spans(tokens.buffer, tokens.starts, kept).values
        row_starts = np.arange(len(tokens)) * width
        labels.reshape(-1)[span_indices(row_starts, kept)] = values
        if append_eos:
            labels.reshape(-1)[(row_starts + kept)[kept < width]] = self.eos_id
        ids = np.full_like(labels, self.sos_id)
        ids[:, 1:] = labels[:, :-1]
        paddings = np.arange(width) >= (kept + append_eos)[:, None]
        return ids, labels, paddings.astype(np.float32)

    def ids_to_strings(self, ids: ArrayLike, lens: ArrayLike) -> list[str]:
        """The text of the first `lens[i]` ids of each row `ids[i]`."""
        rows, lengths = np.asarray(ids), np.asarray(lens)
        if rows.ndim != 2 or lengths.shape != rows.shape[:1]:
            raise ValueError("ids must be a matrix, and lens must hold a length for each row")
        pairs = zip(rows, lengths.tolist(), strict=True)
        return [self.decode(row[: max(int(length), 0)]) for row, length in pairs]

    @property
    def sos_id(self) -> int | None:
        """The id that starts each row of `strings_to_ids`."""
        return self.bos_id

    def identity(self) -> dict[str, Any]:
        """All that decides the ids, as JSON. Tokenizers of equal identity give equal ids."""
        seed = {"seed": self.seed} if self.samples else {}
        specials = {"pad_id": self.pad_id, "bos_id": self.bos_id, "eos_id": self.eos_id}
        return {"class": type(self).__name__, **self._identity(), **specials, **seed}

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), lazy)
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}(vocab_size={self.vocab_size})"

    @abstractmethod
    def _encode(self, texts: Text, room: Room) -> Ragged:
        """Each text's int32 ids, in a new buffer, between slots that the caller fills."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def _sample(self, texts: Text, room: Room, keys: np.ndarray) -> Ragged:
        """Takes the place of `_encode` in a tokenizer that samples."""
        raise NotImplementedError

    def _identity(self) -> dict[str, Any]:
        return {}

    # The three ways in which Lingvo's tokenizers differ over `strings_to_ids`.

    @property
    def _fill_id(self) -> int | None:
        return self.eos_id

    def most_tokens(self, max_length: int) -> int:
        """How many of a text's tokens Lingvo keeps in a row of this length."""
        return max_length

    def _unpadded_width(self, longest: int, append_eos: bool) -> int:
        return longest + 1

    def _accept(
        self,
        *,
        vocab_size: int | None = None,
        append_eos: bool = True,
        pad_to_max_length: bool = True,
        target_unk_id: int | None = None,
        target_sos_id: int | None = None,
        target_eos_id: int | None = None,
        **unknown: Any,
    ) -> None:
        """Takes Lingvo's common parameters, and checks those that the vocabulary decides."""
        if unknown:
            raise TypeError(f"{type(self).__name__} has no parameter {next(iter(unknown))!r}")
        self.append_eos, self.pad_to_max_length = bool(append_eos), bool(pad_to_max_length)
        for name, given, actual in (
            ("vocab_size", vocab_size, self.vocab_size),
            ("target_unk_id", target_unk_id, self.unk_id),
            ("target_sos_id", target_sos_id, self.bos_id),
            ("target_eos_id", target_eos_id, self.eos_id),
        ):
            if given is not None and given != actual:
                raise ValueError(
                    f"{name} is {given!r}, but the vocabulary has {actual}; "
                    f"correct {name} or leave it out"
                )

    def _check_ids(self, ids: list[int]) -> None:
        for id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id < self.vocab_size:
                raise ValueError(f"cannot decode id {id}: ids lie in 0 to {self.vocab_size - 1}")

    def _next_keys(self, count: int) -> np.ndarray:
        first = self._texts_sampled
        self._texts_sampled += count
        return np.arange(first, first + count, dtype=np.uint64)
