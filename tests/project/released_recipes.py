"""The recipes whose states release 0.3.0 saved in testdata/states-0.3.0, and their inputs.

Every example has its own number in the column `x`. Changing a recipe or an input here makes its
recorded states useless, so only add to them.
"""

import bz2
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np

import pipeline

RECORDED = Path(__file__).parents[2] / "testdata" / "states-0.3.0"
MANY = 100_000  # More than one window holds.
FEW = 3_001


def write_inputs(folder):
    lines = [f"{x}\t{'word ' * (x % 7)}\n".encode() for x in range(MANY)]
    (folder / "many.tsv").write_bytes(b"".join(lines))
    (folder / "few.tsv").write_bytes(b"".join(lines[:FEW]))
    (folder / "few.tsv.bz2").write_bytes(bz2.compress(b"".join(lines[:FEW])))
    (folder / "whole.tsv.gz").write_bytes(_gzip(b"".join(lines)))
    for part in range(20):
        (folder / f"part-{part:02}.tsv.gz").write_bytes(_gzip(b"".join(lines[part::20])))
    quoted = "".join(f'{x},"one, ""two""\n{x % 9}"\n' for x in range(MANY))
    (folder / "quoted.csv").write_bytes(f"x,text\n{quoted}".encode())
    records = (json.dumps({"x": x, "ids": [x % 5 + 1] * (x % 4 + 1)}) for x in range(MANY))
    (folder / "many.jsonl").write_bytes("".join(f"{record}\n" for record in records).encode())
    pipeline.write_tfrecord(pipeline.from_arrays({"x": np.arange(MANY)}), folder / "many.tfrecord")
    (folder / "many.tfrecord.gz").write_bytes(_gzip((folder / "many.tfrecord").read_bytes()))
    if (RECORDED / "snapshot").exists():
        # Under another Python, the recipes write a second snapshot beside the first copy.
        for name in ("snapshot", "untouched"):
            shutil.copytree(RECORDED / "snapshot", folder / name)


def _gzip(data):
    """A state holds the sizes of files, so this stores the data: compressors differ in size."""
    parts = [data[start : start + 60_000] for start in range(0, len(data), 60_000)]
    body = b"".join(struct.pack("<BHH", 0, len(p), len(p) ^ 0xFFFF) + p for p in parts)
    ending = struct.pack("<BHHII", 1, 0, 0xFFFF, zlib.crc32(data), len(data))
    return b"\x1f\x8b\x08" + bytes(7) + body + ending


def arrays(count=MANY, first=0):
    x = np.arange(first, first + count, dtype=np.int32)
    lengths = 1 + x.astype(np.int64) ** 2 % 11
    ids = pipeline.Ragged(np.repeat(1 + x % 7, lengths), np.cumsum([0, *lengths]))
    return pipeline.from_arrays({"x": x, "ids": ids})


def generated():
    return ({"x": x} for x in range(FEW))


def generated_many():
    return ({"x": x} for x in range(70_000))


def with_draw(example, rng):
    return {**example, "draw": int(rng.integers(1000))}


def with_draws(columns, rng):
    return {**columns, "draw": rng.integers(1000, size=len(columns["x"]))}


def at_random(example, rng):
    return rng.random() < 0.7


def not_a_third(example):
    return example["x"] % 3


