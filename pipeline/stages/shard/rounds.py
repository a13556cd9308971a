"""Pads the batches of one training step, one for each rank, to one shape. They form a round."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.layout.gather import EXAMPLE_MASK, SEGMENT_IDS, SEGMENT_POS, blank
from pipeline.columns.layout.groups import Batches, G, Groups, members_of
from pipeline.columns.table import Columns, Table, join_tables
from pipeline.columns.values import Column, element_type, object_column


def with_fillers(groups: G, rows: int) -> G:
    """Appends empty groups, shaped like the last one, until there are `rows` in all."""
    longer = (
        groups.take(np.minimum(np.arange(rows), len(groups) - 1)) if rows > len(groups) else groups
    )
    return replace(
        longer, members=groups.members, counts=np.pad(groups.counts, (0, rows - len(groups)))
    )


def filled(table: Table, rows: int, fills: Mapping[str, Any]) -> Table:
    """Packed rows, followed by rows of padding until there are `rows`."""
    if isinstance(table, Groups):
        return with_fillers(table, rows)
    table = table.gather().with_members(members_of(table, laid_out=True))
    last = table.take(np.full(rows - len(table), len(table) - 1))
    columns = {
        name: _blank_column(column, fills.get(name)) for name, column in last.columns.items()
    }
    return join_tables([table, Columns(columns, last.keys).with_members(_none_of(last.members))])


def _none_of(members: Ragged | None) -> Ragged | None:
    return None if members is None else members.cut(0 * members.lengths, 0 * members.lengths)


def _blank_column(column: Column, fill: Any) -> Column:
    if isinstance(column, Ragged):
        return column.from_spans(column.buffer, column.starts, np.zeros_like(column.lengths))
    return np.full_like(column, blank(column.dtype) if fill is None else fill)


def of_one_shape(batches: Batches, ranks: int) -> Batches:
    """Pads each `ranks` consecutive batches to the shape of their largest."""

    def largest(sizes: np.ndarray) -> np.ndarray:
        return np.repeat(sizes.reshape(-1, ranks).max(axis=1), ranks)

    widths = {name: largest(width) for name, width in batches.widths.items()}
    return replace(batches, heights=largest(batches.heights), widths=widths)


def regrouped(batches: Batches, ranks: int) -> Batches:
    """Bucketed batches in an order in which each `ranks` consecutive ones fit one bucket.

    Padding a tall batch and a wide one to one shape would break the token budget. So each round
    takes batches of one bucket, and the examples of leftover batches are batched again by length.
    """
    limits = batches.heights if batches.limits is None else batches.limits
    width = sum(batches.widths.values(), np.zeros_like(limits))
    order = np.lexsort((-width, limits))
    classes = np.split(order, np.flatnonzero(np.diff(limits[order])) + 1)
    rounds = np.concatenate([alike[: len(alike) // ranks * ranks] for alike in classes])
    by_round = rounds.reshape(-1, ranks)
    whole = batches.take(by_round[np.argsort(by_round.max(axis=1))].reshape(-1))
    left = np.delete(np.arange(len(order)), rounds)
    if not len(left):
        return whole
    left = left[np.lexsort((-width[left], limits[left]))]
    rest, tallest = batches.take(left), int(batches.heights.max())
    origin = np.repeat(np.arange(len(rest)), rest.counts)  # The old batch of each example.
    counts: list[int] = []
    heights: list[int] = []
    done = 0
    while done < len(origin):
        height = min(int(limits[left[origin[done]]]), tallest)
        taken = min(height * ranks, len(origin) - done)
        counts += [min(height, taken - start) for start in range(0, taken, height)]
        heights += [height] * (len(counts) - len(heights))
        done += taken
    anew = replace(
        rest, counts=np.array(counts), heights=np.array(heights), limits=np.array(heights)
    )
    widths = {name: anew.longest(each[origin]) for name, each in rest.widths.items()}
    joined = join_tables([whole, replace(anew, widths=widths)])
    return joined if isinstance(joined, Batches) else batches


def padded_batch(round_: Columns, index: int, fills: Mapping[str, Any]) -> Columns:
    """Pads batch `index` of a gathered round, or makes a batch of padding if the round lacks it."""
    batches, own = list(round_.outlines()), min(index, len(round_) - 1)
    (batches[own],) = round_.take(slice(own, own + 1)).rows()
    if not _shows_padding(batches[0]):
        for batch in batches:
            height = max((np.shape(value)[:1] for value in batch.values()), default=())
            batch[EXAMPLE_MASK] = np.ones(height, bool)
    batch = _padded("", batches, batches[own], fills, real=own == index)
    like = round_.take(slice(own, own + 1))
    members = members_of(like, laid_out=True)
    columns = Columns({name: object_column([value]) for name, value in batch.items()}, like.keys)
    return columns.with_members(members if own == index else _none_of(members))


def _shows_padding(batch: Mapping[str, Any]) -> bool:
    """Whether a row of padding can be told from an example, in every column."""
    inner = [value for value in batch.values() if isinstance(value, dict)]
    if EXAMPLE_MASK in batch or any(map(_is_paddings, batch)) or any(map(_shows_padding, inner)):
        return True
    stems = {name.removesuffix(SEGMENT_IDS).removesuffix(SEGMENT_POS) for name in batch}
    return all(stem + SEGMENT_IDS in batch for stem in stems)


def _is_paddings(name: str) -> bool:
    return name.rpartition(".")[2] == "paddings"  # Lingvo's mask, which is 1 on padding.


def _padded(name: str, alike: list[Any], own: Any, fills: Mapping[str, Any], *, real: bool) -> Any:
    if isinstance(own, dict):
        return {
            key: _padded(key, [each[key] for each in alike], own[key], fills, real=real)
            for key in own
        }
    array = np.asarray(own)
    shape = np.max([np.shape(each) for each in alike], axis=0).astype(int)
    if real and array.shape == tuple(shape):
        return own
    usual = 1 if _is_paddings(name) else blank(element_type(array))
    padded = np.full(shape, fills.get(name, usual), array.dtype)
    if real:
        padded[tuple(map(slice, array.shape))] = array
    return padded
