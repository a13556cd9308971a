"""Fingerprints of examples, to check that two sides deliver the same tokens in any order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np


class Sequences(NamedTuple):
    """One column of some examples: their tokens end to end, and the length of each."""

    values: np.ndarray
    lengths: np.ndarray


def from_lists(rows: Sequence[Sequence[int]]) -> Sequences:
    values = np.fromiter(chain.from_iterable(rows), np.int64)
    return Sequences(values, np.fromiter(map(len, rows), np.int64))


def from_padded(ids: np.ndarray, lengths: np.ndarray) -> Sequences:
    return Sequences(ids[np.arange(ids.shape[1]) < lengths[:, None]], lengths)


def from_packed(ids: np.ndarray, segment_ids: np.ndarray) -> Sequences:
    rows, places = np.nonzero(segment_ids)
    segments = rows * (ids.shape[1] + 1) + segment_ids[rows, places].astype(np.int64)
    return Sequences(ids[rows, places], np.unique(segments, return_counts=True)[1])


def fingerprints(columns: Iterable[Sequences]) -> np.ndarray:
    """A uint64 for each example, which changes with any token, its position or its column."""
    result = np.zeros(1, np.uint64)
    for values, lengths in columns:
        ends = np.cumsum(lengths, dtype=np.int64)
        starts = ends - lengths
        positions = np.arange(len(values)) - np.repeat(starts, lengths)
        mixed = values.astype(np.uint64) + (positions + 1 << 32).astype(np.uint64)
        for _ in range(2):
            mixed *= np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(29)
        sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(mixed)])
        result = result * np.uint64(31) + sums[ends] - sums[starts]
    return result


def compare(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Says whether two collections of fingerprints hold the same examples."""
    shared = (Counter(ours.tolist()) & Counter(theirs.tolist())).total()
    if shared == len(ours) == len(theirs):
        return f"same tokens in all {shared:,} examples"
    return f"tokens differ: {shared:,} examples agree, of our {len(ours):,} and its {len(theirs):,}"
