"""From a batch, packed or not, to the arrays that a model takes. Use them with `map`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.layout.losses import ATTENTION_MASK, IGNORED, LABELS, LOSS_MASKS, LOSS_WEIGHTS
from pipeline.engine.checks import optional_whole, whole

Batch = Mapping[str, Any]
_PAIRS = (("src", "tgt"), ("inputs", "targets"))


class _Tokens(NamedTuple):
    """One sequence column of a batch. Every field has the shape [rows, length]."""

    ids: np.ndarray
    segments: np.ndarray
    positions: np.ndarray
    weights: np.ndarray  # Of predicting each token; 0 on padding.
    targets: np.ndarray  # What to predict in each token's place: its id, or the data's own label.

    @property
    def starts(self) -> np.ndarray:
        """True where an example, or a row's padding, begins."""
        return _starts(self.segments)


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
    is_named = inputs is not None or targets is not None
    if not is_named:
        found = _sequence_columns(batch, weights)
        inputs, targets = next((pair for pair in _PAIRS if {*pair} <= {*found}), (None, None))
    elif targets is None:
        raise ValueError("t5x_inputs: name the targets as well as the inputs")
    target = _tokens(batch, targets, weights)
    if not (is_named or inputs) and _learns_other_tokens(target):
        raise ValueError(
            "t5x_inputs: most labels differ from the ids, so they may be an encoder-decoder's"
            " targets. If so, name both columns, as in inputs='input_ids', targets='labels'; if"
            " not, name the ids as targets="
        )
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
    """MaxText's fields. A target that carries no loss has a `targets_segmentation` of 0.

    There are no others, because MaxText slices and shards every field along two axes.
    """
    tokens = _tokens(batch, column, weights)
    inputs, labels, loss_weights = _shifted(tokens, None)
    return {
        "inputs": inputs,
        "inputs_segmentation": tokens.segments,
        "inputs_position": tokens.positions,
        "targets": labels,
        "targets_segmentation": tokens.segments * on_or_off(loss_weights, "MaxText"),
        "targets_position": tokens.positions.copy(),
    }


def huggingface_inputs(
    batch: Batch, column: str | None = None, *, weights: str | None = None, flatten: bool = True
) -> dict[str, Any]:
    """The arguments of a `transformers` causal language model, as in `model(**inputs)`.

    `flatten` lays the examples end to end in one row without padding, which suits FlashAttention.
    Otherwise the batch keeps its shape, and each row's padding counts as one more sequence. If it
    was not packed it then has no borders to tell, and so suits a model that cannot keep them.
    """
    tokens = _tokens(batch, column, weights)
    ids, positions, starts = tokens.ids, tokens.positions, tokens.starts
    labels = np.where(on_or_off(tokens.weights, "Hugging Face") & ~starts, tokens.targets, IGNORED)
    if flatten:
        real = tokens.segments > 0
        ids, positions, starts, labels = (a[real][None] for a in (ids, positions, starts, labels))
    if not ids.size:  # A filler. The model must still run, or the other ranks would wait for it.
        ids, positions = np.zeros((1, 2), np.int32), np.array([[0, 1]])
        starts, labels = positions == 0, np.full(ids.shape, IGNORED)
    count = int(np.count_nonzero(labels != IGNORED))
    is_packed = np.ndim(batch.get(EXAMPLE_MASK, True)) == 2
    has_borders = flatten or is_packed or (tokens.starts & (tokens.segments > 0))[:, 1:].any()
    return {
        "input_ids": ids.astype(np.int64),
        "position_ids": positions.astype(np.int64),
        "labels": labels.astype(np.int64),
        **(_borders(starts) if has_borders else {}),
        # A model that keeps a cache does not look for borders, and lets examples see each other.
        "use_cache": False,
        # The loss is divided by this, and 0 / 0 would make a filler's gradient NaN.
        "num_items_in_batch": max(count, 1),
        "loss_tokens": count,
    }


