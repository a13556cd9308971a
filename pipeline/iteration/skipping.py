"""Going through a plan without building its outputs, for `len` and `seek`."""

from contextlib import closing

from pipeline.engine.block import NO_COUNTS, START, Counts, Position, add_counts, further
from pipeline.engine.stage import Indexable, Request, Stage, Storing
from pipeline.errors import DataError
from pipeline.planner.walking import Later, is_row_work
from pipeline.stages.order.cut import Take
from pipeline.stages.order.shuffle import Shuffle
from pipeline.stages.rowwise.base import Renaming
from pipeline.stages.shard.base import Shard


def without_last_functions(stage: Stage, position: Position) -> tuple[Stage, Position, int]:
    """The stage before those that only turn each output into another, the same position in it, and
    how many stages were left out. The state of such a stage is its input's position."""
    depth = 0
    while is_row_work(stage):
        stage, position, depth = (
            stage.upstream,
            further(position[0] or START, position[1]),
            depth + 1,
        )
    return stage, position, depth


def skipped(stage: Stage, request: Request, start: Position, rows: int) -> tuple[Position, Counts]:
    """The position that lies `rows` outputs after `start`, and the counts on the way."""
    if not rows:
        return start, NO_COUNTS
    stage, start, depth = without_last_functions(stage, start)
    counts = NO_COUNTS
    with closing(stage.open(request._replace(sharded=True), start)) as blocks:
        for block in blocks:
            counts = add_counts(counts, block.counts)
            if rows <= len(block.table):
                position = block.position_after(rows)
                for _ in range(depth):
                    position = position, 0
                return position, counts
            rows -= len(block.table)
    raise IndexError(f"seek: the dataset ends {rows:,} outputs before that step")


def length_of(planned: Stage, request: Request) -> int:
    """The number of outputs. Raises `TypeError` if finding it would take more than the lengths."""
    if planned.facts.endless:
        raise TypeError("this dataset is endless")
    if planned.length is not None:
        return planned.length
    stage, _, _ = without_last_functions(planned, START)
    if not _needs_only_lengths(stage, ()):
        raise TypeError(
            "this dataset has no known length until it is read; snapshot() gives it one"
        )
    try:
        with closing(stage.open(request._replace(sharded=True))) as blocks:
            sizes = (len(block.table) for block in blocks)
            if isinstance(stage, Take) and stage.upstream.facts.endless:
                return stage.count if any(sizes) else 0
            return sum(sizes)
    except DataError as error:
        # `list(dataset)` asks for the length, and must still get the outputs before the error.
        raise TypeError(f"this dataset has no length, since reading it fails: {error}") from error


def _needs_only_lengths(stage: Stage, later: Later) -> bool:
    if isinstance(stage, Storing) and stage.stores:
        is_written_first = any(isinstance(each, Shuffle | Shard) for each in later)
        return is_written_first or stage.as_source(None) is not None
    if not stage.inputs:
        return isinstance(stage, Indexable)
    computes = stage.facts.by_row and not isinstance(stage, Renaming)
    if stage.functions() or computes or stage.facts.reads_values:
        return False
    return all(_needs_only_lengths(each, (stage, *later)) for each in stage.inputs)
