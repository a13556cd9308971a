"""The iterator: hands out blocks row by row, and knows where the caller is."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Iterator, Mapping
from operator import length_hint
from time import perf_counter
from typing import Any, NamedTuple

from pipeline.columns.table import EMPTY
from pipeline.engine.block import START, Block, Counts, Position, add_counts
from pipeline.engine.pool import Stopped
from pipeline.engine.stage import Stage, outputs_of
from pipeline.engine.threads import Workers
from pipeline.iteration.checkpointers import DecodableState
from pipeline.iteration.outputs import ReadAhead, gathered_blocks
from pipeline.iteration.run import Run
from pipeline.iteration.state import loaded, saved_form


class _Current(NamedTuple):
    """The block being handed out. Ctrl-C may come at any moment, so all of this changes at once."""

    block: Block
    rows: Iterator[dict[str, Any]]  # Over a list, so taking a row and counting it are one act.
    counts: Counts  # Up to and including this block.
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


class DatasetIterator:
    """Yields a dict for each example, packed row or batch, and saves and restores its place."""

    def __init__(
        self, recipe: Stage, ahead: ReadAhead, epoch: int = 0, worker: tuple[int, int] | None = None
    ) -> None:
        self._run, self._ahead = Run(recipe.refreshed(), ahead.threads, epoch, worker), ahead
        self._current = _Current.at(START, {}, 0)
        self._blocks: Iterator[Block] | None = None
        self._follows = False  # Whether `_blocks` goes on from the end of the current block.
        self._workers = Workers(0)
        self._closed = False

    def __iter__(self) -> DatasetIterator:
        return self

    def __next__(self) -> dict[str, Any]:
        while (row := next(self._current.rows, None)) is None:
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
            counts = add_counts(current.counts, block.counts)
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
        self._blocks = gathered_blocks(stage, request, self._ahead, self._current.position)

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
        current = self._current
        return saved_form(self._run.state_at(current.position, {**current.counts}, current.step))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved place. Raises `ValueError` if the recipe or the data has changed."""
        saved = loaded(state)
        self._run = self._run.restored(saved)
        self._move_to(saved.position, saved.counts, saved.step)
        self._closed = False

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

        Counts move a block or a window at a time, and are exact at the end.
        """
        stats: dict[str, Any] = {"filtered": {}}
        for key, count in sorted(self._current.counts.items()):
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
        self._move_to(self._current.position, self._current.counts, self._current.step)

    def __enter__(self) -> DatasetIterator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# Cursors copied by a fork. Closing them would clean up what the parent is still using.
_INHERITED: list[object] = []


def _stop_if_ours(workers: Workers, pid: int) -> None:
    if pid == os.getpid():  # A fork copies the locks, held or not, but not the threads.
        workers.stop()
