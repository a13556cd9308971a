"""The columns that say which of an example's tokens a model learns."""

import numpy as np

from pipeline.columns.spans import offsets_of
from pipeline.columns.table import Columns
from pipeline.columns.values import as_sequences

IDS, LOSS_WEIGHTS, LABELS = "ids", "loss_weights", "labels"
ATTENTION_MASK = "attention_mask"  # It is 0 on padding that was saved with the data.
IGNORED = -100  # The label that PyTorch's cross-entropy skips.
# Ours, Megatron's, TRL's and that of `apply_chat_template`. Each is 0 on a token without loss.
LOSS_MASKS = (LOSS_WEIGHTS, "loss_mask", "completion_mask", "assistant_masks")


def has_loss(table: Columns) -> np.ndarray:
    """For each example, whether its masks and labels leave any token to learn."""
    kinds, learns = table.kinds, np.ones(len(table), bool)
    for name in (*LOSS_MASKS, LABELS):
        if kinds.get(name) == "sequence" and not (column := as_sequences(table[name])).trailing:
            learned = column.values != (IGNORED if name == LABELS else 0)
            learns &= np.diff(offsets_of(learned)[column.offsets]) > 0
    return learns
