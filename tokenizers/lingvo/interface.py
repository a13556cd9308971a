"""The methods and parameters of Lingvo's tokenizers, which every tokenizer here has too."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipeline.columns import Ragged
from pipeline.columns.spans import span_indices
from pipeline.tokenizers.lists import Texts


class LingvoInterface(ABC):
    """Builds Lingvo's methods from `encode_batch`, `decode` and the special ids."""

    vocab_size: int
    pad_id: int | None = None
    bos_id: int | None = None
    eos_id: int | None = None
    unk_id: int | None = None
    #: Lingvo's parameters for `strings_to_ids`.
    append_eos = True
    pad_to_max_length = True

    @abstractmethod
    def encode_batch(self, texts: Texts) -> Ragged: ...

    @abstractmethod
    def decode(self, ids: ArrayLike) -> str: ...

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
