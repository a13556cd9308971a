"""Checks the promises on generated recipes, or prints a digest of each one's outputs.

    python tests/promises/generated.py --count 10000 --first-seed 0
    python tests/promises/generated.py --count 500 --digests

A seed gives the same recipe and the same checks every time, so `--count 1 --first-seed N` repeats
a failure. To compare two versions, print the digests with each on PYTHONPATH and compare the lines.
"""

# ruff: noqa: E402

import argparse
import sys
from collections import defaultdict
from hashlib import sha256
from pathlib import Path
from time import process_time

import pytest

sys.path[0] = str(Path(__file__).parents[1])

from conftest import small_windows
from promises.failures import failure_of, recipe_of, shorten_steps, shrunk, workspace
from promises.outputs import comparable


def print_digests(seeds):
    for seed in seeds:
        recipe = recipe_of(seed)
        with workspace() as work:
            try:
                outputs = repr(list(map(comparable, work.delivered(recipe))))
                digest = sha256(outputs.encode()).hexdigest()[:12]
            except Exception as error:
                digest = type(error).__name__
        print(seed, digest, recipe)


def print_failures(seeds, shown):
    by_kind, started = defaultdict(dict), process_time()
    for seed in seeds:
        if failure := failure_of(recipe_of(seed), seed):
            by_kind[failure.kind][seed] = failure
            print(f"seed {seed}: {failure.kind}", file=sys.stderr)
    count, each = sum(map(len, by_kind.values())), (process_time() - started) / len(seeds)
    print(f"{count} of {len(seeds)} recipes failed, at {1000 * each:.0f} ms of CPU time a recipe.")
    for kind, failures in sorted(by_kind.items()):
        print(f"\n{kind} ({len(failures)}; seeds {' '.join(map(str, list(failures)[:12]))})")
        seen = set()
        for seed in sorted(failures, key=lambda s: len(failures[s].recipe.stages))[:shown]:
            failure = shrunk(failures[seed], seed)
            if (stages := tuple(map(type, failure.recipe.stages))) not in seen:
                seen.add(stages)
                print(f"  {seed}: {failure}", flush=True)
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--shrink", type=int, default=4, help="failures to shrink of each kind")
    parser.add_argument("--default-windows", action="store_true", help="do not make windows small")
    parser.add_argument("--digests", action="store_true", help="print digests, at default windows")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    if options.digests:
        print_digests(seeds)
        return 0
    with pytest.MonkeyPatch.context() as patch:
        if not options.default_windows:
            small_windows.__wrapped__(patch)
            shorten_steps(patch)
        return 1 if print_failures(seeds, options.shrink) else 0


if __name__ == "__main__":
    sys.exit(main())
