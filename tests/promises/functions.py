"""The functions that generated recipes call. They stand apart so that snapshots of them are quick.

Most work on an example, a packed row and a batch alike, because they use only the column `x`.
"""

import numpy as np


def examples(numbers, sequences, tokenized):
    for x, sequence in zip(numbers, sequences, strict=True):
        yield {"x": x, "text": np.array(sequence, np.int32) if tokenized else sequence}


def with_double(name, output):
    return {**output, name: 2 * output["x"]}


def with_draw(name, output, rng):
    return {**output, name: rng.integers(1, 2**62, np.shape(output["x"]) or None)}


def indivisible(divisor, output):
    return np.sum(output["x"]) % divisor != 0


def indivisible_rows(divisor, columns):
    return {name: column[columns["x"] % divisor != 0] for name, column in columns.items()}


def copies(name, example):
    return [{**example, name: i} for i in range(example["x"] % 3)]


def lucky_copies(example, rng):
    return [example] * lucky(example, rng)


def with_remainder(name, divisor, example):
    return {**example, name: example["x"] % divisor}


def unmasked(column, name, output):
    """Undoes `mask_tokens`, and keeps a sum of the masked ids under `name`."""
    ids, labels = output[column], output["labels"]
    kept = {key: value for key, value in output.items() if not key.startswith("labels")}
    return {**kept, column: np.where(labels == -100, ids, labels), name: _checksum(ids, output)}


def uncorrupted(column, name, sentinels, example):
    """Undoes `corrupt_spans`, and keeps a sum of the inputs under `name`."""
    inputs, targets = (example.pop(side)[:-1].tolist() for side in ("inputs", "targets"))
    spans = {}
    for token in targets:
        if token in sentinels:
            spans[token] = span = []
        else:
            span.append(token)
    ids = np.array([each for token in inputs for each in spans.get(token, [token])], np.int32)
    return {**example, column: ids, name: _checksum(inputs, example)}


def _checksum(ids, output):
    return np.full(np.shape(output["x"]), int(np.dot(ids, np.arange(1, len(ids) + 1))))[()]


def lucky(output, rng):
    return rng.random() < 0.7


def only(names, output):
    return {name: output[name] for name in names}


def unchanged(columns):
    return columns
