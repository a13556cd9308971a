"""Writing a problem's train, eval and test splits, as tensor2tensor lays them out."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from pipeline.columns import Bytes
from pipeline.engine.checks import whole
from pipeline.errors import DataError
from pipeline.records.proto.example import STEP_LENGTHS
from pipeline.records.proto.features import (
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
)
from pipeline.records.proto.values import ValueBlock, Values, check_kinds, value_blocks
from pipeline.records.splits.description import (
    DESCRIPTION_SUFFIX,
    Description,
    existing_files,
    shard_names,
    split_name,
)
from pipeline.records.tfrecord.writer import (
    Data,
    check_data,
    feature_names,
    framed_blocks,
    local_path,
    staging,
    sync,
)
from pipeline.sources.files.finding import PathLike

DEFAULT_SPLITS = MappingProxyType({"train": 10, "eval": 1, "test": 1})
_MAX_SHARDS = 99_999


def write_splits(
    data: Data | Mapping[str, Data],
    folder: PathLike,
    name: str,
    splits: Mapping[str, int] = DEFAULT_SPLITS,
    *,
    sequence_features: Collection[str] = (),
    modalities: Mapping[str, str] | None = None,
    vocab_sizes: Mapping[str, int] | None = None,
    overwrite: bool = False,
) -> Description:
    """Writes `name-train-00000-of-00010` and so on for `{split: shards}`, and their description.

    One stream of examples is dealt over all the shards in turn, so their counts set the ratio of
    the splits. `{split: stream}` gives each split its own.
    """
    writer = SplitWriter(folder, name, splits, feature_names(sequence_features), overwrite)
    return writer.write(data, value_blocks, modalities or {}, vocab_sizes or {})


class SplitWriter:
    def __init__(
        self,
        folder: PathLike,
        name: str,
        splits: Mapping[str, int],
        lists: Collection[str],
        overwrite: bool,
    ) -> None:
        if not re.fullmatch(r"\w[\w.+-]*", name) or name.endswith("-unshuffled"):
            raise ValueError(f"name must be a plain one, such as 'translate_ende', not {name!r}")
        if not isinstance(splits, Mapping) or not splits:
            raise TypeError("splits must give shard counts, as in {'train': 10, 'eval': 1}")
        self._folder, self._name, self._lists = local_path(folder), name, lists
        self._shards: dict[str, list[str]] = {}
        for split, count in splits.items():
            if not re.fullmatch(r"\w+", split) or split_name(split) in self._shards:
                raise ValueError(f"a split needs a name of its own, in one word, not {split!r}")
            if whole(f"the shard count of {split!r}", count) > _MAX_SHARDS:
                raise ValueError(f"a split has at most {_MAX_SHARDS} shards, not {count}")
            self._shards[split_name(split)] = shard_names(name, split_name(split), count)
        if not overwrite and (existing := existing_files(self._folder, name)):
            raise FileExistsError(f"{self._folder / existing[0]} exists; pass overwrite=True")
        self._counts = {base: 0 for bases in self._shards.values() for base in bases}
        self._spec = _SpecOfWritten(lists)

    def write(
        self,
        data: Any,
        blocks_of: Callable[[Any], Iterable[ValueBlock]],
        modalities: Mapping[str, str],
        vocab_sizes: Mapping[str, int],
        whole_blocks: bool = False,
    ) -> Description:
        """Writes to the shards in turn: one example each or, with `whole_blocks`, one block."""
        streams = self._streams(data)
        sizes = {key: whole(f"the vocabulary size of {key!r}", n) for key, n in vocab_sizes.items()}
        if not all(isinstance(each, str) for each in (*modalities, *modalities.values(), *sizes)):
            raise TypeError("modalities must map names to names, such as {'inputs': 'symbol'}")
        with staging(self._folder) as stage:
            for stream, bases in streams:
                self._write_in_turn(
                    blocks_of(stream), [stage / base for base in bases], whole_blocks
                )
            shards = self._shards.items()
            description = Description(
                self._name,
                {split: sum(self._counts[base] for base in bases) for split, bases in shards},
                {split: [(stage / b).stat().st_size for b in bases] for split, bases in shards},
                *self._spec.features(),
                dict(modalities),
                sizes,
            )
            self._publish(stage, description)
        return description

    def _streams(self, data: Any) -> list[tuple[Any, list[str]]]:
        streams = [(data, list(self._counts))]
        if isinstance(data, Mapping):
            if sorted(map(split_name, data)) != sorted(self._shards):
                raise ValueError(
                    f"there is data for {list(data)}, but the splits are {list(self._shards)};"
                    " pass splits={name: shards} to match"
                )
            streams = [(stream, self._shards[split_name(split)]) for split, stream in data.items()]
        for stream, _ in streams:
            check_data("write_splits", stream)
        return streams

    def _write_in_turn(
        self, blocks: Iterable[ValueBlock], paths: list[Path], whole_blocks: bool
    ) -> None:
        done = 0
        with closing(framed_blocks(blocks, self._lists)) as encoded:
            for columns, records in encoded:
                self._spec.see(columns)
                turns = 1 if whole_blocks else len(records)
                for turn, share in enumerate(_shares(records, min(turns, len(paths)))):
                    path = paths[(done + turn) % len(paths)]
                    # Opened anew each time: there may be more shards than a process may have open.
                    with path.open("ab") as stream:
                        stream.write(share.values.data)
                    self._counts[path.name] += len(share)
                done += turns
        for path in paths:
            with path.open("ab") as stream:
                sync(stream)

    def _publish(self, stage: Path, description: Description) -> None:
        base = self._name + DESCRIPTION_SUFFIX
        with (stage / base).open("w", encoding="utf-8") as stream:
            stream.write(description.to_json())
            sync(stream)
        # Old shards go first and the description arrives before the new ones. Wherever this is
        # stopped, a reader finds a whole split or a missing shard, and never a mixture.
        for old in existing_files(self._folder, self._name):
            if old != base:
                (self._folder / old).unlink()
        for new in (base, *self._counts):
            os.replace(stage / new, self._folder / new)


def _shares(records: Bytes, count: int) -> list[Bytes]:
    """Share i holds records i, i + `count`, i + 2 * `count` and so on."""
    shares = np.arange(len(records)) % count
    grouped = records[np.argsort(shares, kind="stable")].copy()
    return [grouped[a:b] for a, b in pairwise([0, *np.cumsum(np.bincount(shares)).tolist()])]


class _SpecOfWritten:
    """The spec that reads back every block that it has seen."""

    def __init__(self, lists: Collection[str]) -> None:
        self._lists = lists
        self._forms: dict[str, tuple[str, tuple[int, ...]]] = {}  # Each column's dtype and shape.
        self._sequences: set[str] = set()  # The columns that do not always hold one step.
        self._kinds: dict[str, int] = {}  # Of the columns that have held a value.
        self._started = False

    def see(self, columns: Mapping[str, Values]) -> None:
        filled = set(self._kinds)
        check_kinds(columns, self._kinds)
        if self._started:
            self._sequences |= self._forms.keys() ^ columns.keys()
        self._started = True
        for name, values in columns.items():
            dtype, shape = values.dtype, values.shape
            if values.is_sequence or 0 in shape:
                self._sequences.add(name)
            if not len(values.flat):  # An empty column has no reliable dtype or shape.
                self._forms.setdefault(name, (dtype, () if 0 in shape else shape))
                continue
            if name in filled:
                known, known_shape = self._forms[name]
                if known_shape != shape:
                    raise DataError(f"column {name!r} has steps of shape {known_shape} and {shape}")
                if known != dtype:
                    dtype = "bytes" if dtype in ("str", "bytes") else "int64"
            self._forms[name] = dtype, shape

    def features(self) -> tuple[dict[str, Feature], dict[str, Feature]]:
        context: dict[str, Feature] = {}
        lists: dict[str, Feature] = {}
        for name, (dtype, shape) in self._forms.items():
            steps = FixedLenSequenceFeature(shape, dtype, allow_missing=True)
            if name in self._lists:
                lists[name] = VarLenFeature(dtype) if name + STEP_LENGTHS in self._forms else steps
            elif name.removesuffix(STEP_LENGTHS) in self._lists:
                continue
            elif name in self._sequences:
                context[name] = steps if shape else VarLenFeature(dtype)
            else:
                context[name] = FixedLenFeature(shape, dtype)
        return context, lists
