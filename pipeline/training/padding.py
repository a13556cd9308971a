"""Makes a batch fit for a `transformers` model, which knows nothing of our marks for padding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.layout.losses import IGNORED, LABELS
from pipeline.training.converters import ATTENTION_MASK


def without_padding(batch: Mapping[str, Any], shifts_labels: bool) -> tuple[Any, int, bool]:
    """The model's arguments, how many tokens or examples carry loss, and whether it is a filler.

    The model must run on a filler too, or the other ranks would wait for it. It gets labels that
    give a finite loss, and the caller multiplies that by 0.
    """
    inputs = dict(batch)
    mask, count = inputs.pop(EXAMPLE_MASK, None), inputs.pop("loss_tokens", None)
    if isinstance(count, int):  # It comes from `huggingface_inputs`, which has masked the padding.
        is_filler = not count
    else:
        mask = inputs.get("input_ids" + SEGMENT_IDS) if mask is None else mask
        inputs = _with_masked_tokens(inputs)
        rows = next(len(value) for value in inputs.values() if _is_array(value))
        real = torch.ones(rows, dtype=torch.bool) if mask is None else _real_rows(mask)
        if not real.all():
            kept = real.nonzero()[:, 0] if real.any() else torch.zeros(1, dtype=torch.int64)
            inputs = {name: _rows(value, kept, len(real)) for name, value in inputs.items()}
        count = _count(inputs.get(LABELS), int(real.sum()), shifts_labels)
        is_filler = not real.any()
    if is_filler and LABELS in inputs:
        inputs[LABELS] = torch.zeros_like(inputs[LABELS])
    if is_filler and ATTENTION_MASK in inputs:
        inputs[ATTENTION_MASK] = torch.ones_like(inputs[ATTENTION_MASK])
    return inputs, int(count), is_filler


def _is_array(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim > 0


def _real_rows(mask: torch.Tensor) -> torch.Tensor:
    return mask.bool() if mask.ndim == 1 else mask.bool().any(dim=1)


def _rows(value: Any, kept: torch.Tensor, rows: int) -> Any:
    if isinstance(value, list) and len(value) == rows:
        return [value[row] for row in kept.tolist()]
    return value[kept] if _is_array(value) and len(value) == rows else value


def _with_masked_tokens(batch: dict[str, Any]) -> dict[str, Any]:
    """Turns segment ids into an attention mask and ignored labels, and ids into int64."""
    inputs = {
        name: value.long() if _is_array(value) and value.dtype == torch.int32 else value
        for name, value in batch.items()
        if not name.endswith((SEGMENT_IDS, SEGMENT_POS))
    }
    inputs |= {name: batch[name] for name in batch if name.startswith(("cu_seq_lens", "seq_idx"))}
    if (segments := batch.get("input_ids" + SEGMENT_IDS)) is not None:
        if (segments > 1).any():
            raise ValueError(
                "these rows are packed, and the model would not know where an example ends; add"
                " .map(pipeline.huggingface_inputs) after batch()"
            )
        inputs[ATTENTION_MASK] = inputs.get(ATTENTION_MASK, 1) * (segments > 0).long()
    segments = batch.get(LABELS + SEGMENT_IDS)
    if segments is not None and not inputs[LABELS].is_floating_point():
        inputs[LABELS] = inputs[LABELS].where(segments > 0, IGNORED)
    return inputs


def _count(labels: Any, examples: int, shifts_labels: bool) -> int:
    if not (examples and _is_array(labels)) or labels.is_floating_point():
        return examples
    return int((labels[..., int(shifts_labels and labels.ndim > 1) :] != IGNORED).sum())