def _borders(starts: np.ndarray) -> dict[str, Any]:
    offsets = np.append(np.flatnonzero(starts), starts.size).astype(np.int32)
    longest = int(np.diff(offsets).max())
    return {
        # Convolutions and state-space layers look for the borders here, and not in the positions.
        "seq_idx": np.cumsum(starts, axis=1, dtype=np.int32) - 1,
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _shifted(tokens: _Tokens, start_id: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, labels and the labels' weights. Nothing moves from one example into another."""
    ids, starts, padding = tokens.ids, tokens.starts, tokens.segments <= 0
    if start_id is not None:
        inputs = _moved(ids, 1)
        inputs[starts], inputs[padding] = np.int32(start_id), 0
        return inputs, _zeroed(tokens.targets.copy(), padding), tokens.weights
    # Column 0 is always a start, so what moves in from the next row is zeroed too.
    has_no_label = _moved(starts | padding, -1)
    labels, weights = (
        _zeroed(_moved(a, -1), has_no_label) for a in (tokens.targets, tokens.weights)
    )
    return _zeroed(ids.copy(), padding), labels, weights


def _moved(array: np.ndarray, places: int) -> np.ndarray:
    """As `np.roll(array, places)`, which takes several times as long on a batch."""
    flat = array.ravel()
    return np.concatenate([flat[-places:], flat[:-places]]).reshape(array.shape)


def _zeroed(array: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Changes the array in place, which is quicker than multiplying it by a mask."""
    array[where] = 0
    return array


def _count(weights: np.ndarray) -> np.ndarray:
    # One count a row, since a scalar could not be divided among devices with the other arrays.
    return (weights != 0).sum(axis=1, dtype=np.int32)


def on_or_off(weights: np.ndarray, library: str) -> np.ndarray:
    on = weights != 0
    if (weights != on).any():
        raise ValueError(
            f"{library}'s loss takes weights of 0 and 1 only, and the batch has"
            f" {weights[weights != on][0]}; use with_decoder_inputs and weight the loss yourself"
        )
    return on


def _sequence_columns(batch: Batch, weights: str | None) -> list[str]:
    """The columns of ids. `labels` is one only if no other is there."""
    sides = (weights, *LOSS_MASKS, ATTENTION_MASK)
    found = [name for name in batch if name + SEGMENT_IDS in batch and name not in sides]
    return [name for name in found if name != LABELS] or found


def _starts(segments: np.ndarray) -> np.ndarray:
    starts = np.ones(segments.shape, bool)
    np.not_equal(segments[:, 1:], segments[:, :-1], out=starts[:, 1:])
    return starts


def _per_token(batch: Batch, name: str, column: str) -> np.ndarray:
    """A column that a function has added has no segment ids, and needs only the right shape."""
    segments = batch[column + SEGMENT_IDS]
    if np.shape(batch[name]) != np.shape(segments) or not np.array_equal(
        batch.get(name + SEGMENT_IDS, segments), segments
    ):
        value = "label" if name == LABELS else "weight"
        raise ValueError(f"{name!r} must have one {value} for each token of {column!r}")
    return np.asarray(batch[name])


def _layout(batch: Batch, column: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A column's ids, segment ids and positions."""
    if column not in batch or column + SEGMENT_IDS not in batch:
        raise ValueError(
            f"the batch has no sequence column {column!r}; it has {_sequence_columns(batch, None)}"
        )
    given = [column + end for end in ("", SEGMENT_IDS, SEGMENT_POS) if column + end in batch]
    arrays = [np.asarray(batch[name]) for name in given]
    if arrays[0].ndim != 2 or arrays[0].dtype.kind not in "iu":
        raise ValueError(
            f"{column!r} is {arrays[0].dtype} of shape {arrays[0].shape}, not ids of shape"
            " [rows, length]; convert after batch() or bucket()"
        )
    if any(array.shape != arrays[0].shape for array in arrays):
        raise ValueError(f"{given} must have one shape, not {[each.shape for each in arrays]}")
    ids, segments, *own = (array.astype(np.int32, copy=False) for array in arrays)
    positions = own[0] if own else _positions(segments)
    if np.ndim(batch.get(EXAMPLE_MASK, True)) == 1:
        segments = segments * np.asarray(batch[EXAMPLE_MASK], bool)[:, None]
    # Data that was padded before it was saved says so in its attention mask.
    if column in ("input_ids", "ids") and ATTENTION_MASK in batch:
        segments = segments * (_per_token(batch, ATTENTION_MASK, column) != 0)
        positions = _positions(segments)
    return ids, segments, positions


def _positions(segments: np.ndarray) -> np.ndarray:
    places = np.arange(segments.shape[1], dtype=np.int32)
    return (places - np.maximum.accumulate(places * _starts(segments), axis=1)) * (segments > 0)


def _learns_other_tokens(tokens: _Tokens) -> bool:
    learned = tokens.weights > 0
    return 2 * np.count_nonzero(learned & (tokens.targets != tokens.ids)) > learned.sum().item()


def _has_token_labels(batch: Batch) -> bool:
    """Whether `labels` is there, and is not one label for each example."""
    labels = np.asarray(batch.get(LABELS, ()))
    # A key that comes late in a file has a list for some examples, and None for the others.
    if labels.dtype == object and any(isinstance(each, list) for each in labels.flat):
        raise ValueError(
            f"only some examples have {LABELS!r}. Give the others their ids as labels with map(),"
            " or leave the column out with select()"
        )
    is_by_example = labels.ndim != 2 or labels.shape == np.shape(batch.get(EXAMPLE_MASK, ()))
    return LABELS + SEGMENT_IDS in batch or not is_by_example


def _tokens(batch: Batch, column: str | None, weights: str | None) -> _Tokens:
    if "decoder_inputs" in batch and "loss_tokens" in batch:
        raise ValueError("the batch has been converted already, and its labels are shifted")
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
    if weights is not None and weights not in batch:
        raise ValueError(f"the batch has no column of weights {weights!r}; it has {list(batch)}")
    loss_weights, targets = (segments > 0).astype(np.float32), ids
    for name in [weights] if weights else [name for name in LOSS_MASKS if name in batch]:
        loss_weights *= _per_token(batch, name, column)
    if _has_token_labels(batch) and weights != LABELS:
        targets = _per_token(batch, LABELS, column).astype(np.int32)
        loss_weights *= targets != IGNORED
        ids = np.maximum(ids, 0)
        targets = np.where(targets == IGNORED, ids, targets)
    return _Tokens(ids, segments, positions, loss_weights, targets)
