"""Lingvo's packing operators, as functions of arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pipeline.columns import Bytes, Ragged
from pipeline.columns.layout.gather import Placement
from pipeline.columns.spans import copy_spans, offsets_of
from pipeline.columns.values import object_column
from pipeline.engine.checks import one_of, whole
from pipeline.plans.best_fit import best_fit_decreasing
from pipeline.plans.lockstep import spread_first_fit
from pipeline.plans.ordered import plan_ordered


class PackedPairs(NamedTuple):
    """Int32 matrices, all 0 on padding. Only the segment ids tell padding from example 0."""

    src_segment_ids: np.ndarray
    src_segment_pos: np.ndarray
    src_indices_in_input: np.ndarray
    tgt_segment_ids: np.ndarray
    tgt_segment_pos: np.ndarray
    tgt_indices_in_input: np.ndarray


class PackedSequences(NamedTuple):
    """Int32 matrices. Padding has segment id 0 and index -1."""

    segment_ids: np.ndarray
    indices_in_input: np.ndarray


def pack_sequences(
    src_actual_seq_len: ArrayLike,
    tgt_actual_seq_len: ArrayLike,
    packed_batch_size: int,
    packed_src_seq_len: int,
    packed_tgt_seq_len: int,
    *,
    unfit: str = "error",
) -> PackedPairs:
    """Plans rows for pairs. The first pairs each start a row, and the rest go by first fit.

    If `packed_batch_size` rows are too few, whole further batches of rows follow them. With a
    size of 0 there are just as many rows as first fit needs. A pair of two empty sides is padding.
    One that is too long or has one empty side is an error, unless `unfit` is "drop".
    """
    one_of("unfit", unfit, ("error", "drop"))
    size = whole("packed_batch_size", packed_batch_size, 0)
    src = _integers("src_actual_seq_len", src_actual_seq_len, 1)
    tgt = _integers("tgt_actual_seq_len", tgt_actual_seq_len, 1)
    if len(src) != len(tgt):
        raise ValueError(f"there are {len(src)} source lengths and {len(tgt)} target lengths")
    src_width = whole("packed_src_seq_len", packed_src_seq_len)
    widths = src_width, whole("packed_tgt_seq_len", packed_tgt_seq_len)
    lengths = np.stack([src, tgt], axis=1)
    fits = ((lengths > 0) & (lengths <= widths)).all(axis=1)
    if unfit == "error" and len(wrong := np.flatnonzero(~fits & lengths.any(axis=1))):
        raise ValueError(
            f"pair {wrong[0]} has the lengths {lengths[wrong[0]].tolist()}, and rows hold 1 to"
            f" {list(widths)}; allow more, or pass unfit='drop'"
        )
    placed = np.flatnonzero(fits)
    row_of = spread_first_fit(lengths[placed], widths, np.array([len(placed)]), size)
    rows = int(row_of.max(initial=0)) + 1
    counts = np.bincount(row_of, minlength=rows + (-rows % size if size else 0))
    order = placed[np.argsort(row_of, kind="stable")]
    matrices = []
    for side, width in zip((src, tgt), widths, strict=True):
        placement = Placement(side[order], counts, np.full(len(counts), width))
        flat = (
            *placement.segments(),
            placement.spread(order.astype("i4")),
        )
        matrices += [each.reshape(-1, width) for each in flat]
    return PackedPairs(*matrices)


def pack_single_sequence(
    input_lengths: ArrayLike, max_packed_length: int, require_sequential_order: bool = False
) -> PackedSequences:
    """Plans as many rows as the sequences need: in their order, or by best fit decreasing."""
    lengths = _integers("input_lengths", input_lengths, 1)
    width = whole("max_packed_length", max_packed_length)
    if len(wrong := np.flatnonzero((lengths < 0) | (lengths > width))):
        raise ValueError(
            f"sequence {wrong[0]} has length {lengths[wrong[0]]}, and rows hold 0 to {width}"
        )
    if require_sequential_order:
        order = np.arange(len(lengths))
        counts = np.diff(plan_ordered(lengths[:, None], np.array([width])))
    else:
        row_of = best_fit_decreasing(lengths, width)
        order, counts = np.argsort(row_of, kind="stable"), np.bincount(row_of)
    placement = Placement(lengths[order], counts, np.full(len(counts), width))
    flat = placement.segments()[0], placement.spread(order.astype(np.int32), -1)
    return PackedSequences(*(each.reshape(-1, width) for each in flat))


def apply_packing(
    input: ArrayLike, padding: Any, segment_ids: ArrayLike, indices_in_input: ArrayLike
) -> np.ndarray:
    """Carries out a plan on `input`, which has one row for each example.

    Each segment gets the first steps of its example, and other cells `padding`. A vector gives
    one value a row: numbers are added up, and strings are joined with `padding` between them.
    """
    values = np.asarray(input)
    segments = _integers("segment_ids", segment_ids, 2)
    indices = _integers("indices_in_input", indices_in_input, 2)
    if values.ndim == 0 or segments.shape != indices.shape:
        raise ValueError(
            "input needs a row for each example, and segment_ids and indices_in_input one shape;"
            f" the shapes are {values.shape}, {segments.shape} and {indices.shape}"
        )
    starts, lengths = _runs(segments)
    examples = indices.reshape(-1)[starts].astype(np.int64)
    if len(wrong := examples[(examples < 0) | (examples >= len(values))]):
        raise ValueError(f"indices_in_input names row {wrong[0]}, but input has {len(values)}")
    if values.ndim == 1:
        counts = np.bincount(starts // max(segments.shape[1], 1), minlength=len(segments))
        return _combined(values[examples], counts, padding, values)
    steps, trailing = values.shape[1], values.shape[2:]
    if lengths.max(initial=0) > steps:
        raise ValueError(f"a segment has {lengths.max()} steps, but input has only {steps}")
    dtype = (
        np.result_type(values, np.asarray(padding)) if values.dtype.kind in "SU" else values.dtype
    )
    packed = np.full((segments.size, *trailing), padding, dtype)
    source = np.ascontiguousarray(values, dtype).reshape(len(values) * steps, *trailing)
    copy_spans(source, examples * steps, packed, starts, lengths)
    return packed.reshape(*segments.shape, *trailing)


def _runs(segments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where in the flat matrix each run of one positive id starts, and its length."""
    changes = np.ones(segments.shape, bool)
    changes[:, 1:] = segments[:, 1:] != segments[:, :-1]
    starts = np.flatnonzero(changes)
    real = segments.reshape(-1)[starts] > 0
    return starts[real], np.diff(starts, append=segments.size)[real]


