from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from helpers import sequences_of
from hypothesis import given
from hypothesis import strategies as st

import pipeline

LENGTHS = st.lists(st.integers(0, 6), min_size=1, max_size=12)


def packed(examples, length, rows=2, weights=None):
    columns = {"ids": examples, **({"loss_weights": weights} if weights else {})}
    aligned = {"loss_weights": "ids"} if weights else None
    dataset = pipeline.from_arrays(columns).pack(
        {"ids": length}, strategy="ordered", aligned=aligned
    )
    return dataset.batch(rows)


def filler():
    (batch,) = packed([[5, 6, 7]], 4).shard(2, 1)
    return batch


def odd_tokens(examples):
    return [[float(token % 2) for token in example] for example in examples]


def weighted_pairs(inputs, labels, weights):
    return list(zip(inputs[weights > 0].tolist(), labels[weights > 0].tolist(), strict=True))


@given(LENGTHS, st.sampled_from([None, 0, 99]), st.booleans())
def test_shifting_equals_shifting_each_example(lengths, start_id, weighted):
    examples = sequences_of([1, *lengths])
    expected = []
    for example in examples:
        whole = example if start_id is None else [start_id, *example]
        expected += [(a, b) for a, b in pairwise(whole) if b % 2 or not weighted]
    batches = packed(examples, 6, weights=odd_tokens(examples) if weighted else None)
    pairs, count = [], 0
    for out in batches.map(partial(pipeline.with_decoder_inputs, start_id=start_id)):
        pairs += weighted_pairs(out["decoder_inputs"], out["labels"], out["loss_weights"])
        count += out["loss_tokens"].sum()
    assert pairs == expected
    assert count == len(expected)


@given(LENGTHS)
def test_huggingface_inputs_equal_the_examples_end_to_end(lengths):
    examples = sequences_of([1, *lengths])
    (out,) = packed(examples, 6, 99, odd_tokens(examples)).map(pipeline.huggingface_inputs)
    examples = [example for example in examples if example]
    labels = [t if i and t % 2 else -100 for example in examples for i, t in enumerate(example)]
    assert out["input_ids"].tolist() == [[token for example in examples for token in example]]
    assert out["position_ids"].tolist() == [[i for each in examples for i in range(len(each))]]
    assert out["labels"].tolist() == [labels]
    assert out["cu_seq_lens_q"].tolist() == np.cumsum([0, *map(len, examples)]).tolist()
    assert out["loss_tokens"] == sum(label != -100 for label in labels)


def test_huggingface_dtypes_and_borders():
    (batch,) = packed([[5, 6, 7], [8, 9], [1, 2, 3, 4]], 6)
    out = pipeline.huggingface_inputs(batch)
    assert out["cu_seq_lens_q"].tolist() == out["cu_seq_lens_k"].tolist() == [0, 3, 5, 9]
    assert out["cu_seq_lens_q"].dtype == np.int32
    assert {out[n].dtype for n in ("input_ids", "position_ids", "labels")} == {np.dtype(np.int64)}
    assert type(out["max_length_q"]) is int and out["max_length_q"] == out["max_length_k"] == 4
    assert out["num_items_in_batch"] == 6
    assert out["seq_idx"].tolist() == [[0, 0, 0, 1, 1, 2, 2, 2, 2]]

    rows = pipeline.huggingface_inputs(batch, flatten=False)
    assert rows["labels"].tolist() == [[-100, 6, 7, -100, 9, -100], [-100, 2, 3, 4, -100, -100]]
    assert rows["cu_seq_lens_q"].tolist() == [0, 3, 5, 6, 10, 12]


def test_t5x_fields():
    pairs = pipeline.from_arrays({"src": [[7, 8, 1], [9, 1]], "tgt": [[3, 1], [4, 0, 1]]})
    (out,) = pairs.pack({"src": 6, "tgt": 6}, strategy="ordered").batch(1).map(pipeline.t5x_inputs)
    assert {name: array[0].tolist() for name, array in out.items()} == {
        "encoder_input_tokens": [7, 8, 1, 9, 1, 0],
        "encoder_segment_ids": [1, 1, 1, 2, 2, 0],
        "encoder_positions": [0, 1, 2, 0, 1, 0],
        "decoder_input_tokens": [0, 3, 0, 4, 0, 0],
        "decoder_target_tokens": [3, 1, 4, 0, 1, 0],
        "decoder_loss_weights": [1, 1, 1, 1, 1, 0],  # A real id 0 has its weight.
        "decoder_segment_ids": [1, 1, 2, 2, 2, 0],
        "decoder_positions": [0, 1, 0, 1, 2, 0],
        "loss_tokens": 5,
    }
    assert not any(name.startswith("encoder") for name in pipeline.t5x_inputs(filler()))


