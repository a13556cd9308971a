"""From a batch back to its examples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.gather import EXAMPLE_MASK, SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.spans import offsets_of


def unpack(
    batch: Mapping[str, Any], outputs: Mapping[str, Any] | None = None, *, like: str | None = None
) -> list[dict[str, Any]]:
    """The examples of a batch, packed or not, row by row and without padding.

    `outputs` are a model's results, of shape [rows, length, ...], to be cut up with them. They are
    laid out as the sequence column `like`, which may be left out if there is only one.
    """
    batch = {name: np.asarray(array) for name, array in batch.items()}
    segments = {name: batch[name + SEGMENT_IDS] for name in batch if name + SEGMENT_IDS in batch}
    derived = {name + suffix for name in segments for suffix in (SEGMENT_IDS, SEGMENT_POS)}
    columns = {name: batch[name] for name in batch if name not in {*derived, EXAMPLE_MASK}}
    if any(ids.ndim != 2 for ids in segments.values()):
        raise ValueError("unpack takes a batch, not one row; call batch() after pack()")
    if like is not None and like not in segments:
        raise ValueError(f"unpack: like= must be one of {[*segments]}, not {like!r}")
    if outputs is not None:
        segments |= dict.fromkeys(outputs, _layout(segments, like, outputs))
        columns |= {name: np.asarray(array) for name, array in outputs.items()}

    mask = batch.get(EXAMPLE_MASK)
    if mask is not None:
        counts = mask.reshape(len(mask), -1).sum(axis=1)
    else:
        counts = np.max([ids.max(axis=1, initial=0) for ids in segments.values()] or [[0]], axis=0)
        if columns.keys() - segments.keys() and counts.max(initial=0) <= 1:  # Nothing is packed.
            counts = np.ones(len(next(iter(columns.values()))), np.int64)
    first = offsets_of(counts)

    values: dict[str, Any] = {}
    for name, array in columns.items():
        if name in segments:
            real = segments[name] > 0
            example = (first[:-1, None] + segments[name] - 1)[real]
            lengths = np.bincount(example, minlength=first[-1])
            values[name] = Ragged(array[real], offsets_of(lengths))
        elif mask is not None and array.shape[: mask.ndim] == mask.shape:
            values[name] = array[mask]
        elif array.ndim <= 1 or (mask is None and counts.max(initial=0) <= 1):  # One value a row.
            values[name] = np.repeat(
                array if array.ndim else np.full(len(counts), array), counts, 0
            )
        else:
            raise ValueError(
                f"unpack: {name!r} has no segment ids of its own. If it has a value for each token,"
                " pass it in the second argument; otherwise leave it out of the batch"
            )
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def _layout(
    segments: Mapping[str, np.ndarray], like: str | None, outputs: Mapping[str, Any]
) -> np.ndarray:
    if not isinstance(outputs, Mapping):
        raise TypeError("unpack: name the outputs, as in unpack(batch, {'logits': logits})")
    layouts = [ids for name, ids in segments.items() if like in (None, name)]
    if not layouts or any(not np.array_equal(ids, layouts[0]) for ids in layouts):
        raise ValueError(f"unpack: say which column the outputs follow: like= one of {[*segments]}")
    for name, array in outputs.items():
        if tuple(np.shape(array)[:2]) != layouts[0].shape:
            raise ValueError(
                f"unpack: {name!r} has shape {tuple(np.shape(array))}, which does not start with"
                f" the batch's {layouts[0].shape}"
            )
    return layouts[0]
