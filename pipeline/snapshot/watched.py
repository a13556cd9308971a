"""Notices changes to files: the inputs, and those that the user's functions name."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice

from pipeline.sources.files import File, is_url

_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0
_MOST_FILES_A_FOLDER = 1000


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
    """Empty if there is no such file."""
    try:
        file = File.at(path)
    except (OSError, ValueError):
        return ""
    return f"{file.size}:{file.stamp}"


def stamps_of_named(names: Iterable[str]) -> dict[str, str]:
    """The stamps of the local files that these strings name, or that lie in folders they name."""
    paths = []
    for name in names:
        with suppress(OSError, ValueError):
            if os.path.isfile(path := os.path.expanduser(name)):
                paths.append(path)
            elif os.sep in path and any(map(str.isalnum, path)):
                with os.scandir(path) as entries:
                    some = islice(entries, _MOST_FILES_A_FOLDER)
                    paths += [entry.path for entry in some if entry.is_file()]
    with suppress(OSError):
        settle(paths)
    return {path: stamp for path in sorted(paths) if (stamp := stamp_of(path))}


def unchanged(stamps: Mapping[str, str]) -> dict[str, str]:
    return {path: stamp for path, stamp in stamps.items() if stamp_of(path) == stamp}


def all_unchanged(stamps: Mapping[str, str]) -> bool:
    return len(unchanged(stamps)) == len(stamps)
