"""`pipeline snapshot`: build, describe, verify and clean."""

from __future__ import annotations

import argparse
import os
import re
import sys
from contextlib import nullcontext, suppress
from datetime import datetime
from importlib import import_module
from typing import Any

from pipeline.cli.files import positive
from pipeline.cli.inputs import add_input_arguments, tokenized_dataset
from pipeline.cli.terminal import listed, note, print_fields, printable
from pipeline.dataset import Dataset
from pipeline.engine.block import filtered_counts
from pipeline.engine.progress import Progress
from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.format.objects import described_dtype
from pipeline.snapshot.options import pinned_prefix
from pipeline.snapshot.stage import build_snapshots
from pipeline.snapshot.store.catalog import current, stores_at
from pipeline.snapshot.store.store import Store, latest_in
from pipeline.snapshot.store.sweeping import leftovers, remove
from pipeline.snapshot.store.upkeep import faults_in, withdraw

_RECIPE = re.compile(r"(?P<module>[A-Za-z_][\w.]*):(?P<function>[A-Za-z_]\w*)")


def add_commands(commands: Any) -> None:
    summary = "build, describe, verify or clean snapshots"
    parser = commands.add_parser("snapshot", help=summary, description=summary.capitalize())
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(run: Any, summary: str) -> argparse.ArgumentParser:
        own = actions.add_parser(run.__name__, help=summary, description=summary)
        own.set_defaults(run=run)
        if run is not build:
            own.add_argument("path", help="the path given to snapshot(), or one folder in it")
            own.add_argument("--path-prefix", default="", help="where the shards lie, if elsewhere")
        return own

    own = action(build, "tokenize files into a snapshot, or build a recipe named module:function")
    add_input_arguments(own)
    own.add_argument("-o", "--output", help="its path, unless the recipe has its own snapshot()")
    own.add_argument("--compression", help="zstd (the default), gzip, snappy or none")
    own.add_argument("--shard-size-bytes", type=positive, metavar="N")
    own.add_argument("--snapshot-name", metavar="NAME")
    own.add_argument("--rewrite", action="store_true", help="even if it is there already")
    own.add_argument("--processes", type=positive, metavar="N", help="build on so many processes")
    action(describe, "list the snapshots under a path, and what they hold")
    action(verify, "check every block of every snapshot under a path")
    own = action(clean, "remove what unfinished writes left behind")
    scope = own.add_mutually_exclusive_group()
    scope.add_argument("--old", action="store_true", help="and every snapshot but the last used")
    scope.add_argument("--all", action="store_true", help="and every snapshot")
    own.add_argument("--dry-run", action="store_true", help="only say what would be removed")


def build(args: argparse.Namespace) -> None:
    recipe = _RECIPE.fullmatch(args.files[0]) if len(args.files) == 1 else None
    if recipe and os.path.exists(args.files[0]):
        recipe = None
    dataset = _load_recipe(**recipe.groupdict()) if recipe else tokenized_dataset(args)
    given = {
        "compression": args.compression,
        "shard_size_bytes": args.shard_size_bytes,
        "snapshot_name": args.snapshot_name,
        "mode": "write" if args.rewrite else None,
    }
    options = {name: value for name, value in given.items() if value is not None}
    if args.output:
        dataset = dataset.snapshot(args.output, **options)
    elif options or not recipe:
        raise ValueError("say where the snapshot goes, with --output")
    with Workers() as workers, _pool(args.processes, dataset) as executor:
        for stored in build_snapshots(dataset._planned(workers), workers, executor, True):
            print_fields(_summary(stored.store, stored.manifest))


def _load_recipe(module: str, function: str) -> Dataset:
    sys.path.insert(0, os.getcwd())
    if not callable(make := getattr(import_module(module), function, None)):
        raise ValueError(f"the module {module} has no function {function}")
    if not isinstance(dataset := make(), Dataset):
        raise ValueError(f"{module}:{function} returned {type(dataset).__name__}, not a Dataset")
    return dataset


def _pool(processes: int | None, dataset: Dataset) -> Any:
    if processes is None:
        return nullcontext()
    import multiprocessing
    import pickle
    from concurrent.futures import ProcessPoolExecutor

    try:
        pickle.dumps(dataset)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"--processes needs functions that are defined at the top of a module: {error}"
        ) from None
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))


def _stores(args: argparse.Namespace) -> list[Store]:
    prefix = pinned_prefix(args.path_prefix)
    return stores_at(args.path, prefix, prefix)


