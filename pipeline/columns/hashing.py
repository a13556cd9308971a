"""Keyed randomness: numbers that depend on a key alone, never on what was drawn before."""

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def scramble(keys: np.ndarray, *salts: np.ndarray | int) -> np.ndarray:
    """A well-mixed uint64 for each key. Each salt (one integer, or one a key) changes them all."""
    mixed = np.atleast_1d(keys).astype(np.uint64)
    for salt in (*salts, 0):
        # The SplitMix64 finaliser. Mixing before each salt keeps (1, 2) apart from (2, 1).
        mixed += _GOLDEN
        mixed ^= mixed >> np.uint64(30)
        mixed *= np.uint64(0xBF58476D1CE4E5B9)
        mixed ^= mixed >> np.uint64(27)
        mixed *= np.uint64(0x94D049BB133111EB)
        mixed ^= mixed >> np.uint64(31)
        mixed ^= np.uint64(salt % 2**64) if isinstance(salt, int) else salt.astype(np.uint64)
    return mixed


def uniform(keys: np.ndarray, *salts: np.ndarray | int) -> np.ndarray:
    """A float64 in [0, 1) for each key."""
    return (scramble(keys, *salts) >> np.uint64(11)) * 2.0**-53


def permutation(count: int, seed: int, *salts: int) -> np.ndarray:
    """A random order of range(count) that, unlike NumPy's, no release of NumPy can change."""
    # The low bits carry the index, so that a plain sort, which is quick, does an argsort's job.
    index_mask = np.uint64((1 << count.bit_length()) - 1)
    indices = np.arange(count, dtype=np.uint64)
    keys = scramble(indices + scramble(np.array(seed % 2**64, np.uint64), *salts))
    keys &= ~index_mask
    keys |= indices
    keys.sort()
    keys &= index_mask
    return keys.view(np.int64)
