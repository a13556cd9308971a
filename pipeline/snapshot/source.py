"""A finished snapshot as a source: in order, shuffled, in part, or by index."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from pipeline.columns.hashing import permutation
from pipeline.columns.spans import offsets_of, span_indices
from pipeline.columns.table import CHUNK, EMPTY, SALT, Columns, Table, join_tables, make_keys
from pipeline.columns.values import Spec
from pipeline.engine.block import BLOCK_BYTES, Counts, Step, Steps
from pipeline.engine.facts import Facts, Kinds, Layout, Level
from pipeline.engine.fields import SETTING
from pipeline.engine.stage import Request
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.format.shards import ShardReader
from pipeline.snapshot.options import ReadOptions, buffered
from pipeline.snapshot.place import Place, place_in
from pipeline.snapshot.store.store import Store
from pipeline.sources.base import Source, chunk_size

_GROUP_BYTES = 4 * BLOCK_BYTES  # Blocks decoded together. Part of the order of a shuffle.
_MOST_CHUNK_ROWS = 64


class _Decoded(Columns):
    """Rows in arrays that nothing else refers to, so the caller may have them without a copy."""

    def owned(self) -> Columns:
        return Columns(self.columns, self.keys)

    def gather(self) -> Columns:
        return self.with_columns({})


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Source):
    """A shuffle permutes the blocks, and then the chunks, a few rows each, within each group."""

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

    def describe(self) -> Facts:
        layout = Layout(packed="pack" in self.manifest.about["stages"])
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
        return {"blocks": self.manifest.borders_digest, "schema": repr(self.manifest.schema)}

    def refreshed(self) -> Stored:
        manifest = self.store.reload(self.manifest)
        return self if manifest is self.manifest else replace(self, manifest=manifest)

    def locate(self, key: np.ndarray) -> str:
        return place_in(self.store.root.path, self.level, key)

    def __repr__(self) -> str:
        return f"{self.name}({self.store.root.path!r})"

    # Chunks.

    @cached_property
    def _chunk_rows(self) -> int:
        return chunk_size(self.length, 1, _MOST_CHUNK_ROWS)

    @cached_property
    def _first_chunks(self) -> np.ndarray:
        return offsets_of(-(-np.diff(self.manifest.first_rows) // self._chunk_rows))

    @property
    def num_chunks(self) -> int:
        return int(self._first_chunks[-1])

    def _rows_by_block(self, chunks: range | None) -> np.ndarray:
        """How many rows of each block lie in these chunks."""
        rows = np.diff(self.manifest.first_rows)
        if chunks is None:
            return rows

        def below(limits: np.ndarray) -> np.ndarray:
            return np.clip(-((chunks.start - limits) // chunks.step), 0, len(chunks))

        ends = self._first_chunks[1:]
        has_last = below(ends) - below(ends - 1)  # A block's last chunk may be short.
        size = self._chunk_rows
        return np.diff(below(self._first_chunks)) * size - has_last * (-rows % size)

    def count_rows(self, chunks: range) -> int:
        return int(self._rows_by_block(chunks).sum())

    # Reading.

    def advanced(self, state: Any, rows: int) -> Place:
        return Place(*state or ()).after(rows)

    def steps(self, request: Request, state: Any) -> Steps:
        return self.read_from(request, Place(*state or ()), as_source=True)

    def read_from(self, request: Request, place: Place, *, as_source: bool) -> Steps:
        """Unless `as_source`, keys and counts are as on the pass that writes."""
        if request.shuffle_seed is not None:
            place = place.among(self.manifest.borders_digest)
        rows = self._rows_by_block(request.chunks)
        order = np.concatenate(
            [rows[:0], *self.chunk_order(request._replace(chunks=range(len(rows))), 0)]
        )
        order = order[rows[order] > 0]
        size = max(1, _GROUP_BYTES * len(rows) // max(1, self.manifest.value_bytes))
        first_rows = offsets_of(rows[order])[np.r_[0 : len(order) : size, len(order)]]
        total = int(first_rows[-1])
        counts = self.manifest.counts if request.chunks is None else {"examples_read": total}
        reader = ShardReader(self.store.shards_read, self.manifest)
        as_stored = request.shuffle_seed is None and request.chunks is None

        def read(group: int) -> list[Columns]:
            blocks = order[group * size :][:size]
            tables = list(self._tables(reader, blocks, as_source, not as_stored or request.sharded))
            for table in tables:
                table.keys[:, SALT] = request.epoch
            if as_stored:
                return tables
            whole = join_tables(tables).gather()
            chosen = whole.take(self._chosen_rows(blocks, request, group))
            return [chosen.compacted() if 4 * len(chosen) <= len(whole) else chosen]

        first = int(np.searchsorted(first_rows, place.row, "right")) - 1
        skip = place.row - int(first_rows[first])
        share = buffered(self.options.buffer_size, lambda g: first_rows[g + 1] - first_rows[g])
        groups = range(first, len(first_rows) - 1)
        yield Step(EMPTY, place)
        for tables in request.workers.map(
            read, groups, "snapshot", threads=self.options.threads, share=share
        ):
            for table in tables:
                due = _share_of(counts, place.row, len(table), total) if as_source else {}
                if skip:  # The counts went with the rows skipped.
                    table, skip, due = table.take(slice(skip, None)), max(0, skip - len(table)), {}
                place = place.after(len(table))
                yield Step(table, place, due)
        if not place.ended:
            yield Step(EMPTY, place._replace(ended=True), {} if as_source and total else counts)

    def _tables(
        self, reader: ShardReader, blocks: np.ndarray, as_source: bool, lazily: bool = False
    ) -> Iterator[Columns]:
        starts = self.manifest.first_rows[blocks]
        sizes = self.manifest.first_rows[blocks + 1] - starts
        keys, done = make_keys(0, span_indices(starts, sizes)), 0
        if as_source:
            within = span_indices(0, sizes) // self._chunk_rows
            keys[:, CHUNK] = np.repeat(self._first_chunks[blocks], sizes) + within
        for rows, columns in reader.decode(blocks, lazily):
            yield _Decoded(columns, keys[done : done + rows])
            done += rows

    def _chosen_rows(self, blocks: np.ndarray, request: Request, group: int) -> np.ndarray:
        """Which rows of a group of blocks are asked for, in the order asked for."""
        sizes = self.manifest.first_rows[blocks + 1] - self.manifest.first_rows[blocks]
        counts = self._first_chunks[blocks + 1] - self._first_chunks[blocks]
        within, borders = span_indices(0, counts), offsets_of(sizes)
        starts = np.repeat(borders[:-1], counts) + within * self._chunk_rows
        lengths, picks = np.diff(starts, append=borders[-1]), np.arange(len(starts))
        if request.shuffle_seed is not None:
            picks = permutation(len(starts), request.shuffle_seed, request.order_epoch, -1 - group)
        if (wanted := request.chunks) is not None:
            chunks = (np.repeat(self._first_chunks[blocks], counts) + within)[picks] - wanted.start
            inside = (chunks >= 0) & (chunks < len(wanted) * wanted.step)
            picks = picks[inside & (chunks % wanted.step == 0)]
        return span_indices(starts[picks], lengths[picks])

    def slice(self, start: int, stop: int) -> Table:
        return self.rows_between(start, stop, as_source=True)

    def rows_between(self, start: int, stop: int, *, as_source: bool) -> Table:
        if start >= stop:
            return EMPTY
        first_rows = self.manifest.first_rows
        first, last = (np.searchsorted(first_rows, [start, stop - 1], "right") - 1).tolist()
        span, table = self._recent.get("blocks", (None, EMPTY))
        if span != (first, last, as_source):
            reader = ShardReader(self.store.shards_read, self.manifest)
            table = join_tables(list(self._tables(reader, np.arange(first, last + 1), as_source)))
            self._recent["blocks"] = (first, last, as_source), table
        return table.take(np.arange(start, stop) - first_rows[first])

    @cached_property
    def _recent(self) -> dict[str, Any]:
        """The blocks last indexed, since the next index is often among them."""
        return {}


def _share_of(counts: Counts, first: int, rows: int, total: int) -> Counts:
    """The part of the counts that goes with some of the rows. The parts add up exactly."""
    return {key: n * (first + rows) // total - n * first // total for key, n in counts.items()}
