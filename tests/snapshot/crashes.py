"""Kills writers at random moments, and races them. After each, the data must be whole.

python tests/snapshot/crashes.py --kills 200 --races 50
"""

import argparse
import os
import random
import signal
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
from looking import leftovers, manifests

import pipeline

ROWS = 40_000
IDS = pipeline.Ragged(np.arange(20 * ROWS, dtype=np.int32) % 30_011, np.arange(ROWS + 1) * 20)


def recipe(path, **options):
    return pipeline.from_arrays({"ids": IDS}).snapshot(path, shard_size_bytes=200_000, **options)


def check(dataset):
    ids = pipeline.Ragged.concatenate([block["ids"] for block in dataset.blocks()])
    assert np.array_equal(ids.values, IDS.values)
    assert np.array_equal(ids.lengths, IDS.lengths)


WRITERS = [
    lambda path: check(recipe(path)),
    lambda path: check(recipe(path).build()),
]


def start(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
    except BaseException as error:
        if not isinstance(error, KeyboardInterrupt):
            traceback.print_exc()
        os._exit(1)
    os._exit(0)


def check_afterwards(path):
    if manifests(path):
        check(pipeline.read_snapshot(path))
    check(recipe(path))
    check(pipeline.read_snapshot(path))
    assert (len(manifests(path)), leftovers(path)) == (1, [])


def kill_one(path, rng, seconds):
    """Returns what the killed writer left."""
    if rewrites := rng.random() < 0.2:
        recipe(path).build()
    write = (lambda path: recipe(path, mode="write").build()) if rewrites else rng.choice(WRITERS)
    pid = start(write, path)
    time.sleep(rng.uniform(0, seconds))
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    left = ("a snapshot" if manifests(path) else "no snapshot") + (
        " and leftovers" if leftovers(path) else ""
    )
    check_afterwards(path)
    return left


def race(path, rng):
    pids = [start(rng.choice(WRITERS), path) for _ in range(4)]
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * 4
    assert len(manifests(path)) == 1
    check_afterwards(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--kills", "--races", "--seed"):
        parser.add_argument(name, type=int, default=0)
    args = parser.parse_args()
    rng, outcomes = random.Random(args.seed), Counter()
    with tempfile.TemporaryDirectory() as folder:
        WRITERS[0](Path(folder, "imports"))
        started = time.monotonic()
        os.waitpid(start(WRITERS[0], Path(folder, "timing")), 0)
        seconds = 1.1 * (time.monotonic() - started)
    for turn in range(args.kills + args.races):
        with tempfile.TemporaryDirectory() as folder:
            if turn < args.kills:
                outcomes[f"kills that left {kill_one(Path(folder), rng, seconds)}"] += 1
            else:
                race(Path(folder), rng)
                outcomes["races"] += 1
    print(*(f"{count} {name}" for name, count in sorted(outcomes.items())), sep="\n")


if __name__ == "__main__":
    main()
