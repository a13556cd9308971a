"""Makes examples of packed rows again, so that `pack` or `bucket` can follow a function of rows."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.conversion import as_column
from pipeline.columns.hashing import scramble
from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.layout.groups import members_of
from pipeline.columns.layout.segments import Segments
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.columns.table import KEY_COLUMNS, SALT, SPAN, Columns
from pipeline.columns.values import Column, as_sequences
from pipeline.engine.block import NO_COUNTS, Block, Counts, Step, Steps, split_blocks, with_starts
from pipeline.engine.facts import Facts, Layout
from pipeline.engine.stage import Request, Stage, Transform
from pipeline.stages.rowwise.base import RowWise

_NUMBER_BITS = 32  # A segment's address is its row, above so many bits for its segment id.


def as_examples(stage: Stage) -> Stage:
    """The input for `pack` or `bucket`. Rows straight from `pack` are left for them to refuse."""
    just_packed = any(each.facts.level == "examples" for each in stage.inputs)
    return Unpack(stage) if stage.facts.level == "rows" and not just_packed else stage


@dataclass(frozen=True, eq=False, repr=False)
class Unpack(Transform):
    """Each segment of a row becomes an example. A row that has no segment ids is one example."""

    name = "unpack"

    def describe(self) -> Facts:
        given = self.upstream.facts
        return given.inherited(level="examples", kinds=None, layout=Layout(given.layout.fills))

    def steps(self, request: Request, state: Any) -> Steps:
        with closing(self.upstream.open(request, state)) as blocks:
            sized = with_starts(split_blocks(blocks))
            yield from request.workers.map(self._step_of, sized, self.name)

    def _step_of(self, block: Block) -> Step:
        if not len(rows := block.table.gather()):
            return block.step(rows)
        layouts = {n: Segments.of(rows[n]) for n in rows.kinds if n.endswith(SEGMENT_IDS)}
        return block.step(self._segments(rows, layouts) if layouts else _whole_rows(rows))

    def _segments(self, rows: Columns, layouts: dict[str, Segments]) -> Columns:
        addresses = [_addresses(each.rows, each.numbers) for each in layouts.values()]
        mask = as_sequences(rows[EXAMPLE_MASK]) if EXAMPLE_MASK in rows.kinds else None
        if mask is not None:  # An example with no tokens shows only here.
            row = np.repeat(np.arange(len(rows)), mask.lengths)
            addresses.append(_addresses(row, span_indices(1, mask.lengths))[mask.values != 0])
        examples = np.unique(np.concatenate(addresses))
        row, number = np.divmod(examples, 1 << _NUMBER_BITS)
        columns: dict[str, Column] = {}
        for name, (_, shape) in rows.spec().items():
            if name == EXAMPLE_MASK or name.endswith((SEGMENT_IDS, SEGMENT_POS)):
                continue
            column, is_own = rows[name], name + SEGMENT_IDS in layouts
            if not shape and not any(isinstance(each, list | np.ndarray) for each in column):
                columns[name] = column[row]
            elif shape and not is_own and _has_lengths(column, mask):
                entries = as_sequences(column)[row].cut(number - 1, np.ones_like(number)).values
                columns[name] = as_column(name, entries)
            else:
                segments = self._layout_of(name, rows, layouts)
                columns[name] = _by_example(column, segments, examples)
        return Columns(columns, self._keys(rows, row, number))

    def _layout_of(self, name: str, rows: Columns, layouts: dict[str, Segments]) -> Segments:
        """A column's own segments, or else the only ones that are as long as it is."""
        own = layouts.get(name + SEGMENT_IDS)
        given = [own] if own else list(layouts.values())
        found = [s for s in given if rows.spec()[name].shape and _has_lengths(rows[name], s.ids)]
        if not found or any((s.ids.values != found[0].ids.values).any() for s in found[1:]):
            raise ValueError(
                f"these rows have the segment ids {list(layouts)}, which do not tell how to divide"
                f" {name!r} among their examples. Return {name + SEGMENT_IDS!r} of the same length"
                " or, to make each row one example, return no segment ids"
            )
        return found[0]

    def _keys(self, rows: Columns, row: np.ndarray, number: np.ndarray) -> np.ndarray:
        """Keys that draw their own random numbers, and name the original examples if possible."""
        keys = rows.keys[row]
        salts = scramble(number, *keys[:, :SPAN].T).view(np.int64)
        keys[:, SPAN] = 0
        # A snapshot keeps no members, and its first pass must draw as its later ones do.
        if (members := rows.members) is not None and not self.upstream.facts.stored:
            known = number <= members.lengths[row]
            keys[known] = members.buffer[(members.starts[row] + number - 1)[known], :KEY_COLUMNS]
        keys[:, SALT] = salts
        return keys


def _addresses(rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return (rows << _NUMBER_BITS) + numbers


def _has_lengths(column: Column, like: Ragged | None) -> bool:
    return like is not None and np.array_equal(as_sequences(column).lengths, like.lengths)


def _by_example(column: Column, segments: Segments, examples: np.ndarray) -> Ragged:
    """The column's tokens for each of these addresses. An example may have none."""
    owners = np.searchsorted(examples, _addresses(segments.rows, segments.numbers))
    lengths = np.bincount(owners, segments.lengths, len(examples)).astype(np.int64)
    pieces = segments.cut(column)[np.argsort(owners, kind="stable")]
    return Ragged(pieces.values, offsets_of(lengths))


def _whole_rows(rows: Columns) -> Columns:
    """The rows as examples. Their arrays become sequences, which is what `bucket` looks for."""
    if EXAMPLE_MASK in rows.kinds:
        rows = rows.take(np.flatnonzero([np.any(each) for each in rows[EXAMPLE_MASK]]))
        rows = rows.renamed({name: name for name in rows.kinds if name != EXAMPLE_MASK})
    arrays = {name: as_sequences(rows[name]) for name, spec in rows.spec().items() if spec.shape}
    keys = rows.keys.copy()
    keys[:, SPAN] = 0  # The row is a whole example, even if it began in the middle of one.
    return rows.with_members(None).with_columns(arrays, keys)


@dataclass(frozen=True, eq=False, repr=False)
class WithoutFillers(RowWise):
    """Drops the rows of padding that `shard` added, before a function can make examples of them."""

    name = "without_fillers"

    def describe(self) -> Facts:
        given = self.upstream.facts
        return given.row_wise(keeps_rows=False, layout=given.layout._replace(has_fillers=False))

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        return table.take(np.flatnonzero(members_of(table).lengths)), NO_COUNTS
