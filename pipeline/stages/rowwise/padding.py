"""Stops a function from passing off the padding that `shard` adds as examples."""

import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Stage
from pipeline.stages.rowwise.calling import with_note

# Columns that are 0 on padding, or 1 for Lingvo's paddings, and so keep it out of a loss.
_LOSS_MASK = re.compile(r"weight|loss_mask|paddings")


def call_guarded(stage: Stage, function: Callable[[Any], Any], batch: dict[str, Any]) -> Any:
    """`function` of one packed row or batch. Raises if the result hides a row of padding.

    A function that drops the marks may well have applied them, as `huggingface_inputs` does. So it
    is called again with the padding marked as data. If nothing changes, it has ignored them.
    """
    unmarked = _with_padding_as_data(batch, stage.facts)
    try:
        result = function(batch)
    except Exception as error:
        if unmarked is not None:
            note = f"shard added rows of padding, such as blank paths; {_marks(unmarked)} mark them"
            with_note(error, note)
        raise
    if unmarked is None or not isinstance(result, Mapping) or _has_marks(result, stage.facts):
        return result
    result, marks = deepcopy(result), " or ".join(map(repr, _marks(unmarked)))
    if _equal(result, function(unmarked)):
        raise ValueError(
            f"{stage.name}: shard filled a step with rows of padding, and the result,"
            f" {list(result)}, no longer shows which they are, so they would be taken for examples."
            f" Keep {marks} and mask the loss with it, or pass drop_remainder=True to both batch"
            " and shard"
        )
    return result


def _marks(batch: Mapping[str, Any]) -> list[str]:
    return [name for name in batch if name == EXAMPLE_MASK or name.endswith(SEGMENT_IDS)]


def _has_marks(result: Mapping[str, Any], given: Facts) -> bool:
    kept = (_LOSS_MASK.search(str(name)) or name in given.layout.fills for name in result)
    return EXAMPLE_MASK in result or any(kept)


def _with_padding_as_data(batch: Mapping[str, Any], given: Facts) -> dict[str, Any] | None:
    """A copy whose marks say that every row holds an example, or None if each one does."""
    if not (marks := _marks(batch)):
        return None
    rows = len(batch[marks[0]]) if given.level == "batches" else 1
    is_padding = np.ones(rows, bool)
    for name in marks:
        is_padding &= ~np.reshape(batch[name], (rows, np.size(batch[name]) // max(rows, 1))).any(1)
    if not is_padding.any():
        return None
    unmarked = deepcopy(dict(batch))
    for name in marks:
        unmarked[name][is_padding if given.level == "batches" else ...] = 1
    return unmarked


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    first, second = np.asarray(first), np.asarray(second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
