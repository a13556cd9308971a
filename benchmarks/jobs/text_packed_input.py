"""`TextPackedInput` with every field, beside Lingvo's own."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from benchmarks import recipes
from benchmarks.harness import FIRST, Job, Result, Run, Sequences, from_packed
from benchmarks.inputs import PAIRS, WPM_VOCAB

# Lingvo tokenizes this many lines in a few seconds, which is enough to check its tokens.
_CHECKED_LINES = 1000

ascii_job = Job("lingvo-ascii", "TextPackedInput, ASCII tokenizer", "MB/s", [PAIRS])
wpm_job = Job("lingvo-wpm", "TextPackedInput, wordpiece tokenizer", "MB/s", [PAIRS, WPM_VOCAB])


def _our_tokenizer(run: Run) -> Any:
    import pipeline

    if WPM_VOCAB.name in run.files:
        return pipeline.WpmTokenizer(run.path(WPM_VOCAB))
    return pipeline.AsciiTokenizer()


@ascii_job.prepare
@wpm_job.prepare
def choose_settings(run: Run) -> None:
    """Picks the packing factor that a user would, from the lengths in a sample."""
    lines = run.lines(PAIRS)
    sample = lines[:_CHECKED_LINES]
    (run.scratch / "sample.tsv").write_text("\n".join(sample) + "\n", encoding="utf-8")
    tokenizer = _our_tokenizer(run)
    sides = zip(*(line.split("\t") for line in sample), strict=True)
    mean = max(tokenizer.encode_batch(list(texts)).lengths.mean() + 1 for texts in sides)
    chosen = {"factor": max(1, round(0.96 * run.length / mean, 1)), "lines": len(lines)}
    chosen["vocab_size"] = tokenizer.vocab_size
    (run.scratch / "chosen.json").write_text(json.dumps(chosen))


def _chosen(run: Run) -> dict[str, Any]:
    return json.loads((run.scratch / "chosen.json").read_text())


def _parameters(run: Run, checking: bool) -> dict[str, Any]:
    """Lingvo drops rows at random, so tokens are checked at a factor of 1, where it drops none."""
    return {
        "file_pattern": f"text:{run.scratch / 'sample.tsv' if checking else run.path(PAIRS)}",
        "source_max_length": run.length,
        "target_max_length": run.length,
        # Lingvo cuts overlong ASCII text whatever this says, so we must keep those pairs too.
        "keep_truncated": WPM_VOCAB.name not in run.files,
        "bucket_upper_bound": [run.length],
        "bucket_batch_limit": [run.batch_size],
        "packing_factor": 1 if checking else _chosen(run)["factor"],
    }


def _tokens(batch: Any) -> list[Sequences]:
    fields = [(batch.src, batch.src.ids), (batch.tgt, batch.tgt.ids), (batch.tgt, batch.tgt.labels)]
    return [from_packed(ids, side.segment_ids) for side, ids in fields]


@ascii_job.ours
@wpm_job.ours
def ours(run: Run) -> Result:
    from pipeline import TextPackedInput

    recipes.import_ours()
    run.start()
    tokenizer = _our_tokenizer(run)

    def batches(checking: bool) -> Any:
        return TextPackedInput(
            tokenizer=tokenizer,
            require_sequential_order=checking,
            repeat_count=1,
            **_parameters(run, checking),
        )

    result = run.passes(lambda: batches(False), run.megabytes(PAIRS), later=False)
    run.check(lambda: map(_tokens, batches(True)))
    return result


@ascii_job.peer("Lingvo", "lingvo", {FIRST: 12})
@wpm_job.peer("Lingvo", "lingvo", {FIRST: 500})
def lingvo(run: Run) -> Result:
    import lingvo.compat as tf
    from lingvo.core import cluster_factory, tokenizers
    from lingvo.tasks.mt import input_generator

    chosen = _chosen(run)

    def batches(checking: bool) -> Iterator[Any]:
        parameters = input_generator.TextPackedInput.Params().Set(
            num_batcher_threads=1 if checking else os.cpu_count(),
            repeat_count=1 if checking else -1,
            **_parameters(run, checking),
        )
        if WPM_VOCAB.name in run.files:
            parameters.tokenizer = tokenizers.WpmTokenizer.Params().Set(
                vocab_filepath=run.path(WPM_VOCAB), vocab_size=chosen["vocab_size"]
            )
        with tf.Graph().as_default(), cluster_factory.SetRequireSequentialInputOrder(checking):
            batch = parameters.Instantiate().GetPreprocessedInputBatch()
            session = tf.Session()
            session.run(tf.tables_initializer())
        with session, suppress(tf.errors.OutOfRangeError):
            while True:
                yield session.run(batch)

    # Shuffled, Lingvo reads for ever, so a pass ends after a file's worth of pairs.
    pairs = int(run.batch_size * chosen["factor"])
    steps = math.ceil(chosen["lines"] / pairs)
    megabytes = run.megabytes(PAIRS) * steps * pairs / chosen["lines"]
    run.start()
    result = run.passes(lambda: batches(False), megabytes, later=False, steps=steps)
    run.check(lambda: map(_tokens, batches(True)))
    return result
