"""What a saved state records of its recipe and its data, and the errors when they have changed."""

import json
import posixpath
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from pipeline.engine.stage import Stage, Storing, slice_of, tables_from
from pipeline.engine.threads import Workers
from pipeline.sources.files.file import read_starts
from pipeline.sources.files.finding import File, Files, is_url
from pipeline.sources.samples import RunningDigest, Sample, Sampled, digest_of_parts, digest_of_rows
from pipeline.stages.order.mix import Mix

Entry = tuple[str, str, dict[str, str]]  # Where a stage stands, its name, and its parameters.

_LONGEST_VALUE = 60
_SAMPLED_ROWS = 4
_FIRST = "the digest of its first "
_MOST_FILE_GROUPS = 64  # More files than this are recorded in runs, to keep the state small.
_MOST_HASHED_BYTES = 256 << 20  # Local files up to this size in all are digested whole.
_MOST_FETCHED_BYTES = 16 << 20  # So are remote files up to this size.

_DESCRIBED: WeakKeyDictionary[Stage, Any] = WeakKeyDictionary()


def does_not_fit(cause: str) -> ValueError:
    return ValueError(f"the state does not fit this dataset: {cause}")


def stages_with_places(stage: Stage, place: str = "") -> Iterator[tuple[str, Stage]]:
    """Each stage, sources first, with a prefix such as "source 'web': " for those in a mixture."""
    for index, each in enumerate(stage.inputs):
        inner = f"{place}source {stage.name_of(index)!r}: " if isinstance(stage, Mix) else place
        yield from stages_with_places(each, inner)
    yield place, stage


# The recipe.


def recipe_of(recipe: Stage) -> list[Entry]:
    entries = []
    for place, stage in stages_with_places(recipe):
        # A snapshot that was written again is another run of the writer, but may hold the same.
        parameters = {} if _is_snapshot(stage) and not stage.inputs else stage.parameters()
        parameters.pop("files", None)  # The data is checked apart, in more detail.
        entries.append((place, stage.name, dict(_flattened(parameters))))
    return entries


