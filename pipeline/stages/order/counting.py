"""Numbering rows in the source's order, even while a later shuffle permutes the chunks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
from xxhash import xxh3_64

from pipeline.columns.spans import offsets_of, span_indices
from pipeline.columns.table import CHUNK, PLACE
from pipeline.engine.block import START, Block
from pipeline.engine.progress import Progress
from pipeline.engine.stage import Request, Stage


def ordered_chunks(stage: Stage) -> range | None:
    """The source's chunks, if a row's key tells its place, in whatever order they are read."""
    if not stage.facts.keys_in_order:
        return None
    return ordered_chunks(stage.inputs[0]) if stage.chunks is None else stage.chunks


def same_rows(stage: Stage) -> Stage:
    """The earliest stage with the same rows, which is the cheapest place to count them."""
    while stage.facts.keeps_rows:
        stage = stage.inputs[0]
    return stage


def count_rows(stage: Stage, request: Request) -> int:
    """The number of rows in one pass. Unless that is known, it costs one reading of the source."""
    if stage.length is not None:
        return stage.length
    return sum(len(block.table) for block in _counting_pass(stage, request))


def _counting_pass(stage: Stage, request: Request) -> Iterator[Block]:
    whole = request._replace(shuffle_seed=None, chunks=None, sharded=True)
    with (
        Progress("counting", stage.length, stage.facts.level, True) as progress,
        closing(same_rows(stage).open(whole)) as blocks,
    ):
        for block in blocks:
            progress.advance(len(block.table))
            yield block


class Numbering:
    """Reads a stage, and gives each of its rows the number that it has when read in order."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._counted: dict[tuple[int, int], np.ndarray] = {}
        self.digest = ""  # Of the keys of the first pass, if it had to be counted.

    def total(self, request: Request) -> int:
        return int(self._first_rows(request)[-1]) if (rows := self._stage.length) is None else rows

    def _first_rows(self, request: Request) -> np.ndarray:
        """The number of rows before each chunk, and then their total. It reads the source once."""
        varies = same_rows(self._stage).facts.varies_by_pass
        which = (request.epoch, request.redraw) if varies else (0, 0)
        if which not in self._counted:
            chunks, digest = ordered_chunks(self._stage), xxh3_64()
            sizes = np.zeros(1 if chunks is None else chunks.stop, np.int64)
            for block in _counting_pass(self._stage, request):
                keys = block.table.keys
                np.add.at(sizes, keys[:, CHUNK] * (chunks is not None), 1)
                digest.update(keys.take([CHUNK, PLACE], axis=1).data)
            if self._stage.length is None:
                self.digest = self.digest or digest.hexdigest()[:8]
            self._counted = {key: rows for key, rows in self._counted.items() if key == (0, 0)}
            self._counted[which] = offsets_of(sizes)
        return self._counted[which]

    def blocks(self, request: Request, state: Any) -> Iterator[tuple[Block, np.ndarray, Any]]:
        """Each block, the numbers of its rows, and the state from which to go on after it."""
        position, progress = state or (START, ())
        chunks, first_rows = ordered_chunks(self._stage), None
        if chunks is None:
            request = request.in_order()
        elif request.chunks is not None or (request.shuffle_seed is not None and len(chunks) > 1):
            first_rows = self._first_rows(request)
        # The rows seen so far in each unfinished chunk. In order, all are counted under chunk 0.
        seen = Counter(dict(progress))
        with closing(self._stage.open(request, position)) as blocks:
            for block in blocks:
                if first_rows is None:
                    numbers = seen[0] + np.arange(len(block.table))
                    seen[0] += len(block.table)
                else:
                    numbers = _numbers_by_chunk(block.table.keys[:, CHUNK], first_rows, seen)
                yield block, numbers, (block.end, tuple(seen.items()))


def _numbers_by_chunk(chunks: np.ndarray, first_rows: np.ndarray, seen: Counter[int]) -> np.ndarray:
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