def test_maxtext_fields():
    (out,) = packed([[5, 6, 7], [8, 9]], 6).map(pipeline.maxtext_inputs)
    assert {name: array[0].tolist() for name, array in out.items()} == {
        "inputs": [5, 6, 7, 8, 9, 0],
        "inputs_segmentation": [1, 1, 1, 2, 2, 0],
        "inputs_position": [0, 1, 2, 0, 1, 0],
        "targets": [6, 7, 0, 9, 0, 0],
        "targets_segmentation": [1, 1, 0, 2, 0, 0],
        "targets_position": [0, 1, 2, 0, 1, 0],
    }


CONVERTERS = [
    pipeline.with_decoder_inputs,
    pipeline.t5x_inputs,
    pipeline.maxtext_inputs,
    pipeline.huggingface_inputs,
]


def loss_tokens(out):
    return np.sum(out["loss_tokens"] if "loss_tokens" in out else out["targets_segmentation"] > 0)


@pytest.mark.parametrize("convert", CONVERTERS)
def test_a_filler_has_no_loss_tokens(convert):
    assert loss_tokens(convert(filler())) == 0


@pytest.mark.parametrize("convert", CONVERTERS)
def test_a_batch_of_empty_examples_has_no_loss_tokens(convert):
    examples = pipeline.from_arrays({"ids": pipeline.Ragged(np.zeros(0, np.int32), [0, 0, 0])})
    (out,) = examples.batch(2).map(convert)
    assert loss_tokens(out) == 0


@pytest.mark.parametrize("convert", CONVERTERS)
def test_a_wrong_batch_is_explained(convert):
    with pytest.raises(ValueError, match="after tokenize"):
        convert({"ids": np.arange(3)})
    (row,) = pipeline.from_arrays({"ids": [[1, 2]]}).pack({"ids": 4})
    with pytest.raises(ValueError, match="after batch"):
        convert(row)
    (two,) = pipeline.from_arrays({"a": [[1, 2]], "b": [[3]]}).batch(1)
    with pytest.raises(ValueError, match="name the one to predict"):
        convert(two)
    with pytest.raises(ValueError, match="no column of weights 'w'"):
        convert(filler(), weights="w")
    with pytest.raises(ValueError, match="one weight for each token"):
        convert(two, weights="b")


def test_fractional_weights_are_kept_or_refused():
    (batch,) = packed([[5, 6, 7]], 4, weights=[[1, 0.5, 2]])
    assert pipeline.with_decoder_inputs(batch)["loss_weights"].tolist() == [[0.5, 2, 0, 0]]
    for convert in (pipeline.huggingface_inputs, pipeline.maxtext_inputs):
        with pytest.raises(ValueError, match="0 and 1 only"):
            convert(batch)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=6))
def test_masks_equal_the_obvious_loops(lengths):
    src, tgt = map(sequences_of, zip(*lengths, strict=True))
    rows = pipeline.from_arrays({"src": src, "tgt": tgt}).pack({"src": 7, "tgt": 6})
    (batch,) = rows.batch(8, pad_remainder=True)
    keys, queries = batch["src_segment_ids"], batch["tgt_segment_ids"]
    own = pipeline.self_attention_mask(queries)
    causal = pipeline.causal_mask(queries, batch["tgt_segment_pos"])
    cross = pipeline.cross_attention_mask(queries, keys)
    for row, i in zip(*np.nonzero(queries), strict=True):
        same = [segment == queries[row, i] for segment in queries[row]]
        assert own[row, i].tolist() == same
        assert causal[row, i].tolist() == [is_same and j <= i for j, is_same in enumerate(same)]
        assert cross[row, i].tolist() == [segment == queries[row, i] for segment in keys[row]]
    assert all(mask.any(axis=-1).all() for mask in (own, causal, cross))


def learned_pairs(convert, batch):
    """Each input id whose next token carries loss, with that token's label."""
    out = convert(batch)
    if convert is pipeline.huggingface_inputs:
        labels = out["labels"][:, 1:]
        return weighted_pairs(out["input_ids"][:, :-1], labels, labels != -100)
    names = {
        pipeline.with_decoder_inputs: ("decoder_inputs", "labels", "loss_weights"),
        pipeline.maxtext_inputs: ("inputs", "targets", "targets_segmentation"),
        pipeline.t5x_inputs: (
            "decoder_input_tokens",
            "decoder_target_tokens",
            "decoder_loss_weights",
        ),
    }
    assert out[names[convert][1]].min() >= 0
    return weighted_pairs(*(out[name] for name in names[convert]))


