"""The iterator: hands out blocks row by row, and knows where the caller is."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Iterator, Mapping
from copy import copy
from operator import length_hint
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns.layout.groups import members_of
from pipeline.columns.table import EMPTY
from pipeline.engine.block import START, Block, Counts, Position, add_counts
from pipeline.engine.checks import whole
from pipeline.engine.pool import Stopped
from pipeline.engine.stage import Stage, outputs_of
from pipeline.engine.threads import Workers
from pipeline.iteration.checkpointers import DecodableState
from pipeline.iteration.delivered import delivered_counts, origin_of
from pipeline.iteration.outputs import ReadAhead, gathered_blocks
from pipeline.iteration.run import Run
from pipeline.iteration.skipping import skipped
from pipeline.iteration.state import State, loaded, saved_form
from pipeline.planner.continuing import Carried


class _Current(NamedTuple):
    """The block being handed out. Ctrl-C may come at any moment, so all of this changes at once."""

    block: Block
    rows: Iterator[dict[str, Any]]  # Over a list, so taking a row and counting it are one act.
    counts: Counts  # They include this block's, but not what has been delivered of it.
    first_step: int | None

    @classmethod
    def at(cls, position: Position, counts: Counts, step: int | None) -> _Current:
        return cls(Block(EMPTY, position, position), iter([]), counts, step)

    @property
    def delivered(self) -> int:
        return len(self.block.table) - length_hint(self.rows)

    @property
    def position(self) -> Position:
        return self.block.position_after(self.delivered)

    @property
    def step(self) -> int | None:
        return None if self.first_step is None else self.first_step + self.delivered

    def records(self, start: int, stop: int) -> np.ndarray:
        """Those of the examples in a range of the block's rows; see `columns/layout/members.py`."""
        return members_of(self.block.table)[start:stop].values

    def all_counts(self, run: Run) -> Counts:
        if not self.delivered:
            return self.counts
        return add_counts(
            self.counts, delivered_counts(self.records(0, self.delivered), run.mixture)
        )


