"""The last step of every recipe: carrying out its plans, ahead of the caller."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

from pipeline.columns.layout.groups import members_of
from pipeline.columns.scattered import is_deferred
from pipeline.columns.table import Columns, Table
from pipeline.engine.block import BLOCK_BYTES, START, Block, Position, split_blocks
from pipeline.engine.stage import Request, Stage

_GATHER_BYTES = 6 * BLOCK_BYTES  # Smaller pieces lose time handing the GIL to and fro.
_GATHER_ROWS = 32_768
_READY_BYTES, _READY_BLOCKS = 32 << 20, 256


class ReadAhead(NamedTuple):
    """How much work happens ahead of the caller. None of it changes the output."""

    threads: int | None = None
    outputs: int | None = None


def gathered_blocks(
    stage: Stage,
    request: Request,
    ahead: ReadAhead,
    position: Position = START,
    *,
    with_members: bool = False,
) -> Iterator[Block]:
    """The stage's blocks with their plans carried out, in arrays that belong to the caller.

    If asked `with_members`, every table also has the records of its examples.
    """

    def planned() -> Generator[Block, None, None]:
        with closing(stage.open(request, position)) as blocks:
            yield from split_blocks(blocks, _GATHER_BYTES, _GATHER_ROWS)

    def share(block: Block) -> float:
        if ahead.outputs:
            return max(len(block.table), 1) / ahead.outputs
        size = int(block.table.row_bytes().sum()) + 64 * len(block.table)
        return max(size / _READY_BYTES, 1 / _READY_BLOCKS)

    def gather(block: Block) -> Block:
        table = handed_over(block.table)
        if with_members and table.members is None:
            table = table.with_members(members_of(table, stage.facts.level != "examples"))
        return block._replace(table=table)

    return request.workers.map_ahead(gather, planned(), "gather", share, _has_nothing_to_copy)


def _has_nothing_to_copy(block: Block) -> bool:
    """True of an empty block, and of batches that a function made, which are held as objects."""
    table = block.table
    return not len(table) or (
        isinstance(table, Columns)
        and all(kind == "object" for kind in table.kinds.values())
        and not any(is_deferred(table.lazy(name)) for name in table.kinds)
    )


def handed_over(table: Table) -> Columns:
    """The table in arrays that share nothing with a source's."""
    return table.owned() if isinstance(table, Columns) else table.gather()
