"""Drops every example whose content an earlier one had."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.columns.table import Table
from pipeline.engine.block import BLOCK_BYTES, START, Steps, split_blocks
from pipeline.engine.facts import Facts
from pipeline.engine.progress import Progress
from pipeline.engine.stage import Request, Transform
from pipeline.stages.prepare.content import check_hashable, content_hashes
from pipeline.stages.prepare.seen import SeenHashes

_STEP_ROWS, _STEP_BYTES = 65_536, 4 * BLOCK_BYTES


@dataclass(frozen=True, eq=False, repr=False)
class Deduplicate(Transform):
    """Its state is the input's position, the number of rows before it, and their hashes' sum.

    The hashes themselves would make the state large, so resuming reads those rows again.
    """

    name = "deduplicate"
    by: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        check_hashable(self, self.by)
        if self.upstream.facts.endless:
            raise ValueError(
                "deduplicate would drop all but the first pass of an endless dataset, and then"
                " search for ever; call it before repeat()"
            )

    def describe(self) -> Facts:
        return self.upstream.facts.inherited(reads_values=True)

    def steps(self, request: Request, state: Any) -> Steps:
        position, rows, checksum = state or (START, 0, 0)
        seen = self._seen_before(request, rows, checksum) if rows else SeenHashes()
        with closing(self.upstream.open(request, position)) as blocks:
            for block in split_blocks(blocks, _STEP_BYTES, _STEP_ROWS):
                hashes = self._hashes(block.table)
                rows, checksum = rows + len(hashes), _with_hashes(checksum, hashes)
                kept = block.table.part(seen.add(hashes))
                if (dropped := len(hashes) - len(kept)) > len(kept) > 0:
                    kept = kept.compacted()
                step = block.step(kept, {"filtered/duplicate": dropped})
                yield step._replace(state=(block.end, rows, checksum))

    def _hashes(self, table: Table) -> np.ndarray:
        if not len(table):
            return np.zeros(0, np.uint64)
        return content_hashes(self, table.gather(), self.by)

    def _seen_before(self, request: Request, rows: int, checksum: int) -> SeenHashes:
        seen, left, found = SeenHashes(), rows, 0
        with (
            Progress("deduplicate: reading up to the saved place", rows, "examples", True) as bar,
            closing(self.upstream.open(request._replace(on_skip=None))) as blocks,
        ):
            while left and (block := next(blocks, None)):
                seen.add(hashes := self._hashes(block.head(left).table))
                left, found = left - len(hashes), _with_hashes(found, hashes)
                bar.advance(len(hashes))
        if left or found != checksum:
            raise ValueError(
                f"the state does not fit this dataset: the first {rows:,} examples that reach"
                " deduplicate have changed. A function before it gives other values, or the data"
                " has changed"
            )
        return seen


def _with_hashes(checksum: int, hashes: np.ndarray) -> int:
    return (checksum + int(hashes.sum())) % 2**32  # Every reader of JSON keeps 32 bits exact.
