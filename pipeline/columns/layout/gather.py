"""The one gather: sequences laid side by side in padded rows."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.scattered import Scattered
from pipeline.columns.spans import copy_spans, offsets_of, span_indices
from pipeline.columns.table import Columns
from pipeline.columns.values import as_sequences, collected, element_type, object_column, spec_of

SEGMENT_IDS, SEGMENT_POS = "_segment_ids", "_segment_pos"
EXAMPLE_MASK = "example_mask"  # True where a per-example column holds an example, not padding.

_LONG_SEQUENCE = 512  # From this mean length, copying positions is quicker than summing them.


class Placement:
    """Where sequences land when row r, `widths[r]` wide, takes the next `counts[r]` of them.

    Results are flat, with the rows end to end, so that rows of many widths cost one pass.
    """

    def __init__(self, lengths: np.ndarray, counts: np.ndarray, widths: np.ndarray) -> None:
        self.lengths, self.counts = lengths, counts
        self._first = offsets_of(counts)
        ends, row_starts = offsets_of(lengths), offsets_of(widths)
        row_tokens = ends[self._first]
        self._padding = widths - np.diff(row_tokens)
        self.starts = ends[:-1] + np.repeat(row_starts[:-1] - row_tokens[:-1], counts)
        self.size = int(row_starts[-1])

    def values(self, sequences: Ragged | Scattered, fill: Any = 0) -> np.ndarray:
        """The sequences' values, with `fill` on padding."""
        shape = (self.size, *sequences.trailing)
        flat = np.zeros(shape, sequences.dtype)
        if fill != 0:
            flat[...] = fill
        if isinstance(sequences, Scattered):
            sequences.copy_to(flat, self.starts)
        else:
            copy_spans(sequences.buffer, sequences.starts, flat, self.starts, self.lengths)
        return flat

    def spread(self, values: np.ndarray, fill: Any = 0) -> np.ndarray:
        """Each sequence's one value at all of its positions, with `fill` on padding."""
        slots = np.arange(len(values)) + np.repeat(np.arange(len(self.counts)), self.counts)
        runs = np.full(len(values) + len(self.counts), fill, values.dtype)
        run_lengths = np.empty(len(runs), np.int64)
        runs[slots], run_lengths[slots] = values, self.lengths
        run_lengths[self._first[1:] + np.arange(len(self.counts))] = self._padding
        return np.repeat(runs, run_lengths)

    def segments(self) -> tuple[np.ndarray, np.ndarray]:
        """The int32 segment ids and positions."""
        numbers = np.arange(1, len(self.lengths) + 1) - np.repeat(self._first[:-1], self.counts)
        starts, lengths = self.starts, self.lengths
        if self.size >= _LONG_SEQUENCE * len(lengths):
            positions = np.zeros(self.size, np.int32)
            counting = np.arange(lengths.max(initial=0), dtype=np.int32)
            copy_spans(counting, np.zeros_like(starts), positions, starts, lengths)
            return self.spread(numbers.astype(np.int32)), positions
        # Both are running sums of their own changes. Unlike `np.repeat`, those release the GIL,
        # unless they are made in place.
        if not lengths.all():
            starts, lengths, numbers = (each[lengths > 0] for each in (starts, lengths, numbers))
        ends = starts + lengths
        changes = np.zeros(self.size + 1, np.int32)
        changes[starts] = numbers
        changes[ends] -= numbers
        ids = np.cumsum(changes, dtype=np.int32)
        np.greater(ids, 0, out=changes)
        changes[starts] = 0
        changes[ends] -= lengths - 1
        return ids[:-1], np.cumsum(changes[:-1], dtype=np.int32)


def lay_out(
    examples: Columns,
    counts: np.ndarray,
    widths: Mapping[str, np.ndarray],
    slots: np.ndarray,
    fills: Mapping[str, Any],
    *,
    segments: bool,
    mask: bool,
) -> Iterator[tuple[str, np.ndarray, str | None]]:
    """Each output column's name, its rows end to end, and the sequence that shapes it, if any."""
    columns = {name: examples.settled_column(name) for name in examples.stored_names}
    if mask and examples.kinds.keys() - widths.keys():
        columns.setdefault(EXAMPLE_MASK, np.ones(len(examples), bool))
    for name, column in columns.items():
        if name not in widths:
            column = collected(column)
            values = object_column(column) if isinstance(column, Bytes) else np.asarray(column)
            fill = _fill(name, fills, spec_of(column).dtype)
            yield name, _one_a_slot(values, counts, slots, fill), None
            continue
        sequences = as_sequences(column)
        placement = Placement(sequences.lengths, counts, widths[name])
        element = element_type(sequences.buffer) if isinstance(sequences, Ragged) else column.dtype
        yield name, placement.values(sequences, _fill(name, fills, element)), name
        # Data that was packed before it was stored brings its own segment columns.
        has_own = name.endswith((SEGMENT_IDS, SEGMENT_POS)) or name + SEGMENT_IDS in columns
        if segments and not has_own:
            ids, positions = placement.segments()
            yield name + SEGMENT_IDS, ids, name
            yield name + SEGMENT_POS, positions, name


def _fill(name: str, fills: Mapping[str, Any], element: Any) -> Any:
    fill = fills.get(name, blank(element))
    whole = name in fills and isinstance(element, np.dtype) and element.kind in "iu"
    if whole and not (fill % 1 == 0 and np.iinfo(element).min <= fill <= np.iinfo(element).max):
        raise ValueError(f"pad_values: column {name!r} holds {element}, and {fill!r} is not one")
    return fill


def blank(element: Any) -> Any:
    """The padding for a `Spec.dtype`."""
    if isinstance(element, type):
        return element()
    return None if element.hasobject else 0


def _one_a_slot(values: np.ndarray, counts: np.ndarray, slots: np.ndarray, fill: Any) -> np.ndarray:
    if len(values) == slots.sum():
        return values.copy()
    flat = np.full((slots.sum(), *values.shape[1:]), fill, values.dtype)
    flat[span_indices(offsets_of(slots)[:-1], counts)] = values
    return flat


def cut_into_batches(
    flat: np.ndarray, heights: np.ndarray, widths: np.ndarray | None
) -> list[np.ndarray]:
    """Views of `flat`, one a batch."""
    axes = [heights] if widths is None else [heights, widths]
    shapes, trailing = list(zip(*(axis.tolist() for axis in axes), strict=True)), flat.shape[1:]
    if len(set(shapes)) == 1:
        return list(flat.reshape(len(shapes), *shapes[0], *trailing))
    borders = pairwise(accumulate(map(prod, shapes), initial=0))
    spans = zip(borders, shapes, strict=True)
    return [flat[start:stop].reshape(shape + trailing) for (start, stop), shape in spans]
