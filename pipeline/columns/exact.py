"""Keeps integers past int64, such as hashes, from the floats that NumPy would round them to."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def exact_array(values: Any) -> np.ndarray:
    """`np.asarray`, except that integers stay integers."""
    array = np.asarray(values)
    if array.dtype != np.float64 or not array.size or not _only_integers(values):
        return array
    objects = np.asarray(values, object)
    return objects.astype(np.uint64) if array.min() >= 0 else objects


def _only_integers(values: Any) -> bool:
    if isinstance(values, np.ndarray | np.generic):
        return values.dtype.kind in "iub"
    if isinstance(values, list | tuple):
        return all(map(_only_integers, values))
    return isinstance(values, int)


def common_dtype(arrays: Sequence[np.ndarray]) -> np.dtype:
    """The dtype for joining the arrays, in which integers stay integers."""
    dtypes = {array.dtype for array in arrays}
    common = np.result_type(*dtypes)
    if common.kind != "f" or any(dtype.kind not in "iub" for dtype in dtypes):
        return common
    return np.dtype(np.uint64 if all((array >= 0).all() for array in arrays) else object)


def exactly_joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays, dtype=common_dtype(arrays), casting="unsafe")
