"""Shared by the tests: comparing outputs, and checking that a dataset resumes anywhere."""

import json
from itertools import islice

import numpy as np


def plain(output):
    """An output as Python values, with each array's dtype and shape."""
    if isinstance(output, dict):
        return {name: plain(value) for name, value in output.items()}
    if isinstance(output, np.ndarray):
        return str(output.dtype), output.shape, output.tolist()
    return output


def everything(outputs, limit=None):
    return [plain(output) for output in islice(outputs, limit)]


def column(outputs, name):
    return [np.asarray(output[name]).tolist() for output in outputs]


def counts_of(iterator):
    return {key: value for key, value in iterator.stats.items() if key != "seconds"}


def assert_resumes_everywhere(dataset, every=1):
    """Restores a fresh iterator at each step, the start and the end included."""
    iterator = iter(dataset)
    states, outputs = [iterator.state_dict()], []
    for output in iterator:
        outputs.append(plain(output))
        states.append(iterator.state_dict())
    steps = [*list(enumerate(states))[::every], (len(outputs), iterator.state_dict())]
    for step, state in steps:
        restored = iter(dataset)
        restored.load_state_dict(json.loads(json.dumps(state)))
        assert everything(restored) == outputs[step:], f"after step {step}"
        assert counts_of(restored) == counts_of(iterator), f"after step {step}"


def sequences_of(lengths):
    """Sequences in which no token occurs twice and none is 0."""
    ends = np.cumsum([0, *lengths]).tolist()
    return [list(range(1 + ends[i], 1 + ends[i + 1])) for i in range(len(lengths))]


def write_lines(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path
