"""The iterator: gathers blocks ahead of the caller, and knows where the caller is."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from time import perf_counter
from typing import Any

from pipeline.columns.table import EMPTY
from pipeline.engine.block import START, Block, Counts, Position
from pipeline.engine.pool import Stopped
from pipeline.engine.stage import Request, Stage, outputs_of
from pipeline.engine.threads import Workers
from pipeline.iteration.outputs import ReadAhead, gathered_blocks
from pipeline.iteration.state import load_state, recipe_of, save_state
from pipeline.planner.planner import plan


class DatasetIterator:
    """Yields a dict for each example, packed row or batch, and saves and restores its place."""

    def __init__(
        self, recipe: Stage, ahead: ReadAhead, epoch: int = 0, worker: tuple[int, int] | None = None
    ) -> None:
        self._recipe, self._ahead = recipe.refreshed(), ahead
        self._epoch, self._worker = epoch, worker
        self._blocks: Iterator[Block] | None = None
        self._workers = Workers(0)
        self._rows: Iterator[dict[str, Any]]
        self._closed = False
        self._move_to(START, {})

    def __iter__(self) -> DatasetIterator:
        return self

    def __next__(self) -> dict[str, Any]:
        row = next(self._rows, None)
        while row is None:
            self._next_block()
            row = next(self._rows, None)
        self._delivered += 1
        return row

    def _next_block(self) -> None:
        if self._closed:
            raise StopIteration
        started = perf_counter()
        try:
            if self._blocks is None or self._pid != os.getpid():
                self._start()
            block = next(self._blocks or iter(()))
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
        self._block, self._delivered = block, 0
        self._rows = iter(outputs_of(self._stage, block.table))
        self._counts.update(block.counts)

    def _start(self) -> None:
        self._stop()
        seconds = self._workers.seconds
        self._workers, self._pid = Workers(self._ahead.threads), os.getpid()
        self._workers.seconds = seconds.copy()
        # Runs when the iterator is dropped and when the interpreter exits, too.
        self._finalizer = weakref.finalize(self, _stop_if_ours, self._workers, self._pid)
        request = Request(self._workers, self._epoch, self._epoch)
        self._blocks = gathered_blocks(self._stage, request, self._ahead, self._position())

    def _stop(self) -> None:
        if self._blocks is not None:
            self._finalizer()
            if self._pid != os.getpid():
                _INHERITED.append(self._blocks)
            self._blocks = None

    def _move_to(self, position: Position, counts: Counts) -> None:
        self._stop()
        self._block, self._delivered = Block(EMPTY, position, position), 0
        self._rows = iter(())
        self._counts = Counter(counts)

    def _position(self) -> Position:
        return self._block.position_after(self._delivered)

    @cached_property
    def _stage(self) -> Stage:
        return plan(self._recipe, self._workers, worker=self._worker)

    @cached_property
    def _described(self) -> list[str]:
        return recipe_of(plan(self._recipe, worker=self._worker), self._epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last output delivered, as a small dict that JSON can hold."""
        return save_state(self._described, self._position(), self._counts)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved place. Raises `ValueError` if it belongs to another recipe."""
        self._move_to(*load_state(self._described, state))
        self._closed = False

    get_state = state_dict
    set_state = load_state_dict

    @property
    def stats(self) -> dict[str, Any]:
        """What was read, filtered and cut to make the outputs so far, and where the time went.

        Counts move a block or a window at a time, and are exact at the end.
        """
        stats: dict[str, Any] = {"filtered": {}}
        for key, count in sorted(self._counts.items()):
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
        self._move_to(self._position(), self._counts)

    def __enter__(self) -> DatasetIterator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# Cursors copied by a fork. Closing them would clean up what the parent is still using.
_INHERITED: list[object] = []


def _stop_if_ours(workers: Workers, pid: int) -> None:
    if pid == os.getpid():  # A fork copies the locks, held or not, but not the threads.
        workers.stop()
