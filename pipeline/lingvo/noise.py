"""Noise for unsupervised training: Lingvo's source denoising, and MASS masking."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.hashing import scramble, token_keys, uniform
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.engine.checks import chance, whole

# A number, the generator that a seeded `map_blocks` hands over, or one integer for each row.
Seed = int | np.random.Generator | np.ndarray

_BITS = 21  # The bits in one random draw, so that a token's 64-bit hash gives three draws.
_ONE = 1 << _BITS


@dataclass(frozen=True, kw_only=True)
class Denoise:
    """Shuffles, drops and blanks tokens, for a model to restore (arXiv:1711.00043).

    `task_ids` are the tasks that `TextPackedInput` applies it to.
    """

    task_ids: Sequence[int] = ()
    noise_sent_prob: float = 1.0
    shuffle_tok_range: int = 3
    drop_tok_prob: float = 0.1
    blank_tok_prob: float = 0.1
    blank_id: int = 3

    def __post_init__(self) -> None:
        _check_chances(self, "noise_sent_prob", "drop_tok_prob", "blank_tok_prob")
        _check_wholes(self, shuffle_tok_range=0, blank_id=0)
        object.__setattr__(self, "task_ids", [whole("a task id", i, 0) for i in self.task_ids])

    def identity(self) -> dict[str, Any]:
        return dict(vars(self))

    def apply(self, ids: Ragged, seed: Seed = 0, *, eos_id: int | None = 2) -> Ragged:
        """Noisy copies of the sequences. The last token keeps its place and is never blanked,
        `eos_id` is never dropped, and no sequence becomes empty."""
        seeds, lengths = _row_seeds(seed, len(ids)), ids.lengths
        noised = np.repeat(uniform(seeds, 1) < self.noise_sent_prob, lengths)
        moves, drops, blanks = _token_draws(seeds, lengths)
        lasts = ids.offsets[1:][lengths > 0] - 1

        reach = self.shuffle_tok_range
        moves *= (reach + 1) * noised
        moves[lasts] = reach * _ONE
        # Rows are set apart by more than any token moves, so that one sort serves them all.
        moves += span_indices(offsets_of(lengths + reach)[:-1], lengths) * _ONE
        values = ids.values[np.argsort(moves, kind="stable")]

        kept = ~noised | (drops >= self.drop_tok_prob * _ONE) | (values == eos_id)
        survivors = np.diff(offsets_of(kept)[ids.offsets])
        kept[lasts[survivors[lengths > 0] == 0]] = True
        survivors = np.maximum(survivors, lengths > 0)

        offsets, values = offsets_of(survivors), values[kept]
        blanked = (noised & (blanks < self.blank_tok_prob * _ONE))[kept]
        blanked[offsets[1:][survivors > 0] - 1] = False
        values[blanked] = self.blank_id
        return Ragged(values, offsets)


class Masked(NamedTuple):
    """What MASS makes of each sequence. The labels are the sequence itself."""

    src_ids: Ragged
    tgt_ids: Ragged
    tgt_weights: Ragged


@dataclass(frozen=True, kw_only=True)
class Mass:
    """Hides spans of the source, and all the rest of the target (arXiv:1905.02450)."""

    vocab_size: int
    mask_id: int = 3
    mask_ratio: float = 0.5
    mask_minlen: int = 0
    span_len: int = 100_000
    random_start_prob: float = 0.6
    keep_prob: float = 0.1
    rand_prob: float = 0.1
    mask_prob: float = 0.8
    mask_target: bool = True
    first_unreserved_id: int = 4

    def __post_init__(self) -> None:
        _check_chances(
            self, "mask_ratio", "random_start_prob", "keep_prob", "rand_prob", "mask_prob"
        )
        _check_wholes(self, mask_id=0, mask_minlen=0, span_len=1, first_unreserved_id=0)
        _check_wholes(self, vocab_size=self.first_unreserved_id + 1)
        if self.mask_ratio == 1:
            raise ValueError("mask_ratio must be below 1")
        if not isclose(self.keep_prob + self.rand_prob + self.mask_prob, 1, abs_tol=1e-5):
            raise ValueError("keep_prob, rand_prob and mask_prob must add up to 1")

    def identity(self) -> dict[str, Any]:
        return dict(vars(self))

    def apply(self, ids: Ragged, seed: Seed = 0, *, sos_id: int = 1) -> Masked:
        """Masks sequences, which end in EOS if they have one."""
        seeds, lengths, offsets = _row_seeds(seed, len(ids)), ids.lengths, ids.offsets
        # In float32, as in Lingvo: it decides how products such as 10 x 0.7 round.
        hidden = (lengths.astype(np.float32) * np.float32(self.mask_ratio)).astype(np.int64)
        hidden[hidden < self.mask_minlen] = 0
        selected = self._select(seeds, lengths, hidden)

        source, places = ids.values.copy(), np.flatnonzero(selected)
        keys = token_keys(scramble(seeds, 3), hidden)
        fates = uniform(keys)
        source[places[fates < self.mask_prob]] = self.mask_id
        random = (fates >= self.mask_prob) & (fates < self.mask_prob + self.rand_prob)
        choices = np.uint64(self.vocab_size - self.first_unreserved_id)
        source[places[random]] = scramble(keys[random], 1) % choices + self.first_unreserved_id

        target = shift_right(ids, sos_id)
        shown = selected | np.repeat((hidden == 0) | (not self.mask_target), lengths)
        target.buffer[~shown] = self.mask_id
        return Masked(Ragged(source, offsets), target, Ragged(shown.astype(np.float32), offsets))

    def _select(self, seeds: np.ndarray, lengths: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        """Whether each token is selected: spans and single unselected tokens, in random order."""
        spans = -(-hidden // self.span_len)
        units = lengths - hidden + spans
        firsts = offsets_of(units)[:-1]
        sizes = np.zeros(units.sum(), np.int64)  # 0 is an unselected token.
        sizes[span_indices(firsts, spans)] = self.span_len
        last_spans = firsts[spans > 0]
        sizes[last_spans] = (hidden[spans > 0] - 1) % self.span_len + 1

        keys = token_keys(scramble(seeds, 2), units)
        turns = (scramble(keys) >> np.uint64(33)).view(np.int64) + 1
        start = uniform(seeds[spans > 0], 1)
        turns[last_spans[start >= self.random_start_prob]] = 2**32 - 1
        turns[last_spans[start >= (1 + self.random_start_prob) / 2]] = 0
        turns += np.repeat(np.arange(len(units)) << 32, units)
        sizes = sizes[np.argsort(turns, kind="stable")]
        return np.repeat(sizes > 0, np.maximum(sizes, 1))


def shift_right(labels: Ragged, sos_id: int) -> Ragged:
    """A decoder's inputs: for each sequence, `sos_id` and then all of it but the last."""
    values, offsets = np.roll(labels.values, 1), labels.offsets
    values[offsets[:-1][labels.lengths > 0]] = sos_id
    return Ragged(values, offsets)


def _row_seeds(seed: Seed, rows: int) -> np.ndarray:
    if isinstance(seed, np.random.Generator):
        seed = int(seed.integers(2**63))
    if not isinstance(seed, np.ndarray):
        return scramble(np.arange(rows), whole("seed", seed, None))
    if seed.shape != (rows,):
        raise ValueError(f"an array of seeds must hold one for each of the {rows} rows")
    return scramble(seed)


def _token_draws(seeds: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Three integers below `_ONE` for each token."""
    bits = scramble(token_keys(seeds, lengths)).view(np.int64)
    return [bits >> shift & _ONE - 1 for shift in (0, _BITS, 2 * _BITS)]


def _check_chances(options: Any, *names: str) -> None:
    for name in names:
        object.__setattr__(options, name, chance(name, getattr(options, name)))


def _check_wholes(options: Any, **least: int) -> None:
    for name, lowest in least.items():
        object.__setattr__(options, name, whole(name, getattr(options, name), lowest))
