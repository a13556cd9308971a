"""TFRecord files of tf.Examples to arrays, with every CRC checked."""

from __future__ import annotations

import gzip
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import FIRST, LATER, Input, Job, Result, Run, Sequences

EXAMPLES = Input("examples", 'a TFRecord file of Examples with int64 "inputs" and "targets"')
FEATURES = ("inputs", "targets")
_LARGE_MEGABYTES = 100

plain = Job("tfrecord", "TFRecord of Examples to arrays", "MB/s", [EXAMPLES])
large = Job("tfrecord-large", "The same records, repeated to 100 MB", "MB/s", [EXAMPLES])
zipped = Job("tfrecord-gzip", "The same records, gzipped", "MB/s", [EXAMPLES])

Locate = Callable[[Run], tuple[str, float]]  # The file to read, and its megabytes of records.


def _given(run: Run) -> tuple[str, float]:
    return run.path(EXAMPLES), run.megabytes(EXAMPLES)


def _repeated(run: Run) -> tuple[str, float]:
    copies = max(1, round(_LARGE_MEGABYTES / run.megabytes(EXAMPLES)))
    return str(run.scratch / "large.tfrecord"), copies * run.megabytes(EXAMPLES)


def _gzipped(run: Run) -> tuple[str, float]:
    return str(run.scratch / "examples.tfrecord.gz"), run.megabytes(EXAMPLES)


@large.prepare
def repeat(run: Run) -> None:
    path, megabytes = _repeated(run)
    with open(path, "wb") as target:
        for _ in range(round(megabytes / run.megabytes(EXAMPLES))):
            with open(run.path(EXAMPLES), "rb") as source:
                shutil.copyfileobj(source, target)


@zipped.prepare
def compress(run: Run) -> None:
    with open(run.path(EXAMPLES), "rb") as source, gzip.open(_gzipped(run)[0], "wb", 6) as target:
        shutil.copyfileobj(source, target)


def ours(locate: Locate, run: Run) -> Result:
    import google_crc32c  # noqa: F401  Imports are off the clock, on both sides.
    import isal.igzip_lib  # noqa: F401

    from pipeline import VarLenFeature, read_tfrecord

    path, megabytes = locate(run)
    run.start()
    examples = read_tfrecord(path, dict.fromkeys(FEATURES, VarLenFeature("int64")))

    def arrays() -> Any:
        for block in examples.blocks():
            yield [Sequences(block[name].values, block[name].lengths) for name in FEATURES]

    return run.passes(arrays, megabytes, tokens=lambda columns: columns)


def _parsed_by_tf_data(path: str, compression: str, parse: Callable) -> Callable[[], Any]:
    import tensorflow as tf

    return (
        tf.data.TFRecordDataset(path, compression, buffer_size=1 << 20)
        .batch(1024)
        .map(parse, num_parallel_calls=tf.data.AUTOTUNE)
        .prefetch(tf.data.AUTOTUNE)
        .as_numpy_iterator
    )


def tf_data(locate: Locate, run: Run) -> Result:
    import tensorflow as tf

    path, megabytes = locate(run)
    run.start()
    # Ragged features are quicker than `VarLenFeature`'s sparse ones, and are the form that we give.
    features = dict.fromkeys(FEATURES, tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64))

    def parse(records: Any) -> Any:
        parsed = tf.io.parse_example(records, features)
        return tuple((parsed[name].values, parsed[name].row_splits) for name in FEATURES)

    return run.passes(
        _parsed_by_tf_data(path, "GZIP" if locate is _gzipped else "", parse),
        megabytes,
        tokens=lambda batch: [Sequences(values, np.diff(splits)) for values, splits in batch],
    )


for job, locate in ((plain, _given), (large, _repeated), (zipped, _gzipped)):
    job.ours(partial(ours, locate))
    targets = None if job is zipped else {FIRST: 2, LATER: 2}
    job.peer("tf.data", "tensorflow", targets)(partial(tf_data, locate))
