"""Reads a dataset's outputs back into plain examples, without help from `pipeline`.

Every example has a number `x`, from 1 up, and its tokens are 10 * x, 10 * x + 1, and so on. So no
token occurs twice in the data, each one tells its example, and 0 can only be padding.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np


class Broken(Exception):
    """A promise does not hold. Failures are grouped by `promise`."""

    def __init__(self, promise, detail=""):
        super().__init__(f"{promise}: {detail}")
        self.promise = promise


def require(condition, promise, detail=""):
    if not condition:
        raise Broken(promise, detail)


def require_same(found, expected, promise, note=""):
    """Compares two lists or two Counters, and shows where they differ."""
    if found == expected:
        return
    if isinstance(found, Counter):
        extra, missing = list(found - expected), list(expected - found)
        raise Broken(promise, f"extra {extra[:4]}, missing {missing[:4]} {note}")
    at = next((i for i, (a, b) in enumerate(zip(found, expected, strict=False)) if a != b), None)
    where = "" if at is None else f"; number {at} is {found[at]}, not {expected[at]}"
    raise Broken(promise, f"{len(found)} found and {len(expected)} expected {note}{where}")


class Example(NamedTuple):
    x: int
    tokens: tuple
    columns: tuple = ()  # Pairs of name and value for the columns that stages added.

    def with_column(self, name, value):
        return self._replace(columns=tuple(sorted((*self.columns, (name, value)))))


def flat(outputs):
    """The examples in a list of outputs, each of which is a tuple of examples."""
    return [example for output in outputs for example in output]


def contents(outputs):
    """How often each token occurs, however examples are cut. An empty example counts as a token."""
    return Counter(token for each in flat(outputs) for token in each.tokens or [f"empty {each.x}"])


def comparable(output):
    """Every value, dtype and shape of an output as it was delivered."""
    arrays = {name: np.asarray(value) for name, value in sorted(output.items())}
    return {name: (a.dtype.str, a.shape, a.tolist()) for name, a in arrays.items()}


def examples_in(output, facts, hidden=("draw", "step")):
    """The examples of an example, packed row or batch, whose padding must all be marked.

    Columns whose names start with one of `hidden` are left out. No oracle can predict a draw, and
    a step numbers a whole row or batch.
    """
    require("x" in output and facts.column in output, "every output has its columns", output)
    x, column = np.asarray(output["x"]), facts.column
    real = np.asarray(output.get("example_mask", np.ones(x.shape, bool)))
    require(real.shape == x.shape, "the mask has the shape of x", f"{real.shape}, {x.shape}")
    require(real.dtype == bool, "the mask is boolean", real.dtype)
    require(x[real].all(), "padding is marked", output)
    require(not x[~real].any(), "no example is marked as padding", output)
    others = (column, "example_mask", *hidden)
    added = {
        name: np.asarray(output[name]).ravel().tolist()
        for name in sorted(output)
        if name != "x" and not name.startswith(others)
    }
    examples = []
    sequences = _sequences(output, facts, x)
    for i, (number, tokens) in enumerate(zip(x.ravel().tolist(), sequences, strict=True)):
        require(all(token // 10 == number for token in tokens), "tokens keep their x", output)
        if number:
            examples.append(Example(number, tokens, tuple((k, v[i]) for k, v in added.items())))
    return tuple(examples)


def _sequences(output, facts, x):
    """The tokens that belong to each entry of `x`."""
    values = np.asarray(output[facts.column])
    if not facts.tokenized:
        return [tuple(int(word[1:]) for word in text.split()) for text in values.ravel().tolist()]
    if facts.level == "examples":
        return [tuple(values.tolist())]
    if facts.unmarked:
        return [tuple(filter(None, row)) for row in values.tolist()]
    segments = np.asarray(output[f"{facts.column}_segment_ids"])
    require(np.array_equal(segments > 0, values > 0), "segment ids mark the tokens", output)
    slots = x.shape[-1] if facts.packed else 1
    require(segments.max(initial=0) <= slots, "every segment has an x", output)
    positions = output.get(f"{facts.column}_segment_pos")
    sequences = []
    for row, (ids, own) in enumerate(zip(*map(_rows, (values, segments)), strict=True)):
        found = [[] for _ in range(slots + 1)]
        places = []
        for token, segment in zip(ids, own, strict=True):
            places.append(len(found[segment]) if segment else 0)
            found[segment].append(token)
        if positions is not None:
            require(np.atleast_2d(positions)[row].tolist() == places, "positions count", output)
        sequences += map(tuple, found[1:])
    return sequences


def _rows(array):
    return np.atleast_2d(array).tolist()