def _flattened(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each parameter as short text, under a dotted name such as "lengths.src"."""
    if isinstance(value, list) and value and all(isinstance(each, Mapping) for each in value):
        value = value[0] if len(value) == 1 else dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(inner, f"{name}.{key}" if name else str(key))
        return
    if value is None or value is False:  # Leaving out what is unset keeps the state small.
        return
    text = json.dumps(value, sort_keys=True)
    if len(text) > _LONGEST_VALUE:
        text = f"{text[: _LONGEST_VALUE - 20]}... ({digest_of_parts([text.encode()])})"
    yield name, text


def difference_of_recipes(
    saved: list[Entry], now: list[Entry], any_ranks: bool = False
) -> str | None:
    """The first difference, in words. With `any_ranks`, the last `shard` may differ."""
    then, since = (
        [*dict.fromkeys(p.removesuffix(": ") for p, _, _ in each if p)] for each in (saved, now)
    )
    if then and since and then != since:
        return f"it had {', '.join(then)}; it now has {', '.join(since)}"
    names, saved_names = ([name for _, name, _ in entries] for entries in (now, saved))
    if names != saved_names:
        return f"it had other stages: {', '.join(saved_names)}; it now has {', '.join(names)}"
    free = max(i for i, name in enumerate(names) if name == "shard") if any_ranks else None
    for number, ((place, name, old), (_, _, new)) in enumerate(zip(saved, now, strict=True)):
        if number != free and (keys := [k for k in {**old, **new} if old.get(k) != new.get(k)]):
            changes = (
                f"{k} was {old.get(k, 'unset')} and is now {new.get(k, 'unset')}" for k in keys
            )
            return f"{place}{name} had other parameters: {'; '.join(changes)}"
    return None


# The data.


def data_of(planned: Stage, workers: Workers, saved: list[Any] | None = None) -> list[Any]:
    """For each stage that brings data in, a little of that data's digests.

    Given what was `saved`, it looks at the same places, and raises if they differ.
    """
    found: list[Any] = []
    for place, stage in stages_with_places(planned):
        files = getattr(stage, "files", None)
        if not (isinstance(files, Files) or isinstance(stage, Sampled) or _is_snapshot(stage)):
            continue
        old = None if saved is None else saved[len(found)]
        if isinstance(files, Files):
            found.append(_cached(stage, _file_groups, files))
            cause = old and _difference_of_files(old, found[-1])
        else:
            sample = stage.sample if isinstance(stage, Sampled) else partial(_stored_rows, stage)
            found.append(sample(workers, old or None))
            cause = old and _difference_of_samples(old, found[-1])
        if cause:
            raise does_not_fit(f"{place}{stage.name} had other data: {cause}")
    return found


def _cached(stage: Stage, describe: Callable[..., Any], *arguments: Any) -> Any:
    """Some programs save the state after every step."""
    if stage not in _DESCRIBED:
        _DESCRIBED[stage] = describe(*arguments)
    return _DESCRIBED[stage]


def _is_snapshot(stage: Stage) -> bool:
    is_source = stage.facts.stored and not stage.inputs and not hasattr(stage, "files")
    return is_source or (isinstance(stage, Storing) and stage.stores)


def _stored_rows(stage: Stage, workers: Workers, like: Sample | None) -> Sample:
    """The length and digests of a snapshot or, while it is written, a digest of the rows so far."""
    if not like and stage in _DESCRIBED:
        return _DESCRIBED[stage]
    source = stage
    if isinstance(stage, Storing):
        if (written := stage.as_source(workers if like else None)) is None:
            return {f"{_FIRST}{n} rows": digest for n, digest in stage.written_so_far.items()}
        source = written
    if not like:
        return _cached(stage, _finished_rows, source)
    if (name := next(iter(like))).startswith(_FIRST):
        return {name: _digest_of_first(source, int(name.split()[-2]))}
    # A snapshot that was built in another way has no digest to compare, so its sample must do.
    return {**like, **_finished_rows(source)}


def _finished_rows(source: Stage) -> Sample:
    length = source.length or 0
    sample = {"the number of rows": str(length)}
    for n in np.linspace(0, length - 1, _SAMPLED_ROWS).astype(int).tolist() if length else ():
        if (row := slice_of(source, n, n + 1)) is not None:
            sample[f"row {n}"] = digest_of_rows(row)
    digests = getattr(source, "digests", {})
    return sample | {f"the digest of its {name}": digest for name, digest in digests.items()}


def _digest_of_first(source: Stage, rows: int) -> str:
    digest = RunningDigest()
    for table in tables_from(source):
        digest.add(table.take(slice(0, rows - digest.rows)))
        if digest.rows == rows:
            break
    return digest.text


def _difference_of_samples(old: Sample, new: Sample) -> str | None:
    for name, value in old.items():
        if new.get(name) != value:
            return f"{name} was {value} when the state was saved, and is now {new.get(name)}"
    return None


def _file_groups(files: Files) -> list[list[Any]]:
    """For each run of files: the first one's name, their number, their size and two digests."""
    sampled = files.sample_digests()
    size, whole = sum(files.identity()), None
    if size <= _MOST_HASHED_BYTES and not any(is_url(file.path) for file in files):
        whole = list(map(_whole_digest, files))
    elif size <= _MOST_FETCHED_BYTES:
        whole = [digest_of_parts([content]) for content in read_starts(files, size)]
    groups = []
    for run in np.array_split(np.arange(len(files)), min(len(files), _MOST_FILE_GROUPS)):
        own = slice(run[0], run[-1] + 1)
        name = posixpath.basename(f"{files[run[0]].path}")
        digests = (
            each and digest_of_parts(map(str.encode, each[own])) for each in (sampled, whole)
        )
        groups.append([name, len(run), sum(file.size for file in files[own]), *digests])
    return groups


def _whole_digest(file: File) -> str:
    with file.open() as stream:
        return digest_of_parts(iter(lambda: stream.read(1 << 20), b""))


def _difference_of_files(old: list[list[Any]], new: list[list[Any]]) -> str | None:
    then, now = (sum(group[1] for group in groups) for groups in (old, new))
    if then != now:
        names = [{group[0] for group in groups} for groups in (old, new)]
        odd = sorted(names[0] ^ names[1]) if max(then, now) <= _MOST_FILE_GROUPS else []
        such_as = f" ({', '.join(map(repr, odd[:3]))} came or went)" if odd else ""
        return f"it read {then} files when the state was saved, and now reads {now}{such_as}"
    number = 1
    for (old_name, count, old_size, *before), (name, _, size, *after) in zip(old, new, strict=True):
        pairs = zip(before, after, strict=True)
        if odd_digests := [pair for pair in pairs if all(pair) and pair[0] != pair[1]]:
            which = f"file {number}" if count == 1 else f"the run of {count} from file {number}"
            return (
                f"{which} was {old_name!r} ({old_size:,} bytes, digest {odd_digests[0][0]}) when"
                f" the state was saved, and is now {name!r} ({size:,} bytes, digest"
                f" {odd_digests[0][1]})"
            )
        number += count
    return None
