"""From a batch, packed or not, to the arrays that a model takes. Use them with `map`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns.gather import SEGMENT_IDS, SEGMENT_POS
from pipeline.engine.checks import optional_whole, whole
from pipeline.stages.chat.completion import LOSS_WEIGHTS

Batch = Mapping[str, Any]
IGNORED = -100  # The label that PyTorch's cross-entropy skips.
_PAIRS = (("src", "tgt"), ("inputs", "targets"))


class _Tokens(NamedTuple):
    """One sequence column of a batch. Every field has the shape [rows, length]."""

    ids: np.ndarray
    segments: np.ndarray
    positions: np.ndarray
    weights: np.ndarray  # Of predicting each token; 0 on padding.

    @property
    def starts(self) -> np.ndarray:
        """True where an example, or a row's padding, begins."""
        starts = np.ones(self.segments.shape, bool)
        np.not_equal(self.segments[:, 1:], self.segments[:, :-1], out=starts[:, 1:])
        return starts


def with_decoder_inputs(
    batch: Batch,
    column: str | None = None,
    *,
    start_id: int | None = None,
    weights: str | None = None,
) -> dict[str, Any]:
    """Adds `decoder_inputs`, `labels`, `loss_weights` and each row's count of `loss_tokens`.

    With a `start_id`, the labels are the column and each example's inputs start with that id.
    Without, the inputs are the column and each token's label is the next one in its example.
    """
    tokens = _tokens(batch, column, weights)
    inputs, labels, loss_weights = _shifted(tokens, optional_whole("start_id", start_id, 0))
    return {
        **batch,
        "decoder_inputs": inputs,
        "labels": labels,
        LOSS_WEIGHTS: loss_weights,
        "loss_tokens": _count(loss_weights),
    }


def t5x_inputs(
    batch: Batch,
    inputs: str | None = None,
    targets: str | None = None,
    *,
    start_id: int = 0,
    weights: str | None = None,
) -> dict[str, np.ndarray]:
    """The fields of seqio's encoder-decoder converter, or with one column of its decoder-only one.

    The columns `src` and `tgt`, or `inputs` and `targets`, need not be named.
    """
    if inputs is None and targets is None:
        found = _sequence_columns(batch, weights)
        inputs, targets = next((pair for pair in _PAIRS if {*pair} <= {*found}), (None, None))
    elif targets is None:
        raise ValueError("t5x_inputs: name the targets as well as the inputs")
    target = _tokens(batch, targets, weights)
    decoder_inputs, labels, loss_weights = _shifted(target, whole("start_id", start_id, 0))
    fields = {
        "decoder_input_tokens": decoder_inputs,
        "decoder_target_tokens": labels,
        "decoder_loss_weights": loss_weights,
        "decoder_segment_ids": target.segments,
        "decoder_positions": target.positions,
        "loss_tokens": _count(loss_weights),
    }
    if inputs is None:
        return fields
    ids, segments, positions = _layout(batch, inputs)
    return {
        "encoder_input_tokens": ids,
        "encoder_segment_ids": segments,
        "encoder_positions": positions,
        **fields,
    }


def maxtext_inputs(
    batch: Batch, column: str | None = None, *, weights: str | None = None
) -> dict[str, np.ndarray]:
    """MaxText's fields. A target that carries no loss has a `targets_segmentation` of 0."""
    tokens = _tokens(batch, column, weights)
    inputs, labels, loss_weights = _shifted(tokens, None)
    return {
        "inputs": inputs,
        "inputs_segmentation": tokens.segments,
        "inputs_position": tokens.positions,
        "targets": labels,
        "targets_segmentation": tokens.segments * _on_or_off(loss_weights, "MaxText"),
        "targets_position": tokens.positions.copy(),
        "loss_tokens": _count(loss_weights),
    }


