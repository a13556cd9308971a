"""The stage that turns raw records into columns."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.columns.table import Columns
from pipeline.columns.values import Column
from pipeline.engine.block import Block, Counts, Cursor, Step, Steps, merge_blocks, split_blocks
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.stage import Request
from pipeline.errors import DataError
from pipeline.records.proto.wire import Records
from pipeline.records.tfrecord.framing import READ_BYTES
from pipeline.stages.rowwise.base import RowWise


@dataclass(frozen=True, eq=False, repr=False)
class Parsing(RowWise):
    """Replaces the column `record`. Subclasses write `parse`."""

    skip_bad: bool = field(default=False, kw_only=True)

    @abstractmethod
    def parse(self, records: Records) -> Mapping[str, Column]:
        """A row for every record, even for those that it complains of."""

    @property
    @abstractmethod
    def kinds(self) -> Kinds:
        """The columns that `parse` gives."""

    def describe(self) -> Facts:
        return self.upstream.facts.row_wise(keeps_rows=not self.skip_bad, kinds=self.kinds)

    @property
    def max_rows(self) -> int:
        return 65_536

    def sized(self, blocks: Cursor) -> Iterable[Block]:
        return split_blocks(merge_blocks(blocks, READ_BYTES * 3 // 4), READ_BYTES, self.max_rows)

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        parsed, counts, error = self._parse(table)
        if error:
            raise error
        return parsed, counts

    def _parse(self, table: Columns) -> tuple[Columns, Counts, DataError | None]:
        records = Records(table["record"])
        parsed = Columns(self.parse(records), table.keys)
        if records.first_fault is None:
            return parsed, {}, None
        if self.skip_bad:
            counts = {"filtered/bad_record": int(records.bad.sum())}
            return parsed.take(np.flatnonzero(~records.bad)), counts, None
        row, cause = records.first_fault
        return parsed.take(slice(0, row)), {}, self.bad_row(table, row, cause)

    def steps(self, request: Request, state: Any) -> Steps:
        # Unlike `apply`, this delivers the rows before an error, whatever the size of a block.
        def step_of(block: Block) -> tuple[Step, DataError | None]:
            if not len(block.table):
                return block.step(block.table), None
            parsed, counts, error = self._parse(block.table.gather())
            done = block.head(len(parsed)) if error else block
            return self.step_with(done, parsed, counts), error

        with closing(self.upstream.open(request, state)) as blocks:
            for step, error in request.workers.map(step_of, self.sized(blocks), self.name):
                yield step
                if error:
                    raise error
