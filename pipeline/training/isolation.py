"""Finds out whether a `transformers` model keeps the examples of a packed row apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from pipeline.columns.layout.gather import SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.layout.losses import IGNORED, LABELS
from pipeline.training.converters import ATTENTION_MASK, huggingface_inputs

_LENGTH = 6  # Of each of the two examples in the probe.


def marks_borders(inputs: Mapping[str, Any]) -> bool:
    """Whether the batch has a label for each token, and tells of borders between examples."""
    shapes = {getattr(inputs.get(n), "shape", None) for n in ("input_ids", "position_ids", LABELS)}
    if len(shapes) > 1 or None in shapes:
        return False
    return "seq_idx" in inputs or learns_after_a_border(inputs)


def learns_after_a_border(inputs: Mapping[str, Any]) -> bool:
    """Whether a token that carries loss has an earlier example in its row."""
    later = (inputs["position_ids"] == 0).cumsum(dim=-1) > 1
    return bool((later & (inputs[LABELS] != IGNORED)).any())


def leaks(run: Callable[[dict[str, Any]], Any], like: Mapping[str, Any], is_exact: bool) -> bool:
    """Whether an example's outputs change when the one before it does.

    `run` calls the model with the arguments, which are named as those of the batch `like`.
    """

    def change(lengths: list[int]) -> float:
        outputs = (run(_probe(first, lengths, like)) for first in (3, 9))
        one, other = (each["logits"] if isinstance(each, Mapping) else each[0] for each in outputs)
        return float((one.float() - other.float())[:, _LENGTH:].abs().max())

    # A mixture of experts rounds differently when other tokens change. So the change is compared
    # with the one that the same tokens cause from inside the example.
    return change([_LENGTH, _LENGTH]) > change([2 * _LENGTH]) * (1e-3 if is_exact else 0.1)


def _probe(first: int, lengths: list[int], like: Mapping[str, Any]) -> dict[str, Any]:
    batch = {
        "ids": np.array([[*range(first, first + _LENGTH), *range(4, 4 + _LENGTH)]]),
        "ids" + SEGMENT_IDS: np.repeat(np.arange(len(lengths)) + 1, lengths)[None],
        "ids" + SEGMENT_POS: np.concatenate([np.arange(length) for length in lengths])[None],
    }
    inputs = {**huggingface_inputs(batch), ATTENTION_MASK: np.ones_like(batch["ids"])}
    return {
        name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        for name, value in inputs.items()
        if name in like and name not in (LABELS, "num_items_in_batch")
    }
