"""What every tokenizer offers."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.hashing import scramble
from pipeline.engine.pool import default_threads, run_all
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.lingvo.interface import LingvoInterface
from pipeline.tokenizers.lists import Texts, as_text, compact, parts_of
from pipeline.tokenizers.parts import PART_BYTES, encode_in_parts, no_cuts, parts_of_block
from pipeline.tokenizers.rows import Room
from pipeline.tokenizers.specials import with_ids_after_bos


class Tokenizer(LingvoInterface):
    """Turns text into ids and back. A special id is None where the vocabulary has no such token."""

    #: Whether the tokenizer's own library starts each text with BOS.
    adds_bos = False
    #: The ids that its library puts between BOS and the text, such as Whisper's language and task.
    after_bos: tuple[int, ...] = ()
    #: Its library's special tokens, where that knows more of them than padding, BOS and EOS.
    special_ids: tuple[int, ...] = ()
    #: Attributes that release 0.3.0 gave other values, with those values.
    earlier: Mapping[str, Any] = {}
    #: Whether the ids of a text are drawn at random.
    samples = False
    seed = 0
    #: Whether its library draws the ids at random and takes no seed.
    unseeded = False
    #: Whether several threads may encode at once.
    thread_safe = True
    #: The plain function that does the encoding, if one does.
    function: Callable[[Any], Any] | None = None
    #: Raised when a fix changes the ids, so that only this tokenizer's snapshots are rebuilt.
    revision = 0
    _texts_sampled = 0
    #: The fewest bytes that are worth a thread of their own.
    _least_for_thread = PART_BYTES // 16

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

        parts = parts_of(rows, threads, self._least_for_thread, PART_BYTES)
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
            parts = parts_of_block(texts)
            ids = Ragged.concatenate([self._sample(texts[p], room, keys[p]) for p in parts])
        else:
            ids = encode_in_parts(texts, room, self._encode, self._find_cuts)
        room.fill(ids, self.bos_id, self.eos_id)
        return with_ids_after_bos(ids, self.after_bos, eos) if bos and self.after_bos else ids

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
        if stop_at_eos:
            start = self._start_of_text(listed)
            if self.eos_id in listed[start:]:
                del listed[listed.index(self.eos_id, start) :]
        try:
            return self._decode(listed)
        except OverflowError:  # All that a compiled library says about a label of -100.
            self._check_ids(listed)
            raise

    def _start_of_text(self, ids: list[int]) -> int:
        """How many ids at the start are EOS, and yet do not end the text.

        GPT-2's EOS is also its BOS and its padding on the left. BART's decoder starts with EOS and
        BOS, and mBART's with EOS and a language, neither of which has any text.
        """
        count = next((at for at, id in enumerate(ids) if id != self.eos_id), 0)
        if not count or self.bos_id is None or ids[count] < 0 or ids[count] == self.pad_id:
            return 0
        return (
            count if self.bos_id == self.eos_id else int(count == 1 and not self._decode(ids[1:2]))
        )

    def decode_batch(self, rows: Iterable[ArrayLike], *, stop_at_eos: bool = False) -> list[str]:
        """The text of each sequence: the rows of a `Ragged`, a matrix or a list."""
        return [self.decode(row, stop_at_eos=stop_at_eos) for row in rows]

    @property
    def method(self) -> str | None:
        """How another library's tokenizer is run: "numpy", "cache" or "library". None for ours."""
        return None

    def identity(self) -> dict[str, Any]:
        """All that decides the ids, as JSON. Tokenizers of equal identity give equal ids."""
        seed = {"seed": self.seed} if self.samples else {}
        specials = {"pad_id": self.pad_id, "bos_id": self.bos_id, "eos_id": self.eos_id}
        start = {"after_bos": list(self.after_bos)} if self.after_bos else {}
        return {"class": type(self).__name__, **self._identity(), **specials, **start, **seed}

    def unrevised(self) -> Tokenizer:
        """The tokenizer as release 0.3.0 had it, for a run that resumes from that release."""
        if not self.earlier:
            return self
        earlier = copy.copy(self)
        vars(earlier).update(self.earlier, earlier={})
        return earlier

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

    def _find_cuts(self, data: np.ndarray) -> np.ndarray:
        """Places in a stretch of UTF-8 at which a text may be cut without changing its ids.

        A long text is encoded in parts if it has such places. The stretch may begin and end
        within a character.
        """
        return no_cuts(data)

    def _sample(self, texts: Text, room: Room, keys: np.ndarray) -> Ragged:
        """Takes the place of `_encode` in a tokenizer that samples."""
        raise NotImplementedError

    def _identity(self) -> dict[str, Any]:
        return {}

    def _check_ids(self, ids: list[int]) -> None:
        for id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id < self.vocab_size:
                raise ValueError(f"cannot decode id {id}: ids lie in 0 to {self.vocab_size - 1}")

    def _next_keys(self, count: int) -> np.ndarray:
        first = self._texts_sampled
        self._texts_sampled += count
        return np.arange(first, first + count, dtype=np.uint64)
