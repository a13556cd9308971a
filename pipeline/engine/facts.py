"""What a stage declares about itself. Other stages and the planner know nothing else of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from pipeline.columns.values import Kind

Level = Literal["examples", "rows", "batches"]  # What one output is; "rows" are packed ones.
Kinds = Mapping[str, Kind]


class Layout(NamedTuple):
    """How examples were laid out in rows and batches, which arrays alone no longer tell."""

    fills: Mapping[str, Any] = MappingProxyType({})  # The `pad_values` given so far.
    packed: bool = False
    max_segments: int | None = None
    bucketed: bool = False
    padded_batches: bool = False  # Whether a batch may have rows that hold no example.
    has_fillers: bool = False  # Whether `shard` may have added such rows, unasked.


class Facts(NamedTuple):
    """What is known of a stage without reading any data."""

    # These describe the output. A stage inherits them from its input unless it says otherwise.
    level: Level = "examples"
    kinds: Kinds | None = None  # The columns, if known, so that a wrong recipe fails at once.
    layout: Layout = Layout()
    endless: bool = False
    may_be_endless: bool = False  # It comes from a generator, which need not end.
    repeats: bool = False  # It holds several passes over its source.
    shuffled: bool = False  # Its order is random across a whole pass.
    varies_by_pass: bool = False  # Its order or its values are drawn anew in each pass.
    filters_at_random: bool = False  # Which rows it holds is drawn anew in each pass.
    unseeded: bool = False  # Its values are drawn without a seed, so each process has its own.
    streams: bool = False  # Its source's chunks can be read only from their start.
    stored: bool = False  # It comes from a snapshot, where values are smaller than in memory.
    skips_bad: bool = False  # Its reader was told to skip bad records.
    from_arrow: bool = False  # Its objects come from Arrow, which gives every struct all fields.
    present: Callable[[dict[str, Any]], Any] | None = None  # Gives an output the user's form.

    # These describe the stage itself. The defaults are safe for any stage.
    # A later shuffle asks the source for its chunks in a random order. With "needed", that request
    # stops here. With "counted", the stage numbers rows by their keys, so any order will do.
    input_order: Literal["needed", "counted", "any"] = "needed"
    keeps_rows: bool = False  # Each row in gives one row out, in the same order.
    by_row: bool = False  # What it makes of a row does not depend on the other rows.
    keys_in_order: bool = False  # Sorting its rows by key gives their order in the source.
    reads_values: bool = False  # Lengths alone do not tell how many rows it gives.
    makes_windows: bool = False  # Each step is a whole window, with borders fixed by the recipe.
    counts_rounds: bool = False  # Its state counts rounds of all the ranks, so any rank can use it.

    def inherited(self, **changes: Any) -> Facts:
        """The facts of a stage that reads this one."""
        of_output = self._fields[: self._fields.index("input_order")]
        return Facts(**{name: getattr(self, name) for name in of_output} | changes)

    def row_wise(self, *, keeps_rows: bool = True, **changes: Any) -> Facts:
        """The facts of a stage that treats each of these rows on its own."""
        return self.inherited(
            input_order="any",
            keeps_rows=keeps_rows,
            by_row=True,
            keys_in_order=self.keys_in_order,
            counts_rounds=self.counts_rounds and keeps_rows,
        )._replace(**changes)

    def counted(self, **changes: Any) -> Facts:
        """The facts of a stage that goes by each row's number among these."""
        order = "counted" if self.keys_in_order else "needed"
        return self.inherited(input_order=order, keys_in_order=self.keys_in_order, **changes)


def merged_facts(inputs: Sequence[Facts]) -> Facts:
    """The facts of a stage that delivers the rows of all these inputs."""
    layouts = [facts.layout for facts in inputs]
    layout = Layout(
        {name: fill for each in layouts for name, fill in each.fills.items()},
        any(each.packed for each in layouts),
        next((each.max_segments for each in layouts if each.packed), None),
        any(each.bucketed for each in layouts),
        any(each.padded_batches for each in layouts),
        any(each.has_fillers for each in layouts),
    )
    of_any = (
        "endless",
        "may_be_endless",
        "repeats",
        "varies_by_pass",
        "filters_at_random",
        "unseeded",
        "stored",
        "from_arrow",
    )
    changes = {name: any(getattr(facts, name) for facts in inputs) for name in of_any}
    changes["skips_bad"] = all(facts.skips_bad for facts in inputs)
    return inputs[0].inherited(layout=layout, shuffled=False, **changes)
