"""Works out what an old recipe had not delivered, so that a new one can begin with that.

Resuming reads the open windows again and skips what was delivered from them. Here the old recipe
does just that, on rows that are tagged with their numbers, and reports all that it skips.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from pipeline.columns.layout.groups import members_of
from pipeline.columns.layout.members import spans, starts_and_stops
from pipeline.columns.table import EMPTY, KEY_COLUMNS, SPAN, Table
from pipeline.engine.block import START, Position, Steps
from pipeline.engine.cursor import OtherRows
from pipeline.engine.facts import Facts
from pipeline.engine.stage import Request, Stage, Transform
from pipeline.engine.threads import Workers
from pipeline.iteration.matching import Branch, branches_of, check_later_stages, kept_sources
from pipeline.iteration.run import Run
from pipeline.iteration.skipping import without_last_functions
from pipeline.planner.continuing import Carried, Progress
from pipeline.planner.walking import Later, rewritten
from pipeline.stages.order.continued import Continued, Rest, Trim
from pipeline.stages.order.cut import Take
from pipeline.stages.order.repeat import Repeat
from pipeline.stages.shape.pack import Pack

TAG = KEY_COLUMNS  # A further column of the keys: the number of a `Rest`, above a row's number.
_ROW_BITS = 40
_END = 1 << 32  # Stands for the end of an example, whose length is not known here.


def carried_over(old: Run, position: Position, new: Run) -> Carried:
    """What `new` must begin with, if `old` has delivered everything up to `position`."""
    if old.worker or new.worker:
        raise ValueError("saved_by needs a DataLoader with num_workers of 0 or 1")
    with Workers(old.threads) as workers:
        sources = _progress_by_source(old, position, new, set(), workers)
    packs = (stage for stage in old.plain_plan.lineage() if isinstance(stage, Pack))
    cut_columns = {name for pack in packs for name in (*pack.lengths, *pack.aligned)}
    return Carried(sources, tuple(sorted(cut_columns.union(old.carried.cut_columns))))


def _progress_by_source(
    old: Run, position: Position, new: Run, edited: set[int], workers: Workers
) -> dict[int, Progress]:
    kept = kept_sources(old.plain_plan, old.carried.sources, new.plain_plan, edited, workers)
    for was, now in kept:
        check_later_stages(was, is_old=True, epoch=old.epoch)
        check_later_stages(now, is_old=False, epoch=new.epoch)
    replay, request = _Replay(old), old.request(workers)._replace(sharded=True)
    replay.run([was for was, _ in kept], request, position)
    found = [(was, now, progress) for was, now in kept if (progress := replay.progress_of(was))]
    # Functions can be compared only by their effect. Where that differs, the source may yet go on
    # from an earlier stage.
    if differing := {
        was.number
        for was, now, progress in found
        if not all(_gives_same_rows(was.stage, now.stage, rest, request) for rest in progress.rests)
    }:
        return _progress_by_source(old, position, new, edited | differing, workers)
    return {now.number: progress for _, now, progress in found}


def _gives_same_rows(old: Stage, new: Stage, rest: Rest, request: Request) -> bool:
    """Whether the row numbers in `rest` mean the same examples to both stages."""

    def functions(stage: Stage) -> list[Any]:
        return [function for each in stage.lineage() for function in each.functions()]

    def keys(stage: Stage) -> np.ndarray:
        found, wanted = [EMPTY.keys], max(rest.rows, 1)
        with closing(stage.open(rest.request(request), rest.position)) as blocks:
            while sum(map(len, found)) < wanted and (block := next(blocks, None)):
                found.append(block.table.keys)
        return np.concatenate(found)[: rest.rows]

    if functions(old) == functions(new):
        return True
    try:
        return np.array_equal(keys(old), keys(new))
    except OtherRows:
        return False


class _Replay:
    def __init__(self, old: Run) -> None:
        self._old = old
        self.opened: list[tuple[int, Rest]] = []  # Each with the number of its source.
        self._skipped = [np.zeros((0, 2), np.int64)]  # Each row has a `TAG` and a `SPAN`.

    def run(self, kept: list[Branch], request: Request, position: Position) -> None:
        # Sources that are not kept get tags too, since their rows share tables with the others.
        continued, numbers = self._old.carried.sources, count()
        tapped = {*continued, *(branch.number for branch in kept)}
        for branch in branches_of(self._old.plain_plan):
            if tapped.isdisjoint(each.number for each in branch.shorter()):
                tapped.add(branch.number)

        def rewrite(stage: Stage, later: Later) -> Stage:
            if isinstance(stage, Continued):
                return _Tap(stage, self, stage.number)
            if not isinstance(stage, Trim) and (number := next(numbers)) in tapped - {*continued}:
                return _Tap(stage, self, number)
            is_shared = isinstance(stage, Take) and any(
                isinstance(s, _Tap) for s in stage.lineage()
            )
            if is_shared and not any(isinstance(each, Repeat) for each in later):
                # At its limit, it would not open the sources and so not tell their places.
                return Take(stage.inputs[0], sys.maxsize)
            return stage

        stage, position, _ = without_last_functions(rewritten(self._old.planned, rewrite), position)
        request = request._replace(on_skip=self._note)
        with closing(stage.open(request, position)) as blocks:
            next((block for block in blocks if len(block.table)), None)

    def _note(self, table: Table) -> None:
        if len(table):
            self._skipped.append(members_of(table).values[:, [TAG, SPAN]])

    def progress_of(self, branch: Branch) -> Progress | None:
        before = self._old.carried.sources.get(branch.number)
        if not branch.is_read:
            return before
        skipped, rests = np.concatenate(self._skipped), []
        for index, (number, rest) in enumerate(self.opened):
            if number == branch.number:
                own = skipped[skipped[:, 0] >> _ROW_BITS == index] - [index << _ROW_BITS, 0]
                rests.append(_without(rest, own))
        while len(rests) > 1 and not rests[-1].rows and tuple(rests[-1].position) == START:
            rests.pop()  # Reading ahead opened a pass of which nothing was delivered.
        if rests:
            return Progress(tuple(rests), rests[-1].epoch + 1)
        repeat = next((stage for stage in branch.later if isinstance(stage, Repeat)), None)
        if repeat is not None and repeat.count is not None:
            return Progress((), repeat.count)
        if before is not None and not before.rests:
            return before
        raise ValueError("saved_by: the old mixture has stopped, and kept no place in its sources")


@dataclass(frozen=True, eq=False, repr=False)
class _Tap(Transform):
    """Stands in for the last stage of a source, and takes that stage's positions."""

    name = "tap"
    replay: _Replay
    number: int

    def describe(self) -> Facts:
        given = self.upstream.facts
        return given.inherited(input_order="any", makes_windows=given.makes_windows)

    def steps(self, request: Request, state: Any) -> Steps:
        if not isinstance(source := self.upstream, Continued):
            rest = Rest(request.epoch, request.order_epoch, request.shuffle_seed, (state, 0))
            source, state = Continued(source, (rest,), 0, False, None, self.number), None
        first = len(self.replay.opened)
        if request.on_skip:  # Otherwise a stage is only looking at the first rows.
            self.replay.opened += [(self.number, r) for r in source.rests_after(request, state)]
        for step, index, numbers in source.numbered_steps(request, state):
            keys = np.column_stack([step.table.keys, (first + index << _ROW_BITS) + numbers])
            yield step._replace(table=step.table.gather().with_columns({}, keys))


