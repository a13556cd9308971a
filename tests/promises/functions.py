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


def lucky(output, rng):
    return rng.random() < 0.7


def only(names, output):
    return {name: output[name] for name in names}


def unchanged(columns):
    return columns
