"""Notices changes to files: the inputs, and those that the user's functions name."""

import glob
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice

from xxhash import xxh3_64_hexdigest

from pipeline.sources.files.finding import File, files_at, is_url

_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0
_MOST_MATCHES = 10_000


def settle(paths: Iterable[str]) -> None:
    """Waits until a further change to these files is sure to move their times.

    A file system's clock moves in ticks, and two writes within one tick get the same time.
    """
    wait = 0.0
    for path in paths:
        if not is_url(path):
            changed = os.stat(path).st_ctime_ns
            tick = _FINE_TICK_SECONDS if changed % 10**9 else _COARSE_TICK_SECONDS
            if -tick < (age := time.time() - changed / 1e9) < tick:
                wait = max(wait, tick - age)
    time.sleep(wait)


def stamp_of(path: str) -> str:
    """Empty if there is no such file. A pattern's stamp is a digest of the names it matches."""
    try:
        return _stamp(File.at(path))
    except (OSError, ValueError):
        matches = [] if is_url(path) else _matches(path)
        return xxh3_64_hexdigest(ascii(matches).encode()) if matches else ""


def _stamp(file: File) -> str:
    return f"{file.size}:{file.stamp}"


def first_changed(files: Iterable[File]) -> str | None:
    """The path of a file that is no longer as it was listed."""
    files = list(files)
    now = files_at([file.path for file in files])  # One listing serves many remote files.
    return next((file.path for file in files if now.get(file.path) != file), None)


def _matches(pattern: str) -> list[str]:
    if "*" not in pattern or "\0" in pattern:
        return []
    found = islice(glob.iglob(pattern, recursive=True), _MOST_MATCHES)
    return sorted(filter(os.path.isfile, found))


def stamps_of_named(names: Iterable[str]) -> dict[str, str]:
    """The stamps of the local files that these strings name, as a file, a folder or a pattern."""
    files, patterns = [], []
    for name in map(os.path.expanduser, names):
        if os.path.isfile(name):
            files.append(name)
        elif (os.sep in name or "*." in name) and any(map(str.isalnum, name)):
            pattern = os.path.join(glob.escape(name), "*") if os.path.isdir(name) else name
            if matches := _matches(pattern):
                files += matches
                patterns.append(pattern)
    with suppress(OSError):
        settle(files)
    return {path: stamp for path in sorted(files + patterns) if (stamp := stamp_of(path))}


def unchanged(stamps: Mapping[str, str]) -> dict[str, str]:
    return {path: stamp for path, stamp in stamps.items() if stamp_of(path) == stamp}
