"""From a file of sentence pairs to shuffled batches."""

from __future__ import annotations

import os
import random
from functools import partial
from typing import Any

import numpy as np

from benchmarks import recipes
from benchmarks.harness import FIRST, LATER, Input, Job, Result, Run, Sequences, from_padded
from benchmarks.inputs import OTHER_PAIRS, PAIRS, SPM_MODEL
from benchmarks.recipes import COLUMNS

_LINES_A_CALL = 1024


def pack(pairs: Input, run: Run) -> Result:
    recipes.import_ours()
    run.start()
    batches = recipes.packed_batches(run, recipes.shuffled_ids(run, run.path(pairs)))
    return run.passes(lambda: batches, run.megabytes(pairs), recipes.batch_tokens)


def _fitting_pairs(model: Any, sentences: list[str], length: int) -> list[dict[str, np.ndarray]]:
    """The examples for Grain, from sources and targets that take turns in `sentences`."""
    ids, (src, tgt) = model.encode_as_numpy(sentences), COLUMNS
    return [
        {src: source, tgt: target}
        for source, target in zip(ids[::2], ids[1::2], strict=True)
        if len(source) <= length and len(target) <= length
    ]


def pack_with_grain(pairs: Input, run: Run) -> Result:
    """In one process, Grain is quickest when one call to the library has made all the ids."""
    import grain
    import sentencepiece

    run.start()
    model = sentencepiece.SentencePieceProcessor(run.path(SPM_MODEL), add_eos=True)

    def batches() -> Any:
        examples = _fitting_pairs(model, recipes.sentences(run, pairs), run.length)
        # Grain's own shuffle would cost it a sixth of its speed, so it is given a shuffled list.
        random.Random(0).shuffle(examples)
        return recipes.grain_packed_batches(run, grain.MapDataset.source(examples))

    return run.passes(batches, run.megabytes(pairs), recipes.batch_tokens)


def pack_with_grain_processes(pairs: Input, run: Run) -> Result:
    """Each core has a process, which tokenizes many lines at a call and packs them."""
    import grain
    import sentencepiece
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    run.start()
    model = sentencepiece.SentencePieceProcessor(run.path(SPM_MODEL), add_eos=True, num_threads=1)
    length = run.length

    class Tokenize(grain.experimental.FlatMapTransform):
        max_fan_out = _LINES_A_CALL

        def flat_map(self, lines: list[str]) -> list[dict[str, np.ndarray]]:
            sentences = [side for line in lines for side in line.split("\t")]
            return _fitting_pairs(model, sentences, length)

    lines = run.lines(pairs)
    random.Random(0).shuffle(lines)
    calls = [lines[at : at + _LINES_A_CALL] for at in range(0, len(lines), _LINES_A_CALL)]
    stream = recipes.grain_stream(grain.MapDataset.source(calls))
    examples = grain.experimental.FlatMapIterDataset(stream, Tokenize())
    options = grain.MultiprocessingOptions(num_workers=os.cpu_count())
    batches = recipes.grain_packed_batches(run, examples).mp_prefetch(options)
    return run.passes(lambda: batches, run.megabytes(pairs), recipes.batch_tokens)


def _bounds(run: Run) -> list[int]:
    return sorted({max(1, run.length * sixteenths // 16) for sixteenths in (1, 2, 3, 4, 6, 8, 16)})


def bucket(pairs: Input, run: Run) -> Result:
    recipes.import_ours()
    run.start()
    bounds = _bounds(run)
    batches = recipes.shuffled_ids(run, run.path(pairs)).bucket(
        upper_bounds=bounds, batch_limits=[run.batch_size] * len(bounds), overlong="drop"
    )
    return run.passes(lambda: batches, run.megabytes(pairs), recipes.batch_tokens)


def bucket_with_tf_data(pairs: Input, run: Run) -> Result:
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
        tf.data.TextLineDataset(run.path(pairs))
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
    return run.passes(batches.as_numpy_iterator, run.megabytes(pairs), tokens)


def _add_jobs(suffix: str, what: str, pairs: Input, over_grain: dict[str, float]) -> None:
    inputs = [pairs, SPM_MODEL]
    job = Job(f"text-to-packed{suffix}", f"{what} to shuffled, packed batches", "MB/s", inputs)
    job.ours(partial(pack, pairs))
    job.peer("Grain", "others", over_grain)(partial(pack_with_grain, pairs))
    job.peer("Grain, a process a core", "others", over_grain)(
        partial(pack_with_grain_processes, pairs)
    )
    job = Job(f"text-to-buckets{suffix}", f"{what} to shuffled, bucketed batches", "MB/s", inputs)
    job.ours(partial(bucket, pairs))
    job.peer("tf.data", "tensorflow", {FIRST: 7, LATER: 20})(partial(bucket_with_tf_data, pairs))


_add_jobs("", "Text", PAIRS, {FIRST: 15, LATER: 30})
_add_jobs("-other", "Text in other languages", OTHER_PAIRS, {FIRST: 10, LATER: 25})
