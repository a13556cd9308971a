"""`shard` as the user wrote it. The planner replaces it with one of the strategies beside this."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.columns.layout.groups import Groups
from pipeline.columns.table import Table
from pipeline.engine.block import Position, Steps
from pipeline.engine.facts import Facts
from pipeline.engine.fields import ADDED, SETTING
from pipeline.engine.stage import Request, Transform
from pipeline.engine.windows import WindowReader


@dataclass(frozen=True, eq=False, repr=False)
class Shard(Transform):
    name = "shard"
    num_shards: int
    index: int
    drop_remainder: bool = False
    # Whether a round of examples may span two passes, as one of packed rows or batches always may.
    across_passes: bool = field(default=False, metadata=ADDED)

    def __post_init__(self) -> None:
        if self.upstream.facts.unseeded and self.num_shards > 1:
            raise ValueError(
                "shard: Hugging Face's BPE dropout follows no seed, so the ranks would see other "
                "lengths, and lose or repeat examples. Call shard before tokenize, put a snapshot "
                "between them, or sample with SentencePieceTokenizer, whose draws are seeded"
            )

    def steps(self, request: Request, state: Any) -> Steps:
        raise TypeError("a recipe with a shard must go through the planner before it runs")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Dealing(Shard):
    """Every rank reads the same stream, and keeps one output of each round of `num_shards`."""

    # Whether saved state is this stage's own position, which any number of ranks can resume from.
    any_ranks: bool = field(default=False, metadata=SETTING)
    # Whether a later shuffle holds its outputs, which must then not keep other ranks' in memory.
    held: bool = field(default=False, metadata=SETTING)

    def describe(self) -> Facts:
        given = self.upstream.facts
        layout = given.layout._replace(
            has_fillers=given.level != "examples" and self.num_shards > 1
        )
        return given.inherited(counts_rounds=self.any_ranks, layout=layout)

    @property
    def length(self) -> int | None:
        rows = self.upstream.length
        if rows is None:
            return None
        return rows // self.num_shards if self.drop_remainder else -(-rows // self.num_shards)

    def reader(self, request: Request, position: Position) -> WindowReader:
        # Every rank must see the same stream, whatever seed a later shuffle of its own has.
        request = request.in_order()._replace(sharded=True)
        across_passes = self.across_passes or self.facts.level != "examples"
        return WindowReader(self.upstream, request, position, across_passes=across_passes)

    def without_remainder(self, table: Table) -> tuple[Table, dict[str, int]]:
        """Drops an incomplete last round if `drop_remainder` is set, and counts what it held."""
        kept = len(table) - len(table) % self.num_shards
        if not self.drop_remainder or kept == len(table):
            return table, {}
        rest = table.take(slice(kept, None))
        dropped = int(rest.example_counts().sum()) if isinstance(rest, Groups) else len(rest)
        return table.take(slice(0, kept)), {"filtered/shard_remainder": dropped}
