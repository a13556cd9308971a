"""Conversations become ids, with the loss on the assistant's turns alone."""

from collections.abc import Iterable
from dataclasses import dataclass

from pipeline.columns.table import Columns
from pipeline.engine.block import Block, Counts, Cursor, split_blocks
from pipeline.engine.checks import need_columns
from pipeline.stages.chat.completion import IDS, WeightedIds
from pipeline.stages.chat.messages import ConversationError
from pipeline.stages.chat.template import ChatTemplate

_TOOLS = "tools"
_CHATS_PER_BLOCK = 256  # A template is slow, and the first batch should not wait for thousands.


@dataclass(frozen=True, eq=False, repr=False)
class TokenizeChat(WeightedIds):
    name = "tokenize_chat"
    template: ChatTemplate
    column: str = "messages"

    def __post_init__(self) -> None:
        super().__post_init__()
        need_columns(self.name, [self.column], self.upstream.facts.kinds)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column, _TOOLS)

    def sized(self, blocks: Cursor) -> Iterable[Block]:
        return split_blocks(blocks, max_rows=_CHATS_PER_BLOCK)

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        need_columns(self.name, [self.column], table.kinds)
        tools = table[_TOOLS] if _TOOLS in table.kinds else [None] * len(table)
        chats = []
        for row, (messages, own_tools) in enumerate(zip(table[self.column], tools, strict=True)):
            try:
                chats.append(self.template.render(messages, own_tools))
            except ConversationError as error:
                raise self.bad_row(table, row, str(error)) from error
        ids, weights = self.template.encoder.encode(chats)
        return self.replaced(table, ids, weights), {f"tokens/{IDS}": len(weights)}
