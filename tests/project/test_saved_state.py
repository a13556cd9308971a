"""State that users saved must resume in every later release, at the same batch.

Run this file to record the states of a new format version. Never record an old one again.
"""

import json
from hashlib import sha256
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.engine.state import STATE_VERSION

TESTDATA = Path(__file__).parents[2] / "testdata"


def recipes():
    tokenizer = pipeline.SentencePieceTokenizer(TESTDATA / "sample.spm.model")
    pairs = pipeline.read_tsv(TESTDATA / "sample.tsv", ["src", "tgt"]).tokenize(tokenizer)
    lengths = 1 + np.arange(100_000) ** 2 % 61  # More than one window.
    many = pipeline.Ragged(np.arange(lengths.sum(), dtype=np.int32), np.cumsum([0, *lengths]))
    numbers = pipeline.from_arrays({"ids": many}).shuffle(seed=1)
    rows = {"src": 128, "tgt": 128}
    return {
        "packed": pairs.shuffle(seed=1).repeat().pack(rows).batch(2).shard(2, 1),
        "mixed": pipeline.mix([pairs.repeat(), pairs.skip(9).repeat()], [1, 2]).batch(5),
        "windows": numbers.pack({"ids": 256}).batch(256),
        "concatenated": numbers.pack({"ids": 256}, strategy="concat").batch(256),
        "bucketed": numbers.bucket(max_tokens=20_000).shard(3, 0),
        "lingvo": pipeline.TextPackedInput(
            f"text:{TESTDATA / 'sample.tsv'}", packing_factor=3, target_max_length=400
        ).map(lambda batch: {"ids": batch.src.ids}),
    }


def digest(batches):
    values = [{name: array.tolist() for name, array in batch.items()} for batch in batches]
    assert len(values) == 3
    return sha256(json.dumps(values).encode()).hexdigest()


@pytest.mark.parametrize("version", range(1, STATE_VERSION + 1))
def test_recorded_states_resume_at_the_same_batches(version):
    recorded, datasets = json.loads((TESTDATA / f"states-v{version}.json").read_text()), recipes()
    assert recorded
    for name, (state, following) in recorded.items():
        iterator = iter(datasets[name])
        iterator.load_state_dict(state)
        assert digest(islice(iterator, 3)) == following, name


if __name__ == "__main__":
    states = {}
    for name, dataset in recipes().items():
        iterator = iter(dataset)
        list(islice(iterator, 30))
        states[name] = iterator.state_dict(), digest(islice(iterator, 3))
    with (TESTDATA / f"states-v{STATE_VERSION}.json").open("x") as file:
        json.dump(states, file, indent=1)
