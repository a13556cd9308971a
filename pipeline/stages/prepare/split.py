"""One part of a dataset, whose members are decided by their content alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import fsum, isclose
from numbers import Real

import numpy as np

from pipeline.columns.hashing import uniform
from pipeline.columns.table import Columns
from pipeline.engine.block import Counts
from pipeline.engine.facts import Facts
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

    def __post_init__(self) -> None:
        check_hashable(self, self.by)

    def describe(self) -> Facts:
        return self.upstream.facts.row_wise(keeps_rows=False)

    @property
    def own_threads(self) -> int | None:
        return 0  # Hashing holds the GIL.

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        # Not `seed_for`, which depends on the stages before this one.
        draws = uniform(content_hashes(self, table, self.by), self.seed)
        kept = np.flatnonzero((draws >= self.start) & (draws < self.stop))
        return table.part(kept).gather(), {"filtered/split": len(table) - len(kept)}


def ranges_of(fractions: Mapping[str, float]) -> dict[str, tuple[float, float]]:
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
