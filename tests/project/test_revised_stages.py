"""Recipes that give other examples than in release 0.3.0 keep its states, but not its snapshots.

Running this file with release 0.3.0 and tests/ on the path records the states in `STATES`.
"""

import json
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from project.record_released_states import outputs_digest, resumed
from project.released_recipes import RECORDED

import pipeline

STATES = RECORDED / "revised.json"
COUNT = 12_000  # The odd example comes after all that a reader samples or a trial runs.
ODD = COUNT - 50


def json_lines(folder, odd):
    lines = [json.dumps({"x": x, "score": 0.5}) for x in range(COUNT)]
    lines[5] = "{broken"
    if odd:
        lines[ODD] = json.dumps({"x": ODD, "score": None})
    if not (path := folder / "scores.jsonl").exists():
        path.write_text("\n".join(lines) + "\n")
    return pipeline.read_jsonl(path, bad_records="skip")


def arrow_table(folder, odd):
    pa = pytest.importorskip("pyarrow")
    scores = [None if odd and x in (3, ODD) else 0.5 for x in range(COUNT)]
    table = pa.table({"x": np.arange(COUNT), "score": scores})
    return pipeline.from_arrow(table, bad_records="skip")


def _tokenizer(adds_bos=False):
    pytest.importorskip("tokenizers.models")  # Not the folder of that name in a checkout.
    import tokenizers as library

    vocabulary = {"<s>": 0, "</s>": 1, "a": 2, "?": 3}
    words = library.Tokenizer(library.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["<s>", "</s>"])
    if adds_bos:
        template = library.processors.TemplateProcessing
        words.post_processor = template("<s> $A", special_tokens=[("<s>", 0)])
    return words


def _texts(odd):
    texts = ["a " * (1 + x % 5) + "</s>" * (odd and x == ODD) for x in range(COUNT)]
    return pipeline.from_arrays({"text": texts})


def own_eos(folder, odd):
    return _texts(odd).tokenize(_tokenizer())


def own_eos_packed(folder, odd):
    return own_eos(folder, odd).pack({"text": 16}, strategy="concat")


def _weighted(odd):
    """Every hundredth example is cut, and the odd one then has nothing to learn."""
    ids = [np.ones(20 if x % 100 == 50 else 1 + x % 7, np.int32) for x in range(COUNT)]
    weights = [np.ones(len(each), np.float32) for each in ids]
    weights[ODD][:16] = not odd
    return pipeline.from_arrays({"x": np.arange(COUNT), "ids": ids, "loss_weights": weights})


def truncated_rows(folder, odd):
    return _weighted(odd).pack({"ids": 16}, aligned={"loss_weights": "ids"}, overlong="truncate")


def truncated_buckets(folder, odd):
    return _weighted(odd).map(dict).bucket([4, 16], 64, overlong="truncate")


def default_bos(folder, odd):
    return _texts(False).tokenize(_tokenizer(adds_bos=True))


CHANGED_BY_DATA = [
    json_lines,
    arrow_table,
    own_eos,
    own_eos_packed,
    truncated_rows,
    truncated_buckets,
]
RECIPES = [*CHANGED_BY_DATA, default_bos]


def recorded(recipe):
    return json.loads(STATES.read_text())[recipe.__name__]


def write_as_0_3_0(recipe, folder, odd):
    from snapshot.looking import as_written_by_0_3_0

    resumed(recipe(folder, odd).snapshot(folder / "cache"), recorded(recipe)[f"stored {odd}"])
    as_written_by_0_3_0(folder / "cache")


def shards(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("cache/*/*.shard")}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_state_of_0_3_0_goes_on_as_that_release_would(recipe, tmp_path):
    saved = recorded(recipe)
    assert outputs_digest(resumed(recipe(tmp_path, True), saved["plain"])) == saved["outputs"]
    assert outputs_digest(list(recipe(tmp_path, True))[7:]) != saved["outputs"]


@pytest.mark.parametrize("recipe", CHANGED_BY_DATA)
def test_a_snapshot_of_0_3_0_is_reused_if_it_is_still_right(recipe, tmp_path):
    write_as_0_3_0(recipe, tmp_path, False)
    before, dataset = shards(tmp_path), recipe(tmp_path, False)
    assert outputs_digest(dataset.snapshot(tmp_path / "cache")) == outputs_digest(dataset)
    assert shards(tmp_path) == before != {}


@pytest.mark.parametrize("recipe", CHANGED_BY_DATA)
def test_a_stale_snapshot_of_0_3_0_serves_only_the_run_that_began_then(recipe, tmp_path):
    write_as_0_3_0(recipe, tmp_path, True)
    dataset, saved = recipe(tmp_path, True), recorded(recipe)
    stored = dataset.snapshot(tmp_path / "cache")
    assert outputs_digest(stored) == outputs_digest(dataset)
    both = shards(tmp_path)
    assert outputs_digest(resumed(stored, saved["stored True"])) == saved["outputs"]
    assert outputs_digest(stored) == outputs_digest(dataset)
    assert shards(tmp_path) == both


def test_a_state_of_0_3_0_does_not_read_a_snapshot_of_other_examples(tmp_path):
    stored, saved = json_lines(tmp_path, True).snapshot(tmp_path / "cache"), recorded(json_lines)
    stored.build(progress=False)
    assert outputs_digest(resumed(stored, saved["stored True"])) == saved["outputs"]


def _after_seven(dataset):
    iterator = iter(dataset)
    list(islice(iterator, 7))
    return iterator.state_dict(), outputs_digest(iterator)


def _record(recipe):
    with tempfile.TemporaryDirectory() as temporary:
        state, outputs = _after_seven(recipe(Path(temporary), True))
        yield from (("plain", state), ("outputs", outputs))
    for odd in (False, True):
        with tempfile.TemporaryDirectory() as temporary:
            stored = recipe(Path(temporary), odd).snapshot(Path(temporary) / "cache")
            yield f"stored {odd}", _after_seven(stored)[0]


if __name__ == "__main__":
    assert pipeline.__version__ == "0.3.0"
    states = {recipe.__name__: dict(_record(recipe)) for recipe in RECIPES}
    STATES.write_text(json.dumps(states, indent=1) + "\n")
