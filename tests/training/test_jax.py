import runpy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import pipeline

jax = pytest.importorskip("jax")
CONVERT = partial(pipeline.with_decoder_inputs, column="tgt", start_id=1)


def compilations(batches):
    traced = []

    @jax.jit
    def total(batch):
        traced.append(1)
        return sum(array.sum() for array in jax.tree.leaves(batch))

    mesh = jax.make_mesh((1,), ("data",))
    by_rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    for batch in batches:
        expected = sum(array.sum() for array in jax.tree.leaves(batch))
        assert total(jax.device_put(batch, by_rows)) == expected
    return len(traced)


def test_packed_batches_compile_once_fillers_included(pairs):
    rows = pairs.pack({"src": 64, "tgt": 64}, overlong="drop")
    batches = list(rows.batch(8, pad_remainder=True).map(CONVERT).shard(4, 3))
    assert len(batches) > 1 and not batches[-1]["loss_tokens"].any()
    assert compilations(batches) == 1


def test_buckets_compile_once_each(pairs):
    assert compilations(pairs.bucket([16, 32], 8, overlong="drop", pad_remainder=True)) == 2


def test_text_packed_input(text_packed_input):
    assert compilations(text_packed_input.take(5)) == 1
    batch = next(iter(text_packed_input))
    mask = jax.jit(lambda b: pipeline.cross_attention_mask(b.tgt.segment_ids, b.src.segment_ids))
    assert mask(batch).shape == (4, 64, 48)


def test_a_batch_drawn_before_jax_is_imported_is_a_tree(testdata):
    program = """
import sys, pipeline
batch = next(iter(pipeline.TextPackedInput("text:testdata/sample.tsv", strs=False)))
assert "jax" not in sys.modules
import jax
assert jax.jit(lambda batch: batch.src.ids.sum())(jax.device_put(batch)) == batch.src.ids.sum()
"""
    subprocess.run([sys.executable, "-c", program], cwd=testdata.parent, check=True)


def test_packing_changes_no_loss_and_a_filler_has_no_gradient(pairs, testdata):
    model = runpy.run_path(str(testdata.parent / "examples" / "translation_jax.py"))
    weights = model["initial_weights"](1000, 96)
    step = jax.jit(jax.value_and_grad(model["loss_of"]))
    some = pairs.take(12)
    batches = some.pack({"src": 96, "tgt": 96}).batch(12, pad_remainder=True).map(CONVERT)
    (packed,), (filler,) = batches.shard(2, 0), batches.shard(2, 1)
    (alone,) = some.bucket([96], 12).map(CONVERT)
    assert packed["tgt_segment_ids"].max() > 2
    np.testing.assert_allclose(step(weights, packed)[0], step(weights, alone)[0], rtol=1e-5)
    loss, gradients = step(weights, filler)
    assert loss == 0 and not any(array.any() for array in jax.tree.leaves(gradients))
