"""State that users saved must resume in every later release, at the same batch.

Run this file to record the states of a new format version. Never record an old one again.
record_released_states.py made the states in testdata/states-0.3.0.
"""

import json
from contextlib import suppress
from hashlib import sha256
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from project import released_recipes
from project.record_released_states import RANKS, STRETCH, examples_digest, outputs_digest, resumed

import pipeline
from pipeline.iteration.state import STATE_VERSION

TESTDATA = Path(__file__).parents[2] / "testdata"
RELEASED = json.loads((released_recipes.RECORDED / "states.json").read_text())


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


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    released_recipes.write_inputs(folder)
    return folder


@pytest.mark.parametrize("name", RELEASED)
def test_a_state_of_0_3_0_delivers_exactly_what_was_unread(inputs, name):
    if "Parquet" in name:
        pytest.importorskip("pyarrow")
    dealt = released_recipes.dealt_recipes(inputs).get(name)
    recipe = (lambda: dealt.shard(RANKS, 1)) if dealt else released_recipes.recipes(inputs)[name]
    for saved in RELEASED[name]:
        tail = resumed(recipe(), saved["state"], STRETCH if saved["endless"] else None)
        assert examples_digest(tail) == saved["examples"], f"after step {saved['step']}"
        assert outputs_digest(tail) == saved["outputs"], f"after step {saved['step']}"


@pytest.mark.parametrize("name", [name for name in RELEASED if name.endswith(" dealt")])
def test_a_state_of_0_3_0_resumes_on_another_number_of_ranks(inputs, name):
    dataset = released_recipes.dealt_recipes(inputs)[name]
    for saved in RELEASED[name]:
        for ranks in saved["other_ranks"]:
            tails = [resumed(dataset.shard(ranks, rank), saved["state"]) for rank in range(ranks)]
            found = examples_digest([output for tail in tails for output in tail])
            assert found == saved["examples_of_all_ranks"], f"step {saved['step']}, {ranks} ranks"


def test_a_state_of_0_3_0_is_exact_or_refused_after_its_snapshot_is_written_anew(tmp_path):
    dataset = released_recipes.recipes(tmp_path)["snapshot shuffled"]()
    for saved in RELEASED["snapshot shuffled"]:
        with suppress(ValueError):
            assert examples_digest(resumed(dataset, saved["state"])) == saved["examples"]


if __name__ == "__main__":
    states = {}
    for name, dataset in recipes().items():
        iterator = iter(dataset)
        list(islice(iterator, 30))
        states[name] = iterator.state_dict(), digest(islice(iterator, 3))
    with (TESTDATA / f"states-v{STATE_VERSION}.json").open("x") as file:
        json.dump(states, file, indent=1)
