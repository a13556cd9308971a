"""One part of a dataset, whose members are decided by their content alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import fsum, isclose
from numbers import Real

import numpy as np

from pipeline.columns.hashing import scramble, uniform
from pipeline.columns.table import Columns
from pipeline.engine.block import Counts
from pipeline.engine.facts import Facts
from pipeline.engine.fields import ADDED
from pipeline.engine.stage import Stage
from pipeline.stages.prepare.content import check_hashable, content_hashes
from pipeline.stages.rowwise.base import RowWise


@dataclass(frozen=True, eq=False, repr=False)
class Split(RowWise):
    """Gives each example a number in [0, 1) by its content, and keeps those in `[start, stop)`."""

    name = "split"
    start: float
    stop: float
    by: tuple[str, ...] | None = None
    seed: int = 0
    # The earlier splits with this seed. Their numbers would leave some of this one's parts empty.
    depth: int = field(default=0, metadata=ADDED)

    def __post_init__(self) -> None:
        check_hashable(self, self.by)

    def describe(self) -> Facts:
        return self.upstream.facts.row_wise(keeps_rows=False)

    @property
    def own_threads(self) -> int | None:
        return 0  # Hashing holds the GIL.

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        hashes = content_hashes(self, table, self.by)
        # Not `seed_for`, which depends on all the stages before this one.
        draws = uniform(scramble(hashes, self.depth) if self.depth else hashes, self.seed)
        kept = np.flatnonzero((draws >= self.start) & (draws < self.stop))
        return table.part(kept).gather(), {"filtered/split": len(table) - len(kept)}


def parts_of(
    upstream: Stage, fractions: Mapping[str, float], by: tuple[str, ...] | None, seed: int
) -> dict[str, Split]:
    depth = _splits_up_to(upstream, seed)
    ranges = _ranges_of(fractions)
    return {name: Split(upstream, *ranges[name], by, seed, depth) for name in ranges}


def _splits_up_to(stage: Stage, seed: int) -> int:
    """How many splits with this seed all of the stage's examples have been through."""
    if isinstance(stage, Split) and stage.seed == seed:
        return stage.depth + 1
    return min((_splits_up_to(each, seed) for each in stage.inputs), default=0)


def _ranges_of(fractions: Mapping[str, float]) -> dict[str, tuple[float, float]]:
    """Each part's share of [0, 1). Parts lie in the order of their names, not of the dict."""
    if not isinstance(fractions, Mapping) or not all(
        isinstance(name, str) and isinstance(share, Real) for name, share in fractions.items()
    ):
        raise TypeError("split needs a fraction for each name, as in {'train': 0.99, 'dev': 0.01}")
    shares = fractions.values()
    if min(shares, default=0) < 0 or not isclose(fsum(shares), 1, abs_tol=1e-6):
        raise ValueError(
            f"split: the fractions must add up to 1, and none may be negative: {dict(fractions)}"
        )
    names = sorted(fractions)
    sums = list(accumulate((float(fractions[name]) for name in names), initial=0.0))
    # Rounding must leave no example outside the last part.
    borders = [1.0 if each == sums[-1] else each for each in sums]
    ranges = dict(zip(names, pairwise(borders), strict=True))
    return {name: ranges[name] for name in fractions}
