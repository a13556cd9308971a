"""From a batch back to its examples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.spans import offsets_of
from pipeline.columns.values import object_column
from pipeline.engine.checks import by_column


def unpack(
    batch: Mapping[str, Any],
    outputs: Mapping[str, Any] | None = None,
    *,
    like: str | None = None,
    per_example: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """The examples of a batch, packed or not, row by row and without padding.

    `outputs` are a model's results, of shape [rows, length, ...], to be cut up with them. They are
    laid out as the sequence column `like`, which may be left out if there is only one.

    `per_example` are results with one entry an example, such as generated text or scores, which
    are returned whole. Their shape is [rows, ...], or [rows, segments, ...] for a packed batch.
    A list with one entry for each example that `unpack` returns will also do.
    """
    if any(isinstance(value, Mapping) for value in batch.values()):
        raise TypeError("unpack takes a flat dict of arrays, as batch() and bucket() give")
    batch = {name: _as_array(batch, name) for name in batch}
    segments = {name: batch[name + SEGMENT_IDS] for name in batch if name + SEGMENT_IDS in batch}
    derived = {name + suffix for name in segments for suffix in (SEGMENT_IDS, SEGMENT_POS)}
    columns = {name: batch[name] for name in batch if name not in {*derived, EXAMPLE_MASK}}
    # A converter renames the columns, but its segment ids still tell examples from padding.
    marks = [batch[name] for name in batch if name.endswith((SEGMENT_IDS, "_segmentation"))]
    if any(ids.ndim != 2 for ids in marks):
        raise ValueError("unpack takes a batch, not one row; call batch() after pack()")
    if like is not None and like not in segments:
        raise ValueError(f"unpack: like= must be one of {[*segments]}, not {like!r}")
    if outputs is not None:
        segments |= dict.fromkeys(outputs, _layout(segments, like, outputs))
        columns |= {name: _from_framework(array) for name, array in outputs.items()}

    mask = batch.get(EXAMPLE_MASK)
    counts = _examples_by_row(batch, marks)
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
    is_packed = (mask is not None and mask.ndim == 2) or counts.max(initial=0) > 1
    slots = mask.shape[1] if mask is not None and mask.ndim == 2 else counts.max(initial=0)
    for name, entries in by_column("per_example", per_example).items():
        values[name] = _whole_entries(name, entries, counts, slots if is_packed else None)
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]


def _as_array(batch: Mapping[str, Any], name: str) -> np.ndarray:
    """`to_torch` gives a column of texts or objects as a list, whose values stay as they are."""
    values = batch[name]
    by_token = name + SEGMENT_IDS in batch or name.endswith((SEGMENT_IDS, SEGMENT_POS))
    if not isinstance(values, list) or by_token or name == EXAMPLE_MASK:
        return _from_framework(values)
    if np.ndim(batch.get(EXAMPLE_MASK, ())) == 2:
        return np.stack(list(map(object_column, values)))
    return object_column(values)


def _from_framework(values: Any) -> np.ndarray:
    is_torch_bfloat = str(getattr(values, "dtype", "")) == "torch.bfloat16"  # NumPy has none.
    return np.asarray(values.float() if is_torch_bfloat else values)


def _examples_by_row(batch: Mapping[str, np.ndarray], marks: list[np.ndarray]) -> np.ndarray:
    if (mask := batch.get(EXAMPLE_MASK)) is not None:
        return mask.reshape(len(mask), -1).sum(axis=1)
    if not marks:
        return np.ones(len(next(iter(batch.values()))), np.int64)
    counts = np.max([ids.max(axis=1, initial=0) for ids in marks], axis=0)
    by_token = {ids.shape for ids in marks}
    by_example = (batch[name].shape[:2] not in by_token for name in batch if name != "loss_tokens")
    # Such columns come with a mask if there is padding, so a row without tokens is an example.
    return np.ones_like(counts) if any(by_example) and counts.max(initial=0) <= 1 else counts


def _whole_entries(name: str, entries: Any, counts: np.ndarray, slots: int | None) -> list[Any]:
    """The entry of each example, if row r holds `counts[r]` examples, or `slots` when packed."""
    entries = _from_framework(entries) if hasattr(entries, "__array__") else entries
    rows, total = list(enumerate(counts.tolist())), int(counts.sum())
    size, is_packed = _size(entries), slots is not None
    if size == len(rows) and not is_packed:
        return [entries[row] for row, count in rows if count]
    if size == len(rows):
        widths = [(_size(entries[row]), count) for row, count in rows]
        # With as many examples as rows, only an exact width tells these from a flat list of ids.
        if all(w in (count, slots) or (w > count and size != total) for w, count in widths):
            return [entries[row][segment] for row, count in rows for segment in range(count)]
    if size == total:
        return list(entries)
    shape = f"[{len(rows)}, {counts.max()}, ...]" if is_packed else f"[{len(rows)}, ...]"
    raise ValueError(
        f"unpack: per_example[{name!r}] must have the shape {shape}, or be a list with an entry"
        f" for each of the batch's {total} examples"
    )


def _size(entries: Any) -> int:
    """The number of entries, or -1 for a single value, which a text is too."""
    is_single = isinstance(entries, str | bytes | Mapping) or getattr(entries, "ndim", 1) == 0
    return len(entries) if hasattr(entries, "__len__") and not is_single else -1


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
                f" the batch's {layouts[0].shape}. If it has one entry an example, pass it in"
                " per_example="
            )
    return layouts[0]
