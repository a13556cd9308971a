"""Tells from some records which columns hold text, token ids or a conversation.

Files also have identifiers, scores and labels. A table stores those as text, and they would
tokenize without an error, so each column is judged by its name and its values.
"""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.columns.layout.losses import ATTENTION_MASK, LABELS, LOSS_MASKS
from pipeline.sources.bad_records import shown
from pipeline.stages.chat.messages import decoded, is_repr
from pipeline.stages.chat.records import chat_columns

Record = Mapping[str, Any]

# Packing makes these anew, as segment ids and positions.
_REDUNDANT = (ATTENTION_MASK, "position_ids", "token_type_ids", "special_tokens_mask")
_PER_TOKEN = (*_REDUNDANT, *LOSS_MASKS, LABELS)
_USUAL_CHOICES = (("text",), ("content",), ("src", "tgt"), ("source", "target"))
_TOKENS_NAME = re.compile(r"ids|tok|text|input|output|src|tgt|source|target", re.IGNORECASE)
_METADATA_NAME = re.compile(
    r"(.*[^a-z])?(id|idx|index|uuid|guid|key|hash|label|score|rating|sentiment|class|category|genre"
    r"|topic|type|split|lang|language|url|path|file|filename|date|time|timestamp|license|author"
    r"|speaker|user|username|unnamed)",
    re.IGNORECASE,
)
# Numbers, dates and times in their usual spellings, and the words for a flag or a missing value.
_NUMBERS = re.compile(
    r"(?=.*\d)(?:[-+\d\s.,:/%$€()\[\]eTZ]|\b(?:am|pm|utc|gmt|(?:jan|feb|mar|apr|may|jun|jul|aug|sep"
    r"|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|tember|ober|ember)?|mon|tue|wed|thu|fri|sat|sun)\b)*"
    r"|true|false|null|none|nan|n/?a",
    re.IGNORECASE,
)
_CODE = re.compile(r"(?=.*[\d/@_])[!-~]+")  # Such as LJ001-0001, a URL or a path.
_LABEL_WORDS, _LABEL_CHARACTERS = 3, 40
_METADATA, _WORDS, _PROSE = range(3)


class Sample:
    """The values of each column in the first records, without nulls.

    With `nested`, a key inside an object is a column too, named as in "translation.en".
    """

    def __init__(self, records: Sequence[Record], nested: bool) -> None:
        self.records = records
        self.values: dict[str, list[Any]] = {}
        for record in records:
            for name, value in _flattened(record) if nested else record.items():
                self.values.setdefault(name, []).extend([] if value is None else [value])
        self.chats = [name for name, own in self.values.items() if any(map(_is_chat, own))]
        self.texts = [name for name in self._mostly(str) if name not in self.chats]
        self.sequences = self._mostly(np.ndarray)
        self.ids = [name for name in self.sequences if all(map(_are_ids, self.values[name]))]

    def _mostly(self, kind: type) -> list[str]:
        return [
            name
            for name, own in self.values.items()
            if own and 2 * sum(isinstance(value, kind) for value in own) >= len(own)
        ]

    def usual_chat(self) -> tuple[str, ...]:
        """The columns of a conversation in one of the layouts that `tokenize_chat` finds."""
        for record in self.records:
            layout = chat_columns(record)
            # A column that is merely called "conversation" may hold plain text.
            if len(layout) == 2 or (layout and isinstance(decoded(record[layout[0]]), list)):
                return layout
        return ()

    def likeliest(self, without: Container[str]) -> list[str]:
        """The columns that a user who names none most likely means."""
        by_name = {name.lower(): name for name in reversed(self.texts)}
        if "text" in by_name:
            return [by_name["text"]]
        ranks = {
            name: _rank(name, self.values[name], len(self.records))
            for name in self.texts
            if name not in without
        }
        prose = [name for name, rank in ranks.items() if rank == _PROSE]
        for choice in _USUAL_CHOICES:
            if all(by_name.get(name) in prose for name in choice):
                return [by_name[name] for name in choice]
        if found := prose or self._tokenized_columns():
            return found
        # Single words are the data only if the file holds nothing else, as a dictionary does.
        are_all_words = all(ranks.get(n) == _WORDS for n in self.values if n not in without)
        return list(ranks) if are_all_words else []

    def _tokenized_columns(self) -> list[str]:
        """The columns of token ids, with those that say which tokens are learned."""
        main = [name for name in self.ids if name not in _PER_TOKEN]
        if not self.values.keys() <= {*main, *_PER_TOKEN}:  # Scores and tags are integers too.
            main = list(filter(_TOKENS_NAME.search, main))
        if main and not all(map(np.all, self.values.get(ATTENTION_MASK, ()))):
            raise ValueError(
                f"{ATTENTION_MASK} has zeros, so {main[0]} holds padding that would be packed as"
                f" tokens. Tokenize without padding, or pass --columns {main[0]} to keep it"
            )
        return main and [*main, *(name for name in (*LOSS_MASKS, LABELS) if name in self.sequences)]

    def aligned(self, names: Sequence[str]) -> dict[str, str]:
        """Those of `names` that have one value for each token of another, with that other."""
        sides = [name for name in names if name in _PER_TOKEN]
        lengths = {
            name: list(map(np.size, self.values[name])) for name in names if name in self.sequences
        }
        return {
            side: name
            for side in sides
            for name, own in lengths.items()
            if name not in sides and own == lengths.get(side)
        }

    def described(self, names: Sequence[str]) -> str:
        """The columns with a value of each, for a user who has to choose among them."""
        parts = []
        for name in names:
            value = next(iter(self.values[name]), None)
            text = shown(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
            parts.append(f"{name} ({text if len(text) <= 40 else text[:37] + '...'})")
        return ", ".join(parts)

    def array_of_records(self) -> str | None:
        """If there is only one record, a key under which it has a list of others."""
        only = self.records[0] if len(self.records) == 1 else {}
        lists = {name: value for name, value in only.items() if isinstance(value, list) and value}
        return next((name for name, own in lists.items() if isinstance(own[0], Mapping)), None)


def _flattened(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            is_ids = prefix and isinstance(value, list) and {*map(type, value)} == {int}
            yield f"{prefix}{name}", np.array(value) if is_ids else value


def _is_chat(value: Any) -> bool:
    if is_repr(value):  # It must not pass for plain text. `tokenize_chat` says what to do.
        return True
    turns = decoded(value)
    first = turns[0] if isinstance(turns, list) and turns else None
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= first.keys())


def _are_ids(value: Any) -> bool:
    return np.ndim(value) == 1 and (not len(value) or np.asarray(value).dtype.kind in "iu")


def _rank(name: str, values: Sequence[Any], records: int) -> int:
    """How much a column of strings is like text to learn from."""
    texts = [text for value in values if isinstance(value, str) and (text := value.strip()[:200])]
    if 10 * len(texts) < records:  # An occasional remark is not the data.
        return _METADATA

    def nearly_all(matches: Iterator[Any]) -> bool:
        return sum(map(bool, matches)) >= 0.9 * len(texts)

    are_codes = nearly_all(map(_CODE.fullmatch, texts))
    are_short = nearly_all(
        len(text) <= _LABEL_CHARACTERS and len(text.split()) <= _LABEL_WORDS for text in texts
    )
    is_named = _METADATA_NAME.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    if nearly_all(map(_NUMBERS.fullmatch, texts)) or (is_named and (are_short or are_codes)):
        return _METADATA
    are_labels = are_short and 3 * len(set(texts)) <= len(texts)
    return _WORDS if are_codes or are_labels else _PROSE