def recipes(folder):
    """The recipes by name. They are functions, because some need a fresh folder or pyarrow."""

    def tsv(name):
        return pipeline.read_tsv(folder / name, ["x", "text"], dtypes={"x": int})

    def ids(name):
        return tsv(name).tokenize(pipeline.ByteTokenizer())

    def unwritten():
        shutil.rmtree(folder / "unwritten", ignore_errors=True)
        return arrays().snapshot(folder / "unwritten")

    def tfrecord(name):
        return pipeline.read_tfrecord(folder / name, {"x": pipeline.FixedLenFeature([], "int64")})

    many, few, other = arrays(), arrays(FEW), arrays(30_000, MANY)
    stored, shuffled, rows = many.snapshot(folder / "snapshot"), many.shuffle(seed=1), {"ids": 64}
    mix, parquet = pipeline.mix, RECORDED / "many.parquet"

    def opened():
        untouched = folder / "untouched"  # There is none while the states are being recorded.
        return pipeline.read_snapshot(untouched if untouched.exists() else folder / "snapshot")

    return {
        "snapshot being written": lambda: unwritten().repeat(2).batch(1000),
        "snapshot read": lambda: stored.repeat(2).batch(1000),
        "snapshot shuffled": lambda: stored.shuffle(seed=1).repeat(2).batch(1000),
        "snapshot packed": lambda: stored.shuffle(seed=1).repeat(2).pack(rows).batch(128),
        "snapshot, skip, shuffle": lambda: stored.skip(500).shuffle(seed=1).batch(1000),
        "snapshot, shuffle, skip": lambda: stored.shuffle(seed=1).skip(500).repeat(2).batch(1000),
        "read_snapshot": lambda: opened().batch(1000),
        "read_snapshot shuffled": lambda: opened().shuffle(seed=2).repeat().batch(1000),
        "read_snapshot divided": lambda: opened().shard(2, 1).shuffle(seed=2).batch(1000),
        "take": lambda: tsv("many.tsv").take(80_000).repeat(2).batch(1000),
        "skip": lambda: tsv("many.tsv").skip(12_345).repeat(2).batch(1000),
        "take, shuffle": lambda: tsv("many.tsv").take(80_000).shuffle().repeat(2).batch(1000),
        "skip, shuffle": lambda: many.skip(12_345).shuffle(seed=1).repeat(2).batch(1000),
        "shuffle, take": lambda: shuffled.take(80_000).repeat(2).batch(1000),
        "shuffle, skip": lambda: tsv("many.tsv").shuffle(seed=1).skip(500).repeat(2).batch(1000),
        "shuffle, take, of few": lambda: few.shuffle(seed=1).take(2000).repeat(3),
        "take of endless": lambda: shuffled.repeat().take(170_000).batch(1000),
        "take of batches": lambda: shuffled.batch(1000).take(80).repeat(2),
        "enumerate, shuffle": lambda: tsv("many.tsv").enumerate().shuffle().repeat(2).batch(1000),
        "shuffle, enumerate": lambda: shuffled.enumerate().repeat(2).batch(1000),
        "filter, enumerate": lambda: few.filter(not_a_third).enumerate().shuffle().repeat(3),
        "finite mix": lambda: mix([shuffled, other], [3, 1], source_column="source").batch(1000),
        "mix to the first end": lambda: mix([many, other], [2, 1], stop="first").batch(1000),
        "endless mix": lambda: mix([shuffled.repeat(), other.shuffle().repeat()]).batch(1000),
        "mix by tokens": lambda: (
            mix([stored.shuffle().repeat(), few.repeat()], [9, 1], by="tokens")
            .pack(rows)
            .batch(128)
        ),
        "reading divided": lambda: tsv("many.tsv").shard(2, 1).shuffle().repeat(2).batch(500),
        "streams divided": lambda: tsv("part-*").shard(2, 0).shuffle().repeat(2).batch(500),
        "few dealt, shuffle": lambda: tsv("few.tsv").shard(3, 1).shuffle().repeat(3),
        "examples dealt, batch": lambda: shuffled.shard(3, 2).repeat(2).batch(500),
        "rows dealt, batch": lambda: shuffled.pack(rows).shard(3, 1).batch(32),
        "batch, shuffle": lambda: many.batch(500).shuffle(seed=1).repeat(2),
        "pack, shuffle": lambda: many.pack(rows).shuffle(seed=1).repeat(2).batch(128),
        "ordered pack, shuffle": lambda: many.pack(rows, strategy="ordered").shuffle().batch(128),
        "mix, shuffle": lambda: mix([many, other]).shuffle(seed=1).repeat(2).batch(1000),
        "endless mix, shuffle": lambda: mix([many.repeat(), other.repeat()]).shuffle().batch(1000),
        "repeat, shuffle": lambda: many.repeat(2).shuffle(seed=1).batch(1000),
        "endless repeat, shuffle": lambda: other.repeat().shuffle(seed=1).batch(1000),
        "generator, shuffle": lambda: pipeline.from_iterable(generated).shuffle().repeat(3),
        "long generator, shuffle": lambda: (
            pipeline.from_iterable(generated_many).shuffle(seed=1).batch(1000)
        ),
        "small buffer": lambda: many.shuffle(seed=1, buffer_size=1000).repeat(2).batch(1000),
        "large buffer": lambda: tsv("many.tsv").shuffle(buffer_size=200_000).repeat(2).batch(1000),
        "buffer on gzip": lambda: tsv("whole.tsv.gz").shuffle(buffer_size=5000).batch(1000),
        "seeded map": lambda: few.shuffle().map(with_draw, seed=3).repeat(3).batch(50),
        "seeded map, take": lambda: few.map(with_draw, seed=3).take(2000).repeat(3).batch(50),
        "seeded filter": lambda: few.filter(at_random, seed=4).shuffle().repeat(3).batch(50),
        "seeded map_blocks": lambda: (
            many.map_blocks(with_draws, seed=5).shuffle().repeat(2).batch(1000)
        ),
        "gzip": lambda: tsv("whole.tsv.gz").repeat(2).batch(1000),
        "gzip shuffled": lambda: tsv("whole.tsv.gz").shuffle(seed=1).repeat(2).batch(1000),
        "three gzips shuffled": lambda: tsv("part-0[012]*").shuffle(seed=1).repeat(2).batch(200),
        "twenty gzips shuffled": lambda: tsv("part-*").shuffle(seed=1).repeat(2).batch(1000),
        "bzip2 shuffled": lambda: ids("few.tsv.bz2").shuffle().repeat(3).bucket(max_tokens=999),
        "quoted CSV": lambda: pipeline.read_csv(folder / "quoted.csv", dtypes={"x": int}).batch(
            999
        ),
        "quoted CSV shuffled": lambda: (
            pipeline.read_csv(folder / "quoted.csv", dtypes={"x": int}).shuffle().batch(1000)
        ),
        "Parquet": lambda: pipeline.read_parquet(parquet).repeat(2).batch(1000),
        "Parquet shuffled": lambda: pipeline.read_parquet(parquet).shuffle().repeat(2).batch(1000),
        "TFRecord": lambda: tfrecord("many.tfrecord").batch(1000),
        "TFRecord shuffled": lambda: tfrecord("many.tfrecord").shuffle().repeat(2).batch(1000),
        "gzip TFRecord shuffled": lambda: tfrecord("many.tfrecord.gz").shuffle().batch(1000),
        "JSON lines": lambda: pipeline.read_jsonl(folder / "many.jsonl").batch(1000),
        "JSON lines shuffled": lambda: (
            pipeline.read_jsonl(folder / "many.jsonl").shuffle().repeat(2).batch(1000)
        ),
    }


def dealt_recipes(folder):
    """Recipes that end in `shard`, whose states also resume on other numbers of ranks."""
    shuffled, rows = arrays().shuffle(seed=1), {"ids": 64}
    stored = arrays().snapshot(folder / "snapshot").shuffle(seed=1)
    return {
        "examples dealt": arrays(FEW).shuffle(seed=1),
        "repeated examples dealt": arrays(FEW).shuffle(seed=1).repeat(2),
        "rows dealt": shuffled.pack({"ids": 1024}),
        "repeated rows dealt": arrays(FEW).pack(rows).repeat(3),
        "batches dealt": shuffled.repeat(2).batch(700),
        "repeated batches dealt": arrays(FEW).shuffle(seed=1).batch(70).repeat(3),
        "packed batches dealt": stored.pack(rows).batch(64),
        "buckets dealt": stored.bucket(max_tokens=4000),
    }