def _summary(store: Store, manifest: Manifest) -> dict[str, object]:
    about, inputs = manifest.about, manifest.about["inputs"]
    fields = {
        "snapshot": store.folder.path,
        "name": about["name"],
        "written": datetime.fromtimestamp(about["created"]).astimezone().isoformat(" ", "seconds"),
        "last used": "yes" if latest_in(store.root) == store.fingerprint else "no",
        "stages": ", ".join(about["stages"]),
        "inputs": inputs and inputs[0] + (" and others" if inputs[1:] else ""),
        manifest.level: f"{manifest.rows:,}",
        **_tokenizers(about.get("tokenizers", [])),
        **_tokens(manifest),
        "filtered": listed(filtered_counts(manifest.counts)),
        "columns": "; ".join(_column(*layout) for layout in manifest.schema),
        "size": f"{manifest.shard_bytes:,} bytes in {manifest.num_shards:,} shard(s)",
        "format": f"version {manifest.version}, {manifest.compression}",
    }
    return {name: value for name, value in fields.items() if value}


def _tokenizers(tokenizers: list[dict[str, Any]]) -> dict[str, str]:
    fields = {}
    for number, each in enumerate(tokenizers, 1):
        size = each["vocab_size"] and f"{each['vocab_size']:,} ids"
        digest = each["vocabulary"] and f"vocabulary {each['vocabulary']}"
        ids = {name: each[f"{name}_id"] for name in ("pad", "bos", "eos", "unk")}
        special = ", ".join(f"{name} {id_}" for name, id_ in ids.items() if id_ is not None)
        suffix = f" {number}" if tokenizers[1:] else ""
        fields[f"tokenizer{suffix}"] = ", ".join(filter(None, [each["class"], size, digest]))
        fields[f"special ids{suffix}"] = special or "none"
    return fields


def _tokens(manifest: Manifest) -> dict[str, str]:
    """Where the stored tokens were not counted, it gives those that the tokenizer made."""
    if stored := manifest.about.get("tokens"):
        return {"tokens": listed(stored)}
    counts = manifest.counts.items()
    made = {key.removeprefix("tokens/"): n for key, n in counts if key.startswith("tokens/")}
    return {"tokens before any filter": listed(made)}


def _column(name: str, kind: str | None, dtype: Any, shape: list[int | None] | None) -> str:
    if kind in ("text", "bytes", "object") or dtype is None or shape is None:
        return f"{name}: {kind or 'mixed'}"
    sizes = ", ".join("?" if size is None else str(size) for size in shape)
    return f"{name}: {described_dtype(dtype)}[{sizes}]"


def describe(args: argparse.Namespace) -> int:
    if not (stores := _stores(args)):
        raise FileNotFoundError(f"{args.path} holds no snapshot")
    status = 0
    for store in stores:
        if store is not stores[0]:
            print()
        try:
            manifest = store.load()
        except DataError as error:
            manifest, state, status = None, str(error), 1
        else:
            state = "being written" if store.writers() else "unfinished"
        unfinished = {"snapshot": store.folder.path, "state": state}
        print_fields(_summary(store, manifest) if manifest else unfinished)
    return status


def verify(args: argparse.Namespace) -> int:
    finished = faulty = 0
    with Workers() as workers:
        for store in _stores(args):
            try:
                if not (manifest := store.load()):
                    continue
                with Progress("verifying", manifest.num_blocks, "blocks", True) as progress:
                    faults = faults_in(store, manifest, workers, progress.advance)
            except DataError as error:
                faults = [error]
            for fault in faults:
                note(f"pipeline: {fault}")
            print(printable(f"{store.folder.path}: {'damaged' if faults else 'sound'}"))
            finished, faulty = finished + 1, faulty + bool(faults)
    if not finished:
        raise FileNotFoundError(f"{args.path} holds no finished snapshot")
    return int(faulty > 0)


def clean(args: argparse.Namespace) -> None:
    stores = _stores(args)
    kept = current(args.path, any_recipe=True)[0].fingerprint if args.old else None
    files = size = 0
    for store in stores:
        whole_snapshot = (args.all or args.old) and store.fingerprint != kept
        doomed = leftovers(store, thorough=True, keep_finished=not whole_snapshot)
        for folder, name in doomed:
            with suppress(FileNotFoundError):
                files, size = files + 1, size + folder.size(name)
        if doomed:
            print(printable(f"{store.folder.path}: {'all' if whole_snapshot else 'leftovers'}"))
        if not args.dry_run:
            if whole_snapshot:
                withdraw(store)
            remove(store, doomed)
    print(f"{'would remove' if args.dry_run else 'removed'} {files:,} file(s), {size:,} bytes")
