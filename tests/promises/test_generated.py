"""A quick subset of the generated recipes. generated.py runs any number of them."""

import pytest
from promises.failures import failure_of, recipe_of, shorten_steps, shrunk


@pytest.mark.parametrize("seed", range(300))
def test_a_generated_recipe_keeps_the_promises(small_windows, monkeypatch, seed):
    shorten_steps(monkeypatch)
    if failure := failure_of(recipe_of(seed), seed):
        pytest.fail(str(shrunk(failure, seed)), pytrace=False)
