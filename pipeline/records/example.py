"""tf.Example and SequenceExample: a block of records becomes a column for each feature."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.spans import offsets_of
from pipeline.engine.stage import Kinds
from pipeline.engine.values import Column, object_column
from pipeline.records.features import (
    LIST_NAMES,
    NO_LIST,
    Feature,
    Features,
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
    column_kind,
    features_to_json,
    list_for,
)
from pipeline.records.lists import (
    CONTEXT,
    FEATURE_LISTS,
    Entries,
    Lists,
    context_lists,
    step_lists,
)
from pipeline.records.parsing import Parsing
from pipeline.records.wire import Fields, Records, Split, as_text, tag

STEP_LENGTHS = "_lengths"  # Names the column that cuts a feature list's values into steps.


@dataclass(frozen=True)
class ReadingSpec:
    features: Features
    sequence_features: Features = field(default_factory=dict)
    # Nobody chose an inferred spec, so a feature outside it is an error and not left unread.
    inferred: bool = False

    def __post_init__(self) -> None:
        for name, feature in self.sequence_features.items():
            if isinstance(feature, FixedLenFeature):
                raise TypeError(
                    f"the sequence feature {name!r} must be a FixedLenSequenceFeature or a"
                    " VarLenFeature"
                )
        names = [*self.features, *self._sequence_columns()]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"two features would fill the column {min(twice)!r}; read only one")

    def _sequence_columns(self) -> list[str]:
        return [
            name + suffix
            for name, feature in self.sequence_features.items()
            for suffix in (("", STEP_LENGTHS) if isinstance(feature, VarLenFeature) else ("",))
        ]

    @property
    def kinds(self) -> Kinds:
        kinds = {name: column_kind(feature) for name, feature in self.features.items()}
        return kinds | dict.fromkeys(self._sequence_columns(), "sequence")

    def identity(self) -> list[Any]:
        return [features_to_json(self.features), features_to_json(self.sequence_features)]

    def parse(self, records: Records) -> dict[str, Column]:
        top, count = records.fields(records.whole), records.count
        columns: dict[str, Column] = {}
        values, present = self._slots(records, top, CONTEXT, self.features)
        lists = context_lists(records, values, len(self.features))
        for i, (name, feature) in enumerate(self.features.items()):
            part = slice(i * count, (i + 1) * count)
            found = _Found(records, lists, part, name, feature, self.inferred)
            columns[name] = found.column(present[part])
        if self.sequence_features or (self.inferred and len(top.tagged(tag(FEATURE_LISTS)).tags)):
            values, present = self._slots(records, top, FEATURE_LISTS, self.sequence_features)
            lists, firsts = step_lists(records, values, len(self.sequence_features))
            for i, (name, feature) in enumerate(self.sequence_features.items()):
                steps = firsts[i * count : (i + 1) * count + 1]
                part = slice(steps[0], steps[-1])
                found = _Found(records, lists, part, name, feature, self.inferred)
                columns |= found.step_columns(steps - steps[0], present[i * count :][:count])
        return columns

    def _slots(
        self, records: Records, top: Split, number: int, features: Features
    ) -> tuple[Fields, np.ndarray]:
        entries = Entries.of(records, top, number)
        numbers = entries.numbers(list(features))
        if self.inferred and len(others := np.flatnonzero(numbers < 0)):
            name = entries.keys[others[0]][:100].decode(errors="replace")
            records.complain(entries.rows[others], f"feature {name!r} is new{_INFERRED}")
        return entries.slots(numbers, len(features), records.count)


_INFERRED = "; the reading spec was inferred from the first records, so pass one as features="


class _Found:
    """One feature's lists in a block: one for each record, or for each step."""

    def __init__(
        self,
        records: Records,
        lists: Lists,
        part: slice,
        name: str,
        feature: Feature,
        inferred: bool,
    ) -> None:
        self._records, self._name, self._feature = records, name, feature
        self._advice = _INFERRED if inferred else ""
        self._rows, kinds, kind = lists.rows[part], lists.kinds[part], list_for(feature.dtype)
        self._absent = kinds == NO_LIST
        if len(wrong := np.flatnonzero((kinds != kind) & ~self._absent)):
            held = LIST_NAMES[kinds[wrong[0]]]
            self._complain(self._rows[wrong], f"holds {held} values, not {LIST_NAMES[kind]}")
        values, self._counts = lists.values(kind, part)
        self._values = self._typed(values)

    def _complain(self, rows: np.ndarray, cause: str) -> None:
        self._records.complain(rows, f"feature {self._name!r} {cause}{self._advice}")

    def _typed(self, values: Any) -> Any:
        dtype = self._feature.dtype
        if dtype == "str":
            values, wrong = as_text(values)
            cause = "is not valid UTF-8, so it must be read as bytes"
        elif dtype == "bytes" or dtype == values.dtype:
            return values
        else:
            stored = values
            with np.errstate(over="ignore", invalid="ignore"):
                values = stored.astype(dtype)
            changed = np.isinf(values) > np.isinf(stored) if "float" in dtype else values != stored
            wrong, cause = np.flatnonzero(changed), f"holds a value that does not fit in {dtype}"
        if len(wrong):
            self._complain(np.repeat(self._rows, self._counts)[wrong], cause)
        return values

    def _flat(self) -> np.ndarray:
        return object_column(self._values) if isinstance(self._values, Bytes) else self._values

    def _keep(self, fitting: np.ndarray, need: str) -> None:
        """Complains of the lists that are not `fitting`, and empties them."""
        if len(wrong := np.flatnonzero(~fitting)):
            self._complain(self._rows[wrong], f"has {self._counts[wrong[0]]} value(s){need}")
            self._values = self._values[np.repeat(fitting, self._counts)]
            self._counts = self._counts * fitting

    def column(self, present: np.ndarray) -> Column:
        feature = self._feature
        if isinstance(feature, VarLenFeature):
            return Ragged(self._flat(), offsets_of(self._counts))
        if isinstance(feature, FixedLenFeature):
            return self._fixed(feature)
        size = prod(feature.shape)
        self._require(feature, present)
        self._keep(self._counts % size == 0, f", which are not whole steps of {feature.shape}")
        return Ragged(self._flat().reshape(-1, *feature.shape), offsets_of(self._counts // size))

    def _require(self, feature: FixedLenSequenceFeature, present: np.ndarray) -> None:
        if not feature.allow_missing:
            self._complain(np.flatnonzero(~present), "is missing, and allow_missing is not set")

    def _fixed(self, feature: FixedLenFeature) -> Column:
        size, is_string = prod(feature.shape), isinstance(self._values, Bytes)
        values = self._values
        if not (filled := self._counts == size).all():
            if feature.default is None:
                self._complain(self._rows[self._absent], "is missing, and has no default")
            self._keep(filled | self._absent, f", but the shape {feature.shape} needs {size}")
            # The default goes after the values, and the rows that have none of their own pick it.
            values, default = self._values, feature.default or ("" if is_string else 0,) * size
            starts = np.where(filled, offsets_of(self._counts)[:-1], len(values))
            if is_string:
                values = values.concatenate([values, values.from_rows(default)])
            else:
                values = np.concatenate([values, np.array(default, values.dtype)])
            values = values[(starts[:, None] + np.arange(size)).ravel()]
        if is_string and not feature.shape:
            return values
        return (object_column(values) if is_string else values).reshape(-1, *feature.shape)

    def step_columns(self, firsts: np.ndarray, present: np.ndarray) -> dict[str, Column]:
        feature, name = self._feature, self._name
        if not isinstance(feature, FixedLenSequenceFeature):
            values = Ragged(self._flat(), offsets_of(self._counts)[firsts])
            return {name: values, name + STEP_LENGTHS: Ragged(self._counts, firsts)}
        size = prod(feature.shape)
        self._require(feature, present)
        self._keep(self._counts == size, f" in a step, but the shape {feature.shape} needs {size}")
        steps = self._flat().reshape(-1, *feature.shape)
        return {name: Ragged(steps, offsets_of(self._counts)[firsts] // size)}


@dataclass(frozen=True, eq=False, repr=False)
class Examples(Parsing):
    name = "parse_examples"
    reading: ReadingSpec = field(repr=False)

    @property
    def kinds(self) -> Kinds:
        return self.reading.kinds

    @property
    def max_rows(self) -> int:
        # Absent features and defaults take room in the output, though none in the records.
        features = [*self.reading.features.values(), *self.reading.sequence_features.values()]
        width = sum(prod(getattr(feature, "shape", ())) for feature in features)
        return max(1, min(super().max_rows, (4 << 20) // (width + 1)))

    def parse(self, records: Records) -> dict[str, Column]:
        return self.reading.parse(records)
