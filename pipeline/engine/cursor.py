"""Turns a stage's steps into blocks, which have a position before and after every row."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64

from pipeline.columns.layout.groups import members_of
from pipeline.columns.table import CHUNK, PLACE, SALT, SOURCE, SPAN, Columns, Table
from pipeline.engine.block import Block, Position, Steps, filtered_counts
from pipeline.engine.threads import Workers
from pipeline.errors import DataError


class OtherRows(ValueError):
    """A stage no longer gives the rows that a saved position stood among."""


def blocks_of(
    steps: Steps,
    start: Position,
    name: str,
    workers: Workers,
    locate: Callable[[Any], str],
    on_skip: Callable[[Table], None] | None,
    digest_step: int,
) -> Iterator[Block]:
    """The blocks after `start`. `steps` must begin at its state; its rows are skipped here.

    A landmark also covers every `digest_step`-th row before it, unless that is 0.
    """
    state, skip, *expected = start
    done = since_state = 0  # The rows made so far, and since `state`.
    made, replayed = _Trail(digest_step), _Trail(digest_step)  # Since `state`, and `start`.
    held: list[Block] = []  # Nothing comes out before the landmark has been found.
    while True:
        workers.check()
        with workers.timed(name):
            step = next(steps, None)
        if expected and (step is None or expected[0][0] < done + len(step.table)):
            (row, *mark), expected = expected[0], []
            found = None if step is None else _key_at(step.table, row - done)
            if step is None or found != mark[:SALT]:
                then, now = (_place_of(key, locate) for key in (mark[:SALT], found))
                raise _other_rows(f"where {name} gave {then}, it now gives {now}")
            if digests := mark[SALT:]:
                replayed.add(step.table.take(slice(0, row - done + 1)))
                if replayed.digest != digests[0]:
                    raise _other_rows(
                        f"{name} gives other examples than it did before {_place_of(found, locate)}"
                        f" (their digest was {digests[0]} and is now {replayed.digest})"
                    )
        if step is None:
            return
        made.add(step.table)
        if expected and expected[0][1 + SALT :]:
            replayed.add(step.table)
        rows, start = len(step.table), (state, since_state)
        if step.state is None:
            since_state += rows
        else:
            # A changed filter or source moves every later row, so the last one is the landmark.
            if rows:
                digests = [made.digest] if digest_step else []
                start += ((since_state + rows - 1, *_key_at(step.table, rows - 1), *digests),)
            state, since_state, made = step.state, 0, _Trail(digest_step)
        block = Block(step.table, start, (state, since_state), step.counts, step.ends_pass)
        done += rows
        if skip and on_skip:
            on_skip(block.head(skip).table)
        if skip <= rows:
            held.append(block.tail(skip) if skip else block)
        skip = max(0, skip - rows)
        # If a filter now drops everything, `never_idle` must see the passes go by.
        while held and (not expected or step.ends_pass):
            yield held.pop(0)


def _key_at(table: Table, row: int) -> list[int]:
    return table.take(slice(row, row + 1)).keys[0, :SALT].tolist()


class _Trail:
    """A digest of which examples some rows hold, however the rows were cut into steps."""

    def __init__(self, step: int) -> None:
        self._step, self._rows = step, 0
        self._keys, self._counts = xxh3_64(), xxh3_64()

    def add(self, table: Table) -> None:
        if self._step > 1:
            first, self._rows = -self._rows % self._step, self._rows + len(table)
            table = table.take(np.arange(first, len(table), self._step))
        if not (self._step and len(table)):
            return
        if isinstance(table, Columns) and table.members is None:
            keys, counts = table.keys, np.ones(len(table), np.int64)
        else:
            members = members_of(table)
            keys, counts = members.values, members.lengths
        self._keys.update(keys.take([CHUNK, PLACE, SOURCE, SPAN], axis=1).data)
        self._counts.update(counts.astype(np.int64).data)

    @property
    def digest(self) -> str:
        return xxh3_64(self._keys.digest() + self._counts.digest()).hexdigest()[:8]


def _place_of(key: list[int] | None, locate: Callable[[Any], str]) -> str:
    return locate(np.array([*key, 0, 0])) if key else "nothing"


def _other_rows(difference: str) -> OtherRows:
    return OtherRows(
        f"the state does not fit this dataset: {difference}. A function before it keeps other"
        " examples or gives other lengths, or the data has changed"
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