@pytest.mark.parametrize("convert", CONVERTERS)
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(
    ("sides", "expected"),
    [
        ({"labels": [-100, -100, 7, 1]}, [(6, 7), (7, 1)]),
        ({"completion_mask": [0, 0, 1, 1]}, [(6, 7), (7, 8)]),
        ({"loss_mask": [0, 1, 1, 0], "assistant_masks": [0, 0, 1, 1]}, [(6, 7)]),
        ({"attention_mask": [1, 1, 1, 0], "labels": [-100, 6, 7, 8]}, [(5, 6), (6, 7)]),
    ],
)
def test_the_datas_own_labels_and_masks_are_obeyed(convert, packs, sides, expected):
    examples = pipeline.from_arrays(
        {k: [v] * 2 for k, v in {"input_ids": [5, 6, 7, 8], **sides}.items()}
    )
    if packs:
        examples = examples.pack({"input_ids": 9}, aligned=dict.fromkeys(sides, "input_ids"))
    (batch,) = examples.batch(3, pad_remainder=True)
    assert learned_pairs(convert, batch) == expected * 2


def test_saved_padding_on_the_left_is_no_part_of_the_example():
    (batch,) = pipeline.from_arrays(
        {"input_ids": [[2, 5, 6]], "attention_mask": [[0, 1, 1]]}
    ).batch(1)
    out = pipeline.huggingface_inputs(batch)
    rows = [out[name].tolist() for name in ("input_ids", "position_ids", "labels")]
    assert rows == [[[5, 6]], [[0, 1]], [[-100, 6]]]


def test_an_encoder_decoders_labels_are_not_taken_for_a_decoders():
    (batch,) = pipeline.from_arrays({"input_ids": [[5, 6, 7]], "labels": [[8, 9, -100]]}).batch(1)
    with pytest.raises(ValueError, match="name both columns"):
        pipeline.t5x_inputs(batch)
    out = pipeline.t5x_inputs(batch, "input_ids", "labels")
    assert out["decoder_loss_weights"].tolist() == [[1, 1, 0]]


def test_labels_of_another_length_are_a_target_of_their_own():
    (batch,) = pipeline.from_arrays({"input_ids": [[5, 6, 7]], "labels": [[8, -100]]}).batch(1)
    out = pipeline.t5x_inputs(batch, "input_ids", "labels")
    assert out["decoder_loss_weights"].tolist() == [[1, 0]]
    with pytest.raises(ValueError, match="one label for each token"):
        pipeline.huggingface_inputs(batch)


@pytest.mark.parametrize("name", ["labels", "loss_weights"])
def test_labels_and_weights_that_a_function_adds_are_obeyed(name):
    def hidden(row):
        is_learned = row["ids_segment_pos"] >= 2
        added = np.where(is_learned, row["ids"], -100) if name == "labels" else is_learned
        return {"ids": row["ids"], "ids_segment_ids": row["ids_segment_ids"], name: added}

    examples = pipeline.from_arrays({"ids": [[5, 6, 7, 2], [8, 9, 9, 2]]})
    rows = examples.pack({"ids": 9}, strategy="ordered")
    for (batch,) in (
        rows.map(hidden).batch(1),
        rows.batch(1).map(hidden),
        examples.batch(2).map(hidden),
    ):
        inputs = pipeline.huggingface_inputs(batch)
        assert inputs["labels"].tolist() == [[-100, -100, 7, 2, -100, -100, 9, 2]]
        assert inputs["position_ids"].tolist() == [[0, 1, 2, 3] * 2]
        assert pipeline.t5x_inputs(batch)["loss_tokens"].sum() == 4
        with pytest.raises(ValueError, match="converted already"):
            pipeline.huggingface_inputs(pipeline.with_decoder_inputs(batch))


def test_the_targets_of_an_encoder_decoder_are_not_taken_for_labels_of_its_inputs():
    (batch,) = pipeline.from_arrays({"input_ids": [[5, 6, 1]], "labels": [[8, 1, -100]]}).batch(1)
    with pytest.raises(ValueError, match="name both columns"):
        pipeline.t5x_inputs(batch)
    assert pipeline.t5x_inputs(batch, "input_ids", "labels")["loss_tokens"].tolist() == [2]
