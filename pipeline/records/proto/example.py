"""tf.Example and SequenceExample: a block of records becomes a column for each feature."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.columns.misfits import MISFITS, add_misfits, no_misfits
from pipeline.columns.spans import offsets_of
from pipeline.columns.values import Column, object_column
from pipeline.engine.facts import Kinds
from pipeline.engine.fields import SETTING
from pipeline.engine.needs import had_misfits
from pipeline.engine.stage import Evidence, Stage
from pipeline.records.proto.features import (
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
from pipeline.records.proto.lists import (
    CONTEXT,
    FEATURE_LISTS,
    Entries,
    Named,
    context_lists,
    step_lists,
)
from pipeline.records.proto.parsing import Parsing
from pipeline.records.proto.wire import RAW_ADVICE, Records, Split, as_text, tag

STEP_LENGTHS = "_lengths"  # Names the column that cuts a feature list's values into steps.
_EMPTY_EXAMPLES = (b"\x0a\0", b"\x12\0", b"\x0a\0\x12\0")  # With maps that have no entries.
_MOST_LATE_FEATURES = 256  # Decoding takes room for each name in each record of a block.
_INFERRED = "; the reading spec was inferred from the first records, so pass one as features="


@dataclass(frozen=True)
class ReadingSpec:
    features: Features
    sequence_features: Features = field(default_factory=dict)
    # Nobody chose an inferred spec, so what does not fit it is kept as a misfit.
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
        top = records.fields(records.whole)
        columns: dict[str, Column] = {}
        entries = Entries.of(records, top, CONTEXT)
        check_message_type(records, top, entries)
        misfits = no_misfits(records.count)
        for each in self._found(records, entries, self.features, context_lists, misfits):
            columns[each.name] = each.column()
        if self.sequence_features or (self.inferred and len(top.tagged(tag(FEATURE_LISTS)).tags)):
            entries = Entries.of(records, top, FEATURE_LISTS)
            for each in self._found(records, entries, self.sequence_features, step_lists, misfits):
                columns |= each.step_columns()
        return {**columns, MISFITS: misfits} if np.count_nonzero(misfits) else columns

    def _found(
        self,
        records: Records,
        entries: Entries,
        features: Features,
        decode: Callable[..., list[Named]],
        misfits: np.ndarray,
    ) -> Iterator[_FeatureValues]:
        numbers, has_steps = entries.numbers(list(features)), decode is step_lists
        if self.inferred and len(others := np.flatnonzero(numbers < 0)):
            keys, invalid = as_text(entries.keys[others])
            records.malformed(entries.rows[others][invalid])
            names = sorted(map(bytes.decode, set(Bytes.tolist(keys))))
            if len(names) > _MOST_LATE_FEATURES:
                cause = f"there are {len(names)} new features{_INFERRED}"
                records.complain(entries.rows[others], cause)
            else:
                late = decode(records, entries, entries.numbers(names), len(names))
                for name, named in zip(names, late, strict=True):
                    _add_as_stored(misfits, name, named, np.flatnonzero(named.present), has_steps)
        found = decode(records, entries, numbers, len(features))
        for (name, feature), named in zip(features.items(), found, strict=True):
            own = misfits if self.inferred and not has_steps else None
            yield _FeatureValues(records, named, name, feature, self.inferred, own)


def _add_as_stored(
    misfits: np.ndarray, name: str, named: Named, rows: np.ndarray, has_steps: bool = False
) -> None:
    """Notes values that an inferred spec does not fit, as an array or a list of bytes a step."""
    steps: list[Any] = [[] if has_steps else None for _ in named.kinds]
    for kind in set(named.kinds.tolist()) - {NO_LIST}:
        values, counts = named.values(kind)
        flat, starts = values.tolist() if isinstance(values, Bytes) else values, offsets_of(counts)
        for step in np.flatnonzero(named.kinds == kind).tolist():
            steps[step] = flat[starts[step] : starts[step + 1]].copy()
    firsts = named.first_steps
    found = [steps[firsts[row] : firsts[row + 1]] if has_steps else steps[row] for row in rows]
    add_misfits(misfits, rows, [{name: value} for value in found])


def check_message_type(records: Records, top: Split, context: Entries) -> None:
    """Complains of the records that hold something, but not one named feature.

    Protobuf passes over fields that it does not know, so most other messages would otherwise parse
    as Examples in which every feature is absent.
    """
    is_other = records.whole.ends > records.whole.starts
    is_other[context.rows[context.values.owners]] = False
    if is_other.any():
        lists = Entries.of(records, top, FEATURE_LISTS)
        is_other[lists.rows[lists.values.owners]] = False
        rows = np.flatnonzero(is_other)
        spans = records.whole.take(rows).spans(records.buffer, records.count)[rows]
        rows = rows[[record not in _EMPTY_EXAMPLES for record in spans]]
        records.complain(rows, f"the record is not a tf.Example or SequenceExample; {RAW_ADVICE}")


class _FeatureValues:
    """One feature's lists in a block, checked against its spec and shaped into columns.

    Given `misfits`, a list of another type or length goes there, and its record is not a bad one.
    """

    def __init__(
        self,
        records: Records,
        named: Named,
        name: str,
        feature: Feature,
        inferred: bool,
        misfits: np.ndarray | None,
    ) -> None:
        self._misfits = misfits
        self._records, self._named, self.name, self._feature = records, named, name, feature
        self._advice = _INFERRED if inferred else ""
        self._rows, kinds, kind = named.rows, named.kinds, list_for(feature.dtype)
        self._absent = kinds == NO_LIST
        if len(wrong := np.flatnonzero((kinds != kind) & ~self._absent)):
            held = LIST_NAMES[kinds[wrong[0]]]
            self._misfit(self._rows[wrong], f"holds {held} values, not {LIST_NAMES[kind]}")
        values, self._counts = named.values(kind)
        self._values = self._typed(values)

    def _complain(self, rows: np.ndarray, cause: str) -> None:
        self._records.complain(rows, f"feature {self.name!r} {cause}{self._advice}")

    def _misfit(self, rows: np.ndarray, cause: str) -> None:
        if self._misfits is None:
            self._complain(rows, cause)
        elif len(rows):
            _add_as_stored(self._misfits, self.name, self._named, rows)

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
            self._misfit(self._rows[wrong], f"has {self._counts[wrong[0]]} value(s){need}")
            self._values = self._values[np.repeat(fitting, self._counts)]
            self._counts = self._counts * fitting

    def column(self) -> Column:
        feature = self._feature
        if isinstance(feature, VarLenFeature):
            return Ragged(self._flat(), offsets_of(self._counts))
        if isinstance(feature, FixedLenFeature):
            return self._fixed(feature)
        size = prod(feature.shape)
        self._require(feature)
        self._keep(self._counts % size == 0, f", which are not whole steps of {feature.shape}")
        return Ragged(self._flat().reshape(-1, *feature.shape), offsets_of(self._counts // size))

    def _require(self, feature: FixedLenSequenceFeature) -> None:
        if not feature.allow_missing:
            missing = np.flatnonzero(~self._named.present)
            self._complain(missing, "is missing, and allow_missing is not set")

    def _fixed(self, feature: FixedLenFeature) -> Column:
        size, is_string = prod(feature.shape), isinstance(self._values, Bytes)
        values = self._values
        if not (filled := self._counts == size).all():
            if feature.default is None:
                self._misfit(self._rows[self._absent], "is missing, and has no default")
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

    def step_columns(self) -> dict[str, Column]:
        feature, name, firsts = self._feature, self.name, self._named.first_steps
        if not isinstance(feature, FixedLenSequenceFeature):
            values = Ragged(self._flat(), offsets_of(self._counts)[firsts])
            return {name: values, name + STEP_LENGTHS: Ragged(self._counts, firsts)}
        size = prod(feature.shape)
        self._require(feature)
        self._keep(self._counts == size, f" in a step, but the shape {feature.shape} needs {size}")
        steps = self._flat().reshape(-1, *feature.shape)
        return {name: Ragged(steps, offsets_of(self._counts)[firsts] // size)}


@dataclass(frozen=True, eq=False, repr=False)
class Examples(Parsing):
    name = "parse_examples"
    reading: ReadingSpec = field(repr=False)
    # Release 0.3.0 took a record that an inferred spec does not fit for a bad one.
    skips_late: bool = field(default=False, repr=False, metadata=SETTING)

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
        columns = self.reading.parse(records)
        if self.skips_late and MISFITS in columns:
            late = np.flatnonzero(np.asarray(columns.pop(MISFITS)))
            records.complain(late, "the record has a new feature")
        return columns

    def unrevised(self) -> Stage:
        return replace(self, skips_late=True) if self.skip_bad and self.reading.inferred else self

    def has_changed(self, evidence: Evidence) -> bool:
        return had_misfits(self, evidence)
