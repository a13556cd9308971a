"""NumPy's random generators, made many at a time."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

_POOL = 4  # The words of entropy that a `SeedSequence` keeps.


def generators(seeds: np.ndarray) -> Iterator[np.random.Generator]:
    """`np.random.default_rng(seed)` for each uint64, without a `SeedSequence`'s cost for each."""
    sequences = map(_Hashed, seeds.tolist(), _states(seeds))
    return map(np.random.Generator, map(np.random.PCG64, sequences))


class _Hashed(ISpawnableSeedSequence):
    """A `SeedSequence` whose first answer, the state of a PCG64, has been worked out already."""

    def __init__(self, seed: int, state: np.ndarray) -> None:
        self.entropy, self._state = seed, state

    @cached_property
    def _sequence(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.entropy)

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        if n_words == _POOL and dtype is np.uint64:
            return self._state
        return self._sequence.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._sequence.spawn(n_children)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling asks for these before there is a seed.
            raise AttributeError(name)
        return getattr(self._sequence, name)


def _states(seeds: np.ndarray) -> np.ndarray:
    """`SeedSequence(seed).generate_state(4, np.uint64)` for each: O'Neill's seed_seq_fe."""
    pool = np.zeros((_POOL, len(seeds)), np.uint32)
    pool[0], pool[1] = seeds, seeds >> np.uint64(32)
    keys = _keys(0x43B0D7E5, 0x931E8875)
    pool = _hash(pool, keys[: _POOL + 1])
    for word in range(_POOL):  # Each word is mixed into the other three.
        others, first = np.arange(_POOL) != word, _POOL + 3 * word
        hashed = _hash(pool[word], keys[first : first + 4])
        mixed = pool[others] * np.uint32(0xCA01F9DD) - hashed * np.uint32(0x4973F715)
        pool[others] = mixed ^ (mixed >> 16)
    halves = _hash(np.tile(pool, (2, 1)), _keys(0x8B51F9DD, 0x58F38DED)[: 2 * _POOL + 1])
    return halves.T.astype("<u4", order="C").view("<u8").astype(np.uint64)


def _keys(first: int, factor: int) -> np.ndarray:
    return np.cumprod([first] + [factor] * _POOL**2, dtype=np.uint32)[:, None]


def _hash(words: np.ndarray, keys: np.ndarray) -> np.ndarray:
    hashed = (words ^ keys[:-1]) * keys[1:]
    return hashed ^ (hashed >> 16)
