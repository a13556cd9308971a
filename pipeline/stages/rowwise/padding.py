"""Stops a function from passing off rows of padding as examples."""

import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Stage
from pipeline.stages.rowwise.calling import with_note

# Where these are 0, a row stays out of the loss. A feature such as `body_weight` is not one.
_LOSS_MASK = re.compile(r"weights|(^|loss|sample|example|class|label|token)_?weight|loss_mask")
_LABELS = re.compile(r"labels?")


def call_guarded(stage: Stage, function: Callable[[Any], Any], batch: dict[str, Any]) -> Any:
    """`function` of one packed row or batch. Raises if the result hides a row of padding.

    A function that drops the marks may well have applied them, as `huggingface_inputs` does. So it
    is called again with the padding marked as data. If nothing changes, it has ignored them.
    """
    if (padding := _padding_of(batch, stage.facts)) is None:
        return function(batch)
    given, unmarked = deepcopy(dict(batch)), deepcopy(dict(batch))
    for name in (marks := _marks(batch)):
        unmarked[name][padding] = 1
    by_shard = stage.facts.layout.has_fillers
    try:
        result = function(batch)
    except Exception as error:
        with_note(error, f"the batch has rows of padding, such as blank paths; {marks} mark them")
        raise
    if not isinstance(result, Mapping) or _has_marks(result, padding):
        return result
    # An example's label counts whatever its tokens are, so marks on those do not cover it.
    labels = _example_labels(result, unmarked)
    # Rows of tokens that the user asked to have padded are like any other padding of tokens.
    if not (labels or by_shard) or any(n in stage.facts.layout.fills for n in labels or result):
        return result
    result, again = deepcopy(result), function(unmarked)
    changed = {name for name in (*result, *again) if not _equal(result.get(name), again.get(name))}
    if labels and (others := changed - {*labels}):
        # Unseeded noise and counters change between any two calls, and so prove nothing.
        repeated = function(given)
        changed -= {name for name in others if not _equal(result.get(name), repeated.get(name))}
        changed.discard("attention_mask")
    if not changed:
        cause = "shard filled a step" if by_shard else "a batch was filled"
        remedy = "to both batch and shard" if by_shard else "in place of pad_remainder=True"
        raise ValueError(
            f"{stage.name}: {cause} with rows of padding, and the result, {list(result)}, no longer"
            " shows which they are, so they would be taken for examples. Keep"
            f" {' or '.join(map(repr, marks))} and mask the loss with it, or pass"
            f" drop_remainder=True {remedy}"
        )
    return result


def _marks(batch: Mapping[str, Any]) -> list[str]:
    return [name for name in batch if name == EXAMPLE_MASK or name.endswith(SEGMENT_IDS)]


def _padding_of(batch: Mapping[str, Any], given: Facts) -> Any:
    """An index of the batch's rows of padding, or of a whole packed row. None if there are none."""
    if not (marks := _marks(batch)):
        return None
    rows = len(batch[marks[0]]) if given.level == "batches" else 1
    is_padding = np.ones(rows, bool)
    for name in marks:
        is_padding &= ~np.reshape(batch[name], (rows, np.size(batch[name]) // max(rows, 1))).any(1)
    if not is_padding.any():
        return None
    return is_padding if given.level == "batches" else ...


def _has_marks(result: Mapping[str, Any], padding: Any) -> bool:
    """Whether the result has `example_mask`, Lingvo's paddings, or weights of 0 on the padding."""
    if EXAMPLE_MASK in result or any("paddings" in str(name) for name in result):
        return True
    weights = (np.asarray(result[name]) for name in result if _LOSS_MASK.search(str(name)))
    # Weights that were laid out anew no longer show which rows are which, and are trusted.
    return any(
        (padding is not ... and each.shape[:1] != padding.shape) or not each[padding].any()
        for each in weights
    )


def _example_labels(result: Mapping[str, Any], batch: Mapping[str, Any]) -> list[str]:
    """The result's columns of labels that belong to whole examples, and not to tokens."""
    by_example = {name for name in batch if name + SEGMENT_IDS not in batch}
    labels = [name for name in result if _LABELS.fullmatch(str(name)) and EXAMPLE_MASK in batch]
    return [
        n for n in labels if n in by_example or np.shape(result[n]) == batch[EXAMPLE_MASK].shape
    ]


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    first, second = np.asarray(first), np.asarray(second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")
