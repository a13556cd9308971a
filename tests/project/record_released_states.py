"""Records testdata/states-0.3.0/states.json. Run it with release 0.3.0 and tests/ on the path.

Each state is stored with digests of what the unbroken run delivered after it. A state from which
0.3.0 itself resumes wrongly is printed. It is kept for its own number of ranks, for which it says
where the run was, but not for another.
"""

import json
import tempfile
import warnings
from hashlib import sha256
from itertools import islice
from pathlib import Path

import numpy as np
from project.released_recipes import MANY, RECORDED, arrays, dealt_recipes, recipes, write_inputs

import pipeline

RANKS = 3
STRETCH = 150  # So many outputs of an endless recipe follow each state.


def outputs_digest(outputs):
    """A digest of every value, dtype and shape, in order."""
    digest = sha256()
    for output in outputs:
        for name, value in sorted(output.items()):
            array = np.asarray(value)
            text = array.dtype.kind in "OUT"
            digest.update(f"{name} {array.shape} {'text' if text else array.dtype.str}".encode())
            digest.update(repr(array.tolist()).encode() if text else array.tobytes())
    return digest.hexdigest()[:16]


def examples_digest(outputs):
    """The number of examples and a digest of which they are, in whatever order."""
    found = [np.asarray(each["x"])[each.get("example_mask", ...)].ravel() for each in outputs]
    numbers = np.sort(np.concatenate([np.zeros(0, "<i8"), *found]))
    return f"{len(numbers)} {sha256(numbers.tobytes()).hexdigest()[:16]}"


def resumed(dataset, state, limit=None):
    with iter(dataset) as iterator:
        iterator.load_state_dict(state)
        return list(islice(iterator, limit))


def _record(name, recipe, dealt=None):
    endless = recipe()._stage.facts.endless
    iterator, states, outputs = iter(recipe()), [], []
    for output in islice(iterator, 2 * STRETCH + 100 if endless else None):
        outputs.append(output)
        states.append(iterator.state_dict())
    # With two passes these fall in the first window, in a later one, and in the second pass.
    steps = [3, 70, 230] if endless else [3, len(outputs) * 37 // 100, len(outputs) * 83 // 100]
    limit = STRETCH if endless else None
    every_rank = [list(dealt.shard(RANKS, rank)) for rank in range(RANKS)] if dealt else []
    for step in steps:
        state, tail = states[step - 1], outputs[step:][:limit]
        if outputs_digest(resumed(recipe(), state, limit)) != outputs_digest(tail):
            print(f"{name}: wrong after step {step}, from {state['position']}")
        saved = {"step": step, "state": state, "endless": endless}
        saved |= {"outputs": outputs_digest(tail), "examples": examples_digest(tail)}
        if dealt:
            unread = examples_digest([output for own in every_rank for output in own[step:]])
            saved |= {"examples_of_all_ranks": unread, "other_ranks": []}
            for ranks in (1, 4):
                tails = [resumed(dealt.shard(ranks, rank), state) for rank in range(ranks)]
                if examples_digest([output for own in tails for output in own]) == unread:
                    saved["other_ranks"].append(ranks)
                else:
                    print(f"{name}: wrong on {ranks} ranks after step {step}, {state['position']}")
        yield saved


def _write_stored_inputs():
    """These are kept, because later releases and other versions of pyarrow write other bytes."""
    import pyarrow as pa
    from pyarrow import parquet

    RECORDED.mkdir()
    arrays().snapshot(RECORDED / "snapshot").build(progress=False)
    parquet.write_table(
        pa.table({"x": np.arange(MANY)}),
        RECORDED / "many.parquet",
        row_group_size=9000,
        use_dictionary=False,
        column_encoding="DELTA_BINARY_PACKED",
    )


if __name__ == "__main__":
    assert pipeline.__version__ == "0.3.0"
    warnings.simplefilter("ignore")
    if not RECORDED.exists():
        _write_stored_inputs()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_inputs(folder)
        recorded = {name: list(_record(name, each)) for name, each in recipes(folder).items()}
        for name, dealt in dealt_recipes(folder).items():
            recorded[name] = list(_record(name, lambda d=dealt: d.shard(RANKS, 1), dealt))
    lines = [f"{json.dumps(name)}: {json.dumps(states)}" for name, states in recorded.items()]
    (RECORDED / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
