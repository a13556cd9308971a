"""Index arithmetic on spans, and the one routine that copies them."""

from typing import Any

import numpy as np

# What copying by size costs a call and a span, measured in values copied by an index each.
_CALL_COST, _SPAN_COST = 14_000, 6
# From this mean size in bytes, a slice assignment for each span is cheap beside its copy.
_LONG_SPAN = 2048


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """The n + 1 borders of n spans laid end to end."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def span_indices(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Every index that the spans cover: starts 7, 0 and lengths 2, 3 give 7 8 0 1 2."""
    offsets = offsets_of(lengths)
    indices = (starts - offsets[:-1]).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


def merged_spans(
    starts: np.ndarray, stops: np.ndarray, gap: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Joins the spans that overlap or lie at most `gap` apart, so that one read serves them all.

    Returns the starts and stops of the joined spans, rising, and which one holds each given span.
    """
    order = np.argsort(starts, kind="stable")
    starts, reached = starts[order], np.maximum.accumulate(stops[order])
    opens, closes = np.ones((2, len(order)), bool)
    opens[1:] = closes[:-1] = starts[1:] > reached[:-1] + gap
    which = np.empty(len(order), np.int64)
    which[order] = np.cumsum(opens) - 1
    return starts[opens], reached[closes], which


def are_end_to_end(starts: np.ndarray, lengths: np.ndarray) -> bool:
    """Whether each span begins where the one before it ends. There must be at least one."""
    if starts[-1] - starts[0] != lengths[:-1].sum():  # This spares most calls the full comparison.
        return False
    return np.array_equal(starts[1:], starts[:-1] + lengths[:-1])


def copy_spans(
    source: np.ndarray,
    source_starts: np.ndarray,
    target: np.ndarray,
    target_starts: np.ndarray,
    lengths: np.ndarray,
) -> None:
    """Copies spans along the first axis, between C-contiguous arrays."""
    total = int(lengths.sum())
    if total == 0 or source.size == 0:
        return
    step = target.nbytes // len(target)
    if are_end_to_end(source_starts, lengths) and are_end_to_end(target_starts, lengths):
        target[target_starts[0] :][:total] = source[source_starts[0] :][:total]
    elif total * step >= _LONG_SPAN * len(lengths) or len(lengths) <= 16:
        _copy_one_by_one(source, source_starts, target, target_starts, lengths, step)
    elif source.dtype != target.dtype:  # The ways below move raw bytes.
        picked, starts = (
            np.empty((total, *source.shape[1:]), source.dtype),
            offsets_of(lengths)[:-1],
        )
        copy_spans(source, source_starts, picked, starts, lengths)
        copy_spans(picked.astype(target.dtype), starts, target, target_starts, lengths)
    elif total == lengths.max() * len(lengths) and not source.dtype.hasobject:  # All of one size.
        items, slots = (_windows(array, int(lengths[0]), step) for array in (source, target))
        slots[target_starts] = items[source_starts]
    elif total < _CALL_COST + _SPAN_COST * len(lengths) or source.dtype.hasobject:
        indices = span_indices(source_starts, lengths)
        target[indices + np.repeat(target_starts - source_starts, lengths)] = source[indices]
    else:
        _copy_by_size(source, source_starts, target, target_starts, lengths, step)


def _copy_one_by_one(
    source: Any,
    source_starts: np.ndarray,
    target: Any,
    target_starts: np.ndarray,
    lengths: np.ndarray,
    step: int,
) -> None:
    spans = np.array(
        [source_starts, source_starts + lengths, target_starts, target_starts + lengths]
    )
    if source.dtype == target.dtype and not source.dtype.hasobject:
        # NumPy would hand over the GIL for each span, which takes longer than to copy it.
        source, target = (array.reshape(-1).view(np.uint8).data for array in (source, target))
        spans = spans * step
    for start, stop, to, end in spans.T.tolist():
        target[to:end] = source[start:stop]


def _copy_by_size(
    source: np.ndarray,
    source_starts: np.ndarray,
    target: np.ndarray,
    target_starts: np.ndarray,
    lengths: np.ndarray,
    step: int,
) -> None:
    # A span of w to 2w - 1 values is its first w and its last w. Seen as single items of w values,
    # those move by memcpy: the cost is two indices a span, not one a value.
    size_class = np.frexp(lengths)[1].astype(np.uint8)
    order = np.argsort(size_class, kind="stable")
    borders = offsets_of(np.bincount(size_class)).tolist()
    source_starts, target_starts = source_starts[order], target_starts[order]
    lengths = lengths[order]
    for power in range(len(borders) - 2):
        group = slice(borders[power + 1], borders[power + 2])
        if group.start == group.stop:
            continue
        width = 1 << power
        items, slots = _windows(source, width, step), _windows(target, width, step)
        start, to, rest = source_starts[group], target_starts[group], lengths[group] - width
        slots[to] = items[start]
        if power:
            slots[to + rest] = items[start + rest]


def _windows(array: np.ndarray, width: int, step: int) -> np.ndarray:
    """Item i is the bytes of `array[i : i + width]`."""
    raw = array.reshape(-1).view(np.uint8)
    return np.ndarray(len(array) - width + 1, f"V{width * step}", raw, strides=(step,))
