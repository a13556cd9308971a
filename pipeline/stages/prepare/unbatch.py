"""Takes batches apart into the examples, or the packed rows, that they were made of."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.conversion import as_column
from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.layout.members import BEGUN
from pipeline.columns.spans import offsets_of
from pipeline.columns.table import EMPTY, SALT, Columns, salted
from pipeline.columns.values import Column, object_column
from pipeline.engine.block import Steps, split_blocks
from pipeline.engine.facts import Facts, Layout
from pipeline.engine.stage import Request, Stage, Storing, Transform

_Batch = Mapping[str, Any]
_MARKS = (SEGMENT_IDS, SEGMENT_POS)


class _Unclear(Exception):
    """A batch cannot be taken apart."""


class _Cut(NamedTuple):
    """One column of one batch without its padding: its values, and how many each row has."""

    values: np.ndarray
    lengths: np.ndarray | None = None  # None if each row has one value.


@dataclass(frozen=True, eq=False, repr=False)
class Unbatch(Transform):
    """It reads the marks in the arrays, so a function or a snapshot before it changes nothing."""

    name = "unbatch"

    def __post_init__(self) -> None:
        if (level := self.upstream.facts.level) != "batches":
            given = "examples" if level == "examples" else "packed rows"
            raise ValueError(f"unbatch needs batches, and this dataset holds {given}")

    def describe(self) -> Facts:
        given = self.upstream.facts
        layout = given.layout._replace(padded_batches=False, has_fillers=False)
        # The examples get back their own pad values, such as the one that `labels` must have.
        before = self._batch_stages[-1].inputs
        fills = before[0].facts.layout.fills if before else {}
        return given.inherited(
            level="rows" if given.layout.packed else "examples",
            kinds=None,
            layout=layout if layout.packed else Layout(fills),
            shuffled=False,  # The rows of a batch are still neighbours.
            reads_values=True,
            input_order="any" if given.endless else "needed",
        )

    @cached_property
    def _batch_stages(self) -> list[Stage]:
        """The stages before this one, back to the one that made the batches."""
        stages = [self.upstream]
        while stages[-1].inputs and stages[-1].inputs[0].facts.level == "batches":
            stages.append(stages[-1].inputs[0])
        return stages

    @cached_property
    def _fixed(self) -> set[str]:
        """The columns that are known to have had one shape. Other arrays become sequences."""
        kinds = (stage.facts.kinds or {} for stage in self._batch_stages[-1].inputs)
        return {name for each in kinds for name in each if each[name] == "fixed"}

    @cached_property
    def _was_stored(self) -> bool:
        """A snapshot keeps no record of each example, but its first pass may still have them."""
        return any(isinstance(stage, Storing) or not stage.inputs for stage in self._batch_stages)

    def steps(self, request: Request, state: Any) -> Steps:
        with closing(self.upstream.open(request, state)) as blocks:
            for block in split_blocks(blocks):
                rows = self._rows_of(block.table.gather()) if len(block.table) else EMPTY
                yield block.step(rows)

    def _rows_of(self, batches: Columns) -> Columns:
        members = None if self._was_stored else batches.members
        counts, cuts = [], []  # For each batch: the examples in each of its rows, and its columns.
        for number, batch in enumerate(batches.rows()):
            try:
                held = self._examples_by_row(batch, None if members is None else members[number])
                cuts.append(self._without_padding(batch, held))
            except _Unclear as error:
                raise self.bad_row(batches, number, f"in unbatch, {error}") from None
            counts.append(held[held > 0])
        if not (cuts := [cut for cut, held in zip(cuts, counts, strict=True) if len(held)]):
            return EMPTY
        columns = {name: _joined(name, [cut[name] for cut in cuts]) for name in cuts[0]}
        keys, records = _keys_and_members(batches.keys, members, counts)
        return Columns(columns, keys).with_members(records if self.facts.level == "rows" else None)

    def _examples_by_row(self, batch: _Batch, members: np.ndarray | None) -> np.ndarray:
        """How many examples each row of the batch holds. Rows of padding hold none."""
        layout = self.upstream.facts.layout
        if EXAMPLE_MASK in batch:
            mask = np.asarray(batch[EXAMPLE_MASK], bool)
            return mask.sum(axis=1) if mask.ndim > 1 else mask.astype(np.int64)
        marks = [batch[name] for name in batch if name.endswith((SEGMENT_IDS, ".segment_ids"))]
        marked = [np.max(ids, axis=1, initial=0).astype(np.int64) for ids in marks]
        if marks and layout.packed:
            return np.max(marked, axis=0)
        height = _height(batch)
        is_full = members is not None and len(members) == height and not layout.packed
        # Snapshots of release 0.3.0 do not say if they are padded. Their padded batches have a mask
        # unless they hold only sequences, and then a row without tokens has nothing to lose.
        is_read = not self._batch_stages[-1].inputs
        unknown = is_read and all(n.endswith(_MARKS) or n + SEGMENT_IDS in batch for n in batch)
        if is_full or not (layout.padded_batches or layout.has_fillers or unknown):
            return np.ones(height, np.int64)
        if not marks:
            raise _Unclear(
                f"the batches may have rows of padding, and the columns {list(batch)} no longer"
                f" show which. Keep {EXAMPLE_MASK!r} in the functions before it"
            )
        held = np.max(marked, axis=0)
        if members is not None and len(members) > held.sum():
            held[: len(members)] = 1  # Empty examples have no segment, and padding comes last.
        return held

    def _without_padding(self, batch: _Batch, held: np.ndarray) -> dict[str, _Cut]:
        is_real, packed = held > 0, self.facts.level == "rows"
        arrays = {name: _by_row(name, batch[name], len(held))[is_real] for name in batch}
        stems = [name for name in arrays if name + SEGMENT_IDS in arrays]
        marks = {stem + suffix for stem in stems for suffix in _MARKS} & arrays.keys()
        if packed:
            return self._packed_rows(arrays, {*stems, *marks})
        cuts = {}
        for name, array in arrays.items():
            if name in stems:
                cuts[name] = _cut(name, array, arrays[name + SEGMENT_IDS] > 0)
            elif name not in marks and name != EXAMPLE_MASK:
                cuts[name] = _Cut(array) if name in self._fixed else _whole(array)
        return cuts

    def _packed_rows(self, arrays: dict[str, np.ndarray], laid_out: set[str]) -> dict[str, _Cut]:
        """Packed rows keep their width. Only the columns with a value an example were padded."""
        layout, mask = self.facts.layout, arrays.get(EXAMPLE_MASK)
        if layout.max_segments or mask is None or mask.ndim == 1:
            return {name: _Cut(array) for name, array in arrays.items()}
        cuts, is_as_wide = {}, any(arrays[name].shape[:2] == mask.shape for name in laid_out)
        for name, array in arrays.items():
            by_example = name not in laid_out and array.shape[:2] == mask.shape
            if by_example and is_as_wide:  # A function may have added it for each token.
                fill = layout.fills.get(name)
                by_example = not any(np.any(v) and np.any(v != fill) for v in array[~mask])
            if by_example:
                cuts[name] = _cut(name, array, mask)
            else:
                cuts[name] = _Cut(array) if name in laid_out else _whole(array)
        return cuts


def _height(batch: _Batch) -> int:
    for value in batch.values():
        if isinstance(value, list | tuple) or np.ndim(value):
            return len(value)
    raise _Unclear(f"none of the columns {list(batch)} has a value for each row")


def _by_row(name: str, value: Any, height: int) -> np.ndarray:
    """An array with an entry for each row. What the whole batch shares is repeated."""
    if isinstance(value, Mapping):
        inner = [_by_row(f"{name}.{key}", value[key], height) for key in value]
        return object_column(dict(zip(value, row, strict=True)) for row in zip(*inner, strict=True))
    array = object_column(value) if isinstance(value, list | tuple) else np.asarray(value)
    if not array.ndim:
        return np.repeat(array, height)
    if len(array) != height:
        raise _Unclear(f"column {name!r} has {len(array)} rows in a batch of {height}")
    return array


def _cut(name: str, array: np.ndarray, is_value: np.ndarray) -> _Cut:
    if array.shape[:2] != is_value.shape:
        raise _Unclear(f"column {name!r} has shape {array.shape}, but its marks {is_value.shape}")
    return _Cut(array[is_value], is_value.sum(axis=1))


def _whole(array: np.ndarray) -> _Cut:
    if array.ndim == 1:
        return _Cut(array)
    rows, width, *trailing = array.shape
    return _Cut(array.reshape(rows * width, *trailing), np.full(rows, width))


def _joined(name: str, cuts: list[_Cut]) -> Column:
    if lengths := [cut.lengths for cut in cuts if cut.lengths is not None]:
        values = np.concatenate([cut.values for cut in cuts])
        return Ragged(values, offsets_of(np.concatenate(lengths)))
    if len({cut.values.shape[1:] for cut in cuts}) > 1:
        return as_column(name, [row for cut in cuts for row in cut.values])
    return as_column(name, np.concatenate([cut.values for cut in cuts]))


def _keys_and_members(
    batch_keys: np.ndarray, members: Ragged | None, counts: list[np.ndarray]
) -> tuple[np.ndarray, Ragged | None]:
    """A row takes the key of its first example if that is known, and otherwise its batch's."""
    heights = np.array(list(map(len, counts)))
    batch_of_row = np.repeat(np.arange(len(counts)), heights)
    numbers = np.arange(len(batch_of_row)) - offsets_of(heights)[batch_of_row]
    keys = salted(batch_keys[batch_of_row], numbers)
    if members is None:
        return keys, None
    offsets = offsets_of(np.concatenate(counts))
    agrees = members.lengths == np.diff(offsets[offsets_of(heights)])
    rows = np.flatnonzero(agrees[batch_of_row])
    within = offsets[rows] - offsets[rows - numbers[rows]]
    own = members.values[members.offsets[batch_of_row[rows]] + within, :BEGUN]
    own[:, SALT] = keys[rows, SALT]  # A later pass may have salted the batch's key alone.
    keys[rows] = own
    return keys, Ragged(members.values, offsets) if agrees.all() else None
