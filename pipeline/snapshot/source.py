"""A finished snapshot as a source: in order, shuffled, in part, or by index."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from pipeline.columns.spans import offsets_of, span_indices
from pipeline.columns.table import CHUNK, EMPTY, SALT, Columns, Table, join_tables, make_keys
from pipeline.columns.values import Spec
from pipeline.engine.block import BLOCK_BYTES, Counts, Step, Steps
from pipeline.engine.facts import Facts, Kinds, Layout, Level
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Request
from pipeline.engine.threads import Workers
from pipeline.snapshot.format.index import BlockReader, Index
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.options import ReadOptions, buffered
from pipeline.snapshot.place import Place, place_in
from pipeline.snapshot.sections import Section, chosen_rows, sections_of
from pipeline.snapshot.store.store import Store
from pipeline.sources.base import Source

_GROUP_BYTES = 4 * BLOCK_BYTES  # This is part of the order of a shuffle.
# Planning and gathering both pay a price for each store, so several groups share theirs.
_GROUPS_AT_ONCE = 4
_LONG_ROW_BYTES = 1024


class _Groups(NamedTuple):
    """Some consecutive groups of blocks, which are decoded together. Each group makes one step."""

    section: Section
    reader: BlockReader
    first: int  # The number of the first group in its section.
    blocks: list[np.ndarray]
    borders: list[int]  # How many rows the pass delivers before each group, and after the last.


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Source):
    """Its steps hold lengths and addresses. The values are read when a table is gathered.

    A shuffle permutes the blocks of each section, takes them in groups, and permutes the chunks of
    each group.
    """

    name = "read_snapshot"
    store: Store = field(metadata=SETTING)
    manifest: Manifest = field(metadata=SETTING)
    options: ReadOptions = field(metadata=SETTING)

    @property
    def level(self) -> Level:
        return cast(Level, self.manifest.level)

    @property
    def length(self) -> int:
        return self.manifest.rows

    @property
    def kinds(self) -> Kinds | None:
        kinds = {name: kind for name, kind, _, _ in self.manifest.schema}
        if self.level != "examples" or not kinds or None in kinds.values():
            return None
        return {name: "object" if kind == "arrays" else kind for name, kind in kinds.items()}

    @property
    def digests(self) -> dict[str, str]:
        """Of its content, for saved state. Release 0.3.0 stored none."""
        return self.manifest.about.get("digests", {})

    def describe(self) -> Facts:
        about = self.manifest.about
        layout = Layout(
            about.get("fills", {}),
            "pack" in about["stages"],
            padded_batches=about.get("padded", False),
        )
        return super().describe()._replace(level=self.level, layout=layout, stored=True)

    def spec(self) -> dict[str, Spec]:
        spec = super().spec()
        for name, kind, _, shape in self.manifest.schema:
            if self.level == "batches" and kind == "arrays" and shape is not None:
                spec[name] = spec[name]._replace(shape=tuple(shape))
        return spec

    def parameters(self) -> dict[str, Any]:
        return {"fingerprint": self.store.fingerprint, "run": self.manifest.about["run"]}

    def state_parameters(self) -> dict[str, Any]:
        return {"blocks": self._index().borders_digest, "schema": repr(self.manifest.schema)}

    def refreshed(self) -> Stored:
        manifest = self.store.reload(self.manifest)
        return self if manifest is self.manifest else replace(self, manifest=manifest)

    def locate(self, key: np.ndarray) -> str:
        return place_in(self.store.root.path, self.level, key)

    def __repr__(self) -> str:
        return f"{self.name}({self.store.root.path!r})"

    def _index(self) -> Index:
        return Index(self.store.shards_read, self.manifest)

    @cached_property
    def num_chunks(self) -> int:
        return self._index().num_chunks

    def count_rows(self, chunks: range) -> int:
        request = Request(Workers(0), chunks=chunks)
        sections = sections_of(self._index(), request, Place(), self.chunk_order)
        return sum(int(section.rows.sum()) for section in sections)

    # Reading.

    def advanced(self, state: Any, rows: int) -> Place:
        return Place(*state or ()).after(rows)

    def steps(self, request: Request, state: Any) -> Steps:
        return self.read_from(request, Place(*state or ()), as_source=True)

    def read_from(self, request: Request, place: Place, *, as_source: bool) -> Steps:
        """Unless `as_source`, keys and counts are as on the pass that writes."""
        index = self._index()
        as_stored = request.shuffle_seed is None and request.chunks is None
        notes_section = index.is_large and not as_stored
        if notes_section or request.shuffle_seed is not None:
            place = place.checked(index.borders_digest)

        def read(groups: _Groups) -> tuple[_Groups, list[Table]]:
            decoded = [*_tables(index, groups.reader, np.concatenate(groups.blocks), as_source)]
            for table in decoded:
                table.keys[:, SALT] = request.epoch
            tables, start = list[Table](), 0
            for number, blocks in enumerate(groups.blocks, groups.first):
                entries = groups.section.blocks.entries[blocks]
                own = _rows_of(decoded, start, start := start + int(entries["rows"].sum()))
                if as_stored:
                    tables += own
                    continue
                chosen = chosen_rows(index, entries, groups.section.request, number)
                tables.append(join_tables(own).part(chosen))
            return groups, tables

        yield Step(EMPTY, place)
        for groups, tables in request.workers.map(
            read,
            self._groups(index, request, place),
            "snapshot",
            threads=self._threads,
            share=buffered(self.options.buffer_size, lambda g: g.borders[-1] - g.borders[0]),
        ):
            if notes_section:
                order = index.borders_digest, groups.section.number, groups.section.first_row
                place = place._replace(order=order)
            skip = place.row - groups.borders[0]
            for table in tables:
                due = self._counts(request, place.row, len(table)) if as_source else {}
                if skip:  # The counts went with the rows that are skipped.
                    table, skip, due = table.take(slice(skip, None)), max(0, skip - len(table)), {}
                place = place.after(len(table))
                yield Step(table, place, due)
        if not place.ended:
            are_given = as_source and (self.length or request.chunks is not None)
            yield Step(EMPTY, place._replace(ended=True), {} if are_given else self.manifest.counts)

    @property
    def _threads(self) -> int | None:
        """The index of long rows is so little work that threads would only cost time and memory."""
        manifest = self.manifest
        is_light = manifest.version > 1 and manifest.value_bytes >= _LONG_ROW_BYTES * manifest.rows
        is_default = self.options == ReadOptions()
        return 0 if is_light and is_default else self.options.threads

    def _groups(self, index: Index, request: Request, place: Place) -> Iterator[_Groups]:
        """The groups of a pass, from the one that holds `place`."""
        size = max(1, _GROUP_BYTES * self.manifest.num_blocks // max(1, self.manifest.value_bytes))
        # In format 1, decoding a group means holding its values.
        at_once = 1 if self.manifest.version == 1 or self.options.buffer_size else _GROUPS_AT_ONCE
        for section in sections_of(index, request, place, self.chunk_order):
            rows, reader = (
                section.rows,
                index.reader(section.blocks, all_wanted=not request.sharded),
            )
            pieces = self.chunk_order(section.request._replace(chunks=range(len(rows))), 0)
            order = np.concatenate([rows[:0], *pieces])
            order = order[rows[order] > 0]
            ends = section.first_row + offsets_of(rows[order])
            borders = ends[np.r_[0 : len(order) : size, len(order)]].tolist()
            first = bisect_right(borders, place.row, lo=1) - 1
            for number in range(first, len(borders) - 1, at_once):
                own = borders[number : number + at_once + 1]
                blocks = [order[n * size :][:size] for n in range(number, number + len(own) - 1)]
                yield _Groups(section, reader, number, blocks, own)

    def _counts(self, request: Request, first: int, rows: int) -> Counts:
        """The part of the stored counts that goes with some rows. The parts add up exactly."""
        if request.chunks is not None:
            return {"examples_read": rows}
        counts, total = self.manifest.counts.items(), self.length
        return {key: n * (first + rows) // total - n * first // total for key, n in counts}

    def slice(self, start: int, stop: int) -> Table:
        return self.rows_between(start, stop, as_source=True)

    def rows_between(self, start: int, stop: int, *, as_source: bool) -> Table:
        if start >= stop:
            return EMPTY
        first, table = self._recent.get(as_source, (0, EMPTY))
        if not first <= start < stop <= first + len(table):
            index = self._index()
            blocks = index.blocks_with_rows(start, stop)
            first_rows = blocks.entries["first_row"]
            low, high = first_rows.searchsorted([start, stop - 1], "right").tolist()
            numbers, first = np.arange(low - 1, high), int(first_rows[low - 1])
            lazy = join_tables([*_tables(index, index.reader(blocks), numbers, as_source)]).gather()
            self._recent[as_source] = first, (table := Columns(lazy.stored, lazy.keys))
        return table.take(np.arange(start, stop) - first)

    @cached_property
    def _recent(self) -> dict[bool, tuple[int, Columns]]:
        """The blocks last indexed and their first row, since the next index is often among them."""
        return {}


def _tables(
    index: Index, reader: BlockReader, blocks: np.ndarray, as_source: bool
) -> Iterator[Columns]:
    entries = reader.blocks.entries[blocks]
    sizes = entries["rows"]
    keys, done = make_keys(0, span_indices(entries["first_row"], sizes)), 0
    if as_source:
        within = span_indices(0, sizes) // index.chunk_rows
        keys[:, CHUNK] = np.repeat(entries["first_chunk"], sizes) + within
    for rows, columns in reader.decode(blocks):
        yield Columns(columns, keys[done : done + rows])
        done += rows


def _rows_of(tables: list[Columns], start: int, stop: int) -> list[Table]:
    """The pieces of the tables that hold these rows, which are counted through all of them."""
    pieces: list[Table] = []
    for table in tables:
        if start < len(table) and stop > 0:
            pieces.append(table.take(slice(max(start, 0), stop)))
        start, stop = start - len(table), stop - len(table)
    return pieces