def _without(rest: Rest, delivered: np.ndarray) -> Rest:
    """The rest, less some pieces of its rows. Each is a row's number and a `SPAN`."""
    rows = max(rest.rows, int(delivered[:, 0].max(initial=-1)) + 1)
    left = rest.pieces(0, rows)
    left = left[~np.isin(left[:, 0], delivered[delivered[:, 1] == 0, 0])]
    gaps = defaultdict(list)
    for row, start, stop in _with_ranges(delivered[delivered[:, 1] != 0]):
        gaps[row].append((start, stop))
    is_cut = np.isin(left[:, 0], list(gaps))
    pieces = []
    for row, start, stop in _with_ranges(left[is_cut]):
        for gap_start, gap_stop in sorted(gaps[row]):
            if start < min(gap_start, stop):
                pieces.append((row, start, min(gap_start, stop)))
            start = max(start, gap_stop)
        if start < stop:
            pieces.append((row, start, stop))
    numbers, starts, stops = np.array(pieces, np.int64).reshape(-1, 3).T
    cut = np.stack([numbers, spans(starts, stops % _END)], axis=1)
    left = np.concatenate([left[~is_cut], cut])
    return rest._replace(rows=rows, left=left[np.argsort(left[:, 0], kind="stable")])


def _with_ranges(pieces: np.ndarray) -> list[list[int]]:
    starts, stops = starts_and_stops(pieces[:, 1])
    return np.stack([pieces[:, 0], starts, np.where(stops, stops, _END)], axis=1).tolist()
