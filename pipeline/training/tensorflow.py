"""The adapter for tf.data and Keras."""

from __future__ import annotations

import ctypes
import json
import platform
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from pipeline.columns.values import Spec
from pipeline.engine.stage import Stage
from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.iteration.iterator import DatasetIterator
from pipeline.iteration.outputs import ReadAhead
from pipeline.planner.planner import plan
from pipeline.planner.sharding import shard_counts

_M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.


def to_tensorflow(
    stage: Stage, ahead: ReadAhead, state: Mapping[str, Any] | None, with_state: bool
) -> tf.data.Dataset:
    stage = stage.refreshed()
    with Workers(ahead.threads) as workers:
        planned = plan(stage, workers)
    spec = (stage.facts.present or dict)(planned.spec())
    signature: Any = _signature(spec, "")
    if state is not None:  # A state that does not fit fails here, and not inside a graph.
        DatasetIterator(stage, ahead).load_state_dict(state)

    def outputs() -> Iterator[Any]:
        _keep_arrays_on_the_heap()
        with DatasetIterator(stage, ahead) as iterator:
            if state is not None:
                iterator.load_state_dict(state)
            for output in iterator:
                _check_dtypes(output, spec)
                if late := output.keys() - spec.keys():
                    raise DataError(
                        f"to_tensorflow: only some examples have {min(late)!r}, and a signature is"
                        " fixed. Leave it out with select(), or give it a default with map()"
                    )
                yield (output, json.dumps(iterator.state_dict())) if with_state else output

    if with_state:
        signature = (signature, tf.TensorSpec((), tf.string))
    dataset = tf.data.Dataset.from_generator(outputs, output_signature=signature)
    if stage.facts.endless:
        dataset = dataset.apply(
            tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        )
    elif planned.length is not None and state is None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(planned.length))
    options = tf.data.Options()
    if shard_counts(stage):  # A distribution strategy would otherwise shard it a second time.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def _keep_arrays_on_the_heap() -> None:
    """`from_generator` in TensorFlow 2.22 has malloc map every array afresh, and the page faults
    halve our speed. This puts back the threshold that glibc reaches by itself."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 16 << 20)


def _check_dtypes(output: Mapping[str, Any], spec: Mapping[str, Any]) -> None:
    """tf.data would cast to the signature, in silence, and turn 0.5 into 0."""
    for name, expected in spec.items():
        if not isinstance(expected, Spec):
            _check_dtypes(output[name], expected)
        elif isinstance(expected.dtype, np.dtype) and expected.dtype.kind in "biuf":
            value = np.asarray(output[name])
            if value.dtype != expected.dtype and (value.astype(expected.dtype) != value).any():
                raise DataError(
                    f"to_tensorflow: column {name!r} began as {expected.dtype} and now holds"
                    f" {value.dtype} values that do not fit; give it one dtype in every example"
                )


def _signature(spec: Any, name: str) -> Any:
    if not isinstance(spec, Spec):
        return type(spec)({key: _signature(inner, key) for key, inner in spec.items()})
    if spec.dtype in (str, bytes):
        return tf.TensorSpec(spec.shape, tf.string)
    if np.dtype(spec.dtype).hasobject:
        raise TypeError(
            f"to_tensorflow: column {name!r} holds Python objects, which no tensor can; map() it"
            " to numbers or text, or leave it out with select()"
        )
    return tf.TensorSpec(spec.shape, tf.as_dtype(spec.dtype))
