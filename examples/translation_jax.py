"""Trains a small encoder-decoder Transformer on packed sentence pairs, in plain JAX.

python examples/translation_jax.py
"""

import argparse
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries import optimizers

import pipeline

TESTDATA = Path(__file__).parents[1] / "testdata"
WIDTH, HEADS = 64, 4


def initial_weights(vocab_size, length):
    rng = np.random.default_rng(0)

    def matrix(*shape):
        return rng.normal(0, WIDTH**-0.5, shape).astype(np.float32)

    return {
        "tokens": matrix(vocab_size, WIDTH),
        "positions": matrix(length, WIDTH),
        "attention": {name: matrix(4, WIDTH, WIDTH) for name in ("encoder", "decoder", "cross")},
        "mlp": {name: matrix(2, WIDTH, WIDTH) for name in ("encoder", "decoder")},
    }


def attend(matrices, x, memory, mask):
    sides = (jax.nn.standardize(each) for each in (x, memory, memory))
    heads = [
        (s @ m).reshape(*s.shape[:2], HEADS, -1) for s, m in zip(sides, matrices, strict=False)
    ]
    attended = jax.nn.dot_product_attention(*heads, mask=mask[:, None])
    return x + attended.reshape(x.shape) @ matrices[3]


def mlp(matrices, x):
    return x + jax.nn.relu(jax.nn.standardize(x) @ matrices[0]) @ matrices[1]


def loss_of(weights, batch):
    source, target = batch["src_segment_ids"], batch["tgt_segment_ids"]
    attention, tokens, positions = weights["attention"], weights["tokens"], weights["positions"]

    x = tokens[batch["src"]] + positions[batch["src_segment_pos"]]
    x = attend(attention["encoder"], x, x, pipeline.self_attention_mask(source))
    x = mlp(weights["mlp"]["encoder"], x)

    y = tokens[batch["decoder_inputs"]] + positions[batch["tgt_segment_pos"]]
    y = attend(attention["decoder"], y, y, pipeline.causal_mask(target, batch["tgt_segment_pos"]))
    y = attend(attention["cross"], y, x, pipeline.cross_attention_mask(target, source))
    y = mlp(weights["mlp"]["decoder"], y)

    scores = jax.nn.log_softmax(jax.nn.standardize(y) @ tokens.T)
    losses = -jnp.take_along_axis(scores, batch["labels"][..., None], -1)[..., 0]
    return (losses * batch["loss_weights"]).sum() / jnp.maximum(batch["loss_tokens"].sum(), 1)


def main(args):
    tokenizer = pipeline.SentencePieceTokenizer(args.spm_model)
    start_id = tokenizer.pad_id if tokenizer.bos_id is None else tokenizer.bos_id
    batches = (
        pipeline.read_tsv(args.pairs, columns=["src", "tgt"])
        .tokenize(tokenizer)
        .shuffle(seed=0)
        .repeat()
        .pack({"src": args.length, "tgt": args.length}, overlong="drop")
        .batch(args.batch_size)
        .map(partial(pipeline.with_decoder_inputs, column="tgt", start_id=start_id))
        .take(args.steps)
    )
    start, update, weights_of = optimizers.adam(3e-3)

    @jax.jit  # Every batch has the same shapes, so this compiles once.
    def train(step, state, batch):
        loss, gradients = jax.value_and_grad(loss_of)(weights_of(state), batch)
        return loss, update(step, gradients, state)

    state = start(initial_weights(tokenizer.vocab_size, args.length))
    for step, batch in enumerate(batches):
        loss, state = train(step, state, batch)
        if step % 10 == 0 or step == args.steps - 1:
            print(f"step {step + 1} loss {loss:.6f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", default=TESTDATA / "sample.tsv", help="source, tab, target")
    parser.add_argument("--spm-model", default=TESTDATA / "sample.spm.model")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=96)
    main(parser.parse_args())
