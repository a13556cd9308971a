"""The iterator: gathers blocks ahead of the caller, and knows where the caller is."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from time import perf_counter
from typing import Any, NamedTuple

from pipeline.columns.table import EMPTY, Columns, Table
from pipeline.engine.block import BLOCK_BYTES, START, Block, Counts, Position, split_blocks
from pipeline.engine.pool import Stopped
from pipeline.engine.stage import Request, Stage
from pipeline.engine.state import load_state, recipe_of, save_state
from pipeline.engine.threads import Workers

_GATHER_BYTES = 6 * BLOCK_BYTES  # Smaller pieces lose time handing the GIL to and fro.
_READY_BYTES, _READY_BLOCKS = 32 << 20, 256


class ReadAhead(NamedTuple):
    """How much work happens ahead of the caller. None of it changes the output."""

    threads: int | None = None
    outputs: int | None = None


def gathered_blocks(
    stage: Stage, workers: Workers, ahead: ReadAhead, position: Position = START
) -> Iterator[Block]:
    """The stage's blocks with their plans carried out, in arrays that belong to the caller."""

    def planned() -> Generator[Block, None, None]:
        with closing(stage.open(Request(workers), position)) as blocks:
            yield from split_blocks(blocks, _GATHER_BYTES)

    def share(block: Block) -> float:
        if ahead.outputs:
            return max(len(block.table), 1) / ahead.outputs
        size = int(block.table.row_bytes().sum()) + 64 * len(block.table)
        return max(size / _READY_BYTES, 1 / _READY_BLOCKS)

    def gather(block: Block) -> Block:
        return block._replace(table=handed_over(block.table))

    return workers.map_ahead(gather, planned(), "gather", share)


def handed_over(table: Table) -> Columns:
    """The table in arrays that share nothing with a source's."""
    return table.owned() if isinstance(table, Columns) else table.gather()


class DatasetIterator:
    """Yields a dict for each example, packed row or batch, and saves and restores its place."""

    def __init__(self, stage: Stage, ahead: ReadAhead) -> None:
        self._stage, self._ahead = stage.refreshed(), ahead
        self._recipe: list[str] | None = None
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
        self._block, self._delivered, self._rows = block, 0, self._stage.outputs(block.table)
        self._counts.update(block.counts)

    def _start(self) -> None:
        self._stop()
        seconds = self._workers.seconds
        self._workers, self._pid = Workers(self._ahead.threads), os.getpid()
        self._workers.seconds = seconds.copy()
        # Runs when the iterator is dropped and when the interpreter exits, too.
        self._finalizer = weakref.finalize(self, _stop_if_ours, self._workers, self._pid)
        self._blocks = gathered_blocks(self._stage, self._workers, self._ahead, self._position())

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

    def _described(self) -> list[str]:
        if self._recipe is None:
            self._recipe = recipe_of(self._stage)
        return self._recipe

    def state_dict(self) -> dict[str, Any]:
        """The place after the last output delivered, as a small dict that JSON can hold."""
        return save_state(self._described(), self._position(), self._counts)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved place. Raises `ValueError` if it belongs to another recipe."""
        self._move_to(*load_state(self._described(), state))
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
