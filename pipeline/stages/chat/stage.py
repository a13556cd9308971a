"""Conversations become ids, with the loss on the assistant's turns alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipeline.columns.layout.losses import IDS
from pipeline.columns.table import Columns
from pipeline.engine.block import Block, Counts, Cursor, split_blocks
from pipeline.engine.checks import need_columns
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.fields import ADDED
from pipeline.sources.bad_records import skips_bad
from pipeline.stages.chat.completion import WeightedIds
from pipeline.stages.chat.messages import ConversationError
from pipeline.stages.chat.records import (
    LAYOUTS,
    VARIABLES,
    columns_read,
    layouts_among,
    messages_of,
    tools_of,
)
from pipeline.stages.chat.template import ChatTemplate

_USUAL = "messages"  # As `column`, it stands for all the usual layouts.
_CHATS_PER_BLOCK = 1024  # A template can be slow, and the first batch should not wait for long.


@dataclass(frozen=True, eq=False, repr=False)
class TokenizeChat(WeightedIds):
    name = "tokenize_chat"
    template: ChatTemplate
    column: str | tuple[str, ...] = _USUAL
    bad_records: str | None = field(default=None, metadata=ADDED)

    def __post_init__(self) -> None:
        if len(self._named) > 2:
            raise ValueError("tokenize_chat: name one column, or a prompt's and a completion's")
        super().__post_init__()
        self._check_columns(self.upstream.facts.kinds)

    @property
    def _named(self) -> tuple[str, ...]:
        if isinstance(self.column, str):
            return () if self.column == _USUAL else (self.column,)
        return self.column

    def _check_columns(self, kinds: Kinds | None) -> None:
        need_columns(self.name, self._named, kinds)
        if kinds and not (self._named or layouts_among(kinds)):
            usual = ", ".join(" and ".join(map(repr, layout)) for layout in LAYOUTS)
            raise ValueError(
                f"tokenize_chat: there is no column {usual} among {list(kinds)}; name the"
                " conversation's, or a prompt's and a completion's, as in column=('ask', 'reply')"
            )

    def reads(self, names: Iterable[str]) -> tuple[str, ...]:
        return columns_read(self._named, list(names))

    @cached_property
    def _skips_bad(self) -> bool:
        if self.bad_records is not None:
            return skips_bad(self.bad_records)
        return self.upstream.facts.skips_bad

    def describe(self) -> Facts:
        facts = super().describe()
        return facts._replace(keeps_rows=False, counts_rounds=False) if self._skips_bad else facts

    @property
    def length(self) -> int | None:
        return None if self._skips_bad else self.upstream.length

    def sized(self, blocks: Cursor) -> Iterable[Block]:
        return split_blocks(blocks, max_rows=_CHATS_PER_BLOCK)

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        self._check_columns(table.kinds)
        from_arrow = self.facts.from_arrow
        chats, bad, named = [], [], self._named
        for row, record in enumerate(table.rows()):
            try:
                messages = messages_of(record, named, from_arrow)
                template, tools = self.template, tools_of(record, from_arrow)
                if variables := record.get(VARIABLES):
                    template = template.with_variables(variables)
                runs = template.render(messages, tools)
                "".join(runs).encode()  # Half of a surrogate pair fails here, where it has a line.
                chats.append(runs)
            except (ConversationError, UnicodeEncodeError) as error:
                if not self._skips_bad:
                    raise self.bad_row(table, row, str(error)) from error
                bad.append(row)
        ids, weights = self.template.encoder.encode(chats)
        counts = {f"tokens/{IDS}": len(weights)}
        if bad:
            table = table.take(np.delete(np.arange(len(table)), bad))
            counts["filtered/bad_record"] = len(bad)
        return self.replaced(table, ids, weights), counts
