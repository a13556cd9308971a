"""From a file of sentence pairs to shuffled batches."""

from __future__ import annotations

import os
import random
from functools import partial
from typing import Any

import numpy as np

from benchmarks import recipes
from benchmarks.harness import FIRST, LATER, Job, Result, Run, Sequences, from_padded
from benchmarks.inputs import PAIRS, SPM_MODEL
from benchmarks.recipes import COLUMNS

packed = Job("text-to-packed", "Text to shuffled, packed batches", "MB/s", [PAIRS, SPM_MODEL])
bucketed = Job("text-to-buckets", "Text to shuffled, bucketed batches", "MB/s", [PAIRS, SPM_MODEL])


@packed.ours
def pack(run: Run) -> Result:
    recipes.import_ours()
    run.start()
    batches = recipes.packed_batches(run, recipes.shuffled_ids(run, run.path(PAIRS)))
    return run.passes(lambda: batches, run.megabytes(PAIRS), recipes.batch_tokens)


@packed.peer("Grain", "others", {FIRST: 10, LATER: 25})
def pack_with_grain(run: Run, workers: int | None = None) -> Result:
    import grain
    import sentencepiece
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    run.start()
    model = sentencepiece.SentencePieceProcessor(run.path(SPM_MODEL), add_eos=True)
    length = run.length

    def tokenize(line: str) -> dict[str, np.ndarray]:
        texts = zip(COLUMNS, line.split("\t"), strict=True)
        return {name: np.array(model.encode(text), np.int32) for name, text in texts}

    # Grain's own shuffle would cost it a sixth of its speed, so it is given a shuffled list.
    lines = run.lines(PAIRS)
    random.Random(0).shuffle(lines)
    examples = grain.MapDataset.source(lines).map(tokenize)
    examples = examples.filter(lambda pair: max(map(len, pair.values())) <= length)
    batches = recipes.grain_packed_batches(run, examples)
    if workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers))
    return run.passes(lambda: batches, run.megabytes(PAIRS), recipes.batch_tokens)


packed.peer("Grain, a process a core", "others")(partial(pack_with_grain, workers=os.cpu_count()))


def _bounds(run: Run) -> list[int]:
    return sorted({max(1, run.length * sixteenths // 16) for sixteenths in (1, 2, 3, 4, 6, 8, 16)})


@bucketed.ours
def bucket(run: Run) -> Result:
    recipes.import_ours()
    run.start()
    bounds = _bounds(run)
    batches = recipes.shuffled_ids(run, run.path(PAIRS)).bucket(
        upper_bounds=bounds, batch_limits=[run.batch_size] * len(bounds), overlong="drop"
    )
    return run.passes(lambda: batches, run.megabytes(PAIRS), recipes.batch_tokens)


@bucketed.peer("tf.data", "tensorflow", {FIRST: 7, LATER: 20})
def bucket_with_tf_data(run: Run) -> Result:
    import tensorflow as tf
    import tensorflow_text

    run.start()
    model = run.files[SPM_MODEL.name].read_bytes()
    tokenizer = tensorflow_text.FastSentencepieceTokenizer(model, add_eos=True)
    bounds = _bounds(run)

    def tokenize(lines: Any) -> tuple[Any, Any]:
        texts = tf.io.decode_csv(lines, [[""], [""]], field_delim="\t", use_quote_delim=False)
        src, tgt = map(tokenizer.tokenize, texts)
        # Filtering a batch at a time is much quicker than `Dataset.filter`.
        fitting = tf.where(tf.maximum(src.row_lengths(), tgt.row_lengths()) <= run.length)[:, 0]
        return tf.gather(src, fitting), tf.gather(tgt, fitting)

    def tokens(batch: tuple[np.ndarray, np.ndarray]) -> list[Sequences]:
        return [from_padded(ids, (ids >= 0).sum(axis=1)) for ids in batch]

    batches = (
        tf.data.TextLineDataset(run.path(PAIRS))
        .shuffle(10_000, seed=0)
        .batch(1024)
        .map(tokenize, num_parallel_calls=tf.data.AUTOTUNE)
        .unbatch()
        .map(lambda src, tgt: (src, tgt))  # Turns ragged rows into plain ones, for padding.
        .bucket_by_sequence_length(
            lambda src, tgt: tf.maximum(tf.size(src), tf.size(tgt)),
            [bound + 1 for bound in bounds[:-1]],
            [run.batch_size] * len(bounds),
            padding_values=-1,
        )
        .prefetch(tf.data.AUTOTUNE)
    )
    return run.passes(batches.as_numpy_iterator, run.megabytes(PAIRS), tokens)
