"""Numbers rows in the source's order, even while a later `shuffle` permutes chunks."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.columns.spans import offsets_of, span_indices
from pipeline.columns.table import CHUNK
from pipeline.columns.values import object_column
from pipeline.engine.block import START, Steps
from pipeline.engine.stage import Kinds, Request, Transform
from pipeline.stages.order.row_order import filters_at_random, ordered_chunks, same_rows


@dataclass(frozen=True, eq=False, repr=False)
class Enumerate(Transform):
    name = "enumerate"
    keeps_rows = True
    column: str = "index"

    def __post_init__(self) -> None:
        self._check_free(self.upstream.kinds or {})

    def _check_free(self, kinds: Kinds) -> None:
        if self.column in kinds:
            raise ValueError(f"enumerate: the column {self.column!r} exists; pass another column=")

    @property
    def kinds(self) -> Kinds | None:
        return self.upstream.kinds and {**self.upstream.kinds, self.column: "fixed"}

    @property
    def length(self) -> int | None:
        return self.upstream.length

    @property
    def chunks(self) -> range | None:
        return None if ordered_chunks(self.upstream) is None else self.upstream.chunks

    @cached_property
    def _counted(self) -> dict[int, np.ndarray]:
        return {}

    def _first_rows(self, request: Request, chunks: range) -> np.ndarray:
        """The number of rows before each chunk. It costs one reading of the source."""
        stage = same_rows(self.upstream)
        epoch = request.epoch if filters_at_random(stage) else 0
        if (counted := self._counted.get(epoch)) is None:
            sizes = np.zeros(chunks.stop, np.int64)
            for block in stage.open(Request(request.workers, epoch)):
                np.add.at(sizes, block.table.keys[:, CHUNK], 1)
            self._counted.clear()
            counted = self._counted[epoch] = offsets_of(sizes)
        return counted

    def steps(self, request: Request, state: Any) -> Steps:
        position, progress = state or (START, ())
        chunks, first_rows = ordered_chunks(self.upstream), None
        if chunks is None:
            request = request.in_order()
        elif request.chunks is not None or (request.shuffle_seed is not None and len(chunks) > 1):
            first_rows = self._first_rows(request, chunks)
        seen = Counter(dict(progress))  # Rows so far in each unfinished chunk, or in all under 0.
        with closing(self.upstream.open(request, position)) as blocks:
            for block in blocks:
                table = block.table.gather()
                self._check_free(table.kinds)
                if first_rows is None:
                    indices = seen[0] + np.arange(len(table))
                    seen[0] += len(table)
                else:
                    indices = _indices_by_chunk(table.keys[:, CHUNK], first_rows, seen)
                if self.level == "batches":
                    indices = object_column(indices)
                table = table.with_columns({self.column: indices})
                yield block.step(table)._replace(state=(block.end, tuple(seen.items())))


def _indices_by_chunk(chunks: np.ndarray, first_rows: np.ndarray, seen: Counter[int]) -> np.ndarray:
    runs = np.flatnonzero(np.diff(chunks, prepend=-1))
    sizes, starts = np.diff(runs, append=len(chunks)), first_rows[chunks[runs]]
    totals = (first_rows[chunks[runs] + 1] - starts).tolist()
    for run, (chunk, size) in enumerate(zip(chunks[runs].tolist(), sizes.tolist(), strict=True)):
        before = seen.pop(chunk, 0)
        if before + size < totals[run]:
            seen[chunk] = before + size
        if before:
            starts[run] += before
    return span_indices(starts, sizes)
