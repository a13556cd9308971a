"""A seekable copy of an input that can only be read in order, so that a shuffle can mix it all."""

from __future__ import annotations

import errno
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import IO, Any

import numpy as np

from pipeline.columns.hashing import permutation
from pipeline.columns.layout.groups import in_another_pass, with_examples
from pipeline.columns.scattered import Scattered, is_deferred
from pipeline.columns.table import EMPTY, Columns, Table, join_tables
from pipeline.columns.values import collected
from pipeline.engine.block import Counts, Step, Steps, add_counts
from pipeline.engine.facts import Facts
from pipeline.engine.progress import Progress
from pipeline.engine.stage import Request, Transform
from pipeline.engine.windows import WindowReader

# These decide the order of the output, so they are part of saved state.
HELD_ROWS, _HELD_BYTES = 1 << 20, 64 << 20  # An input up to this size stays in memory.
CHUNK_ROWS, _CHUNK_BYTES = 1024, 64 << 10
_ROWS_PER_STEP, _CHUNKS_PER_STEP = 16_384, 32

_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDY = (
    "Put snapshot(path) before the shuffle, or pass buffer_size= to mix only nearby examples, as an"
    " endless generator needs"
)


@dataclass(frozen=True, eq=False, repr=False)
class SeekableCopy(Transform):
    """Reads a whole pass, and gives its chunks in a random order. The planner adds this stage.

    Its state is the number of chunks delivered. Resuming makes the copy again.
    """

    name = "shuffle_copy"

    def describe(self) -> Facts:
        return self.upstream.facts.inherited(input_order="any", shuffled=True)

    @property
    def length(self) -> int | None:
        return self.upstream.length

    @cached_property
    def _latest(self) -> dict[object, _Copy]:
        return {}

    def _copy_for(self, request: Request) -> _Copy:
        """One copy serves every pass, unless the input differs from pass to pass."""
        first_pass = Request(request.workers, sharded=request.sharded, on_skip=request.on_skip)
        request = request.in_order() if self.upstream.facts.varies_by_pass else first_pass
        which = request.epoch, request.order_epoch, request.redraw
        if which not in self._latest:
            self._latest.clear()
            self._latest[which] = _Copy(self, request)
        return self._latest[which]

    def steps(self, request: Request, state: Any) -> Steps:
        copy, done = self._copy_for(request), state or 0
        if state is None:
            yield Step(EMPTY, 0, copy.counts)
        order = permutation(copy.num_chunks, request.shuffle_seed or 0, request.order_epoch)
        size = copy.chunks_per_step
        if request.on_skip:  # The copy has read its input from the start, so that has told nothing.
            for start in range(0, done, size):
                request.on_skip(copy.read(order[start : min(start + size, done)]))
        for start in range(done, len(order), size):
            table = copy.read(order[start : start + size])
            if not self.upstream.facts.varies_by_pass:
                table = in_another_pass(table, request.epoch)
            yield Step(table, min(start + size, len(order)))


class _Copy:
    """One pass. In memory a chunk is a row; on disk, a random sample of some neighbouring rows."""

    def __init__(self, stage: SeekableCopy, request: Request) -> None:
        self.counts: Counts = {}
        self._table: Table = EMPTY
        self._file: IO[bytes] | None = None
        self._offsets = [0]
        self._stores: dict[int, Any] = {}  # Those that the file's addresses refer to.
        upstream, title = stage.upstream, "shuffle: making a seekable copy"
        with (
            WindowReader(upstream, request, None, across_passes=True) as reader,
            Progress(title, upstream.length, upstream.facts.level, True) as progress,
        ):
            while reader.more():
                rows, last = reader.look_ahead(HELD_ROWS, _HELD_BYTES)
                block = reader.take(rows)
                self.counts = add_counts(self.counts, block.counts)
                if last and self._file is None:
                    self._table = block.table.settled()
                else:
                    self._write(with_examples(block.table.settled(), _read_into_memory))
                progress.advance(rows)

    @property
    def num_chunks(self) -> int:
        return len(self._table) if self._file is None else len(self._offsets) - 1

    @property
    def chunks_per_step(self) -> int:
        return _ROWS_PER_STEP if self._file is None else _CHUNKS_PER_STEP

    def read(self, chunks: np.ndarray) -> Table:
        if self._file is None:
            return self._table.take(chunks)
        spans = ((self._offsets[chunk], self._offsets[chunk + 1]) for chunk in chunks.tolist())
        stored = (os.pread(self._file.fileno(), stop - start, start) for start, stop in spans)
        return join_tables(
            [_with_stores(pickle.loads(data), self._stores.__getitem__) for data in stored]
        )

    def _key_of(self, store: Any) -> int:
        self._stores[id(store)] = store
        return id(store)

    def _write(self, table: Table) -> None:
        order = permutation(len(table), 0, self.num_chunks)
        ends = np.cumsum(np.maximum(table.row_bytes()[order], _CHUNK_BYTES // CHUNK_ROWS))
        starts = np.flatnonzero(np.diff((ends - 1) // _CHUNK_BYTES, prepend=-1))
        try:
            if self._file is None:
                # It has no name, so the system removes it however the process ends.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            for start, stop in pairwise([*starts.tolist(), len(order)]):
                chunk = table.take(order[start:stop]).compacted()
                left = memoryview(_pickled(_with_stores(chunk, self._key_of)))
                self._offsets.append(self._offsets[-1] + len(left))
                while left:
                    left = left[self._file.write(left) :]
        except OSError as error:
            if error.errno not in _OUT_OF_ROOM:
                raise
            raise OSError(
                error.errno,
                f"shuffle needs a seekable copy of its input, and {tempfile.gettempdir()} ran out"
                f" of room after {self._offsets[-1] / 1e6:,.0f} MB. Set TMPDIR to a folder on a"
                f" larger disk. {_REMEDY}",
            ) from None


def _read_into_memory(examples: Columns) -> Columns:
    """Long rows of a snapshot or a token file stay there, and the copy has only their addresses."""
    columns = {}
    for name in examples.stored_names:
        column: Any = examples.settled_column(name)
        stays = is_deferred(column) and not column.has_short_rows
        columns[name] = column if stays else collected(column)
    return Columns(columns, examples.keys).with_members(examples.members)


def _with_stores(table: Table, change: Callable[[Any], Any]) -> Table:
    """The table with something else in place of each store that its addresses refer to."""

    def changed(examples: Columns) -> Columns:
        columns = {name: examples.lazy(name) for name in examples.stored_names}
        for name, column in columns.items():
            if isinstance(column, Scattered):
                columns[name] = replace(column, stores=list(map(change, column.stores)))
        return Columns(columns, examples.keys).with_members(examples.members)

    return with_examples(table, changed)


def _pickled(table: Table) -> bytes:
    try:
        return pickle.dumps(table, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"shuffle needs a copy of its input on disk, and cannot pickle a value ({error})."
            f" Create such values in a map after the shuffle, or pass buffer_size="
        ) from error
