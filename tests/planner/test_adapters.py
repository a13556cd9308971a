"""What the adapters do to a recipe, checked without a framework."""

import subprocess
import sys
from itertools import chain, zip_longest

import pytest
from helpers import assert_resumes_everywhere, everything, sequences_of

import pipeline
from pipeline.iteration.iterator import DatasetIterator
from pipeline.planner.sharding import shard_counts, without_shards


class Part:
    """An epoch or a worker's share of a dataset, as the PyTorch adapter asks for it."""

    def __init__(self, dataset, **options):
        self.dataset, self.options = dataset, options

    def __iter__(self):
        return DatasetIterator(self.dataset._stage, self.dataset._ahead, **self.options)


def noisy(example, rng):
    return {**example, "noise": rng.integers(1000)}


def examples():
    return pipeline.from_arrays({"ids": sequences_of([1 + i % 5 for i in range(41)])})


RECIPES = {
    "examples": lambda: examples().shuffle(seed=0).map(noisy, seed=1),
    "batched": lambda: examples().shuffle(seed=0).map(noisy, seed=1).repeat(3).batch(4),
    "map, shuffle": lambda: examples().map(noisy, seed=1).shuffle(seed=0).repeat(2).batch(4, True),
    "filtered": lambda: examples().filter(lambda e: len(e["ids"]) > 1).batch(3, pad_remainder=True),
    "packed": lambda: examples().shuffle().pack({"ids": 6}).batch(2).map(noisy, seed=1).repeat(2),
    "sharded": lambda: examples().bucket([2, 5], 3).map(pipeline.maxtext_inputs).shard(2, 1),
    "source shard": lambda: examples().shard(2, 1).map(noisy, seed=2).batch(2).take(7),
}


@pytest.mark.parametrize("count", [2, 3, 50])
@pytest.mark.parametrize("recipe", RECIPES)
def test_workers_that_take_turns_give_the_same_outputs(recipe, count, small_windows):
    dataset = RECIPES[recipe]().prefetch(threads=0)
    shares = [Part(dataset, worker=(count, i)) for i in range(count)]
    turns = chain.from_iterable(zip_longest(*map(everything, shares)))
    assert [output for output in turns if output is not None] == everything(dataset)
    assert_resumes_everywhere(shares[1], every=2)


def test_workers_divide_the_calls_of_a_map_before_the_batch():
    calls = []
    dataset = examples().map(lambda e: calls.append(1) or e).repeat(2).batch(4)
    for index in range(3):
        list(Part(dataset, worker=(3, index)))
    assert len(calls) == 2 * 41


def test_an_epoch_is_that_pass_of_repeat():
    dataset = examples().shuffle(seed=3).map(noisy, seed=1).batch(4).shard(2, 0)
    epochs = [Part(dataset, epoch=number) for number in range(3)]
    assert everything(chain(*epochs)) == everything(dataset.repeat(3))
    assert everything(epochs[1]) != everything(epochs[0])
    assert_resumes_everywhere(epochs[2])


def test_shards_are_left_out_wherever_they_stand():
    def mixture(part):
        return pipeline.mix([part(examples()), part(examples().take(9))], [1, 1]).batch(2)

    sharded = mixture(lambda dataset: dataset.shard(2, 1))
    whole = without_shards(sharded._stage, 2)
    assert everything(pipeline.Dataset(whole)) == everything(mixture(lambda dataset: dataset))
    assert shard_counts(without_shards(sharded._stage, 3)) == [2, 2]


def test_no_framework_is_imported(testdata):
    script = (
        "import sys, pipeline; pipeline.huggingface_inputs, pipeline.causal_mask;"
        "print({'torch', 'jax', 'tensorflow', 'transformers', 'jinja2'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=testdata.parent, text=True)
    assert output == "set()\n"
