import json
from functools import partial

import numpy as np
import pytest
from helpers import everything

import pipeline

tf = pytest.importorskip("tensorflow")


def test_the_signature_is_full_and_the_batches_are_the_same(pairs):
    batches = pairs.pack({"src": 64, "tgt": 80}, overlong="drop").batch(4, drop_remainder=True)
    for dataset, name in [
        (batches, "tgt"),
        (batches.map(pipeline.t5x_inputs), "decoder_positions"),
    ]:
        adapter = dataset.to_tensorflow()
        assert adapter.element_spec[name] == tf.TensorSpec((4, 80), tf.int32)
        assert all(spec.shape.is_fully_defined() for spec in adapter.element_spec.values())
        for _ in range(2):
            assert everything(adapter.as_numpy_iterator()) == everything(dataset)


def test_sizes_that_vary_are_none(pairs):
    batches = pairs.bucket([16, 32], max_tokens=128, overlong="drop")
    adapter = batches.to_tensorflow()
    assert adapter.element_spec["src"] == tf.TensorSpec((None, None), tf.int32)
    assert everything(adapter.as_numpy_iterator()) == everything(batches)


def test_text_and_cardinality():
    examples = pipeline.from_arrays({"text": ["a", "é", ""], "n": [1, 2, 3]})
    assert [e["text"].numpy().decode() for e in examples.to_tensorflow()] == ["a", "é", ""]
    adapter = examples.batch(2).to_tensorflow()
    assert [b["text"].numpy().tolist() for b in adapter] == [[b"a", "é".encode()], [b""]]
    assert len(adapter) == 2
    assert examples.repeat().to_tensorflow().cardinality() == tf.data.INFINITE_CARDINALITY
    with pytest.raises(TypeError, match="'meta' holds Python objects"):
        pipeline.from_arrays({"meta": [{"a": 1}]}).to_tensorflow()


def test_the_state_is_that_of_the_batch_taken_however_far_tf_data_reads_ahead(pairs):
    batches = pairs.shuffle(seed=0).batch(16)
    *_, (_, state) = batches.to_tensorflow(with_state=True).prefetch(8).take(3)
    rest = batches.to_tensorflow(state=json.loads(state.numpy()))
    assert everything(rest.as_numpy_iterator()) == everything(batches)[3:]
    with pytest.raises(ValueError, match="other stages"):
        pairs.to_tensorflow(state=json.loads(state.numpy()))


def test_a_sharded_recipe_is_not_sharded_again(pairs):
    options = pairs.batch(4).shard(2, 0).to_tensorflow().options().experimental_distribute
    assert options.auto_shard_policy == tf.data.experimental.AutoShardPolicy.OFF


def test_text_packed_input(text_packed_input):
    adapter = text_packed_input.to_tensorflow()
    assert adapter.element_spec["src"]["ids"] == tf.TensorSpec((4, 48), tf.int32)
    assert everything(adapter.as_numpy_iterator(), 5) == everything(text_packed_input, 5)
    masks = adapter.map(lambda b: pipeline.causal_mask(b.tgt.segment_ids, b.tgt.segment_pos))
    first = next(iter(text_packed_input)).tgt
    expected = pipeline.causal_mask(first.segment_ids, first.segment_pos)
    np.testing.assert_array_equal(next(iter(masks)), expected)


def test_keras_fits(pairs):
    batches = pairs.select("tgt").shuffle(seed=0).repeat().pack({"tgt": 64}, overlong="split")
    adapter = (
        batches.batch(8).map(partial(pipeline.with_decoder_inputs, start_id=1)).to_tensorflow()
    )
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential([tf.keras.layers.Embedding(1000, 32), tf.keras.layers.Dense(1000)])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(0.02), loss)
    triples = adapter.map(lambda b: (b["decoder_inputs"], b["labels"], b["loss_weights"]))
    first, _, last = model.fit(
        triples, epochs=3, steps_per_epoch=20, shuffle=False, verbose=0
    ).history["loss"]
    assert last < 0.7 * first


def test_the_outputs_before_an_error_arrive():
    def checked(example):
        if example["n"] == 2:
            raise ValueError("no twos")
        return example

    outputs = iter(pipeline.from_arrays({"n": [0, 1, 2]}).map(checked).to_tensorflow())
    assert [next(outputs)["n"], next(outputs)["n"]] == [0, 1]
    with pytest.raises(tf.errors.OpError, match="no twos"):
        next(outputs)


def test_a_column_that_turns_to_floats_is_not_cast_back_to_integers():
    numbers = pipeline.from_arrays({"i": np.arange(2000)})
    weights = numbers.map(lambda example: {"w": 0.5 if example["i"] >= 1500 else 0}).batch(100)
    with pytest.raises(tf.errors.OpError, match="'w' began as int64"):
        list(weights.to_tensorflow())
