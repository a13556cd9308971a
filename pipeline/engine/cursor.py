"""Turns a stage's steps into blocks, which have a position before and after every row."""

from collections import Counter
from collections.abc import Iterator

from pipeline.engine.block import Block, Position, Steps, filtered_counts
from pipeline.engine.threads import Workers
from pipeline.errors import DataError


def blocks_of(steps: Steps, start: Position, name: str, workers: Workers) -> Iterator[Block]:
    """The blocks after `start`. `steps` must begin at its state; its rows are skipped here."""
    state, skip = start
    start = state, 0
    while True:
        workers.check()
        with workers.timed(name):
            step = next(steps, None)
        if step is None:
            return
        rows = len(step.table)
        end = (start[0], start[1] + rows) if step.state is None else (step.state, 0)
        block, start = Block(step.table, start, end, step.counts, step.ends_pass), end
        if skip > rows:
            skip -= rows
        elif skip:
            rest, skip = block.tail(skip), 0
            yield rest
        else:
            yield block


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
