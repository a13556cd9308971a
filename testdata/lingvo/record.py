"""Runs cases through the real Lingvo, and writes each with its `output` to a JSON Lines file.

    python lingvo/record.py lingvo/recorded.jsonl lingvo/recorded.jsonl

Run it with the Python of Lingvo's environment. Paths in the cases are relative to the current
folder, which for the recorded ones is testdata/.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import lingvo.compat as tf
import numpy as np
from lingvo.core import cluster_factory, ops, tokenizers
from lingvo.tasks.mt import data_augmenter, input_generator


def plain(value):
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if value.dtype == object:
        return {"dtype": "bytes", "values": [text.decode("latin-1") for text in value]}
    values = value.astype(int) if (value == value.astype(int)).all() else value
    return {
        "dtype": value.dtype.name,
        "shape": list(value.shape),
        "values": values.ravel().tolist(),
    }


def evaluate(tensors, times=1):
    results = []
    with tf.Session() as session, suppress(tf.errors.OutOfRangeError):
        session.run(tf.tables_initializer())
        while len(results) < times:
            results.append(session.run(tensors))
    return results


def tokenizer_params(description):
    options = dict(description)
    return getattr(tokenizers, options.pop("class")).Params().Set(**options)


def tokenizer(case):
    layer = tokenizer_params(case["tokenizer"]).Instantiate()
    ids, labels, paddings = layer.StringsToIds(tf.constant(case["texts"]), case["max_length"])
    lengths = tf.cast(tf.reduce_sum(1 - paddings, axis=1), tf.int32)
    return evaluate([ids, labels, paddings, layer.IdsToStrings(labels, lengths)])[0]


def pack_sequences(case):
    src, tgt, *sizes = case["arguments"]
    return evaluate(ops.pack_sequences(np.int32(src), np.int32(tgt), *sizes))[0]


def pack_single_sequence(case):
    lengths, *options = case["arguments"]
    return evaluate(ops.pack_single_sequence(np.int32(lengths), *options))[0]


def apply_packing(case):
    values, padding, segment_ids, indices = case["arguments"]
    values, padding = (tf.constant(each, case["dtype"]) for each in (values, padding))
    return evaluate(ops.apply_packing(values, padding, np.int32(segment_ids), np.int32(indices)))[0]


def mass(case):
    ids = np.tile(np.int32(case["ids"]), (case["rows"], 1))
    layer = data_augmenter.MASS.Params().Set(name="mass", **case["params"]).Instantiate()
    masked = layer.Mask(ids, np.ones(ids.shape, "f4"), np.full(len(ids), ids.shape[1], "i4"))
    return evaluate([masked.src.ids, masked.tgt.ids, masked.tgt.weights])[0]


def text_packed_input(case):
    given = {**case["params"], **case.get("lingvo_params", {})}
    params = input_generator.TextPackedInput.Params()
    sequential = given.pop("require_sequential_order", False)
    params.denoise.Set(**given.pop("denoise", {}))
    for name, convert in {
        "tokenizer": tokenizer_params,
        "tokenizer_dict": lambda sides: {k: tokenizer_params(v) for k, v in sides.items()},
        "mass_layer": lambda options: data_augmenter.MASS.Params().Set(**options),
        "quality_score_filter_fn": lambda threshold: lambda score: score <= threshold,
        "fprop_dtype": tf.as_dtype,
    }.items():
        if name in given:
            given[name] = convert(given[name])
    cluster = cluster_factory.ForTestingWorker(
        gpus=given.pop("num_splits_per_client", 1), do_eval=given.pop("do_eval", False)
    )
    with cluster, cluster_factory.SetRequireSequentialInputOrder(sequential):
        layer = params.Set(**given).Instantiate()
        batches = evaluate(layer.GetPreprocessedInputBatch(), case["batches"])
        return {"batches": batches, "global_batch_size": np.array(layer.GlobalBatchSize())}


def records_input(case):
    params = getattr(input_generator, case["class"]).Params()
    params.file_pattern, params.tokenizer = f"tfrecord:{case['path']}", None
    params.bucket_upper_bound, params.bucket_batch_limit = case["buckets"]
    params.repeat_count = 1
    with cluster_factory.SetRequireSequentialInputOrder(True):
        return {"batches": evaluate(params.Instantiate().GetPreprocessedInputBatch(), 20)}


def main(source, target):
    lines = []
    for line in Path(source).read_text().splitlines():
        case = json.loads(line)
        with tf.Graph().as_default():
            output = globals()[case["kind"]](case)
        lines.append(json.dumps({**case, "output": plain(output)}, separators=(",", ":")) + "\n")
    Path(target).write_text("".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # Lingvo's reader threads may never end.
