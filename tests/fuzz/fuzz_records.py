"""Fuzzes the record parsers with atheris. Anything but `DataError` is a find, and so is any
difference from the slow parsers in tests/records/reference.py.

    PYTHONPATH=.:tests python tests/fuzz/fuzz_records.py TARGET CORPUS_FOLDER -max_total_time=600

TARGET is framing, example or sentence-pair. An empty corpus folder is given seeds.
"""

import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import atheris

from pipeline import DataError, Dataset, from_arrays

# The engine is imported above, so that only the parsers are instrumented.
with atheris.instrument_imports(include=["pipeline", "records"]):
    from records import reference

    import pipeline.records.proto.varints
    import pipeline.records.proto.wire
    import pipeline.records.tfrecord.framing
    import pipeline.records.tfrecord.index
    import pipeline.records.tfrecord.source
    from pipeline import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature, read_tfrecord
    from pipeline.records.proto.example import Examples, ReadingSpec
    from pipeline.records.proto.inference import first_records, infer_spec
    from pipeline.records.proto.sentence_pairs import SentencePairs

SEPARATOR = b"\xfe\xfd"
DTYPES = {"i": "int64", "f": "float32", "b": "bytes"}
LIST_DTYPES = {"I": "int64", "F": "float32", "B": "bytes"}
VAR_LEN = ReadingSpec(
    *({name: VarLenFeature(kind) for name, kind in each.items()} for each in (DTYPES, LIST_DTYPES))
)
FIXED = ReadingSpec(
    {
        "i": FixedLenFeature([2], "int32", [1, 2]),
        "f": FixedLenSequenceFeature([2], "float16", allow_missing=True),
        "b": FixedLenFeature((), str),
    },
    {"I": FixedLenSequenceFeature([2], int), "B": FixedLenSequenceFeature((), str, True)},
)

scratch = tempfile.TemporaryDirectory()
# Small inputs must cross the borders that large ones do.
pipeline.records.tfrecord.framing._WALKED = 3
pipeline.records.proto.varints._SLAB = 16
pipeline.records.tfrecord.index.READ_BYTES = pipeline.records.tfrecord.source.READ_BYTES = 300
pipeline.records.tfrecord.source._STREAM_PIECE_BYTES = 300


def until_error(dataset):
    rows = []
    try:
        for row in dataset.prefetch(threads=0):
            rows.append(row["record"])
    except DataError:
        return rows, True
    return rows, False


def framing(data):
    # Chance alone never makes a CRC, so each part's first byte says how to frame the rest.
    mode, parts = data[0] if data else 0, []
    for part in filter(None, data[1:].split(SEPARATOR)):
        kind, body = part[0] % 8, part[1:]
        if kind == 0:
            parts.append(body)
        elif kind == 1:
            parts.append(reference.header(int.from_bytes(body[:8], "little")))
        elif kind == 2:
            parts[-3:] = [reference.frame([b"".join(parts[-3:]) + body])]
        else:
            parts.append(reference.frame([body]))
    file, path = b"".join(parts), Path(scratch.name, "records")
    payloads, damage = reference.unframe(file)
    path.write_bytes(zlib.compress(file) if mode % 4 == 1 else file)
    if mode % 4 == 3:  # Whatever compression the bytes seem to have.
        until_error(read_tfrecord(path, raw=True, bad_records="skip", max_record_bytes=mode))
        return
    dataset = read_tfrecord(path, raw=True, compression=None if mode % 4 == 1 else "none")
    if mode % 4 == 2:
        found, failed = until_error(dataset.shuffle())
        assert failed == (damage is not None)
        assert failed or sorted(found) == sorted(payloads)
    else:
        assert until_error(dataset) == (payloads, damage is not None)


def records_of(data):
    """The first byte decides from how many messages on they are read in step."""
    pipeline.records.proto.wire._IN_STEP = (1, 2, 48)[data[0] % 3] if data else 1
    records = data[1:].split(SEPARATOR)
    return records, from_arrays({"record": records})._stage


def rows_of(stage):
    return reference.as_lists(Dataset(stage).prefetch(threads=0))


def example(data):
    records, source = records_of(data)
    mode = data[0] // 3 % 3 if data else 0
    if mode == 0:
        expected = reference.agreeing(reference.parse_var_len, records, DTYPES, LIST_DTYPES)
        assert repr(rows_of(Examples(source, VAR_LEN, skip_bad=True))) == repr(expected)
        return
    with suppress(DataError):
        spec = FIXED if mode == 1 else infer_spec(source, first_records(source))
        rows_of(Examples(source, spec, skip_bad=data[0] > 127))


def sentence_pair(data):
    records, source = records_of(data)
    expected = reference.agreeing(reference.parse_sentence_pair, records)
    assert rows_of(SentencePairs(source, skip_bad=True)) == expected


def seeds(target):
    if target == "framing":
        records = [b"\3abc", b"\3", b"\3" + bytes(40), b"\2tail", b"\3z"] * 4
    elif target == "example":
        context = {
            "i": ("int64", [300, -1]),
            "f": ("float32", [1, 2]),
            "b": ("bytes", [b"\xc3\xa9"]),
        }
        lists = {
            "I": ("int64", [[1, 2]] * 2),
            "F": ("float32", [[3], []]),
            "B": ("bytes", [[b"x"]]),
        }
        unpacked = reference.entry("i", reference.feature("int64", [1, 200], packed=False))
        records = [reference.example(context, lists)] * 2 + [reference.field(1, unpacked)]
    else:
        records = [bytes.fromhex("0a030a016112080a02c3a912026672")] * 3
    return [bytes([mode]) + SEPARATOR.join(records) for mode in range(9)]


if __name__ == "__main__":
    target, corpus = sys.argv.pop(1), Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    if not any(corpus.iterdir()):
        for number, seed in enumerate(seeds(target)):
            (corpus / f"seed-{number}").write_bytes(seed)
    targets = {"framing": framing, "example": example, "sentence-pair": sentence_pair}
    atheris.Setup(sys.argv, targets[target])
    atheris.Fuzz()
