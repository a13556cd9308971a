"""Keyed randomness: numbers that depend on a key alone, never on what was drawn before."""

import numpy as np

from pipeline.columns.spans import span_indices

# SplitMix64's constants.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_30, _27, _31 = np.uint64(30), np.uint64(27), np.uint64(31)


def scramble(keys: np.ndarray, *salts: np.ndarray | int) -> np.ndarray:
    """A well-mixed uint64 for each key. Each salt (one integer, or one a key) changes them all."""
    mixed = np.atleast_1d(keys).astype(np.uint64)
    for salt in (*salts, 0):
        # The SplitMix64 finaliser. Mixing before each salt keeps (1, 2) apart from (2, 1).
        mixed += _GOLDEN
        mixed ^= mixed >> _30
        mixed *= _FIRST
        mixed ^= mixed >> _27
        mixed *= _SECOND
        mixed ^= mixed >> _31
        if not isinstance(salt, int):
            mixed ^= salt.astype(np.uint64)
        elif salt:
            mixed ^= np.uint64(salt % 2**64)
    return mixed


def uniform(keys: np.ndarray, *salts: np.ndarray | int) -> np.ndarray:
    """A float64 in [0, 1) for each key."""
    return (scramble(keys, *salts) >> np.uint64(11)) * 2.0**-53


def token_keys(seeds: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A key for each token of some sequences: its sequence's uint64 seed plus its position."""
    return span_indices(seeds.view(np.int64), lengths).view(np.uint64)


def permutation(count: int, seed: int, *salts: int) -> np.ndarray:
    """A random order of range(count) that, unlike NumPy's, no release of NumPy can change."""
    return permutations(count, np.array([seed % 2**64], np.uint64), *salts)[0]


def permutations(count: int, seeds: np.ndarray, *salts: np.ndarray | int) -> np.ndarray:
    """A row for each seed, which is its `permutation`."""
    # The low bits carry the index, so that a plain sort, which is quick, does an argsort's job.
    index_mask = np.uint64((1 << count.bit_length()) - 1)
    indices = np.arange(count, dtype=np.uint64)
    keys = scramble(indices + scramble(seeds, *salts)[:, None])
    keys &= ~index_mask
    keys |= indices
    keys.sort()
    keys &= index_mask
    return keys.view(np.int64)
