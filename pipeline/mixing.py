"""The functions that make one dataset of several."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.dataset import Dataset
from pipeline.engine.checks import whole
from pipeline.printing import printed_as_called
from pipeline.stages.order.mix import Mix
from pipeline.stages.prepare.concatenate import Concatenate


@printed_as_called
def mix(
    datasets: Sequence[Dataset] | Mapping[str, Dataset],
    weights: Sequence[float] | Mapping[str, float] | None = None,
    *,
    seed: int = 0,
    by: str = "examples",
    stop: str = "all",
    source_column: str | None = None,
) -> Dataset:
    """Interleaves datasets, in proportion to `weights` counted `by` "examples" or "tokens".

    Given dicts, `stats`, errors and saved state call each dataset by its name. With `stop="all"`, a
    dataset that runs out leaves the others to go on; with "first", it ends the mixture.
    `source_column` names a new column for the index of each example's dataset.
    """
    names = tuple(datasets) if isinstance(datasets, Mapping) else None
    listed = list(datasets.values() if isinstance(datasets, Mapping) else datasets)
    if not listed or not all(isinstance(each, Dataset) for each in listed):
        raise TypeError("mix needs a list of datasets, or a dict of them by name")
    if names and not all(isinstance(name, str) for name in names):
        raise TypeError(f"mix: the names of the datasets must be strings, not {list(names)}")
    given = [1] * len(listed) if weights is None else _in_order(weights, names)
    stages = tuple(each._stage for each in listed)
    options = whole("seed", seed, None), by, stop, source_column, names
    return listed[0]._then(Mix(stages, tuple(map(float, given)), *options))


@printed_as_called
def concatenate(datasets: Iterable[Dataset]) -> Dataset:
    """All of the first dataset, then all of the second, and so on. Only the last may be endless."""
    is_list = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset)
    listed = list(datasets) if is_list else []
    if not listed or not all(isinstance(each, Dataset) for each in listed):
        raise TypeError("concatenate needs a list of datasets")
    return listed[0]._then(Concatenate(tuple(each._stage for each in listed)))


def _in_order(weights: Any, names: tuple[str, ...] | None) -> Any:
    if not isinstance(weights, Mapping):
        return weights
    if names is None or weights.keys() != set(names):
        known = "the datasets are a list" if names is None else f"the datasets are {list(names)}"
        raise ValueError(f"mix: the weights are for {list(weights)}, but {known}")
    return [weights[name] for name in names]
