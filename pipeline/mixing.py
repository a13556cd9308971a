"""The function that makes one dataset of several."""

from collections.abc import Sequence

from pipeline.dataset import Dataset
from pipeline.engine.checks import whole
from pipeline.printing import printed_as_called
from pipeline.stages.order.mix import Mix


@printed_as_called
def mix(
    datasets: Sequence[Dataset],
    weights: Sequence[float] | None = None,
    *,
    seed: int = 0,
    by: str = "examples",
    stop: str = "all",
    source_column: str | None = None,
) -> Dataset:
    """Interleaves datasets, in proportion to `weights` counted `by` "examples" or "tokens".

    With `stop="all"`, a dataset that runs out leaves the others to go on; with "first", it ends
    the mixture. `source_column` names a new column for the index of each example's dataset.
    """
    datasets = list(datasets)
    if not datasets or not all(isinstance(each, Dataset) for each in datasets):
        raise TypeError("mix needs a list of datasets")
    shares = tuple(map(float, [1] * len(datasets) if weights is None else weights))
    stages = tuple(each._stage for each in datasets)
    return datasets[0]._then(
        Mix(stages, shares, whole("seed", seed, None), by, stop, source_column)
    )