def huggingface_inputs(
    batch: Batch, column: str | None = None, *, weights: str | None = None, flatten: bool = True
) -> dict[str, Any]:
    """The arguments of a `transformers` causal language model, as in `model(**inputs)`.

    `flatten` lays the examples end to end in one row without padding, which suits FlashAttention.
    Otherwise the batch keeps its shape, and each row's padding counts as one more sequence.
    """
    tokens = _tokens(batch, column, weights)
    ids, positions, starts = tokens.ids, tokens.positions, tokens.starts
    learned = _on_or_off(tokens.weights, "Hugging Face") & ~starts
    if flatten:
        real = tokens.segments > 0
        ids, positions, starts, learned = (a[real][None] for a in (ids, positions, starts, learned))
    if not ids.size:  # A filler. The model must still run, or the other ranks would wait for it.
        ids, positions = np.zeros((1, 2), np.int32), np.array([[0, 1]])
        starts, learned = positions == 0, positions < 0
    input_ids = ids.astype(np.int64)
    borders = np.append(np.flatnonzero(starts), ids.size).astype(np.int32)
    longest, count = int(np.diff(borders).max()), int(np.count_nonzero(learned))
    return {
        "input_ids": input_ids,
        "position_ids": positions.astype(np.int64),
        "labels": np.where(learned, input_ids, IGNORED),
        "cu_seq_lens_q": borders,
        "cu_seq_lens_k": borders.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
        # A model that keeps a cache does not look for borders, and lets examples see each other.
        "use_cache": False,
        # The loss is divided by this, and 0 / 0 would make a filler's gradient NaN.
        "num_items_in_batch": max(count, 1),
        "loss_tokens": count,
    }


def _shifted(tokens: _Tokens, start_id: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, labels and the labels' weights. Nothing moves from one example into another."""
    ids, starts, real = tokens.ids, tokens.starts, tokens.segments > 0
    if start_id is not None:
        inputs = np.where(starts, np.int32(start_id), np.roll(ids, 1, axis=1))
        return inputs * real, ids * real, tokens.weights
    # Column 0 is always a start, so what rolls round to the end of a row is masked too.
    follows = real & ~starts
    labels, weights = (np.roll(each * follows, -1, axis=1) for each in (ids, tokens.weights))
    return ids * real, labels, weights


def _count(weights: np.ndarray) -> np.ndarray:
    # One count a row, since a scalar could not be divided among devices with the other arrays.
    return (weights != 0).sum(axis=1, dtype=np.int32)


def _on_or_off(weights: np.ndarray, library: str) -> np.ndarray:
    on = weights != 0
    if (weights != on).any():
        raise ValueError(
            f"{library}'s loss takes weights of 0 and 1 only, and the batch has"
            f" {weights[weights != on][0]}; use with_decoder_inputs and weight the loss yourself"
        )
    return on


def _sequence_columns(batch: Batch, weights: str | None) -> list[str]:
    return [n for n in batch if n + SEGMENT_IDS in batch and n not in (weights, LOSS_WEIGHTS)]


def _layout(batch: Batch, column: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A column's ids, segment ids and positions."""
    if column not in batch or column + SEGMENT_IDS not in batch:
        raise ValueError(
            f"the batch has no sequence column {column!r}; it has {_sequence_columns(batch, None)}"
        )
    arrays = [np.asarray(batch[column + suffix]) for suffix in ("", SEGMENT_IDS, SEGMENT_POS)]
    if arrays[0].ndim != 2 or arrays[0].dtype.kind not in "iu":
        raise ValueError(
            f"{column!r} is {arrays[0].dtype} of shape {arrays[0].shape}, not ids of shape"
            " [rows, length]; convert after batch() or bucket()"
        )
    ids, segments, positions = (array.astype(np.int32, copy=False) for array in arrays)
    return ids, segments, positions


def _tokens(batch: Batch, column: str | None, weights: str | None) -> _Tokens:
    if column is None:
        found = _sequence_columns(batch, weights)
        if not found:
            raise ValueError(
                f"none of the columns {list(batch)} has segment ids; convert after tokenize() and"
                " batch() or bucket()"
            )
        if len(found) > 1:
            raise ValueError(
                f"the batch has the sequence columns {found}; name the one to predict, as in"
                f" functools.partial(huggingface_inputs, column={found[-1]!r})"
            )
        (column,) = found
    ids, segments, positions = _layout(batch, column)
    loss_weights = (segments > 0).astype(np.float32)
    name = weights or LOSS_WEIGHTS
    if name in batch:
        if name + SEGMENT_IDS not in batch or not np.array_equal(
            batch[name + SEGMENT_IDS], segments
        ):
            raise ValueError(f"{name!r} must have one weight for each token of {column!r}")
        loss_weights *= batch[name]
    elif weights is not None:
        raise ValueError(f"the batch has no column of weights {weights!r}; it has {list(batch)}")
    return _Tokens(ids, segments, positions, loss_weights)
