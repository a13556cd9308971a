"""A problem's files under tensor2tensor's names, and the description that lies beside them."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.errors import DataError
from pipeline.records.proto.example import ReadingSpec
from pipeline.records.proto.features import Features, features_from_json, features_to_json
from pipeline.sources.files.finding import File, Files, PathLike, check_shards_complete

FORMAT_VERSION = 1
DESCRIPTION_SUFFIX = ".splits.json"

_SHARD = re.compile(r"(?P<name>.+)-(?P<split>[^-]+)-\d{5}-of-(?P<count>\d{5})")


def split_name(split: str) -> str:
    """tensor2tensor's eval split is "dev" in the names of files."""
    return "eval" if split == "dev" else split


def shard_names(name: str, split: str, shards: int) -> list[str]:
    spelt = "dev" if split == "eval" else split
    return [f"{name}-{spelt}-{shard:05}-of-{shards:05}" for shard in range(shards)]


@dataclass(frozen=True)
class Description:
    """What `write_splits` wrote. `counts` and `shard_bytes` are by split."""

    name: str
    counts: Mapping[str, int]
    shard_bytes: Mapping[str, list[int]]
    features: Features
    sequence_features: Features
    modalities: Mapping[str, str]
    vocab_sizes: Mapping[str, int]

    @property
    def reading(self) -> ReadingSpec:
        return ReadingSpec(self.features, self.sequence_features)

    def to_json(self) -> str:
        fields = {"version": FORMAT_VERSION, **vars(self)}
        for key in ("features", "sequence_features"):
            fields[key] = features_to_json(getattr(self, key))
        return json.dumps(fields, indent=2) + "\n"

    @classmethod
    def load(cls, file: File) -> Description:
        with file.open() as stream:
            text = stream.read()
        try:
            fields: dict[str, Any] = json.loads(text)
            if (version := fields.pop("version")) == FORMAT_VERSION:
                for key in ("features", "sequence_features"):
                    fields[key] = features_from_json(fields[key])
                sizes = {split: [*map(int, each)] for split, each in fields["shard_bytes"].items()}
                counts = {split: int(fields["counts"][split]) for split in sizes}
                fields.update(shard_bytes=sizes, counts=counts)
                return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise DataError(f"{file.path}: the description is damaged: {error!r}") from None
        raise DataError(
            f"{file.path}: has format version {version!r}, and this release reads"
            f" {FORMAT_VERSION}; upgrade input-pipeline"
        )


class Problem:
    """The files of one problem in a folder. With no `name`, it must be the only one there."""

    def __init__(self, folder: PathLike, name: str | None) -> None:
        self._folder = os.fspath(folder).rstrip("/")
        self._shards: dict[str, dict[str, list[File]]] = {}
        for base, file in self._listed("*-of-?????").items():
            match = _SHARD.fullmatch(base)
            if match and not match["name"].endswith("-unshuffled"):
                splits = self._shards.setdefault(match["name"], {})
                splits.setdefault(split_name(match["split"]), []).append(file)
        described = {
            base.removesuffix(DESCRIPTION_SUFFIX): file
            for base, file in self._listed("*" + DESCRIPTION_SUFFIX).items()
        }
        names = sorted({*self._shards, *described})
        if not names:
            raise FileNotFoundError(f"{folder} has no files named like NAME-train-00000-of-00010")
        if name is None and len(names) > 1:
            raise ValueError(f"{folder} holds the problems {names}; choose one with name=")
        self.name = names[0] if name is None else name
        if self.name not in names:
            raise FileNotFoundError(f"{folder} has no problem {name!r}; it has {names}")
        self.description = (
            Description.load(described[self.name]) if self.name in described else None
        )

    def _listed(self, pattern: str) -> dict[str, File]:
        try:
            files = Files.find(f"{glob.escape(self._folder)}/{pattern}")
        except FileNotFoundError:
            return {}
        return {os.path.basename(file.path): file for file in files}

    def files(self, split: str) -> Files:
        """The split's shards in order, all there and, if described, of the sizes written."""
        found = self._shards.get(self.name, {})
        splits = self.description.shard_bytes if self.description else found
        if split not in splits:
            raise ValueError(f"{self.name} has no split {split!r}; it has {list(splits)}")
        files = {os.path.basename(file.path): file for file in found.get(split, [])}
        if self.description is None:
            if len(counts := {int(base[-5:]) for base in files}) > 1:
                raise DataError(
                    f"{self._folder}: the {split} split of {self.name} has sets of {sorted(counts)}"
                    " shards; remove all but one"
                )
            check_shards_complete(file.path for file in files.values())
            return Files(files.values())
        sizes = self.description.shard_bytes[split]
        bases = shard_names(self.name, split, len(sizes))
        for base, size in zip(bases, sizes, strict=True):
            path = f"{self._folder}/{base}"
            if base not in files:
                raise DataError(f"{path}: missing from its set of {len(sizes)} shards")
            if files[base].size != size:
                raise DataError(f"{path}: has {files[base].size} bytes, but {size} were written")
        return Files(files[base] for base in bases)


def existing_files(folder: os.PathLike[str], name: str) -> list[str]:
    """The names of a problem's shards and description in a local folder."""
    bases = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    return [
        base
        for base in bases
        if base == name + DESCRIPTION_SUFFIX
        or ((match := _SHARD.fullmatch(base)) and match["name"] == name)
    ]


def describe_splits(folder: PathLike, name: str | None = None) -> Description:
    """The reading spec, counts, modalities and vocabulary sizes that `write_splits` recorded."""
    problem = Problem(folder, name)
    if problem.description is None:
        raise FileNotFoundError(f"{folder} has no {problem.name}{DESCRIPTION_SUFFIX}")
    return problem.description