def _combined(items: np.ndarray, counts: np.ndarray, padding: Any, like: np.ndarray) -> np.ndarray:
    """Reduces the items in groups, of which group i is the next `counts[i]`."""
    if items.dtype.kind in "OSU":
        separator = padding.encode() if isinstance(padding, str) else bytes(padding)
        joined = join_texts(Bytes.from_rows(items.tolist()), counts, separator)
        is_text = len(like) and isinstance(like[0], str)
        return object_column(map(bytes.decode, joined)) if is_text else joined
    sums = np.zeros(len(counts), items.dtype)
    np.add.at(sums, np.repeat(np.arange(len(counts)), counts), items)
    return sums


def join_texts(texts: Ragged, counts: np.ndarray, separator: bytes) -> np.ndarray:
    """An object vector of `bytes`, each the next `counts[i]` texts with separators between."""
    borders = offsets_of(texts.lengths + len(separator))
    joined = np.empty(borders[-1], np.uint8)
    copy_spans(texts.buffer, texts.starts, joined, borders[:-1], texts.lengths)
    for back, byte in enumerate(reversed(separator), 1):
        joined[borders[1:] - back] = byte
    rows = borders[offsets_of(counts)]
    ends = np.maximum(rows[1:] - len(separator), rows[:-1])
    data = joined.tobytes()
    return object_column([data[a:b] for a, b in zip(rows.tolist(), ends.tolist(), strict=False)])


def _integers(name: str, values: ArrayLike, ndim: int) -> np.ndarray:
    """Whole numbers may be floats, as the segment ids of a batch are."""
    array = np.asarray(values)
    integers = array if array.dtype.kind == "i" else array.astype(np.int64)
    if array.ndim != ndim or (integers is not array and (integers != array).any()):
        raise ValueError(f"{name} must be a {'vector' if ndim == 1 else 'matrix'} of whole numbers")
    return integers.astype(np.int64) if ndim == 1 else integers