class DatasetIterator:
    """Yields a dict for each example, packed row or batch, and saves and restores its place."""

    def __init__(
        self, recipe: Stage, ahead: ReadAhead, epoch: int = 0, worker: tuple[int, int] | None = None
    ) -> None:
        self._run, self._ahead = Run(recipe.refreshed(), ahead.threads, epoch, worker), ahead
        self._current = self._loaded = _Current.at(START, {}, 0)
        self._blocks: Iterator[Block] | None = None
        self._follows = False  # Whether `_blocks` goes on from the end of the current block.
        self._workers = Workers(0)
        self._closed = False

    def __iter__(self) -> DatasetIterator:
        return self

    def __next__(self) -> dict[str, Any]:
        while True:
            # Python looks for Ctrl-C after a call such as `next()`, which would lose the row.
            for row in self._current.rows:
                return row
            self._next_block()

    def peek(self) -> dict[str, Any]:
        """What `next` will give, without moving on."""
        while (row := next(copy(self._current.rows), None)) is None:
            self._next_block()
        return row

    def _next_block(self) -> None:
        if self._closed:
            raise StopIteration
        started, current = perf_counter(), self._current
        try:
            if not self._follows or self._pid != os.getpid():
                self._start()
            self._follows = False
            block = next(self._blocks or iter(()))
            rows = iter(outputs_of(self._run.planned, block.table))
            counts = add_counts(current.all_counts(self._run), block.counts)
            self._current = _Current(block, rows, counts, current.step)
            self._follows = True
        except (StopIteration, Stopped):
            self._stop()
            self._closed = True
            raise StopIteration from None
        except BaseException:
            # The position stands, so after Ctrl-C or a passing fault the next call goes on.
            self._stop()
            raise
        finally:
            seconds = self._workers.seconds
            seconds["waiting"] = seconds.get("waiting", 0) + perf_counter() - started

    def _start(self) -> None:
        self._stop()
        stage, workers = self._run.planned, Workers(self._ahead.threads)
        workers.seconds = self._workers.seconds.copy()
        self._workers, self._pid = workers, os.getpid()
        # Runs when the iterator is dropped and when the interpreter exits, too.
        self._finalizer = weakref.finalize(self, _stop_if_ours, workers, self._pid)
        request = self._run.request(workers)
        self._blocks = gathered_blocks(
            stage, request, self._ahead, self._current.position, with_members=True
        )

    def _stop(self) -> None:
        self._follows = False
        if self._blocks is not None:
            self._finalizer()
            if self._pid != os.getpid():
                _INHERITED.append(self._blocks)
            self._blocks = None

    def _move_to(self, position: Position, counts: Counts, step: int | None) -> None:
        self._stop()
        self._current = _Current.at(position, counts, step)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last output delivered, as a small dict that JSON can hold."""
        current, run = self._current, self._run
        return saved_form(run.state_at(current.position, {**current.all_counts(run)}, current.step))

    def load_state_dict(self, state: Mapping[str, Any], *, saved_by: Any = None) -> None:
        """Goes on from a saved place. Raises `ValueError` if the recipe or the data has changed.

        To change the recipe midway, pass the dataset that saved the state as `saved_by`. Whatever
        it had not delivered of the sources that both have then comes first.
        """
        saved = loaded(state)
        if saved_by is None:
            self._run, position = self._run.restored(saved), saved.position
        else:
            self._run, position = self._changed_from(saved_by, saved)
        self._move_to(position, saved.counts, saved.step)
        self._loaded = self._current
        self._closed = False

    def _changed_from(self, dataset: Any, saved: State) -> tuple[Run, Position]:
        from pipeline.iteration.changes import carried_over

        if not isinstance(recipe := getattr(dataset, "_stage", None), Stage):
            raise TypeError(f"saved_by must be the Dataset that saved the state, not {dataset!r}")
        old = Run(recipe.refreshed(), self._run.threads, self._run.epoch, self._run.worker)
        old, new = old.restored(saved), self._run.with_history(saved.order, Carried())
        return new.with_history(saved.order, carried_over(old, saved.position, new)), START

    def seek(self, step: int) -> None:
        """Makes output number `step`, counted from 0, the next, without building earlier ones."""
        step, run = whole("step", step, 0), self._run
        known = [self._current, self._loaded] + [_Current.at(START, {}, 0)] * (not run.has_changed)
        earlier = (each for each in known if each.step is not None and each.step <= step)
        if (current := next(earlier, None)) is None:
            raise ValueError(
                "seek: a run whose recipe or number of ranks has changed can go back only as far"
                " as the state that it loaded; load an earlier state first"
            )
        self._stop()
        with Workers(self._ahead.threads) as workers:
            rows = step - (current.step or 0)
            position, counts = skipped(run.planned, run.request(workers), current.position, rows)
        self._move_to(position, add_counts(current.all_counts(run), counts), step)
        self._closed = False

    @property
    def step(self) -> int | None:
        """The number of the next output. It is None after loading a state of format 1."""
        return self._current.step

    def origins(self) -> list[dict[str, Any]]:
        """Where each example of the last output came from, in the order that `unpack` has.

        Each is a dict such as `{"source": "web", "file": "/data/a.jsonl", "line": 7}`.
        """
        if not (row := self._current.delivered):
            raise ValueError("origins describes the last output; call it just after next()")
        return [origin_of(self._run.planned, each) for each in self._current.records(row - 1, row)]

    # These three are what Grain's checkpoint handler for Orbax calls.

    def get_state(self) -> dict[str, Any]:
        return DecodableState(self.state_dict())

    def set_state(self, state: Mapping[str, Any] | bytes) -> None:
        self.load_state_dict(json.loads(state) if isinstance(state, bytes) else state)

    def start_prefetch(self) -> None:
        """There is nothing to do, since reading ahead starts with the first `next`."""

    @property
    def stats(self) -> dict[str, Any]:
        """What was read, filtered and cut to make the outputs so far, and where the time went.

        The counts that begin with "delivered" are exact at every step. The others move a block or
        a window at a time, and are exact at the end.
        """
        stats: dict[str, Any] = {"filtered": {}, "delivered": {"examples": 0, "tokens": 0}}
        for key, count in sorted(self._current.all_counts(self._run).items()):
            group, slash, name = key.partition("/")
            if not slash:
                stats[key] = count
            elif count:
                stats.setdefault(group, {})[name] = count
        seconds = self._workers.seconds.copy().items()
        stats["seconds"] = dict(sorted(seconds, key=lambda item: -item[1]))
        return stats

    def close(self) -> None:
        """Ends the threads and closes the files. The state and `stats` stay readable."""
        self._closed = True
        current = self._current
        self._move_to(current.position, current.all_counts(self._run), current.step)

    def __enter__(self) -> DatasetIterator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# Cursors copied by a fork. Closing them would clean up what the parent is still using.
_INHERITED: list[object] = []


def _stop_if_ours(workers: Workers, pid: int) -> None:
    if pid == os.getpid():  # A fork copies the locks, held or not, but not the threads.
        workers.stop()
