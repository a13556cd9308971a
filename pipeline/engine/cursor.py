"""Turns a stage's steps into blocks, which have a position before and after every row."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pipeline.columns.table import SALT, Table
from pipeline.engine.block import Block, Position, Steps, filtered_counts
from pipeline.engine.threads import Workers
from pipeline.errors import DataError


def blocks_of(
    steps: Steps,
    start: Position,
    name: str,
    workers: Workers,
    locate: Callable[[Any], str],
    on_skip: Callable[[Table], None] | None,
) -> Iterator[Block]:
    """The blocks after `start`. `steps` must begin at its state; its rows are skipped here."""
    state, skip, *expected = start
    done = since_state = 0  # The rows made so far, and since `state`.
    while True:
        workers.check()
        with workers.timed(name):
            step = next(steps, None)
        if expected and (step is None or expected[0][0] < done + len(step.table)):
            (row, *key), expected = expected[0], []
            found = None if step is None else _key_at(step.table, row - done)
            if found != key:
                raise _other_rows(name, key, found, locate)
        if step is None:
            return
        rows, start = len(step.table), (state, since_state)
        if step.state is None:
            since_state += rows
        else:
            # A changed filter or source moves every later row, so the last one is the landmark.
            start += ((since_state + rows - 1, *_key_at(step.table, rows - 1)),) if rows else ()
            state, since_state = step.state, 0
        block = Block(step.table, start, (state, since_state), step.counts, step.ends_pass)
        done += rows
        if skip and on_skip:
            on_skip(block.head(skip).table)
        if skip > rows:
            skip -= rows
        elif skip:
            rest, skip = block.tail(skip), 0
            yield rest
        else:
            yield block


def _key_at(table: Table, row: int) -> list[int]:
    return table.take(slice(row, row + 1)).keys[0, :SALT].tolist()


def _other_rows(
    name: str, key: list[int], found: list[int] | None, locate: Callable[[Any], str]
) -> ValueError:
    then, now = (locate(np.array([*each, 0, 0])) if each else "nothing" for each in (key, found))
    return ValueError(
        f"the state does not fit this dataset: where {name} gave {then}, it now gives {now}. A"
        " function before it keeps other examples or gives other lengths, or the data has changed"
    )


def never_idle(blocks: Iterator[Block], name: str) -> Iterator[Block]:
    """Turns an endless search for an example that passes the filters into an error."""
    passes, filtered = 0, Counter[str]()
    for block in blocks:
        if len(block.table):
            passes, filtered = 0, Counter()
        else:
            filtered.update(dropped := filtered_counts(block.counts))
            # `batch` and `mix` run on over the end of a pass, but its count comes through.
            counted = any(n and key.startswith("passes") for key, n in block.counts.items())
            passes += block.ends_pass or (counted and bool(dropped))
        # A random filter on a tiny input may leave many passes empty by chance.
        if passes >= 1000 or (passes >= 3 and filtered.total() > 1_000_000):
            cause = f": every example is filtered out ({', '.join(filtered)})" if filtered else ""
            raise DataError(
                f"{name} gets nothing from pass after pass of an endless dataset{cause}"
            )
        yield block
